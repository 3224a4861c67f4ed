//! What holds a claim, as seen by someone who does not drive it. `assist` and `status` both start here.

use crate::{
    model::{
        Annotation, Claim,
        ConditionType::{Drained, InstanceTerminating, VolumesDetached},
        Ending, Instance, Reason, TimeExt, mins,
    },
    policy::{
        assess::{
            Assessment, assess,
            phase::{Blocker, Phase, Step},
            steps::terminate,
        },
        facts::{Need, context::Context},
        plan::pause::{PATIENCE, Pause, Wait},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// A claim that nothing blocks and that has not moved for this long has been given up by Karpenter.
pub const ABANDONED_AFTER: Duration = mins(10);

pub enum Explanation {
    Gone(Ending),
    /// It has no finalizer left, and is about to go.
    Released,
    /// It would hold us just as it holds Karpenter.
    Held(Pause),
    /// Only Karpenter's own pace holds it. `since` is when it last moved.
    Free(Pause),
}

/// A detach or a terminate that is due counts as blocked once it has taken `patience`.
pub fn explain(cx: Context, claim: &Claim, patience: Duration) -> Result<Explanation, Need> {
    explain_phase(cx, claim, assess(cx)?, patience)
}

fn explain_phase<'a>(
    cx: Context<'a>,
    claim: &Claim,
    assessment: Assessment<'a>,
    patience: Duration,
) -> Result<Explanation, Need> {
    let (conditions, blockers) = (&claim.conditions, &assessment.blockers);
    let pause = match assessment.phase {
        Phase::Gone(ending) => return Ok(Explanation::Gone(ending)),
        Phase::Released => return Ok(Explanation::Held(Pause::released(cx, blockers, patience))),
        Phase::Launching { .. } | Phase::Unconfirmed if !claim.meta.has_finalizer() => {
            return Ok(Explanation::Released);
        }
        Phase::Launching { until } => return Ok(Explanation::Held(Pause::launching(until))),
        Phase::Unconfirmed => return Ok(Explanation::Held(Pause::unconfirmed(cx, blockers))),
        // These are the driver's own writes and waits. Unasked, the pods are judged by their budgets' status.
        Phase::Reappeared | Phase::Cordon(_) | Phase::Evict(_) | Phase::LatePods { .. } | Phase::Hold { .. } => {
            return explain_phase(cx, claim, assessment.look_ahead(cx)?, patience);
        }
        Phase::ShuttingDown(instance) => {
            Pause::shutting_down(cx, &instance.id, conditions.reached(InstanceTerminating).unwrap_or(cx.now))
        }
        Phase::StillAlive { instance, accepted, seen_alive } if seen_alive < accepted.plus(PATIENCE) => {
            Pause::shutting_down(cx, &instance.id, accepted)
        }
        Phase::StillAlive { instance, accepted, .. } => {
            Pause::blocked(Step::Shutdown, accepted, Blocker::TerminateIneffective(&instance.id).in_words(cx))
        }
        Phase::Drain(drain) => {
            let began = match conditions.get(Drained) {
                Some(_) => conditions.pending(Drained).or(conditions.reached(Drained)).unwrap_or(cx.now),
                None => claim.moved().whole(),
            };
            let pause = Pause::draining(cx, &drain, blockers, began)?;
            if !drain.moves.is_empty() {
                return Ok(Explanation::Held(pause));
            }
            pause
        }
        Phase::Detach(attachment) => {
            // Before 1.6, Karpenter writes neither condition.
            let began = (conditions.get(VolumesDetached).map(|condition| condition.since))
                .or(conditions.reached(Drained))
                .or(conditions.blocked_since(Reason::VolumeAttachment).map(|shown| shown.minus(patience)))
                .or(attachment.meta.deleted)
                .unwrap_or(cx.pods_unchanged_since());
            Pause::detaching(cx, attachment, blockers, began, patience)?
        }
        Phase::Terminate(instance) => awaiting_terminate(cx, claim, instance, blockers, patience)?,
    };
    if pause.block.as_ref().is_some_and(|block| holds_any_driver(block.reason)) {
        return Ok(Explanation::Held(pause));
    }
    let since = last_movement(cx, claim);
    // Karpenter holds back on purpose in a shifted zone, whatever the phase.
    if conditions.block_reason() == Some(Reason::ZonalShift) || cx.now >= since.plus(ABANDONED_AFTER) {
        cx.facts.observed.zonal_shifts.as_ref().ok_or(Need::ZonalShifts)?;
        if let Some(shift) = terminate::zonal_shift(cx) {
            return Ok(Explanation::Held(Pause::blocked(pause.step, claim.moved(), shift.in_words(cx))));
        }
    }
    Ok(Explanation::Free(Pause { since, ..pause }))
}

fn awaiting_terminate(
    cx: Context,
    claim: &Claim,
    instance: &Instance,
    blockers: &[Blocker],
    patience: Duration,
) -> Result<Pause, Need> {
    let since = claim.moved();
    let detail = format!("nothing holds {}, yet it has not been terminated. Check Karpenter's log", instance.id);
    let waiting = Pause::new(Step::Terminate, Wait::Karpenter, since, detail);
    if cx.now.after(since) < patience {
        return Ok(Pause { wake: Some(since.plus(patience)), ..waiting });
    }
    // Each costs a call, so a healthy claim never gets this far.
    cx.facts.observed.zonal_shifts.as_ref().ok_or(Need::ZonalShifts)?;
    if blockers.is_empty() {
        let protection = cx.facts.observed.protection.as_ref().ok_or(Need::Protection)?;
        if let Err(fault) = protection {
            let detail =
                format!("{} has not been terminated, and whether it is protected is unknown: {fault}", instance.id);
            return Ok(Pause { detail, ..waiting });
        }
    }
    Ok(waiting.held_by(cx, blockers))
}

/// The end of a block, and a pod inside its grace period, are movement too.
fn last_movement(cx: Context, claim: &Claim) -> Timestamp {
    if claim.conditions.block_reason().is_some_and(holds_any_driver) {
        return cx.now;
    }
    let grace_periods = cx.facts.observed.pods.iter().flatten().filter_map(|pod| pod.deleted);
    let unblocked = claim.meta.time(Annotation::UnblockedAt);
    grace_periods.chain(unblocked).fold(claim.moved(), Ord::max).min(cx.now)
}

/// Whether taking the claim over would be of no use.
pub fn holds_any_driver(reason: Reason) -> bool {
    match reason {
        Reason::Stalled | Reason::TerminateIneffective => false,
        Reason::PodDisruptionBudget
        | Reason::DoNotDisrupt
        | Reason::VolumeAttachment
        | Reason::TerminationProtection
        | Reason::Unauthorized
        | Reason::NotOwned
        | Reason::WrongRegion
        | Reason::InvalidProviderID
        | Reason::InstanceNotVisible
        | Reason::EvictionRefused
        | Reason::SlowShutdown
        | Reason::ZonalShift
        | Reason::Finalizer
        | Reason::NodeDoNotDisrupt
        | Reason::NodePoolBudget => true,
    }
}
