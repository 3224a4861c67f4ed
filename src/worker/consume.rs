//! Takes messages off a queue, and acknowledges each only after its effect, successor or dead letter is durable.

use super::{
    Engine, Fate, Stop,
    lanes::{Lanes, Refusal},
    successor,
};
use crate::{
    event::{self, Message},
    queue::{Delivery, Letter, Queue, RECEIVE_LIMIT, VISIBILITY, schedule::Outage, send_patiently},
    slots::step_aside_when_slow,
    telemetry::{Dependency, HEALTH, METRICS, metrics::Dropped},
    termination::{Class, Facts, Fault, Hint, Outcome, Task, Wait, secs},
    text::printable,
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, FuturesUnordered},
};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{Instrument, debug, error, error_span, warn};

/// Short enough that a shutdown can wait for it. SQS would hand messages to an abandoned poll.
const LONG_POLL: Duration = secs(10);
/// With ten messages a poll and 20 ms to SQS and back, this allows up to 8,000 a second.
const MAX_POLLS: usize = 16;
/// Half an hour in all, which is time for a rollout to finish.
const MAX_PUT_BACKS: u32 = 60;
const PUT_BACK_DELAY: Duration = secs(30);
/// A replica whose send has taken this long leaves the queue to the others, since it could not continue a chain.
const STUCK_SEND: Duration = secs(5);
/// A replica that has been unable to work for this long gives back the events and the messages that it has not begun.
const LEAVE_TO_OTHERS: Duration = secs(10);
/// Ten real messages are far smaller than this. What is larger is received and sent on one call at a time.
const LARGE: usize = 128 * 1024;

#[derive(Clone)]
pub struct Source {
    pub queue: Arc<dyn Queue>,
    pub dead_letters: Option<Arc<dyn Queue>>,
    /// `None` for one that cannot fail.
    pub dependency: Option<Dependency>,
}

pub struct Worker {
    engine: Arc<Engine>,
    work: Arc<dyn Queue>,
    lanes: Lanes,
    /// How many messages of one queue it holds at most.
    room: usize,
    /// How long the settings let a chain last that a resync or a sweep starts.
    longest_chain: Duration,
    large_sends: Semaphore,
    /// Each send that is stuck holds a permit.
    stuck_sends: Semaphore,
    stop: Stop,
}

impl Worker {
    pub fn new(
        engine: Arc<Engine>,
        work: Arc<dyn Queue>,
        concurrency: usize,
        longest_chain: Duration,
        stop: Stop,
    ) -> Arc<Self> {
        let (lanes, room) = (Lanes::new(concurrency), concurrency * 4 + 4 * RECEIVE_LIMIT);
        Arc::new(Self {
            engine,
            work,
            lanes,
            room,
            longest_chain,
            large_sends: Semaphore::new(1),
            stuck_sends: Semaphore::new(Semaphore::MAX_PERMITS),
            stop,
        })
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
                let wait = if source.dependency.is_none_or(|dependency| HEALTH.is_up(dependency)) {
                    LONG_POLL
                } else {
                    Duration::ZERO
                };
                polls.push(self.poll(&source, room.clone(), wait));
            }
            let Some(polled) = polls.next().await else { break };
            let Some((mut permits, result)) = polled else { continue };
            if let Some(dependency) = source.dependency {
                HEALTH.report(dependency, result.as_ref().err());
            }
            match result {
                Ok(deliveries) => {
                    outage.end();
                    let bytes: usize = deliveries.iter().map(|delivery| delivery.letter.body.len()).sum();
                    wanted = match deliveries.len() {
                        _ if bytes > LARGE => 1,
                        RECEIVE_LIMIT => (wanted + 1).min(MAX_POLLS),
                        _ => (wanted - 1).max(1),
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
            if !self.can_work() && timeout(LEAVE_TO_OTHERS, self.until_able()).await.is_err() {
                source.queue.give_back_prefetched().await;
                self.until_able().await;
            }
            room.acquire_many_owned(RECEIVE_LIMIT as u32).await.ok()
        };
        let permits = self.stop.drain.run_until_cancelled(ready).await??;
        Some((permits, self.stop.abandon.run_until_cancelled(source.queue.receive(wait)).await?))
    }

    async fn handle(&self, source: &Source, Delivery { letter, receipt, is_redelivery, weight }: Delivery) {
        let message = event::parse(&letter.body, &self.engine.policy.cluster);
        let kind = message.kind();
        let act = async {
            let tasks = match message {
                Message::Task(task) => vec![task.capped(self.engine.clock.now(), self.longest_chain)],
                Message::News(hints) if self.engine.cache.is_current() => self.ours(hints),
                // Until it is, we cannot tell whose instance this is about. The body is smaller than its hints.
                Message::News(hints) => {
                    drop(hints);
                    let Some(hints) = self.news_once_current(&letter).await else { return Ok(Fate::Returned) };
                    self.ours(hints)
                }
                Message::Lifecycle | Message::Other => return Ok(Fate::Ignored),
                Message::Newer(version) => return self.put_back(source, letter, version).await,
                Message::Foreign(cluster) => {
                    let why =
                        format!("the message is from cluster {cluster}'s fleet. Each cluster needs its own queue");
                    return self.bury(source, letter.body, why).await;
                }
                Message::Malformed(why) => return self.bury(source, letter.body, why).await,
            };
            // A pass may take minutes, and has no use for the body.
            drop((letter, weight));
            self.work_on(tasks, is_redelivery).await
        };
        let dispatch = async {
            match act.await {
                Ok(fate) => fate,
                Err(fault) => leave_for_redrive(&fault).await,
            }
        };
        let keep_hidden = async {
            loop {
                sleep(VISIBILITY / 3).await;
                if !self.cannot_send()
                    && let Err(fault) = receipt.extend().await
                {
                    debug!(%fault, "cannot extend a message; it may be handled twice");
                }
            }
        };
        let fate = tokio::select! {
            biased;
            fate = dispatch => fate,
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

    async fn news_once_current(&self, letter: &Letter) -> Option<Vec<Hint>> {
        timeout(LEAVE_TO_OTHERS, self.stop.drain.run_until_cancelled(self.engine.cache.until_current()))
            .await
            .ok()??;
        if let Message::News(hints) = event::parse(&letter.body, &self.engine.policy.cluster) {
            Some(hints)
        } else {
            None
        }
    }

    fn ours(&self, hints: Vec<Hint>) -> Vec<Task> {
        let is_ours = |task: &Task| {
            let facts = self.engine.locate(task.clone());
            facts.claim.is_some() || facts.nodes().any(|node| node.is_terminating())
        };
        hints.into_iter().map(|hint| Task::of_news(hint, self.engine.clock.now())).filter(is_ours).collect()
    }

    async fn work_on(&self, tasks: Vec<Task>, is_redelivery: bool) -> Result<Fate, Fault> {
        match <[Task; 1]>::try_from(tasks) {
            Ok([task]) => self.run(task, is_redelivery).await,
            Err(none) if none.is_empty() => Ok(Fate::NotOurs),
            Err(many) => {
                let sends = stream::iter(many).map(|task| async move { self.send(&task, Duration::ZERO).await });
                sends.buffer_unordered(RECEIVE_LIMIT).try_collect().await.map(|()| Fate::Done)
            }
        }
    }

    async fn put_back(&self, source: &Source, letter: Letter, version: u64) -> Result<Fate, Fault> {
        if letter.put_backs >= MAX_PUT_BACKS {
            let why = format!("format version {version} needs a newer release, and none took it");
            return self.bury(source, letter.body, why).await;
        }
        let again = Letter { put_backs: letter.put_backs + 1, ..letter };
        match self.send_on(&*self.work, &again, PUT_BACK_DELAY).await {
            Err(fault) if fault.class == Class::Permanent => self.bury(source, again.body, fault.message).await,
            sent => sent.map(|()| Fate::PutBack),
        }
    }

    async fn bury(&self, source: &Source, body: Vec<u8>, reason: String) -> Result<Fate, Fault> {
        let Some(dead_letters) = &source.dead_letters else {
            error!(
                reason,
                body = printable(&String::from_utf8_lossy(&body)),
                "dropped a bad message, since there is no dead-letter queue"
            );
            return Ok(Fate::Dropped);
        };
        error!(reason, "dead-lettering a bad message");
        let letter = Letter { body, reason: Some(reason), put_backs: 0 };
        self.send_on(&**dead_letters, &letter, Duration::ZERO).await.map(|()| Fate::DeadLettered)
    }

    /// For a body from outside, which a send copies several times. It does not wait out an outage, since the bodies
    /// that it holds keep others from being received.
    async fn send_on(&self, queue: &dyn Queue, letter: &Letter, delay: Duration) -> Result<(), Fault> {
        let _turn = if letter.body.len() > LARGE { self.large_sends.acquire().await.ok() } else { None };
        queue.send(letter.clone(), delay).await
    }

    async fn send(&self, task: &Task, delay: Duration) -> Result<(), Fault> {
        let letter = event::encode(task, &self.engine.policy.cluster).into();
        step_aside_when_slow((), STUCK_SEND, &self.stuck_sends, send_patiently(&*self.work, &letter, delay)).await
    }

    /// Without a current cache we cannot tell whose instance an event is about.
    fn can_work(&self) -> bool {
        self.engine.cache.is_current() && !self.cannot_send()
    }

    async fn until_able(&self) {
        while !self.can_work() {
            self.engine.cache.until_current().await;
            if self.cannot_send() {
                sleep(secs(1)).await;
            }
        }
    }

    fn cannot_send(&self) -> bool {
        self.stuck_sends.available_permits() < Semaphore::MAX_PERMITS
    }

    async fn redeliver(&self, task: &Task, delay: Duration, reason: &str) -> Result<(), Fault> {
        self.send(task, delay).await?;
        METRICS.redeliveries.with_label_values(&[reason]).inc();
        Ok(())
    }

    async fn run(&self, task: Task, is_redelivery: bool) -> Result<Fate, Fault> {
        let facts = self.engine.locate(task);
        let claim = match (&facts.claim, &facts.task.hint) {
            (Some(claim), _) => claim.meta.name.clone(),
            (None, Hint::Claim { name, .. }) => printable(name),
            (None, Hint::Follow { record }) => record.name.as_deref().map(printable).unwrap_or_default(),
            (None, _) => String::new(),
        };
        // At the level of errors, so that no log level drops these fields.
        let span = error_span!("pass", claim, instance = facts.instance_id().map_or("", |id| id.as_str()));
        Box::pin(self.run_in_turn(facts, is_redelivery).instrument(span)).await
    }

    async fn run_in_turn(&self, facts: Facts, is_redelivery: bool) -> Result<Fate, Fault> {
        let turn = match self.stop.drain.run_until_cancelled(self.lanes.enter(&facts, is_redelivery)).await {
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
        let pass = turn.run(Box::pin(self.engine.pass(self.engine.locate(facts.task)))).await;
        METRICS.in_flight.dec();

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
        // A resync or a sweep replaces any other chain that runs out.
        let is_irreplaceable =
            matches!(pass.facts.task.hint, Hint::Warning { .. } | Hint::Maintenance { .. } | Hint::Rebalance { .. });
        if next.is_none() && matches!(fate, Fate::Retry | Fate::Blocked) && is_irreplaceable {
            warn!(
                kind = <&str>::from(&pass.facts.task.hint),
                reason, "gave up on an event that could not be acted on in time"
            );
            METRICS.count_dropped(Dropped::Expired, 1);
        }
        drop(pass);
        if let Some((task, delay)) = next {
            self.redeliver(&task, delay, reason).await?;
        }
        Ok(fate)
    }
}

async fn leave_for_redrive(fault: &Fault) -> Fate {
    error!(%fault, "a queue refused what we sent, so the message stays for its own queue's redrive");
    sleep(VISIBILITY).await;
    Fate::Returned
}
