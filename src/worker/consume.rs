//! Takes messages off a queue, and acknowledges each only after its effect, successor or dead letter is durable.

use super::{
    Engine, Fate,
    lanes::{Lanes, Refusal},
    successor,
};
use crate::{
    event::{self, Message},
    queue::{Delivery, Letter, Queue, RECEIVE_LIMIT, VISIBILITY, schedule::Outage, send_patiently},
    telemetry::{Dependency, HEALTH, METRICS},
    termination::{Class, Facts, Fault, Hint, Outcome, Task, Wait, secs},
    text::printable,
};
use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use std::{sync::Arc, time::Duration};
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, debug, error, error_span, warn};

/// Short enough that a shutdown can wait for it. SQS would hand messages to an abandoned poll.
const LONG_POLL: Duration = secs(10);
/// With ten messages a poll and 20 ms to SQS and back, this allows up to 8,000 a second.
const MAX_POLLS: usize = 16;
/// Half an hour in all, which is time for a rollout to finish.
const MAX_PUT_BACKS: u32 = 60;
const PUT_BACK_DELAY: Duration = secs(30);

#[derive(Clone)]
pub struct Source {
    pub queue: Arc<dyn Queue>,
    pub dead_letters: Option<Arc<dyn Queue>>,
    pub dependency: Dependency,
}

/// The two stages of a shutdown.
#[derive(Clone, Default)]
pub struct Stop {
    /// Start nothing more.
    pub drain: CancellationToken,
    /// Give back what is still running.
    pub abandon: CancellationToken,
}

pub struct Worker {
    engine: Arc<Engine>,
    work: Arc<dyn Queue>,
    lanes: Lanes,
    room: usize,
    stop: Stop,
}

impl Worker {
    pub fn new(engine: Arc<Engine>, work: Arc<dyn Queue>, concurrency: usize, stop: Stop) -> Arc<Self> {
        Arc::new(Self { engine, work, lanes: Lanes::new(concurrency), room: Self::room(concurrency), stop })
    }

    /// How many messages of one queue a replica holds at most.
    pub fn room(concurrency: usize) -> usize {
        concurrency * 4 + 4 * RECEIVE_LIMIT
    }

    /// Returns once it has been stopped and has settled every message that it took.
    pub async fn consume(self: Arc<Self>, source: Source) {
        let room = Arc::new(Semaphore::new(self.room));
        let source = Arc::new(source);
        let (mut polls, mut handlers) = (FuturesUnordered::new(), JoinSet::new());
        let (mut wanted, mut outage) = (1, Outage::default());
        loop {
            while polls.len() < wanted && !self.stop.drain.is_cancelled() {
                // A short first poll lets readiness follow soon after the queue is back.
                let wait = if HEALTH.is_up(source.dependency) { LONG_POLL } else { Duration::ZERO };
                polls.push(self.poll(&source, room.clone(), wait));
            }
            let Some(polled) = polls.next().await else { break };
            let Some((mut permits, result)) = polled else { continue };
            HEALTH.report(source.dependency, result.as_ref().err());
            match result {
                Ok(deliveries) => {
                    outage.end();
                    wanted = if deliveries.len() == RECEIVE_LIMIT {
                        (wanted + 1).min(MAX_POLLS)
                    } else {
                        (wanted - 1).max(1)
                    };
                    for delivery in deliveries {
                        let (worker, source, permit) = (self.clone(), source.clone(), permits.split(1));
                        handlers.spawn(async move {
                            worker.handle(&source, delivery).await;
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
    ) -> Option<(tokio::sync::OwnedSemaphorePermit, Result<Vec<Delivery>, Fault>)> {
        let ready = async {
            // Until it is, we cannot tell whose instance an event is about.
            self.engine.cache.until_current().await;
            room.acquire_many_owned(RECEIVE_LIMIT as u32).await.ok()
        };
        let permits = self.stop.drain.run_until_cancelled(ready).await??;
        Some((permits, self.stop.abandon.run_until_cancelled(source.queue.receive(wait)).await?))
    }

    async fn handle(&self, source: &Source, Delivery { letter, receipt }: Delivery) {
        let message = event::parse(&letter.body, &self.engine.policy.cluster);
        let kind = message.kind();
        let keep_hidden = async {
            loop {
                sleep(VISIBILITY / 3).await;
                if let Err(fault) = receipt.extend().await {
                    debug!(%fault, "cannot extend a message; it may be handled twice");
                }
            }
        };
        let fate = tokio::select! {
            biased;
            fate = self.dispatch(source, letter, message) => fate,
            () = self.stop.abandon.cancelled() => Fate::Returned,
            never = keep_hidden => never,
        };
        METRICS.messages.with_label_values(&[kind, fate.into()]).inc();
        let mut outage = Outage::default();
        for attempts_left in (0..3).rev() {
            match if fate == Fate::Returned { receipt.release().await } else { receipt.ack().await } {
                Ok(()) => break,
                Err(fault) if attempts_left > 0 && fault.class == Class::Retryable => outage.pause(&fault).await,
                Err(fault) => return warn!(%fault, "cannot settle a message; it will be delivered again"),
            }
        }
    }

    async fn dispatch(&self, source: &Source, letter: Letter, message: Message) -> Fate {
        let now = self.engine.clock.now();
        let result = match message {
            Message::Task(task) => self.run(Task { since: task.since.min(now), ..*task }).await,
            Message::News(hints) => self.news(hints).await,
            Message::Lifecycle | Message::Other => Ok(Fate::Ignored),
            Message::Newer(_) if letter.put_backs < MAX_PUT_BACKS => {
                let again = Letter { put_backs: letter.put_backs + 1, ..letter.clone() };
                send_patiently(&*self.work, &again, PUT_BACK_DELAY).await.map(|()| Fate::PutBack)
            }
            Message::Newer(version) => {
                Err(Fault::permanent(format!("format version {version} needs a newer release, and none took it")))
            }
            Message::Foreign(cluster) => Err(Fault::permanent(format!(
                "the message is from cluster {cluster}'s fleet. Each cluster needs its own queue"
            ))),
            Message::Malformed(why) => Err(Fault::permanent(why)),
        };
        match result {
            Ok(fate) => fate,
            Err(fault) => bury(source, letter.body, fault.message).await,
        }
    }

    async fn news(&self, hints: Vec<Hint>) -> Result<Fate, Fault> {
        if self.stop.drain.run_until_cancelled(self.engine.cache.until_current()).await.is_none() {
            return Ok(Fate::Returned);
        }
        let is_ours = |task: &Task| {
            let facts = self.engine.locate(task.clone());
            facts.claim.is_some() || facts.node.is_some_and(|node| node.is_terminating())
        };
        let tasks = hints.into_iter().map(|hint| Task::of_news(hint, self.engine.clock.now()));
        match <[Task; 1]>::try_from(tasks.filter(is_ours).collect::<Vec<_>>()) {
            Ok([task]) => self.run(task).await,
            Err(none) if none.is_empty() => Ok(Fate::NotOurs),
            Err(many) => {
                try_join_all(many.iter().map(|task| self.send(task, Duration::ZERO))).await.map(|_| Fate::Done)
            }
        }
    }

    async fn send(&self, task: &Task, delay: Duration) -> Result<(), Fault> {
        send_patiently(&*self.work, &event::encode(task, &self.engine.policy.cluster).into(), delay).await
    }

    async fn redeliver(&self, task: &Task, delay: Duration, reason: &str) -> Result<(), Fault> {
        self.send(task, delay).await?;
        METRICS.redeliveries.with_label_values(&[reason]).inc();
        Ok(())
    }

    async fn run(&self, task: Task) -> Result<Fate, Fault> {
        let facts = self.engine.locate(task);
        let claim = match (&facts.claim, &facts.task.hint) {
            (Some(claim), _) => claim.meta.name.clone(),
            (None, Hint::Claim { name, .. }) => printable(name),
            (None, Hint::Follow { record }) => record.name.as_deref().map(printable).unwrap_or_default(),
            (None, _) => String::new(),
        };
        // At the level of errors, so that no log level drops these fields.
        let span = error_span!("pass", claim, instance = facts.instance_id().map_or("", |id| id.as_str()));
        Box::pin(self.run_in_turn(facts).instrument(span)).await
    }

    async fn run_in_turn(&self, facts: Facts) -> Result<Fate, Fault> {
        let turn = match self.stop.drain.run_until_cancelled(self.lanes.enter(&facts)).await {
            Some(Ok(turn)) => turn,
            Some(Err(Refusal::Merged)) => return Ok(Fate::Merged),
            Some(Err(Refusal::Deferred(delay))) => {
                let replaced = matches!(facts.task.hint, Hint::Claim { .. } | Hint::Node { .. })
                    && self.engine.clock.now() > facts.task.expires;
                if !replaced {
                    self.redeliver(&facts.task, delay, "Backlog").await?;
                }
                return Ok(Fate::Deferred);
            }
            None => return Ok(Fate::Returned),
        };
        let blocked_before = facts.task.memory.blocked;
        METRICS.in_flight.inc();
        let pass = Box::pin(self.engine.pass(self.engine.locate(facts.task))).await;
        METRICS.in_flight.dec();
        drop(turn);

        let step = pass.step;
        let (fate, reason) = match &pass.outcome {
            Outcome::Done | Outcome::Again => (Fate::Done, ""),
            Outcome::Ignored(why) => {
                debug!(why, "ignored");
                (Fate::Ignored, "")
            }
            Outcome::Retry { wait: Wait::Error, detail, .. } => {
                warn!(%step, detail, "retrying after an error");
                (Fate::Retry, Wait::Error.into())
            }
            Outcome::Retry { wait, detail, .. } => {
                debug!(%step, detail, "waiting");
                (Fate::Retry, wait.into())
            }
            Outcome::Blocked { block, .. } => {
                if blocked_before != Some(block.reason) {
                    warn!(%step, reason = %block.reason, detail = block.message, "blocked");
                }
                (Fate::Blocked, block.reason.into())
            }
        };
        let next = successor(&pass, self.engine.clock.now());
        drop(pass);
        if let Some((task, delay)) = next {
            self.redeliver(&task, delay, reason).await?;
        }
        Ok(fate)
    }
}

async fn bury(source: &Source, body: Vec<u8>, reason: String) -> Fate {
    let Some(dead_letters) = &source.dead_letters else {
        error!(
            reason,
            body = printable(&String::from_utf8_lossy(&body)),
            "dropped a bad message, since there is no dead-letter queue"
        );
        return Fate::Dropped;
    };
    error!(reason, "dead-lettering a bad message");
    match send_patiently(&**dead_letters, &Letter { body, reason: Some(reason), put_backs: 0 }, Duration::ZERO).await {
        Ok(()) => Fate::DeadLettered,
        Err(fault) => {
            error!(%fault, "the dead-letter queue refused the message, so it stays for the queue's own redrive");
            sleep(VISIBILITY).await;
            Fate::Returned
        }
    }
}
