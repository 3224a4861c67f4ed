//! Turns where a termination stands into status, an Event and an outcome.

use super::{
    Action, Block, Claim, Conditions, Decision, Delay, Fault, Note, Outcome, Pace, Reason, Step, TimeExt, Wait,
    decide::Context, mins, record::blocked_by, secs,
};
use jiff::Timestamp;
use std::time::Duration;

/// A step that has lasted this long is reported as a block.
const OVERDUE: Duration = mins(5);
/// So is an error that has lasted this long.
const LASTING_ERROR: Duration = secs(30);

/// A termination that cannot go further in this pass.
#[derive(Clone, Debug)]
pub(super) struct Standing {
    pub step: Step,
    pub wait: Wait,
    pub since: Timestamp,
    pub detail: String,
    pub block: Option<Block>,
    /// This pass learned nothing about a recorded block, so it stays.
    pub keeps_block: bool,
    /// It waits for an error to pass, and has for some time.
    pub lasting_error: bool,
    pub pace: Pace,
    pub wake: Option<Timestamp>,
    pub retry_after: Option<Duration>,
}

impl Standing {
    pub fn waiting(step: Step, wait: Wait, since: Timestamp, detail: String) -> Self {
        let (pace, keeps_block) = (Pace::Quick, false);
        Self {
            step,
            wait,
            since,
            detail,
            block: None,
            keeps_block,
            lasting_error: false,
            pace,
            wake: None,
            retry_after: None,
        }
    }

    /// A wait with a known end, which is no stall however long it is.
    pub fn until(step: Step, wait: Wait, end: Timestamp, detail: String) -> Self {
        Self { wake: Some(end), pace: Pace::Poll, ..Self::waiting(step, wait, end, detail) }
    }

    pub fn blocked(step: Step, since: Timestamp, block: Block) -> Self {
        Self { block: Some(block), pace: Pace::Blocked, ..Self::waiting(step, Wait::Error, since, String::new()) }
    }

    pub fn failed(cx: Context, step: Step, since: Timestamp, fault: &Fault) -> Self {
        let standing = match Block::of_fault(fault, cx.facts.instance_id()) {
            Some(block) => Self { pace: Pace::Slow, ..Self::blocked(step, since, block) },
            None => Self { keeps_block: true, ..Self::waiting(step, Wait::Error, since, fault.message.clone()) },
        };
        let lasting_error =
            cx.facts.task.memory.failing_since.is_some_and(|since| cx.now.after(since) >= LASTING_ERROR);
        Self { retry_after: fault.retry_after, lasting_error, ..standing }
    }

    pub fn is_overdue(&self, now: Timestamp) -> bool {
        now.after(self.since) > OVERDUE
    }

    /// The outcome alone, where there is no claim to write on or nothing worth a write.
    pub fn unrecorded(self, cx: Context) -> Decision {
        let block = self.block.clone().or_else(|| self.stall(cx.now));
        Decision { step: self.step, actions: vec![], outcome: self.outcome(block, cx.now) }
    }

    /// Writes `conditions` and the block in one patch, if either is news.
    pub fn record(self, cx: Context, claim: &Claim, mut conditions: Conditions, driving: bool) -> Decision {
        let old = claim.conditions.block().map(|(block, _)| block);
        let kept = old.clone().filter(|_| self.keeps_block);
        let block = match (self.block.clone(), kept) {
            (Some(block), _) => Some(block),
            (None, Some(kept)) if kept.reason != Reason::Stalled => Some(kept),
            (None, kept) => self.stall(cx.now).or(kept),
        };
        let mut actions = vec![];
        let changed = block != old;
        if changed {
            conditions.set_block(block.as_ref(), cx.now);
            actions.extend(history(claim, old.as_ref(), block.as_ref(), cx.now, driving));
        }
        let conditions = conditions.restamped(claim.meta.generation);
        if changed || driving && conditions != claim.conditions {
            actions.push(Action::SetConditions(conditions));
        }
        if let Some(block) = block.as_ref().filter(|_| changed) {
            actions.push(Action::warn(block.reason.into(), &block.message));
        }
        // A passing error is retried as one, whatever the claim goes on showing.
        let cause = block.filter(|block| self.block.is_some() || block.reason == Reason::Stalled);
        Decision { step: self.step, actions, outcome: self.outcome(cause, cx.now) }
    }

    fn stall(&self, now: Timestamp) -> Option<Block> {
        (self.lasting_error || self.is_overdue(now)).then(|| Block::stalled(&self.detail))
    }

    fn outcome(self, block: Option<Block>, now: Timestamp) -> Outcome {
        let at_most = self.wake.filter(|wake| *wake > now).map(|wake| wake.after(now));
        let delay = Delay { pace: self.pace, lasted: now.after(self.since), at_most, at_least: self.retry_after };
        match block {
            Some(block) => Outcome::Blocked { block, delay },
            None => Outcome::Retry { wait: self.wait, detail: self.detail, delay },
        }
    }
}

/// The condition goes when a block ends, so what must outlast it is kept in annotations.
fn history(claim: &Claim, old: Option<&Block>, new: Option<&Block>, now: Timestamp, driving: bool) -> Option<Action> {
    let mut notes = vec![];
    let mut reasons = blocked_by(claim);
    if let Some(new) = new.filter(|new| !reasons.contains(&new.reason)) {
        reasons.push(new.reason);
        notes.push((Note::BlockedBy, Some(reasons.iter().map(Reason::to_string).collect::<Vec<_>>().join(","))));
    }
    // Without this, a claim that was blocked for an hour would look stalled the moment it is freed.
    if !driving && old.is_some_and(excuses_karpenter) && !new.is_some_and(excuses_karpenter) {
        notes.push(Note::UnblockedAt.at(now));
    }
    (!notes.is_empty()).then_some(Action::Annotate(notes))
}

/// Whether the block would hold us just as it holds Karpenter, so that taking over is of no use.
pub(super) fn excuses_karpenter(block: &Block) -> bool {
    !matches!(block.reason, Reason::Stalled | Reason::TerminateIneffective)
}
