//! Turns deletions in the cluster into messages, and resyncs.
//!
//! Every chain that it starts expires at the next resync, which replaces it. So a claim has one
//! chain however long it is blocked, and has one again soon after every message is lost.

use super::{Cache, Change};
use crate::{
    event,
    queue::{Queue, send_patiently},
    telemetry::{METRICS, metrics::Dropped},
    termination::{Claim, Hint, Node, Record, Task, TimeExt, maintenance_due, secs},
    worker::Engine,
};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{collections::VecDeque, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc::Receiver,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{debug, error, info};

const PARALLEL_SENDS: usize = 160;
/// A send that takes this long counts as failing, and goes on counting for a while after it has ended.
const SLOW_SEND: Duration = secs(5);
const FAILING_FOR: Duration = secs(15);
/// A follower remembers what has vanished for this long, which covers replacing a leader that is dead or in trouble.
const HANDOVER: Duration = secs(40);
const HANDOVER_BACKLOG: usize = 2000;

pub struct Bridge {
    publisher: Publisher,
    resync_interval: Duration,
    changes: Receiver<Change>,
    missed: VecDeque<Task>,
}

#[derive(Clone)]
pub struct Publisher {
    pub engine: Arc<Engine>,
    queue: Arc<dyn Queue>,
    failed_at: Arc<Mutex<Option<Instant>>>,
}

/// Counts the tasks that are left when a publish ends, however it ends.
struct Unsent(usize);

impl Drop for Unsent {
    fn drop(&mut self) {
        METRICS.count_dropped(Dropped::Unsent, self.0);
    }
}

impl Publisher {
    pub fn new(engine: Arc<Engine>, queue: Arc<dyn Queue>) -> Self {
        Self { engine, queue, failed_at: Arc::default() }
    }

    pub fn is_failing(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < FAILING_FOR)
    }

    pub async fn publish(&self, tasks: Vec<Task>) {
        let mut unsent = Unsent(tasks.len());
        let mut sends = stream::iter(tasks).map(|task| self.send(task)).buffer_unordered(PARALLEL_SENDS);
        while let Some(sent) = sends.next().await {
            unsent.0 -= usize::from(sent);
        }
    }

    /// Waits out an outage of the queue, but not beyond the task's expiry.
    async fn send(&self, task: Task) -> bool {
        let letter = event::encode(&task, &self.engine.policy.cluster).into();
        let patience = task.expires.after(self.engine.clock.now()).max(SLOW_SEND);
        let note_failure = || *self.failed_at.lock() = Some(Instant::now());
        let while_slow = async {
            loop {
                sleep(SLOW_SEND).await;
                note_failure();
            }
        };
        let result = tokio::select! {
            biased;
            result = timeout(patience, send_patiently(&*self.queue, &letter, Duration::ZERO)) => result,
            never = while_slow => never,
        };
        match result {
            Ok(Ok(())) => return true,
            Ok(Err(fault)) => error!(%fault, "the queue refused a message"),
            Err(_) => {}
        }
        note_failure();
        false
    }
}

impl Bridge {
    pub fn new(publisher: Publisher, resync_interval: Duration) -> Self {
        Self { changes: publisher.engine.cache.subscribe(), publisher, resync_interval, missed: VecDeque::new() }
    }

    /// What a replica does while another leads. Never returns.
    pub async fn stand_by(&mut self) {
        while let Some(change) = self.changes.recv().await {
            self.remember(&change);
        }
    }

    fn remember(&mut self, change: &Change) {
        let now = self.publisher.engine.clock.now();
        // No resync finds an object that has gone.
        if let Change::Claim(_, None) | Change::Node(_, None) = change {
            self.missed.extend(self.task_for(change, now, now.plus(self.resync_interval)));
        }
        while self.missed.front().is_some_and(|task| now.after(task.since) > HANDOVER) {
            self.missed.pop_front();
        }
        if self.missed.len() > HANDOVER_BACKLOG {
            self.missed.pop_front();
            METRICS.count_dropped(Dropped::Handover, 1);
        }
    }

    /// Never returns. `gap` is how far back the last leader may have missed something.
    pub async fn lead(&mut self, gap: Duration) {
        let engine = self.publisher.engine.clone();
        while let Ok(change) = self.changes.try_recv() {
            self.remember(&change);
        }
        let recent = gap.min(HANDOVER);
        let mut tasks: Vec<_> =
            self.missed.drain(..).filter(|task| engine.clock.now().after(task.since) <= recent).collect();
        let mut first = true;
        loop {
            engine.cache.take_overflow();
            let (now, next) = (engine.clock.now(), Instant::now() + self.resync_interval);
            let expires = now.plus(self.resync_interval);
            let hints = resync(&engine, expires);
            if std::mem::take(&mut first) {
                info!(found = hints.len(), "resynced");
            } else {
                debug!(found = hints.len(), "resynced");
            }
            tasks.extend(hints.into_iter().map(|hint| Task { repeat: true, ..Task::until(hint, now, expires) }));
            let mut changes = vec![];
            loop {
                self.publisher.publish(std::mem::take(&mut tasks)).await;
                if self.changes.is_empty() && engine.cache.take_overflow() {
                    break;
                }
                tokio::select! {
                    biased;
                    () = sleep_until(next) => break,
                    () = engine.takeover.notified() => break,
                    1.. = self.changes.recv_many(&mut changes, 1000) => {}
                }
                tasks
                    .extend(changes.drain(..).filter_map(|change| self.task_for(&change, engine.clock.now(), expires)));
            }
        }
    }

    fn task_for(&self, change: &Change, now: Timestamp, expires: Timestamp) -> Option<Task> {
        let engine = &self.publisher.engine;
        let hint = match change {
            Change::Claim(Some(last), None) if last.is_terminating() && !engine.cache.is_recorded(&last.meta.uid) => {
                let record = Box::new(Record::of_claim(last, &engine.policy.cluster));
                let task = Task::of_news(Hint::Follow { record }, now);
                return Some(Task { expires: task.expires.plus(engine.policy.orphan_min_age), ..task });
            }
            Change::Claim(old, Some(new)) if new.is_terminating() => {
                // A waiting chain may sleep past a deadline that someone has just brought forward.
                let sooner = |old: &Claim| new.deadline().is_some_and(|new| old.deadline().is_none_or(|old| new < old));
                old.as_deref().is_none_or(|old| !old.is_terminating() || sooner(old)).then(|| Hint::claim(new))
            }
            Change::Claim(_, Some(new)) => is_due(engine, new, expires).then(|| Hint::claim(new)),
            Change::Node(_, Some(node)) if node.meta.deleted.is_some() => node_hint(&engine.cache, node),
            Change::Node(Some(node), None) if node.meta.deleted.is_none() => {
                has_live_claim(&engine.cache, node)?.then(|| Hint::node(node))
            }
            Change::Claim(..) | Change::Node(..) => None,
        };
        hint.map(|hint| Task::until(hint, now, expires))
    }
}

fn is_due(engine: &Engine, claim: &Claim, by: Timestamp) -> bool {
    claim.is_ec2 && maintenance_due(claim, &engine.policy).is_some_and(|due| due < by)
}

/// `None` where the Node has no claim at all.
fn has_live_claim(cache: &Cache, node: &Node) -> Option<bool> {
    let claims = cache.claims.keyed(node.instance()?.as_str());
    claims.first().map(|claim| claim.is_ec2 && !claim.is_terminating())
}

/// A Node gets a chain only where no claim's chain covers it.
fn node_hint(cache: &Cache, node: &Node) -> Option<Hint> {
    node.instance()?;
    let needs_one = match has_live_claim(cache, node) {
        Some(live) => live && node.meta.deleted.is_some(),
        None => node.is_terminating() || node.is_being_ended_by_us(),
    };
    needs_one.then(|| Hint::node(node))
}

fn resync(engine: &Engine, next: Timestamp) -> Vec<Hint> {
    let (claims, nodes) = (engine.cache.claims.all(), engine.cache.nodes.all());
    let claims = claims.iter().filter(|claim| claim.is_terminating() || is_due(engine, claim, next));
    let nodes = nodes.iter().filter(|node| node.meta.deleted.is_some() || node.is_being_ended_by_us());
    claims.map(|claim| Hint::claim(claim)).chain(nodes.filter_map(|node| node_hint(&engine.cache, node))).collect()
}
