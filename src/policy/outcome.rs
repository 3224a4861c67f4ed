//! How a pass ends. Every outcome is made here, and nothing changes it afterwards.

use super::{
    action::Action,
    awaited::Awaited,
    facts::Facts,
    pause::{Pause, Wait},
    phase::Step,
    plan::{Plan, Then},
    retry::{Delay, Pace},
};
use crate::model::{Block, Fault, Hint, InstanceState, Remedy, TimeExt, secs};
use jiff::Timestamp;
use std::time::Duration;

/// Describe may lag an event. This allows three quick retries.
const DESCRIBE_LAG: Duration = secs(6);

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    Ignored(&'static str),
    Retry { wait: Wait, detail: String, delay: Delay },
    Blocked { block: Block, remedy: Option<Remedy>, delay: Delay },
}

impl Outcome {
    /// For a pass that could not even say on the claim that it failed.
    pub fn failed(fault: &Fault) -> Self {
        let delay = Delay { at_least: fault.retry_after, ..Delay::paced(Pace::Poll, Duration::ZERO) };
        Self::Retry { wait: Wait::Error, detail: fault.message.clone(), delay }
    }

    /// `None` where no pass is to follow.
    pub fn delay(&self) -> Option<Delay> {
        match self {
            Self::Done | Self::Ignored(_) => None,
            Self::Retry { delay, .. } | Self::Blocked { delay, .. } => Some(*delay),
        }
    }
}

/// A plan, and when it was made.
#[derive(Clone, Debug)]
pub struct Decision {
    pub(super) plan: Plan,
    pub(super) made_at: Timestamp,
}

impl Decision {
    pub fn step(&self) -> Step {
        self.plan.step
    }

    pub fn actions(&self) -> &[Action] {
        &self.plan.actions
    }

    /// What would end the pause, where that is known, and the time by which it ends anyway.
    pub fn awaited(&self) -> Option<(Awaited, Option<Timestamp>)> {
        let Then::Pause(pause) = &self.plan.then else { return None };
        Some((pause.awaited.clone()?, pause.wake.filter(|wake| *wake > self.made_at)))
    }

    /// Asked after the actions, with the fault that stopped them, if one did. `None` means: decide again.
    pub fn outcome(&self, facts: &Facts, stopped_by: Option<&Fault>) -> Option<Outcome> {
        let retry_after = stopped_by.and_then(|fault| fault.retry_after);
        let age = self.made_at.after(facts.task.since);
        let is_state_change = matches!(facts.task.hint, Hint::StateChange { .. });
        let soon = |at_least| Delay { at_least, ..Delay::paced(Pace::Quick, age) };

        if matches!(self.plan.then, Then::Ignore(_) | Then::Pause(_))
            && self.plan.step != Step::Release
            && age < DESCRIBE_LAG
            && let Some(state) = state_not_shown_yet(facts)
        {
            let detail = format!("EC2 does not show {state} yet");
            return Some(Outcome::Retry { wait: Wait::DescribeLag, detail, delay: soon(retry_after) });
        }
        let unless_stopped = |outcome| stopped_by.map_or(outcome, Outcome::failed);
        Some(match &self.plan.then {
            Then::Continue => Outcome::failed(stopped_by?),
            Then::Done => unless_stopped(Outcome::Done),
            Then::Ignore(why) => unless_stopped(Outcome::Ignored(why)),
            Then::Pause(pause) if is_state_change && age < DESCRIBE_LAG && pause.is_passing_error() => {
                let delay = soon(pause.retry_after.max(retry_after));
                Outcome::Retry { wait: Wait::Error, detail: pause.detail.clone(), delay }
            }
            Then::Pause(pause) if is_state_change && is_left_to_another_chain(facts, pause) => {
                unless_stopped(Outcome::Done)
            }
            Then::Pause(pause) => match &pause.block {
                Some(block) => {
                    let remedy = pause.findings.first().and_then(|finding| finding.remedy.clone());
                    Outcome::Blocked { block: block.clone(), remedy, delay: self.delay(pause, None) }
                }
                None => {
                    let delay = self.delay(pause, retry_after);
                    Outcome::Retry { wait: pause.wait, detail: pause.detail.clone(), delay }
                }
            },
        })
    }

    fn delay(&self, pause: &Pause, retry_after: Option<Duration>) -> Delay {
        let now = self.made_at;
        Delay {
            pace: pause.pace,
            lasted: now.after(pause.since),
            at_most: pause.wake.filter(|wake| *wake > now).map(|wake| wake.after(now)),
            at_least: pause.retry_after.max(retry_after),
        }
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
