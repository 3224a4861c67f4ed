//! RabbitMQ, on quorum queues.
//!
//! A delayed message waits in a queue whose TTL is that delay, and is dead-lettered into the work
//! queue. Messages expire only at the head of a queue, so each delay has a queue of its own.

use super::{
    Delivery, Letter, PUT_BACKS, Queue, REASON, RECEIVE_LIMIT, Receipt,
    schedule::{RUNGS, rung_above, whole_seconds},
};
use crate::{
    batch::{Batcher, Call, Shape},
    classify,
    telemetry::{METRICS, metrics::count_call},
    termination::{Fault, secs},
    text::printable,
};
use async_trait::async_trait;
use futures::{FutureExt, StreamExt};
use lapin::{
    Acker, BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer,
    options::{BasicNackOptions, BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
    uri::AMQPUri,
};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout, timeout_at},
};

const TIMEOUT: Duration = secs(10);
/// The broker's default of a minute would leave a hung connection unnoticed for two.
const HEARTBEAT_SECONDS: u16 = 5;
/// The most that a quorum queue allows.
const MAX_PREFETCH: usize = 2000;
/// One batch at a time: a returned message cannot be told from its neighbours, so it fails them all.
const PUBLISH: Shape = Shape { size: 256, linger: Duration::ZERO, spacing: Duration::ZERO, in_flight: 1 };

#[derive(Clone, Copy, PartialEq)]
pub enum Topology {
    /// With a `.dead` queue and the `.delay.*` queues.
    Work,
    /// One queue that never drops a message, however often it is listed.
    Store,
}

pub struct Amqp {
    broker: Arc<Broker>,
    /// A connection of its own. Each reconnection charges every held message a delivery, so a failed
    /// publish must not cause one.
    consuming: Broker,
    publishes: Batcher<Publishes>,
}

/// Supervises the connection, because lapin's own recovery can give up for good.
struct Broker {
    uri: AMQPUri,
    queue: String,
    topology: Topology,
    prefetch: u16,
    link: Mutex<Option<Arc<Link>>>,
}

struct Link {
    connection: Connection,
    publisher: Channel,
    consumer: Mutex<Option<(Channel, Consumer)>>,
}

async fn call<T>(operation: &str, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let result =
        timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err(Fault::unavailable("RabbitMQ did not answer in time")));
    count_call(&METRICS.queue_calls, operation, &result);
    result
}

impl From<lapin::Error> for Fault {
    fn from(error: lapin::Error) -> Self {
        classify::rabbitmq(&error)
    }
}

impl Amqp {
    pub async fn open(uri: &AMQPUri, queue: &str, topology: Topology, prefetch: usize) -> Result<Self, Fault> {
        let mut uri = uri.clone();
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        uri.query.connection_timeout.get_or_insert(TIMEOUT.as_millis() as u64);
        let prefetch = prefetch.min(MAX_PREFETCH) as u16;
        let line = || Broker { uri: uri.clone(), queue: queue.into(), topology, prefetch, link: Mutex::new(None) };
        let broker = Arc::new(line());
        broker.link().await?;
        Ok(Self { publishes: Batcher::new(Publishes(broker.clone()), PUBLISH), broker, consuming: line() })
    }

    pub fn dead_letter_name(work: &str) -> String {
        format!("{work}.dead")
    }
}

impl Broker {
    async fn link(&self) -> Result<Arc<Link>, Fault> {
        let mut slot = self.link.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| link.publisher.status().connected()) {
            return Ok(link.clone());
        }
        slot.take().into_iter().for_each(close);
        Ok(slot.insert(Arc::new(call("connect", self.connect()).await?)).clone())
    }

    /// After any failure we start afresh: the broker requeues what was unacknowledged, and lost queues are declared again.
    async fn checked<T>(&self, link: &Arc<Link>, result: Result<T, Fault>) -> Result<T, Fault> {
        if result.is_err() {
            self.link.lock().await.take_if(|current| Arc::ptr_eq(current, link)).into_iter().for_each(close);
        }
        result
    }

    async fn connect(&self) -> Result<Link, Fault> {
        let properties = ConnectionProperties::default().with_connection_name(env!("CARGO_PKG_NAME").into());
        let connection = Connection::connect_uri(self.uri.clone(), properties).await?;
        let publisher = connection.create_channel().await?;
        publisher.confirm_select(Default::default()).await?;
        for (name, arguments) in self.queues() {
            publisher.queue_declare(name.into(), QueueDeclareOptions::durable(), arguments).await?;
        }
        Ok(Link { connection, publisher, consumer: Mutex::new(None) })
    }

    /// A stored format: the broker refuses to declare an existing queue with other arguments.
    fn queues(&self) -> Vec<(String, FieldTable)> {
        let text = |value: &str| AMQPValue::LongString(value.into());
        let quorum =
            |arguments: Vec<(&str, AMQPValue)>| table(arguments.into_iter().chain([("x-queue-type", text("quorum"))]));
        let store = || quorum(vec![("x-delivery-limit", AMQPValue::LongLongInt(-1))]);
        // At-least-once dead-lettering silently becomes at-most-once without reject-publish.
        let forwarding = |target: &str, limit| {
            quorum(vec![
                ("x-dead-letter-exchange", text("")),
                ("x-dead-letter-routing-key", text(target)),
                ("x-dead-letter-strategy", text("at-least-once")),
                ("x-overflow", text("reject-publish")),
                limit,
            ])
        };
        if self.topology == Topology::Store {
            return vec![(self.queue.clone(), store())];
        }
        let dead = Amqp::dead_letter_name(&self.queue);
        let work = forwarding(&dead, ("x-delivery-limit", AMQPValue::LongLongInt(20)));
        let delays = RUNGS.map(|rung| {
            (
                self.route(secs(rung)),
                forwarding(&self.queue, ("x-message-ttl", AMQPValue::LongLongInt(rung as i64 * 1000))),
            )
        });
        [(dead, store()), (self.queue.clone(), work)].into_iter().chain(delays).collect()
    }

    fn route(&self, delay: Duration) -> String {
        if delay.is_zero() {
            self.queue.clone()
        } else {
            format!("{}.delay.{}s", self.queue, rung_above(whole_seconds(delay)))
        }
    }

    async fn next(&self, link: &Link, wait: Duration) -> Result<Vec<Delivery>, Fault> {
        // Polls take turns at the one consumer. Their waits must not add up, or they would hold up a shutdown.
        let end = Instant::now() + wait.min(secs(1));
        let mut slot = link.consumer.lock().await;
        let subscribe = async {
            let channel = link.connection.create_channel().await?;
            channel.basic_qos(self.prefetch, Default::default()).await?;
            let consumer = channel
                .basic_consume(self.queue.as_str().into(), "".into(), Default::default(), Default::default())
                .await?;
            Ok((channel, consumer))
        };
        let (_, consumer) = match &mut *slot {
            Some(subscription) => subscription,
            None => slot.insert(call("receive", subscribe).await?),
        };
        let Ok(first) = timeout_at(end, consumer.next()).await else { return Ok(vec![]) };
        let first = first.ok_or_else(|| Fault::unavailable("RabbitMQ cancelled the consumer"))?;
        let rest = std::iter::from_fn(|| consumer.next().now_or_never().flatten());
        let result =
            std::iter::once(first).chain(rest).take(RECEIVE_LIMIT).map(|delivery| Ok(deliver(delivery?))).collect();
        count_call(&METRICS.queue_calls, "receive", &result);
        result
    }
}

fn close(link: Arc<Link>) {
    tokio::spawn(async move { timeout(TIMEOUT, link.connection.close(200, "reconnecting".into())).await });
}

fn table<'a>(fields: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in fields {
        table.insert(name.into(), value);
    }
    table
}

fn deliver(delivery: lapin::message::Delivery) -> Delivery {
    let header = |name: &str| delivery.properties.headers().as_ref()?.inner().get(name);
    let text = |name| Some(printable(&String::from_utf8_lossy(header(name)?.as_long_string()?.as_bytes())));
    let letter = Letter {
        reason: text(REASON),
        put_backs: text(PUT_BACKS).and_then(|count| count.parse().ok()).unwrap_or(0),
        body: delivery.data,
    };
    Delivery { letter, receipt: Box::new(delivery.acker) }
}

#[async_trait]
impl Queue for Amqp {
    async fn send(&self, letter: Letter, delay: Duration) -> Result<(), Fault> {
        self.publishes.submit((letter, delay)).await
    }

    async fn receive(&self, wait: Duration) -> Result<Vec<Delivery>, Fault> {
        let link = self.consuming.link().await?;
        self.consuming.checked(&link, self.consuming.next(&link, wait).await).await
    }

    async fn depth(&self) -> Result<u64, Fault> {
        let link = self.broker.link().await?;
        let name = self.broker.queue.as_str().into();
        let count = async {
            Ok(link.publisher.queue_declare(name, QueueDeclareOptions::default().passive(), Default::default()).await?)
        };
        Ok(self.broker.checked(&link, call("depth", count).await).await?.message_count().into())
    }
}

/// lapin answers `false` for a delivery of a connection that has since been lost.
fn settled(done: bool) -> Result<(), Fault> {
    if done {
        Ok(())
    } else {
        Err(Fault::permanent("the connection was lost, so RabbitMQ will deliver the message again"))
    }
}

#[async_trait]
impl Receipt for Acker {
    async fn ack(&self) -> Result<(), Fault> {
        call("ack", async { settled(Acker::ack(self, Default::default()).await?) }).await
    }

    async fn release(&self) -> Result<(), Fault> {
        call("visibility", async { settled(self.nack(BasicNackOptions { requeue: true, multiple: false }).await?) })
            .await
    }
}

struct Publishes(Arc<Broker>);

impl Publishes {
    async fn publish(&self, link: &Link, items: &[(Letter, Duration)]) -> Result<(), Fault> {
        let publishes = items.iter().map(|(letter, delay)| async {
            let put_backs = (letter.put_backs > 0).then(|| letter.put_backs.to_string());
            let notes = [(REASON, letter.reason.clone()), (PUT_BACKS, put_backs)];
            let headers =
                table(notes.into_iter().filter_map(|(name, value)| Some((name, AMQPValue::LongString(value?.into())))));
            let persistent = BasicProperties::default().with_delivery_mode(2).with_headers(headers);
            let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
            match link
                .publisher
                .basic_publish("".into(), self.0.route(*delay).into(), mandatory, &letter.body, persistent)
                .await?
                .await?
            {
                Confirmation::Ack(None) => Ok(()),
                // An unroutable message is confirmed too.
                Confirmation::Ack(Some(_)) => Err(Fault::unavailable("RabbitMQ had no queue for a message")),
                Confirmation::Nack(_) | Confirmation::NotRequested => {
                    Err(Fault::unavailable("RabbitMQ did not accept a message"))
                }
            }
        });
        futures::future::try_join_all(publishes).await.map(drop)
    }
}

#[async_trait]
impl Call for Publishes {
    type Item = (Letter, Duration);
    type Reply = ();

    async fn call(&self, items: Vec<Self::Item>) -> Vec<Result<(), Fault>> {
        let result = match self.0.link().await {
            Ok(link) => self.0.checked(&link, call("send", self.publish(&link, &items)).await).await,
            // Whatever keeps us from connecting is no fault of these messages.
            Err(fault) => Err(Fault::unavailable(fault.message)),
        };
        vec![result; items.len()]
    }
}
