//! How long a chain lasts, and what each of its messages hands to the next.
//!
//! A chain that a resync or a sweep starts ends at the next one, which replaces it. So an object has one chain
//! however long it is blocked, and has one again soon after every message is lost.

use crate::{
    model::{Claim, Hint, InstanceState, PodCount, Post, Record, Task, TimeExt, listed, mins, secs},
    policy::{
        assess::phase::Step,
        facts::{Facts, config::Policy},
        plan::pause::{Pause, Wait},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// A sweep's chain must outlast Karpenter's head start, however short the interval is.
const SHORTEST_SWEEP_CHAIN: Duration = secs(20);
/// How much longer an orphan is followed once we have terminated it.
const AWAIT_SHUTDOWN: Duration = mins(60);
const POST_WITHIN: Duration = mins(6 * 60);

/// How long a message is of use where no resync would replace it.
fn shelf_life(hint: &Hint) -> Duration {
    match hint {
        Hint::Maintenance { .. } => mins(14 * 24 * 60),
        Hint::Rebalance { .. } | Hint::Follow { .. } => mins(60),
        Hint::Claim { .. }
        | Hint::Node { .. }
        | Hint::StateChange { .. }
        | Hint::Warning { .. }
        | Hint::Orphan { .. } => mins(10),
    }
}

impl Task {
    pub fn of_event(hint: Hint, now: Timestamp) -> Self {
        let expires = now.plus(shelf_life(&hint));
        Self::until(hint, now, expires)
    }

    /// It leaves time for the instance to become old enough to be ended.
    pub fn of_vanished_claim(claim: &Claim, policy: &Policy, now: Timestamp) -> Self {
        let hint = Hint::Follow { record: Box::new(Record::of_claim(claim, policy.key(), now)) };
        let expires = now.plus(shelf_life(&hint)).plus(policy.orphan_min_age);
        Self::until(hint, now, expires)
    }

    pub fn of_resync(hint: Hint, now: Timestamp, next_resync: Timestamp) -> Self {
        Self { repeat: true, ..Self::until(hint, now, next_resync) }
    }

    pub fn of_sweep(hint: Hint, now: Timestamp, interval: Duration) -> Self {
        Self::of_resync(hint, now, now.plus(interval.max(SHORTEST_SWEEP_CHAIN)))
    }

    /// With no time beyond what a fleet could have written, so that every chain ends.
    pub fn capped(mut self, now: Timestamp, policy: &Policy) -> Self {
        self.since = self.since.min(now);
        let not_ahead = |time: Timestamp| time.min(now);
        self.memory.gone_since = self.memory.gone_since.map(not_ahead);
        self.memory.terminated_at = self.memory.terminated_at.map(not_ahead);
        self.memory.tainted_at = self.memory.tainted_at.map(not_ahead);
        self.memory.failing_since = self.memory.failing_since.map(not_ahead);
        self.memory.pods = self.memory.pods.map(|seen| PodCount { since: not_ahead(seen.since), ..seen });
        self.expires = self.expires.min(self.since.plus(shelf_life(&self.hint)).plus(longest_chain(policy)));
        self
    }
}

/// Whether a post that the webhook has not taken is still worth another try.
pub fn is_worth_posting(post: &Post, now: Timestamp) -> bool {
    now.duration_since(post.time).unsigned_abs() < POST_WITHIN
}

/// The most that the settings add to a chain's life.
fn longest_chain(policy: &Policy) -> Duration {
    policy.resync_interval.max(policy.sweep_interval).max(policy.orphan_min_age)
}

/// Whether a resync has already started another chain for the same object.
pub fn is_replaced(task: &Task, now: Timestamp) -> bool {
    matches!(task.hint, Hint::Claim { .. } | Hint::Node { .. }) && now > task.expires
}

/// Whether the work is lost if this chain runs out, since no resync or sweep would find it.
pub fn is_irreplaceable(hint: &Hint) -> bool {
    match hint {
        Hint::Warning { .. } | Hint::Maintenance { .. } | Hint::Rebalance { .. } => true,
        Hint::Claim { .. }
        | Hint::Node { .. }
        | Hint::StateChange { .. }
        | Hint::Follow { .. }
        | Hint::Orphan { .. } => false,
    }
}

/// The next task of the chain, with what this pass has learned.
pub fn successor(facts: &Facts, pause: &Pause, now: Timestamp) -> Task {
    let mut task = Task { repeat: true, ..facts.task.clone() };
    let memory = &mut task.memory;
    if let Some(block) = &pause.block {
        memory.blocked = Some(block.reason);
    }
    memory.terminated_at = facts.terminated_at();
    memory.tainted_at = facts.tainted_at();
    memory.failing_since = facts.has_failed().then(|| memory.failing_since.unwrap_or(now));
    if facts.claim().is_none() && facts.instance().is_some_and(|instance| instance.state != InstanceState::Terminated) {
        memory.outlived_claim = true;
    }
    if let Some(count) = facts.observed.pods.as_ref().map(Vec::len) {
        memory.pods = memory.pods.filter(|seen| seen.count == count).or(Some(PodCount { count, since: now }));
    }
    if facts.claim().is_none() {
        memory.node = facts.observed.node.as_ref().map(|node| node.meta.name.clone()).or(memory.node.take());
        memory.forced_pods = listed(memory.forced_pods.iter().chain(&facts.answers.forced_pods).cloned());
    }
    if pause.step == Step::Release || facts.is_terminated() {
        memory.gone_since = Some(memory.gone_since.map_or(now, |since| since.min(now)));
    }
    task
}

/// No message of the chain is due after this.
pub fn end_of(task: &Task, pause: &Pause) -> Timestamp {
    match task.hint {
        // The chain that replaced this one would start Karpenter's time to release over.
        _ if pause.step == Step::Release && pause.wait == Wait::Karpenter && pause.block.is_none() => Timestamp::MAX,
        // Its plan ends it, with a record.
        Hint::Follow { .. } => Timestamp::MAX,
        // No sweep lists an instance that is shutting down, and its record is still owed.
        Hint::Orphan { .. } | Hint::Node { .. } if task.memory.terminated_at.is_some() => {
            task.expires.plus(AWAIT_SHUTDOWN)
        }
        Hint::Orphan { .. }
        | Hint::Node { .. }
        | Hint::Claim { .. }
        | Hint::StateChange { .. }
        | Hint::Warning { .. }
        | Hint::Maintenance { .. }
        | Hint::Rebalance { .. } => task.expires,
    }
}
