//! When a claim is next looked at. Every pass that leaves work to do ends in one `Next`, and all of them are made here.
//!
//! | The pass stopped for | The next one comes |
//! |---|---|
//! | Pods or volumes that are leaving, a move, or a short fixed wait | When a watch or a timer says so. A message stands by |
//! | A budget or `do-not-disrupt` | When `holds` sees it let go, and otherwise with a message at the pace of `held` |
//! | Anything else | With a message, at the pause's `Pace` |
//!
//! A known time, such as a deadline, brings any of them forward. A service's retry-after puts any of them off.

use super::chain;
use crate::{
    model::{Claim, Hint, Task, TimeExt, secs},
    policy::{
        facts::context::Context,
        plan::{
            awaited::Awaited,
            pace::{Pace, rung_above, shortened_to, whole_seconds},
            pause::Pause,
        },
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// The least delay of a message that only stands by for a watch or a timer.
const STANDBY: Duration = secs(15);
/// Held claims are looked at no faster than this, all together.
const BETWEEN_HELD_CLAIMS: Duration = Duration::from_millis(200);
/// Someone is watching a command, and no event from EC2 will end its wait.
const LONGEST_FOR_A_COMMAND: Duration = secs(3);

impl Pace {
    /// Things that usually take seconds.
    pub const QUICK: Self = Self::new(secs(1), secs(15));
    /// Things that a person or another controller must change.
    pub const BLOCKED: Self = Self::new(secs(5), secs(30));
    /// Things whose end an event announces, or that someone else is seeing to.
    pub const SLOW: Self = Self::new(secs(5), secs(60));
    /// Things that end soon and unannounced, such as a shutdown with no event source.
    pub const POLL: Self = Self::new(secs(5), secs(5));
    /// Things that are not due yet.
    pub const IDLE: Self = Self::new(secs(60), secs(60));

    /// As any block, until there are too many for that.
    fn held(round: Duration) -> Self {
        Self::new(Self::BLOCKED.first.max(round), Self::BLOCKED.longest.max(round))
    }
}

/// How long one look at each of that many held claims takes. A resync spreads their messages over this time.
pub fn round_of_held(claims: usize, resync_interval: Duration) -> Duration {
    BETWEEN_HELD_CLAIMS.saturating_mul(claims.try_into().unwrap_or(u32::MAX)).min(resync_interval)
}

/// The longest that a claim waits for its next message, if it is now one of that many held ones.
pub(super) fn longest_wait_of_held(claims: usize, resync_interval: Duration) -> Duration {
    secs(rung_above(Pace::held(round_of_held(claims, resync_interval)).longest.as_secs()))
}

#[derive(Clone, Debug)]
pub struct Next {
    pub task: Task,
    /// When to look again by the clock. `None` for a held claim, which needs no replica to keep it in mind.
    pub at: Option<Timestamp>,
    /// What would bring that forward.
    pub awaited: Option<Awaited>,
    /// The delay of the message that is the durable copy of `at`. `None` where a resync or a sweep comes first.
    pub delay: Option<Duration>,
    /// When that message is due, or else the one that replaces it.
    pub message_due: Timestamp,
}

impl Next {
    pub fn after(cx: Context, pause: &Pause, chance: f64) -> Self {
        let Context { facts, policy, now } = cx;
        let is_fleets = facts.order.is_none();
        let is_sure = !facts.has_failed() && !facts.has_unanswered_eviction();
        let is_held = is_fleets && pause.is_held_by_tenants() && facts.claim().is_some() && is_sure;
        let round = round_of_held(facts.observed.held_claims, policy.resync_interval);
        let paced = if is_held { Pace::held(round) } else { pause.pace }.after(now.after(pause.since), chance);
        let until_wake = pause.wake.map(|wake| wake.after(now));
        let least = secs(pause.retry_after.map_or(0, whole_seconds));

        // Without a claim, what a pass learns is kept only in its message, so no pass may come ahead of that.
        let awaited = pause.awaited.clone().filter(|_| facts.claim().is_some() && !facts.answers.dry_run);
        let timed = until_wake.and_then(|limit| shortened_to(limit, paced));
        let delay = match awaited {
            Some(_) => secs(rung_above(paced.max(STANDBY).as_secs())),
            None => timed.unwrap_or(paced),
        };
        let mut wait = if awaited.is_some() { until_wake.map_or(delay, |wake| wake.min(delay)) } else { delay };
        if !is_fleets {
            wait = wait.min(LONGEST_FOR_A_COMMAND);
        }
        let (delay, wait) = (delay.max(least), wait.max(least));

        // The resync's message for a held claim may be a round late, which must not make it miss a known time.
        let task = chain::successor(facts, pause, now);
        let end = chain::end_of(&task, pause).plus(if is_held && timed.is_none() { Duration::ZERO } else { round });
        Self {
            task,
            at: (!is_held).then(|| now.plus(wait)),
            awaited,
            delay: (now.plus(delay) < end).then_some(delay),
            message_due: now.plus(delay).min(end),
        }
    }

    /// For a pass that came ahead of a message: whether that one is too far off to stand by for what comes next.
    pub fn needs_a_message_before(&self, due: Timestamp) -> bool {
        self.message_due.plus(Pace::SLOW.longest) < due
    }

    /// For a held claim that may have been let go. Its own message comes by `message_due`.
    pub(super) fn at_once(claim: &Claim, message_due: Timestamp, now: Timestamp) -> Self {
        Self {
            task: Task::until(Hint::claim(claim), now, message_due),
            at: Some(now),
            awaited: None,
            delay: None,
            message_due,
        }
    }
}
