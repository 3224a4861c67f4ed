//! What becomes of a message after its pass.

use super::Pass;
use crate::{
    queue::schedule,
    termination::{Hint, Outcome, State, Step, Task, TimeExt, Wait, mins},
};
use jiff::Timestamp;
use std::time::Duration;

/// The `outcome` label of a message.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Fate {
    Done,
    Ignored,
    NotOurs,
    Retry,
    Blocked,
    Merged,
    Deferred,
    PutBack,
    DeadLettered,
    /// Bad, with no dead-letter queue to take it.
    Dropped,
    /// Given back to the queue unhandled.
    Returned,
}

/// The next link of the chain and its delay, unless the chain ends here.
pub fn successor(pass: &Pass, now: Timestamp) -> Option<(Task, Duration)> {
    let (delay, courtesy, blocked) = match &pass.outcome {
        Outcome::Retry { wait, delay, .. } => (delay, *wait == Wait::Karpenter && pass.step == Step::Release, None),
        Outcome::Blocked { block, delay } => (delay, false, Some(block.reason)),
        Outcome::Done | Outcome::Ignored(_) | Outcome::Again => return None,
    };
    let mut task = Task { repeat: true, ..pass.facts.task.clone() };
    let memory = &mut task.memory;
    memory.blocked = blocked.or(memory.blocked);
    memory.failing_since = pass.facts.has_failed().then(|| memory.failing_since.unwrap_or(now));
    memory.outlived_claim |=
        pass.facts.claim.is_none() && pass.facts.instance().is_some_and(|instance| instance.state != State::Terminated);
    if pass.step == Step::Release {
        memory.gone_since = Some(memory.gone_since.map_or(now, |since| since.min(now)));
    }
    let end = match task.hint {
        // The chain that replaced this one would start Karpenter's 30 s over.
        _ if courtesy => Timestamp::MAX,
        // `decide` ends this one, with a record.
        Hint::Follow { .. } => Timestamp::MAX,
        // No sweep lists an instance that is shutting down, and its record is still owed.
        Hint::Orphan { .. } | Hint::Node { .. } if memory.terminated_at.is_some() => task.expires.plus(mins(60)),
        _ => task.expires,
    };
    let delay = schedule::redelivery(*delay);
    (now.plus(delay) < end).then_some((task, delay))
}
