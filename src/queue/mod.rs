//! Queues behind one trait. Delivery is at least once, in no promised order.

mod address;
mod amqp;
mod amqp_errors;
mod amqp_receive;
mod load;
mod memory;
mod sqs;
mod sqs_client;

pub use address::{Address, AmqpAddress, SqsAddress};
pub use amqp::{Amqp, Topology};
pub use memory::Memory;
pub use sqs::Sqs;

use crate::{
    model::{Class, Code, Fault, secs},
    runtime::Outage,
    telemetry::Health,
};
use async_trait::async_trait;
use std::{sync::OnceLock, time::Duration};

/// How long a received message stays hidden unless it is extended.
pub const VISIBILITY: Duration = secs(30);
/// The most that one `receive` returns.
pub const RECEIVE_LIMIT: usize = 10;

/// A body, and what we note beside it so that the body stays as it came.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub body: Vec<u8>,
    /// Why it is a dead letter.
    pub reason: Option<String>,
    /// How often it has been put back for a newer replica.
    pub put_backs: u32,
}

/// The names of the two fields beside the body, as SQS attributes and as AMQP headers. A stored format.
const REASON: &str = "reaper-reason";
const PUT_BACKS: &str = "reaper-put-backs";

impl From<Vec<u8>> for Message {
    fn from(body: Vec<u8>) -> Self {
        Self { body, ..Self::default() }
    }
}

pub struct Delivery {
    pub message: Message,
    pub receipt: Box<dyn Receipt>,
    /// Whether a broker has handed it out before, perhaps to someone who still holds it.
    pub is_redelivery: bool,
    /// To be dropped with the body. Too much of it holds further receives back.
    pub weight: Option<load::Weight>,
}

#[async_trait]
pub trait Receipt: Send + Sync {
    async fn ack(&self) -> Result<(), Fault>;
    /// Gives the message back for immediate redelivery.
    async fn release(&self) -> Result<(), Fault>;
    /// Keeps it hidden for another `VISIBILITY`.
    async fn extend(&self) -> Result<(), Fault> {
        Ok(())
    }
}

#[async_trait]
pub trait Queue: Send + Sync {
    /// Returns once the message is durable. It is delivered no sooner than `delay` from now.
    async fn send(&self, message: Message, delay: Duration) -> Result<(), Fault>;
    /// Waits up to `wait` for messages, and may come back empty sooner.
    async fn receive(&self, wait: Duration) -> Result<Vec<Delivery>, Fault>;
    /// Gives back what the broker has sent ahead of a `receive`, along with all that is unsettled.
    async fn give_back_prefetched(&self) {}
    /// Roughly how many messages are ready.
    async fn depth(&self) -> Result<u64, Fault>;
}

/// Sends until it works, or until the queue refuses this very message.
pub async fn send_patiently(
    queue: &dyn Queue,
    message: &Message,
    delay: Duration,
    health: &Health,
) -> Result<(), Fault> {
    let repeating = OnceLock::new();
    let may_pass = |fault: &Fault| {
        let may_pass = fault.class != Class::Permanent || fault.code == Code::NotFound;
        if may_pass {
            repeating.get_or_init(|| health.repeating_a_send(fault));
        }
        may_pass
    };
    Outage::default().wait_out(may_pass, || queue.send(message.clone(), delay)).await
}
