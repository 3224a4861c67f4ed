//! What `decide` answers.

use super::{Block, Conditions, Notes, Pod, Reason, Record, TimeExt};
use jiff::Timestamp;
use serde::Serialize;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub step: Step,
    /// To be carried out in order, stopping at the first that fails.
    pub actions: Vec<Action>,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, strum::Display)]
pub enum Step {
    /// Finding out whether there is anything to end.
    Inspect,
    Cordon,
    Drain,
    Detach,
    Hold,
    Terminate,
    Shutdown,
    Release,
}

#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Annotate(Notes),
    DeleteClaim,
    /// Taint, label and annotate the Node of that name.
    Cordon(String, Notes),
    DeleteNode(String),
    Evict(Vec<Pod>),
    DeletePods(Vec<Pod>, Duration),
    Terminate(Attempt),
    SetConditions(Conditions),
    ReleaseNode(String),
    Record(Box<Record>),
    /// Only for the outcomes queue, which must get it at least once. The log and the metrics would count it twice.
    RecordAgain(Box<Record>),
    ReleaseClaim,
    Notify(Notice),
    TakeOver,
}

/// What came of earlier calls to terminate the instance. Those in trouble must not use up the others' tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attempt {
    First,
    AfterNoEffect,
    AfterRefusal,
}

impl Attempt {
    pub(super) fn after(block: Option<Reason>) -> Self {
        match block {
            Some(Reason::TerminationProtection | Reason::Unauthorized) => Self::AfterRefusal,
            Some(Reason::TerminateIneffective) => Self::AfterNoEffect,
            _ => Self::First,
        }
    }
}

/// A Kubernetes Event on the claim, or on the Node where there is no claim.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Action {
    /// The name of the Node that it changes.
    pub fn node(&self) -> Option<&str> {
        if let Self::Cordon(name, _) | Self::DeleteNode(name) | Self::ReleaseNode(name) = self {
            Some(name)
        } else {
            None
        }
    }

    pub(super) fn notify(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Notify(Notice { warning: false, reason, message: message.into() })
    }

    pub(super) fn warn(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Notify(Notice { warning: true, reason, message: message.into() })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    Ignored(&'static str),
    /// Decide again at once, with what the actions answered.
    Again,
    Retry {
        wait: Wait,
        detail: String,
        delay: Delay,
    },
    Blocked {
        block: Block,
        delay: Delay,
    },
}

/// What a retry is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
pub enum Wait {
    Launch,
    Drain,
    Detach,
    Deregistration,
    Shutdown,
    DescribeLag,
    Karpenter,
    Maintenance,
    RebalanceTurn,
    OrphanAge,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// Things that usually take seconds.
    Quick,
    /// Things that a person or another controller must change.
    Blocked,
    /// Things whose end an event announces.
    Slow,
    /// Shutdown with no event source.
    Poll,
}

/// The inputs of the redelivery schedule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delay {
    pub pace: Pace,
    /// How long the step has lasted. Coming from the cluster, it survives a resync.
    pub lasted: Duration,
    /// When something is known to change.
    pub at_most: Option<Duration>,
    /// A service's retry-after.
    pub at_least: Option<Duration>,
}

impl Delay {
    pub fn paced(pace: Pace, lasted: Duration) -> Self {
        Self { pace, lasted, at_most: None, at_least: None }
    }

    pub(super) fn until(wake: Timestamp, now: Timestamp) -> Self {
        Self { at_most: Some(wake.after(now)), ..Self::paced(Pace::Slow, Duration::MAX) }
    }
}

impl Decision {
    pub(super) fn again(step: Step, actions: Vec<Action>) -> Self {
        Self { step, actions, outcome: Outcome::Again }
    }

    pub(super) fn done(step: Step, actions: Vec<Action>) -> Self {
        Self { step, actions, outcome: Outcome::Done }
    }

    pub(super) fn ignored(why: &'static str) -> Self {
        Self { step: Step::Inspect, actions: vec![], outcome: Outcome::Ignored(why) }
    }

    pub(super) fn retry(wait: Wait, detail: impl Into<String>, delay: Delay) -> Self {
        Self { step: Step::Inspect, actions: vec![], outcome: Outcome::Retry { wait, detail: detail.into(), delay } }
    }
}
