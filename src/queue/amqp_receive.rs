//! Takes messages from RabbitMQ, with few of them unread in memory and none of them lost.

use super::{
    Delivery, Message, PUT_BACKS, REASON, RECEIVE_LIMIT, Receipt,
    amqp::{call, confirmed},
    load::Load,
};
use crate::{
    model::{Fault, printable},
    telemetry::{Metrics, QueueCall},
};
use async_trait::async_trait;
use futures::{FutureExt, StreamExt};
use lapin::{
    Acker, BasicProperties, Channel, Connection, Consumer,
    options::{BasicNackOptions, BasicPublishOptions},
};
use std::sync::Arc;
use tokio::time::{Instant, timeout_at};

/// The broker sends this many unasked, whatever their size.
const PREFETCH: u16 = 32;

/// A consumer gets nothing more once `PREFETCH` of its messages are unsettled, and slow passes can hold that many.
/// It is then replaced. Its messages stay ours, since they belong to the channel.
pub struct Subscription {
    channel: Channel,
    consumer: Consumer,
    /// Shared with the receipt of each message of `consumer`.
    unsettled: Arc<()>,
    /// The one before, which may have had a few more sent to it.
    cancelled: Option<Consumer>,
    metrics: Arc<Metrics>,
}

impl Subscription {
    pub async fn start(connection: &Connection, queue: &str, metrics: Arc<Metrics>) -> Result<Self, Fault> {
        let channel = connection.create_channel().await?;
        channel.basic_qos(PREFETCH, Default::default()).await?;
        let consumer = consume(&channel, queue).await?;
        Ok(Self { channel, consumer, unsettled: Arc::default(), cancelled: None, metrics })
    }

    pub async fn next(&mut self, queue: &str, load: &Load, end: Instant) -> Result<Vec<Delivery>, Fault> {
        let metrics = &self.metrics;
        let deliver = |delivery: lapin::Result<lapin::message::Delivery>, unsettled| {
            let delivery = delivery?;
            let receipt =
                Box::new(Consumed { acker: delivery.acker.clone(), metrics: metrics.clone(), _unsettled: unsettled });
            let message = read_message(&delivery.properties, delivery.data);
            Ok(Delivery {
                weight: Some(load.add(message.body.len())),
                message,
                receipt,
                is_redelivery: delivery.redelivered,
            })
        };
        if Arc::strong_count(&self.unsettled) > PREFETCH.into() {
            let replace = async {
                self.channel.basic_cancel(self.consumer.tag(), Default::default()).await?;
                consume(&self.channel, queue).await
            };
            let consumer = call(metrics, QueueCall::Receive, replace).await?;
            self.cancelled = Some(std::mem::replace(&mut self.consumer, consumer));
            self.unsettled = Arc::default();
        }
        if let Some(cancelled) = &mut self.cancelled {
            let left: Vec<_> = ready(cancelled).take(RECEIVE_LIMIT).collect();
            if !left.is_empty() {
                return left.into_iter().map(|delivery| deliver(delivery, Arc::default())).collect();
            }
            self.cancelled = None;
        }
        let Ok(first) = timeout_at(end, self.consumer.next()).await else { return Ok(vec![]) };
        let first = first.ok_or_else(|| Fault::unavailable("RabbitMQ cancelled the consumer"))?;
        let deliveries = std::iter::once(first).chain(ready(&mut self.consumer)).take(RECEIVE_LIMIT);
        deliveries.map(|delivery| deliver(delivery, self.unsettled.clone())).collect()
    }
}

async fn consume(channel: &Channel, queue: &str) -> Result<Consumer, Fault> {
    Ok(channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await?)
}

fn ready(consumer: &mut Consumer) -> impl Iterator<Item = lapin::Result<lapin::message::Delivery>> {
    std::iter::from_fn(|| consumer.next().now_or_never().flatten())
}

fn read_message(properties: &BasicProperties, body: Vec<u8>) -> Message {
    let header = |name: &str| properties.headers().as_ref()?.inner().get(name);
    let text = |name| Some(printable(&String::from_utf8_lossy(header(name)?.as_long_string()?.as_bytes())));
    Message { reason: text(REASON), put_backs: text(PUT_BACKS).and_then(|count| count.parse().ok()).unwrap_or(0), body }
}

/// lapin answers `false` for a delivery of a connection that has since been lost.
fn settled(done: bool) -> Result<(), Fault> {
    if done {
        Ok(())
    } else {
        Err(Fault::permanent("the connection was lost, so RabbitMQ will deliver the message again"))
    }
}

async fn ack(acker: &Acker, metrics: &Metrics) -> Result<(), Fault> {
    call(metrics, QueueCall::Ack, async { settled(acker.ack(Default::default()).await?) }).await
}

struct Consumed {
    acker: Acker,
    metrics: Arc<Metrics>,
    _unsettled: Arc<()>,
}

#[async_trait]
impl Receipt for Consumed {
    async fn ack(&self) -> Result<(), Fault> {
        ack(&self.acker, &self.metrics).await
    }

    async fn release(&self) -> Result<(), Fault> {
        let requeue = BasicNackOptions { requeue: true, multiple: false };
        call(&self.metrics, QueueCall::Visibility, async { settled(self.acker.nack(requeue).await?) }).await
    }
}

/// Takes one message from a store. RabbitMQ 3 reads a store's delivery limit of -1 as 0, and drops whatever is
/// requeued. So nothing is prefetched, and a message is given back as a copy at the tail.
pub async fn fetch(channel: &Channel, queue: &str, metrics: &Arc<Metrics>) -> Result<Vec<Delivery>, Fault> {
    let Some(fetched) = channel.basic_get(queue.into(), Default::default()).await? else { return Ok(vec![]) };
    let delivery = fetched.delivery;
    let message = read_message(&delivery.properties, delivery.data.clone());
    let is_redelivery = delivery.redelivered;
    let receipt =
        Box::new(Fetched { channel: channel.clone(), queue: queue.into(), delivery, metrics: metrics.clone() });
    Ok(vec![Delivery { message, receipt, is_redelivery, weight: None }])
}

struct Fetched {
    channel: Channel,
    queue: String,
    delivery: lapin::message::Delivery,
    metrics: Arc<Metrics>,
}

#[async_trait]
impl Receipt for Fetched {
    async fn ack(&self) -> Result<(), Fault> {
        ack(&self.delivery.acker, &self.metrics).await
    }

    async fn release(&self) -> Result<(), Fault> {
        let Self { channel, queue, delivery, .. } = self;
        let copy = async {
            let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
            let properties = delivery.properties.clone().with_delivery_mode(2);
            confirmed(
                channel
                    .basic_publish("".into(), queue.as_str().into(), mandatory, &delivery.data, properties)
                    .await?
                    .await?,
            )
        };
        call(&self.metrics, QueueCall::Visibility, copy).await?;
        self.ack().await
    }
}
