//! Where a termination stands. It is the same in every mode, and asks for no action.

pub mod movable;
pub mod phase;
pub mod steps;
pub mod wording;

use super::facts::{Need, context::Context};
use crate::model::Instance;
use phase::{Blocker, Phase};
use steps::{
    Unfinished, cordon, detach, drain,
    inspect::{self, Inspection, inspect, other_finalizers},
    terminate,
};

/// `None` where that step has nothing left to do.
type Check = for<'a> fn(Context<'a>, &'a Instance) -> Result<Option<Unfinished<'a>>, Need>;

/// What comes between `inspect`, which confirms the instance, and terminating it. The first that is unfinished gives the phase.
const STEPS: &[Check] = &[
    inspect::reappeared,
    cordon::cordon,
    terminate::shutting_down,
    terminate::still_alive,
    drain::evict,
    drain::drain,
    drain::late_pods,
    detach::detach,
    terminate::hold,
];

#[derive(Debug)]
pub struct Assessment<'a> {
    pub phase: Phase<'a>,
    /// All that holds it in this phase. The claim's condition names the first.
    pub blockers: Vec<Blocker<'a>>,
    later_steps: Option<(&'a Instance, &'static [Check])>,
}

pub fn assess(cx: Context<'_>) -> Result<Assessment<'_>, Need> {
    let is_kept_by_others =
        cx.facts.claim().is_some_and(|claim| !claim.meta.has_finalizer() && !claim.meta.finalizers.is_empty());
    let nodes_are_released = cx.facts.nodes().all(|node| node.meta.deleted.is_some() && !node.meta.has_finalizer());
    let (phase, blockers) = match inspect(cx)? {
        Inspection::Ours(instance) => return first_unfinished(cx, instance, STEPS),
        Inspection::Gone(ending) if !is_kept_by_others || !nodes_are_released => {
            (Phase::Gone(ending), other_finalizers(cx.facts))
        }
        Inspection::Launching { until } if !is_kept_by_others => (Phase::Launching { until }, vec![]),
        Inspection::Unconfirmed(blocker) if !is_kept_by_others => (Phase::Unconfirmed, vec![blocker]),
        Inspection::Gone(_) | Inspection::Launching { .. } | Inspection::Unconfirmed(_) => {
            (Phase::Released, other_finalizers(cx.facts))
        }
    };
    Ok(Assessment { phase, blockers, later_steps: None })
}

impl<'a> Assessment<'a> {
    /// Where it would stand if this phase were over, for a caller that leaves the phase to someone else.
    /// Nothing lies beyond `Terminate`, or beyond an instance that is not confirmed.
    pub fn look_ahead(self, cx: Context<'a>) -> Result<Self, Need> {
        match self.later_steps {
            Some((instance, steps)) => first_unfinished(cx, instance, steps),
            None => Ok(self),
        }
    }
}

fn first_unfinished<'a>(
    cx: Context<'a>,
    instance: &'a Instance,
    mut steps: &'static [Check],
) -> Result<Assessment<'a>, Need> {
    while let [check, later @ ..] = steps {
        if let Some(Unfinished { phase, blockers }) = check(cx, instance)? {
            return Ok(Assessment { phase, blockers, later_steps: Some((instance, later)) });
        }
        steps = later;
    }
    Ok(Assessment { phase: Phase::Terminate(instance), blockers: terminate::blockers(cx, instance), later_steps: None })
}
