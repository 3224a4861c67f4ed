//! Polls a queue, as fast as the replica has room and is able to work.

use super::{Consumer, Source};
use crate::{
    fleet::outbox::LARGE,
    model::{Fault, secs},
    queue::{Delivery, RECEIVE_LIMIT},
    runtime::Outage,
};
use futures::{StreamExt, stream::FuturesUnordered};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};

/// Short enough that a shutdown can wait for it. SQS would hand messages to an abandoned poll.
const LONG_POLL: Duration = secs(10);
/// With ten messages a poll and 20 ms to SQS and back, this allows up to 8,000 a second.
const MAX_POLLS: usize = 16;

impl Consumer {
    /// Returns once it has been stopped and has settled every message that it took.
    pub async fn consume(self: Arc<Self>, source: Source) {
        let room = Arc::new(Semaphore::new(self.room()));
        let source = Arc::new(source);
        let health = &self.telemetry.health;
        let (mut polls, mut handlers) = (FuturesUnordered::new(), JoinSet::new());
        let (mut wanted, mut outage) = (1, Outage::default());
        loop {
            while polls.len() < wanted && !self.stop.drain.is_cancelled() {
                // A short first poll lets readiness follow soon after the queue is back.
                let wait = if source.dependency.is_none_or(|dependency| health.is_up(dependency)) {
                    LONG_POLL
                } else {
                    Duration::ZERO
                };
                polls.push(self.poll(&source, room.clone(), wait));
            }
            let Some(polled) = polls.next().await else { break };
            let Some((mut permits, result)) = polled else { continue };
            if let Some(dependency) = source.dependency {
                health.report(dependency, result.as_ref().err());
            }
            match result {
                Ok(deliveries) => {
                    outage.end();
                    let bytes: usize = deliveries.iter().map(|delivery| delivery.message.body.len()).sum();
                    wanted = match deliveries.len() {
                        _ if bytes > LARGE => 1,
                        RECEIVE_LIMIT => (wanted + 1).min(MAX_POLLS),
                        _ => (wanted - 1).max(1),
                    };
                    for delivery in deliveries {
                        let (consumer, source, permit) = (self.clone(), source.clone(), permits.split(1));
                        let room_left = room.available_permits();
                        handlers.spawn(async move {
                            Box::pin(consumer.handle(&source, delivery, room_left)).await;
                            drop(permit);
                        });
                    }
                }
                Err(fault) if polls.is_empty() => {
                    wanted = 1;
                    self.stop.drain.run_until_cancelled(outage.pause(&fault)).await;
                }
                Err(_) => wanted = 1,
            }
            while handlers.try_join_next().is_some() {}
        }
        while handlers.join_next().await.is_some() {}
    }

    async fn poll(
        &self,
        source: &Source,
        room: Arc<Semaphore>,
        wait: Duration,
    ) -> Option<(OwnedSemaphorePermit, Result<Vec<Delivery>, Fault>)> {
        let ready = async {
            // The others get what the broker has sent ahead to a replica that stays unable.
            if !self.can_work() && timeout(LONG_POLL, self.until_able()).await.is_err() {
                source.queue.give_back_prefetched().await;
                self.until_able().await;
            }
            room.acquire_many_owned(RECEIVE_LIMIT as u32).await.ok()
        };
        let permits = self.stop.drain.run_until_cancelled(ready).await??;
        Some((permits, self.stop.abandon.run_until_cancelled(source.queue.receive(wait)).await?))
    }

    /// Without a current cache we cannot tell whose instance an event is about.
    fn can_work(&self) -> bool {
        self.members.iter().any(|member| member.served_by().is_some()) && !self.outbox.is_stuck()
    }

    async fn until_able(&self) {
        while !self.can_work() {
            sleep(if self.outbox.is_stuck() { secs(1) } else { Duration::from_millis(100) }).await;
        }
    }
}
