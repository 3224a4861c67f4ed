//! The default queue, for a single replica. A restart loses it, and the resync makes up for that.

use super::{Delivery, Message, Queue, RECEIVE_LIMIT, Receipt};
use crate::model::{Fault, secs};
use async_trait::async_trait;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

const CAPACITY: usize = 50_000;

#[derive(Clone, Default)]
pub struct Memory(Arc<Shared>);

/// By when each is due, then by serial number.
type Messages = BTreeMap<(Instant, u64), Message>;

#[derive(Default)]
struct Shared {
    messages: Mutex<(u64, Messages)>,
    changed: Notify,
}

impl Memory {
    fn push(&self, message: Message, delay: Duration) {
        let (serial, messages) = &mut *self.0.messages.lock();
        *serial += 1;
        messages.insert((Instant::now() + delay, *serial), message);
        self.0.changed.notify_one();
    }

    /// The messages that are due, and when the next one is.
    fn take(&self) -> (Vec<Message>, Option<Instant>) {
        let (messages, now) = (&mut self.0.messages.lock().1, Instant::now());
        let due = std::iter::from_fn(|| {
            messages.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
        });
        (due.take(RECEIVE_LIMIT).collect(), messages.keys().next().map(|(due, _)| *due))
    }
}

#[async_trait]
impl Queue for Memory {
    async fn send(&self, message: Message, delay: Duration) -> Result<(), Fault> {
        // Successors get headroom: workers cannot make room until theirs are accepted.
        let limit = if delay.is_zero() { CAPACITY } else { 2 * CAPACITY };
        if self.0.messages.lock().1.len() >= limit {
            return Err(Fault::unavailable("the in-memory queue is full"));
        }
        self.push(message, delay);
        Ok(())
    }

    async fn receive(&self, wait: Duration) -> Result<Vec<Delivery>, Fault> {
        let end = Instant::now() + wait.min(secs(1));
        loop {
            let (due, next) = self.take();
            if !due.is_empty() || Instant::now() >= end {
                let deliver = |message: Message| Delivery {
                    receipt: Box::new(Held(self.clone(), message.clone())),
                    message,
                    is_redelivery: false,
                    weight: None,
                };
                return Ok(due.into_iter().map(deliver).collect());
            }
            let _ = timeout_at(next.map_or(end, |next| next.min(end)), self.0.changed.notified()).await;
        }
    }

    async fn depth(&self) -> Result<u64, Fault> {
        Ok(self.0.messages.lock().1.range(..(Instant::now(), u64::MAX)).count() as u64)
    }
}

struct Held(Memory, Message);

#[async_trait]
impl Receipt for Held {
    async fn ack(&self) -> Result<(), Fault> {
        Ok(())
    }

    async fn release(&self) -> Result<(), Fault> {
        self.0.push(self.1.clone(), Duration::ZERO);
        Ok(())
    }
}
