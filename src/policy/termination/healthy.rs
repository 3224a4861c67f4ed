//! In `assist`: the terminations that the cluster alone shows to be going well, and that therefore cost no describe.
//!
//! A healthy claim's one describe comes after Karpenter has released it, to confirm that its instance is gone.

use crate::{
    model::{
        Claim,
        ConditionType::{Drained, InstanceTerminating},
        Hint, InstanceState, TimeExt, secs,
    },
    policy::{
        assess::{
            phase::Step,
            steps::{blockers, moving, pods},
        },
        facts::{Need, context::Context},
        plan::{
            Plan, dead_volumes,
            head_start::give_release_grace,
            pause::{PATIENCE, Pause, Wait},
        },
    },
};
use std::time::Duration;

/// A healthy drain never goes this long without a pod leaving or being asked to.
pub const STANDS_STILL: Duration = secs(15);
/// Most shutdowns are over by then.
const USUAL_SHUTDOWN: Duration = secs(90);

/// For the events that every termination brings.
pub fn after_event(cx: Context, claim: &Claim) -> Option<Plan> {
    let Hint::StateChange { state, .. } = cx.facts.task.hint else { return None };
    match state {
        InstanceState::ShuttingDown if claim.conditions.block().is_none() => {
            Some(Plan::ignore("Karpenter is terminating it"))
        }
        InstanceState::Terminated if dead_volumes::stranded(cx).is_empty() => give_release_grace(cx),
        InstanceState::Pending
        | InstanceState::Running
        | InstanceState::Stopping
        | InstanceState::Stopped
        | InstanceState::ShuttingDown
        | InstanceState::Terminated => None,
    }
}

/// The step that Karpenter is at, unless something calls for a closer look.
pub fn under_way(cx: Context, claim: &Claim) -> Result<Option<Pause>, Need> {
    let conditions = &claim.conditions;
    let is_in_doubt = cx.facts.task.hint.is_event() || conditions.block().is_some() || !claim.meta.has_finalizer();
    let Some(instance) = claim.instance().filter(|_| !is_in_doubt) else { return Ok(None) };
    let (pause, until) = if let Some(accepted) = conditions.reached(InstanceTerminating) {
        // With no events, only a describe tells that Karpenter is late to release it.
        let usual = if cx.policy.event_source { USUAL_SHUTDOWN } else { PATIENCE };
        (Pause::shutting_down(cx, instance, accepted), accepted.plus(usual))
    } else if let Some(drained) = conditions.reached(Drained) {
        (Pause::new(Step::Detach, Wait::Karpenter, drained, "Karpenter has drained it"), drained.plus(PATIENCE))
    } else {
        return draining(cx, claim);
    };
    Ok((cx.now < until).then(|| pause.waking_by(until)))
}

fn draining(cx: Context, claim: &Claim) -> Result<Option<Pause>, Need> {
    let pause = Pause::new(Step::Drain, Wait::Drain, claim.moved(), "Karpenter is draining it");
    let is_draining = cx.facts.observed.node.as_ref().is_some_and(|node| node.is_tainted() && node.is_ready());
    if !is_draining || pause.is_overdue(cx.now) || !blockers(cx)?.is_empty() || !moving::all(cx)?.is_empty() {
        return Ok(None);
    }
    let pods = pods::to_leave(cx)?;
    if !pods.is_empty() && pods::next_tier(cx, &pods).is_empty() {
        return pause.awaiting_pods(cx).map(Some);
    }
    let until = cx.pods_unchanged_since().plus(STANDS_STILL);
    (cx.now < until).then(|| pause.waking_by(until).awaiting_pods(cx)).transpose()
}
