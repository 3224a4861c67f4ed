//! How a pass ends. Every outcome is made here, and nothing changes it afterwards.

use super::{
    action::Action,
    assess::phase::Step,
    facts::Facts,
    plan::{
        Plan, Then,
        pace::Pace,
        pause::{Pause, Wait},
    },
};
use crate::model::{Fault, Hint, InstanceState, TimeExt, secs};
use jiff::Timestamp;
use std::time::Duration;

/// Describe may lag an event. This allows three quick retries.
const DESCRIBE_LAG: Duration = secs(6);

#[derive(Clone, Debug)]
pub enum Outcome {
    Done,
    Ignored(&'static str),
    /// With a block or without. Another pass follows.
    Paused(Box<Pause>),
}

impl Outcome {
    /// For a pass that could not even say on the claim that it failed.
    pub fn failed(step: Step, fault: &Fault, now: Timestamp) -> Self {
        let pause = Pause::new(step, Wait::Error, now, &fault.message).paced(Pace::POLL);
        Self::Paused(Box::new(Pause { retry_after: fault.retry_after, ..pause }))
    }

    pub fn pause(&self) -> Option<&Pause> {
        match self {
            Self::Done | Self::Ignored(_) => None,
            Self::Paused(pause) => Some(pause),
        }
    }
}

/// A plan, and when it was made.
#[derive(Clone, Debug)]
pub struct Decision {
    pub(crate) plan: Plan,
    pub(crate) made_at: Timestamp,
}

impl Decision {
    pub fn step(&self) -> Step {
        self.plan.step
    }

    pub fn actions(&self) -> &[Action] {
        &self.plan.actions
    }

    /// Asked after the actions, with the fault that stopped them, if one did. `None` means: decide again.
    pub fn outcome(&self, facts: &Facts, stopped_by: Option<&Fault>) -> Option<Outcome> {
        let (step, now, retry_after) = (self.plan.step, self.made_at, stopped_by.and_then(|fault| fault.retry_after));
        let is_young = now.after(facts.task.since) < DESCRIBE_LAG;
        let is_state_change = matches!(facts.task.hint, Hint::StateChange { .. });
        let soon = |wait, detail: &str, retry_after| {
            Outcome::Paused(Box::new(Pause { retry_after, ..Pause::new(step, wait, facts.task.since, detail) }))
        };

        if matches!(self.plan.then, Then::Ignore(_) | Then::Pause(_))
            && step != Step::Release
            && is_young
            && let Some(state) = state_not_shown_yet(facts)
        {
            return Some(soon(Wait::DescribeLag, &format!("EC2 does not show {state} yet"), retry_after));
        }
        let unless_stopped = |outcome| stopped_by.map_or(outcome, |fault| Outcome::failed(step, fault, now));
        Some(match &self.plan.then {
            Then::Continue => Outcome::failed(step, stopped_by?, now),
            Then::Done => unless_stopped(Outcome::Done),
            Then::Ignore(why) => unless_stopped(Outcome::Ignored(why)),
            Then::Pause(pause) if is_state_change && is_young && pause.is_passing_error() => {
                soon(Wait::Error, &pause.detail, pause.retry_after.max(retry_after))
            }
            Then::Pause(pause) if is_state_change && is_left_to_another_chain(facts, pause) => {
                unless_stopped(Outcome::Done)
            }
            Then::Pause(pause) => Outcome::Paused(Box::new(Pause {
                wake: pause.wake.filter(|wake| *wake > now),
                // A write that failed must be repeated, whatever else happens.
                awaited: pause.awaited.clone().filter(|_| stopped_by.is_none()),
                retry_after: pause.retry_after.max(retry_after),
                ..pause.clone()
            })),
        })
    }
}

/// The state in EC2's event, where DescribeInstances has not caught up with it.
fn state_not_shown_yet(facts: &Facts) -> Option<InstanceState> {
    let Hint::StateChange { state: reported, at: Some(_), .. } = facts.task.hint else { return None };
    let (description, _) = facts.observed.description.as_ref()?;
    let shown = description.instance().map(|instance| instance.state);
    let has_caught_up = shown == Some(reported) || shown == Some(InstanceState::Terminated);
    (!has_caught_up).then_some(reported)
}

/// A terminating claim or Node has a chain of its own, so an event must not start a second. Only the last waits
/// before the release are seen through.
fn is_left_to_another_chain(facts: &Facts, pause: &Pause) -> bool {
    let has_own_chain = facts.claim().is_none_or(|claim| claim.is_terminating());
    let counts_from_event = pause.step == Step::Release && matches!(pause.wait, Wait::Karpenter | Wait::Detach);
    has_own_chain && !counts_from_event
}
