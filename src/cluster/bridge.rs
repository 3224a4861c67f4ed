//! Turns deletions in the cluster into messages, and resyncs.
//!
//! Every chain that it starts expires at the next resync, which replaces it. So a claim has one
//! chain however long it is blocked, and has one again soon after every message is lost.

use super::{Cache, Change};
use crate::{
    event,
    queue::{Queue, send_patiently},
    termination::{Claim, Hint, Node, Record, Task, TimeExt, maintenance_due, secs},
    worker::Engine,
};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use std::{collections::VecDeque, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc::Receiver,
    time::{Instant, sleep_until, timeout},
};
use tracing::{debug, error, info};

const PARALLEL_SENDS: usize = 160;
/// A follower remembers vanished claims for this long, which covers the time it takes to replace a dead leader.
const HANDOVER: Duration = secs(20);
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
    pub queue: Arc<dyn Queue>,
}

impl Publisher {
    /// Waits out an outage of the queue, but not beyond a task's expiry.
    pub async fn publish(&self, tasks: Vec<Task>) {
        let send = |task: Task| async move {
            let letter = event::encode(&task, &self.engine.policy.cluster).into();
            let patience = task.expires.after(self.engine.clock.now()).max(secs(5));
            if let Ok(Err(fault)) = timeout(patience, send_patiently(&*self.queue, &letter, Duration::ZERO)).await {
                error!(%fault, "the queue refused a message");
            }
        };
        stream::iter(tasks).for_each_concurrent(PARALLEL_SENDS, send).await;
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
        self.missed.extend(self.task_for(change, now, now).filter(|task| matches!(task.hint, Hint::Follow { .. })));
        while self.missed.len() > HANDOVER_BACKLOG
            || self.missed.front().is_some_and(|task| now.after(task.since) > HANDOVER)
        {
            self.missed.pop_front();
        }
    }

    /// Never returns. `after_crash` says that the last leader may have missed something.
    pub async fn lead(&mut self, after_crash: bool) {
        let engine = self.publisher.engine.clone();
        while let Ok(change) = self.changes.try_recv() {
            self.remember(&change);
        }
        let recent = if after_crash { HANDOVER } else { secs(3) };
        let mut tasks: Vec<_> =
            self.missed.drain(..).filter(|task| engine.clock.now().after(task.since) <= recent).collect();
        let mut first = true;
        loop {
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
            Change::Node(_, Some(node)) if node.meta.deleted.is_some() => {
                node_hint(&engine.cache, node, node.meta.is_held())
            }
            Change::Node(Some(node), None) if node.meta.deleted.is_none() => node_hint(&engine.cache, node, false),
            Change::Claim(..) | Change::Node(..) => None,
        };
        hint.map(|hint| Task::until(hint, now, expires))
    }
}

fn is_due(engine: &Engine, claim: &Claim, by: Timestamp) -> bool {
    claim.is_ec2 && maintenance_due(claim, &engine.policy).is_some_and(|due| due < by)
}

/// A Node gets a chain only where no claim's chain covers it.
fn node_hint(cache: &Cache, node: &Node, held: bool) -> Option<Hint> {
    let claims = cache.claims.keyed(node.instance()?.as_str());
    claims.first().map_or(held, |claim| claim.is_ec2 && !claim.is_terminating()).then(|| Hint::node(node))
}

fn resync(engine: &Engine, next: Timestamp) -> Vec<Hint> {
    let (claims, nodes) = (engine.cache.claims.all(), engine.cache.nodes.all());
    let claims = claims.iter().filter(|claim| claim.is_terminating() || is_due(engine, claim, next));
    let nodes = nodes.iter().filter(|node| node.meta.deleted.is_some());
    claims
        .map(|claim| Hint::claim(claim))
        .chain(nodes.filter_map(|node| node_hint(&engine.cache, node, node.meta.is_held())))
        .collect()
}
