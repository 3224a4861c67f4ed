//! RabbitMQ, on quorum queues.
//!
//! A delayed message waits in a queue whose TTL is that delay, and is dead-lettered into the work
//! queue. Messages expire only at the head of a queue, so each delay has a queue of its own.

use super::{
    Delivery, Message, PUT_BACKS, Queue, REASON,
    amqp_receive::{Subscription, fetch},
    load::Load,
};
use crate::{
    model::{Fault, secs},
    policy::{RUNGS, rung_above, whole_seconds},
    runtime::batch::{Batcher, Call, Caller, Shape, reply_each},
    telemetry::{Metrics, QueueCall},
};
use async_trait::async_trait;
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties,
    options::{BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
    uri::AMQPUri,
};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

const TIMEOUT: Duration = secs(10);
/// The broker's default of a minute would leave a hung connection unnoticed for two.
const HEARTBEAT_SECONDS: u16 = 5;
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
    load: Load,
    metrics: Arc<Metrics>,
    link: Mutex<Option<Arc<Link>>>,
}

struct Link {
    connection: Connection,
    publisher: Channel,
    consumer: Mutex<Option<Subscription>>,
}

pub(super) async fn call<T>(
    metrics: &Metrics,
    operation: QueueCall,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let result =
        timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err(Fault::unavailable("RabbitMQ did not answer in time")));
    metrics.count_queue_call(operation, &result);
    result
}

impl Amqp {
    pub async fn open(uri: &AMQPUri, queue: &str, topology: Topology, metrics: &Arc<Metrics>) -> Result<Self, Fault> {
        let mut uri = uri.clone();
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        uri.query.connection_timeout.get_or_insert(TIMEOUT.as_millis() as u64);
        let line = || Broker {
            uri: uri.clone(),
            queue: queue.into(),
            topology,
            load: Load::default(),
            metrics: metrics.clone(),
            link: Mutex::new(None),
        };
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
        Ok(slot.insert(Arc::new(call(&self.metrics, QueueCall::Connect, self.connect()).await?)).clone())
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
        if self.topology == Topology::Store {
            return call(&self.metrics, QueueCall::Receive, fetch(&link.publisher, &self.queue, &self.metrics)).await;
        }
        // Polls take turns at the one consumer. Their waits must not add up, or they would hold up a shutdown.
        let end = Instant::now() + wait.min(secs(1));
        let mut slot = link.consumer.lock().await;
        if !self.load.has_room(end.saturating_duration_since(Instant::now())).await {
            return Ok(vec![]);
        }
        let subscription = match &mut *slot {
            Some(subscription) => subscription,
            None => {
                let start = Subscription::start(&link.connection, &self.queue, self.metrics.clone());
                slot.insert(call(&self.metrics, QueueCall::Receive, start).await?)
            }
        };
        let result = subscription.next(&self.queue, &self.load, end).await;
        if !result.as_ref().is_ok_and(Vec::is_empty) {
            self.metrics.count_queue_call(QueueCall::Receive, &result);
        }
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

pub(super) fn confirmed(confirmation: Confirmation) -> Result<(), Fault> {
    match confirmation {
        Confirmation::Ack(None) => Ok(()),
        // An unroutable message is confirmed too.
        Confirmation::Ack(Some(_)) => Err(Fault::unavailable("RabbitMQ had no queue for a message")),
        Confirmation::Nack(_) | Confirmation::NotRequested => {
            Err(Fault::unavailable("RabbitMQ did not accept a message"))
        }
    }
}

#[async_trait]
impl Queue for Amqp {
    async fn send(&self, message: Message, delay: Duration) -> Result<(), Fault> {
        self.publishes.submit((message, delay)).await
    }

    async fn receive(&self, wait: Duration) -> Result<Vec<Delivery>, Fault> {
        let link = self.consuming.link().await?;
        self.consuming.checked(&link, self.consuming.next(&link, wait).await).await
    }

    async fn give_back_prefetched(&self) {
        self.consuming.link.lock().await.take().into_iter().for_each(close);
    }

    async fn depth(&self) -> Result<u64, Fault> {
        let link = self.broker.link().await?;
        let name = self.broker.queue.as_str().into();
        let count = async {
            Ok(link.publisher.queue_declare(name, QueueDeclareOptions::default().passive(), Default::default()).await?)
        };
        let declared = call(&self.broker.metrics, QueueCall::Depth, count).await;
        Ok(self.broker.checked(&link, declared).await?.message_count().into())
    }
}

struct Publishes(Arc<Broker>);

impl Publishes {
    async fn publish(&self, link: &Link, items: &[(Message, Duration)]) -> Result<(), Fault> {
        let publishes = items.iter().map(|(message, delay)| async {
            let put_backs = (message.put_backs > 0).then(|| message.put_backs.to_string());
            let fields = [(REASON, message.reason.clone()), (PUT_BACKS, put_backs)];
            let headers = table(
                fields.into_iter().filter_map(|(name, value)| Some((name, AMQPValue::LongString(value?.into())))),
            );
            let persistent = BasicProperties::default().with_delivery_mode(2).with_headers(headers);
            let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
            let route = self.0.route(*delay).into();
            confirmed(
                link.publisher.basic_publish("".into(), route, mandatory, &message.body, persistent).await?.await?,
            )
        });
        futures::future::try_join_all(publishes).await.map(drop)
    }
}

#[async_trait]
impl Call for Publishes {
    type Item = (Message, Duration);
    type Reply = ();

    async fn call(&self, items: Vec<Self::Item>, callers: Vec<Caller<()>>) {
        let result = match self.0.link().await {
            Ok(link) => {
                let published = call(&self.0.metrics, QueueCall::Send, self.publish(&link, &items)).await;
                self.0.checked(&link, published).await
            }
            // Whatever keeps us from connecting is no fault of these messages.
            Err(fault) => Err(Fault::unavailable(fault.message)),
        };
        reply_each(callers, std::iter::repeat(result));
    }
}
