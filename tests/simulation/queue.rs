//! A queue that loses, repeats, delays and reorders.

use super::{
    checks,
    line::{Line, Service},
    world::{World, chance, up_to},
};
use async_trait::async_trait;
use jiff::Timestamp;
use nodeclaim_reaper::{
    message::{self, Recipient},
    model::{Fault, Hint, Record, Uid, mins},
    queue::{Delivery, Message, Queue, RECEIVE_LIMIT, Receipt, VISIBILITY},
};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

pub struct Queued {
    pub message: Message,
    visible: Instant,
    delivered: bool,
    /// Kept only so that the loss is not blamed on a worker.
    pub lost: bool,
    /// The claim whose chain it is a link of, and that chain's expiry.
    pub chain: Option<(Uid, Timestamp)>,
    /// Not so for the chain of a maintenance plan, which ends with the deletion.
    pub must_continue: bool,
}

impl World {
    pub fn enqueue(&mut self, message: Message, delay: Duration) {
        let (recipient, parsed) = message::open(&message.body);
        self.note(format_args!("send in {delay:?} {parsed:?}"));
        self.require(parsed.kind() != "malformed", format_args!("we sent a message that we cannot read: {parsed:?}"));
        let has_crossed = matches!(&recipient, Recipient::Cluster(key) if key != self.policy.key().as_str());
        self.require(!has_crossed, format_args!("a message has crossed clusters: {parsed:?}"));
        let (mut chain, mut must_continue) = (None, false);
        if let message::Body::Task(task) = parsed
            && let Hint::Claim { name, uid } = task.hint
        {
            must_continue = self.claims.get(&name).is_some_and(|claim| claim.is_terminating());
            chain = Some((uid, task.expires));
        }
        for _ in 0..=usize::from(chance(self.faults.message_repeated)) {
            let visible =
                Instant::now() + delay + if chance(self.faults.message_late) { up_to(60) } else { Duration::ZERO };
            let (id, lost) = (self.next_serial(), chance(self.faults.message_lost));
            self.messages.insert(
                id,
                Queued {
                    message: message.clone(),
                    visible,
                    delivered: false,
                    lost,
                    chain: chain.clone(),
                    must_continue,
                },
            );
        }
        self.message_ready.notify_waiters();
    }

    fn hide(&mut self, id: u64, span: Duration) {
        self.messages.get_mut(&id).into_iter().for_each(|message| message.visible = Instant::now() + span);
        self.message_ready.notify_waiters();
    }
}

#[async_trait]
impl Queue for Line {
    async fn send(&self, message: Message, delay: Duration) -> Result<(), Fault> {
        self.carry_out(Service::Sending, |world| world.enqueue(message, delay)).await
    }

    /// A poll waits as long as it takes, which saves time, except that it ends when its replica stops.
    async fn receive(&self, _: Duration) -> Result<Vec<Delivery>, Fault> {
        let ready = self.world.lock().message_ready.clone();
        while !self.stop.drain.is_cancelled() {
            let next = self
                .world
                .lock()
                .messages
                .values()
                .filter(|message| !message.lost)
                .map(|message| message.visible)
                .min();
            match next {
                Some(next) if next <= Instant::now() => break,
                next => {
                    let wait = timeout_at(next.unwrap_or(Instant::now() + mins(60)), ready.notified());
                    self.stop.drain.run_until_cancelled(wait).await;
                }
            }
        }
        self.call(Service::Queue, |world| {
            let mut due: Vec<_> = world
                .messages
                .iter_mut()
                .filter(|(_, message)| !message.lost && message.visible <= Instant::now())
                .collect();
            fastrand::shuffle(&mut due);
            let deliver = |(id, message): (&u64, &mut Queued)| {
                message.visible = Instant::now() + VISIBILITY;
                Delivery {
                    message: message.message.clone(),
                    receipt: Box::new(Handle(self.clone(), *id)),
                    is_redelivery: std::mem::replace(&mut message.delivered, true),
                    weight: None,
                }
            };
            Ok(due.into_iter().take(RECEIVE_LIMIT).map(deliver).collect())
        })
        .await
    }

    async fn depth(&self) -> Result<u64, Fault> {
        self.call(Service::Queue, |world| Ok(world.messages.len() as u64)).await
    }
}

struct Handle(Line, u64);

#[async_trait]
impl Receipt for Handle {
    async fn ack(&self) -> Result<(), Fault> {
        self.0
            .carry_out(Service::Queue, |world| {
                world.messages.remove(&self.1).into_iter().for_each(|message| checks::acknowledged(world, &message))
            })
            .await
    }

    async fn release(&self) -> Result<(), Fault> {
        self.0.carry_out(Service::Queue, |world| world.hide(self.1, Duration::ZERO)).await
    }

    async fn extend(&self) -> Result<(), Fault> {
        self.0.carry_out(Service::Queue, |world| world.hide(self.1, VISIBILITY)).await
    }
}

pub struct Outcomes(pub Line);

#[async_trait]
impl Queue for Outcomes {
    async fn send(&self, message: Message, _: Duration) -> Result<(), Fault> {
        let record: Record = serde_json::from_slice(&message.body).unwrap();
        self.0.carry_out(Service::Sending, |world| world.recorded.extend(record.uid)).await
    }

    async fn receive(&self, _: Duration) -> Result<Vec<Delivery>, Fault> {
        Err(Fault::permanent("the fleet never reads its records"))
    }

    async fn depth(&self) -> Result<u64, Fault> {
        self.0.call(Service::Queue, |world| Ok(world.recorded.len() as u64)).await
    }
}
