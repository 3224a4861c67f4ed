//! One message, from its body to its acknowledgement.

use super::{Source, Worker, receive::LEAVE_TO_OTHERS};
use crate::{
    message::{self, Body},
    model::{Class, Fate, Fault, Hint, Task, printable, secs},
    queue::{Delivery, Message, RECEIVE_LIMIT, Receipt, VISIBILITY},
    runtime::Outage,
};
use futures::{StreamExt, TryStreamExt, stream};
use std::{convert::Infallible, time::Duration};
use tokio::time::{sleep, timeout};
use tracing::{debug, error, warn};

/// Half an hour in all, which is time for a rollout to finish.
const MAX_PUT_BACKS: u32 = 60;
const PUT_BACK_DELAY: Duration = secs(30);
const SETTLE_ATTEMPTS: usize = 3;

impl Worker {
    pub(super) async fn handle(&self, source: &Source, delivery: Delivery) {
        let Delivery { message, receipt, is_redelivery, weight } = delivery;
        let body = message::parse(&message.body, &self.cluster.policy.cluster);
        let kind = body.kind();
        let act = async {
            let tasks = match body {
                Body::Task(task) => vec![task.capped(self.cluster.clock.now(), self.longest_chain)],
                Body::News(hints) if self.cluster.cache.is_current() => self.ours(hints),
                // Until it is, we cannot tell whose instance this is about. The body is smaller than its hints.
                Body::News(hints) => {
                    drop(hints);
                    let Some(hints) = self.news_once_current(&message).await else { return Ok(Fate::Returned) };
                    self.ours(hints)
                }
                Body::Post(post) => return self.post(&post).await,
                Body::Lifecycle | Body::Other => return Ok(Fate::Ignored),
                Body::Newer(version) => return self.put_back(source, message, version).await,
                Body::Foreign(cluster) => {
                    let why =
                        format!("the message is from cluster {cluster}'s fleet. Each cluster needs its own queue");
                    return self.dead_letter(source, message.body, why).await;
                }
                Body::Malformed(why) => return self.dead_letter(source, message.body, why).await,
            };
            // A pass may take minutes, and has no use for the body.
            drop((message, weight));
            self.work_on(tasks, is_redelivery).await
        };
        let act_or_leave = async {
            match act.await {
                Ok(fate) => fate,
                Err(fault) => leave_for_redrive(&fault).await,
            }
        };
        let fate = tokio::select! {
            biased;
            fate = act_or_leave => fate,
            () = self.stop.abandon.cancelled() => Fate::Returned,
            never = self.keep_hidden(&*receipt) => match never {},
        };
        self.cluster.telemetry.metrics.messages.with_label_values(&[kind, fate.into()]).inc();
        if let Err(fault) = settle(&*receipt, fate).await {
            warn!(%fault, "cannot settle a message; it will be delivered again");
        }
    }

    async fn keep_hidden(&self, receipt: &dyn Receipt) -> Infallible {
        loop {
            sleep(VISIBILITY / 3).await;
            if !self.outbox.is_stuck()
                && let Err(fault) = receipt.extend().await
            {
                debug!(%fault, "cannot extend a message; it may be handled twice");
            }
        }
    }

    async fn news_once_current(&self, message: &Message) -> Option<Vec<Hint>> {
        let until_current = self.stop.drain.run_until_cancelled(self.cluster.cache.until_current());
        let Ok(Some(())) = timeout(LEAVE_TO_OTHERS, until_current).await else { return None };
        let Body::News(hints) = message::parse(&message.body, &self.cluster.policy.cluster) else { return None };
        Some(hints)
    }

    /// The queue gets the whole account's events.
    fn ours(&self, hints: Vec<Hint>) -> Vec<Task> {
        let is_ours = |task: &Task| {
            let facts = self.cluster.locate(task.clone());
            facts.claim().is_some() || facts.nodes().any(|node| node.is_terminating())
        };
        hints.into_iter().map(|hint| Task::of_event(hint, self.cluster.clock.now())).filter(is_ours).collect()
    }

    async fn work_on(&self, tasks: Vec<Task>, is_redelivery: bool) -> Result<Fate, Fault> {
        match <[Task; 1]>::try_from(tasks) {
            Ok([task]) => self.run(task, is_redelivery).await,
            Err(none) if none.is_empty() => Ok(Fate::NotOurs),
            Err(many) => {
                let sends = stream::iter(many).map(|task| async move { self.outbox.send(&task, Duration::ZERO).await });
                sends.buffer_unordered(RECEIVE_LIMIT).try_collect().await.map(|()| Fate::Done)
            }
        }
    }

    async fn put_back(&self, source: &Source, message: Message, version: u64) -> Result<Fate, Fault> {
        if message.put_backs >= MAX_PUT_BACKS {
            let why = format!("format version {version} needs a newer release, and none took it");
            return self.dead_letter(source, message.body, why).await;
        }
        let again = Message { put_backs: message.put_backs + 1, ..message };
        match self.outbox.pass_on(&*self.outbox.work, &again, PUT_BACK_DELAY).await {
            Err(fault) if fault.class == Class::Permanent => self.dead_letter(source, again.body, fault.message).await,
            sent => sent.map(|()| Fate::PutBack),
        }
    }

    async fn dead_letter(&self, source: &Source, body: Vec<u8>, reason: String) -> Result<Fate, Fault> {
        let Some(dead_letters) = &source.dead_letters else {
            error!(
                reason,
                body = printable(&String::from_utf8_lossy(&body)),
                "dropped a bad message, since there is no dead-letter queue"
            );
            return Ok(Fate::Dropped);
        };
        error!(reason, "dead-lettering a bad message");
        let message = Message { body, reason: Some(reason), put_backs: 0 };
        self.outbox.pass_on(&**dead_letters, &message, Duration::ZERO).await.map(|()| Fate::DeadLettered)
    }
}

async fn settle(receipt: &dyn Receipt, fate: Fate) -> Result<(), Fault> {
    let (mut outage, mut attempts) = (Outage::default(), 0);
    loop {
        attempts += 1;
        let result = if fate == Fate::Returned { receipt.release().await } else { receipt.ack().await };
        match result {
            Err(fault) if attempts < SETTLE_ATTEMPTS && fault.class == Class::Retryable => outage.pause(&fault).await,
            result => return result,
        }
    }
}

async fn leave_for_redrive(fault: &Fault) -> Fate {
    error!(%fault, "a queue refused what we sent, so the message stays for its own queue's redrive");
    sleep(VISIBILITY).await;
    Fate::Returned
}
