//! Turns deletions in the cluster into messages, and resyncs: at intervals it sends one for all that is unfinished.

use super::Publisher;
use crate::{
    cluster::{Cache, Change},
    fleet::cluster::Cluster,
    model::{Claim, Hint, Node, Task, TimeExt, secs},
    policy::{maintenance_due, round_of_held},
    telemetry::Dropped,
};
use jiff::Timestamp;
use std::{collections::VecDeque, time::Duration};
use tokio::{
    sync::mpsc::Receiver,
    time::{Instant, sleep_until},
};
use tracing::{debug, info};

/// A follower remembers what has vanished for this long, which covers replacing a leader that is dead or in trouble.
const HANDOVER: Duration = secs(40);
const HANDOVER_BACKLOG: usize = 2000;

pub struct Bridge {
    publisher: Publisher,
    resync_interval: Duration,
    changes: Receiver<Change>,
    missed: VecDeque<Task>,
}

impl Bridge {
    pub fn new(publisher: Publisher) -> Self {
        let resync_interval = publisher.cluster.policy.resync_interval;
        Self { changes: publisher.cluster.cache.subscribe(), publisher, resync_interval, missed: VecDeque::new() }
    }

    /// What a replica does while another leads. Never returns.
    pub async fn stand_by(&mut self) {
        while let Some(change) = self.changes.recv().await {
            self.remember(&change);
        }
    }

    fn remember(&mut self, change: &Change) {
        let now = self.publisher.cluster.clock.now();
        // No resync finds an object that has gone.
        if let Change::Claim(_, None) | Change::Node(_, None) = change {
            self.missed.extend(self.task_for(change, now, now.plus(self.resync_interval)));
        }
        while self.missed.front().is_some_and(|task| now.after(task.since) > HANDOVER) {
            self.missed.pop_front();
        }
        if self.missed.len() > HANDOVER_BACKLOG {
            self.missed.pop_front();
            self.publisher.cluster.telemetry.metrics.count_dropped(Dropped::Handover, 1);
        }
    }

    /// Never returns. `gap` is how far back the last leader may have missed something.
    pub async fn lead(&mut self, gap: Duration) {
        let cluster = self.publisher.cluster.clone();
        while let Ok(change) = self.changes.try_recv() {
            self.remember(&change);
        }
        let recent = gap.min(HANDOVER);
        let mut tasks: Vec<_> =
            self.missed.drain(..).filter(|task| cluster.clock.now().after(task.since) <= recent).collect();
        let mut first = true;
        loop {
            cluster.cache.take_overflow();
            let (now, next) = (cluster.clock.now(), Instant::now() + self.resync_interval);
            let expires = now.plus(self.resync_interval);
            let (hints, mut held) = resync(&cluster, expires);
            let found = hints.len() + held.len();
            if std::mem::take(&mut first) {
                info!(found, "resynced");
            } else {
                debug!(found, "resynced");
            }
            tasks.extend(hints.into_iter().map(|hint| Task::of_resync(hint, now, expires)));
            let mut changes = vec![];
            loop {
                while let Some((_, hint)) = held.pop_front_if(|(at, _)| *at <= Instant::now()) {
                    tasks.push(Task::of_resync(hint, now, expires));
                }
                // The lead may end in the middle of a send, and come back to this replica.
                self.missed = tasks.iter().filter(|task| !task.repeat).cloned().collect();
                self.publisher.publish(std::mem::take(&mut tasks)).await;
                self.missed.clear();
                if self.changes.is_empty() && cluster.cache.take_overflow() {
                    break;
                }
                tokio::select! {
                    biased;
                    () = sleep_until(next), if held.is_empty() => break,
                    () = cluster.karpenter.takeover.notified() => break,
                    1.. = self.changes.recv_many(&mut changes, 1000) => {}
                    // Last, since it is always due while sends are slow.
                    () = sleep_until(held.front().map_or(next, |(at, _)| *at)) => {}
                }
                tasks.extend(
                    changes.drain(..).filter_map(|change| self.task_for(&change, cluster.clock.now(), expires)),
                );
            }
            // A cluster that is away must not get message after message that nobody can act on.
            cluster.cache.until_current().await;
        }
    }

    fn task_for(&self, change: &Change, now: Timestamp, expires: Timestamp) -> Option<Task> {
        let cluster = &self.publisher.cluster;
        let hint = match change {
            Change::Claim(Some(last), None) if last.is_terminating() && !cluster.cache.is_recorded(&last.meta.uid) => {
                return Some(Task::of_vanished_claim(last, &cluster.policy, now));
            }
            Change::Claim(old, Some(new)) if new.is_terminating() => {
                // A waiting chain may sleep past a deadline that someone has just brought forward.
                let has_chain =
                    old.as_deref().is_some_and(|old| old.is_terminating() && !has_sooner_deadline(new, old));
                (!has_chain).then(|| Hint::claim(new))
            }
            Change::Claim(_, Some(new)) => is_due(cluster, new, expires).then(|| Hint::claim(new)),
            Change::Node(_, Some(node)) if node.meta.deleted.is_some() => node_hint(&cluster.cache, node),
            Change::Node(Some(node), None) if node.meta.deleted.is_none() => {
                has_live_claim(&cluster.cache, node)?.then(|| Hint::node(node))
            }
            Change::Claim(..) | Change::Node(..) => None,
        };
        hint.map(|hint| Task::until(hint, now, expires))
    }
}

fn has_sooner_deadline(new: &Claim, old: &Claim) -> bool {
    match (new.deadline(), old.deadline()) {
        (Some(new), Some(old)) => new < old,
        (Some(_), None) => true,
        (None, _) => false,
    }
}

fn is_due(cluster: &Cluster, claim: &Claim, by: Timestamp) -> bool {
    claim.is_ec2 && maintenance_due(claim, &cluster.policy).is_some_and(|due| due < by)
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
        Some(live) => live && (node.meta.deleted.is_some() || node.has_our_work()),
        None => node.is_terminating() || node.is_being_ended_by_us() || node.has_our_work(),
    };
    needs_one.then(|| Hint::node(node))
}

/// What to send at once, and when to send for each held claim. Those may be thousands, so they are spread out.
fn resync(cluster: &Cluster, next: Timestamp) -> (Vec<Hint>, VecDeque<(Instant, Hint)>) {
    let (mut claims, nodes) = (cluster.cache.claims.all(), cluster.cache.nodes.all());
    claims.retain(|claim| claim.is_terminating() || claim.is_rolling() || is_due(cluster, claim, next));
    // Those that are moving wait for their message, and so may one whose deadline is near.
    claims.sort_by_key(|claim| (claim.conditions.block_reason().is_some(), claim.deadline().unwrap_or(Timestamp::MAX)));
    let (held, others): (Vec<_>, Vec<_>) = claims.iter().partition(|claim| claim.is_held());
    let spacing = round_of_held(held.len(), cluster.policy.resync_interval).div_f64(held.len().max(1) as f64);
    let held = held.iter().zip(0..).map(|(claim, nth)| (Instant::now() + spacing * nth, Hint::claim(claim)));
    let nodes = nodes.iter().filter_map(|node| node_hint(&cluster.cache, node));
    (others.iter().map(|claim| Hint::claim(claim)).chain(nodes).collect(), held.collect())
}
