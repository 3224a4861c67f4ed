//! A termination that Karpenter drives: explain it, and step in only when Karpenter does not move.

use super::{
    Action, Block, Claim, Decision, Hint, Instance, Need, Note, Pace, Reason, Stage, Step, TimeExt, Truth, Wait,
    decide::{Context, Decided},
    drive::{name_bad_deadline, release},
    evacuate::{Progress, evacuate},
    mins,
    presence::{Presence, presence},
    secs,
    standing::{Standing, excuses_karpenter},
};
use jiff::Timestamp;
use std::time::Duration;

/// How long Karpenter gets to react to a deletion or a warning.
pub(super) const HEAD_START: Duration = secs(10);
/// How long Karpenter gets to release what EC2 has terminated.
pub(super) const RELEASE_GRACE: Duration = secs(30);
/// How long a terminate may stay due, or without effect, before we look for the cause.
const TERMINATE_GRACE: Duration = secs(30);
const LASTING_FAILURE: Duration = mins(1);
const STALLED: Duration = mins(10);

pub(super) fn decide(cx: Context, claim: &Claim) -> Decided {
    let explaining = cx.policy.explain_only;
    let settle = |standing: Standing| {
        let standing = Standing { pace: Pace::Slow, ..standing };
        Ok(standing.record(cx, claim, claim.conditions.clone(), false))
    };
    if let Some(fault) = &cx.facts.failure {
        // Our own trouble does not block Karpenter. It goes on the claim only if it lasts and nothing moves.
        // Trouble with this very instance blocks Karpenter too.
        let failing = cx.facts.task.memory.failing_since.unwrap_or(cx.now);
        let standing = Standing::failed(cx, Step::Inspect, claim.moved(), fault);
        let is_shared = standing.lasting_error && !fault.about.is_empty();
        return if is_shared || standing.is_overdue(cx.now) && cx.now.after(failing) >= LASTING_FAILURE {
            settle(standing)
        } else {
            Ok(Standing { since: failing, ..standing }.unrecorded(cx))
        };
    }
    let early = cx.defer_to_karpenter(claim.meta.deleted.unwrap_or(cx.now).plus(HEAD_START), Step::Inspect);
    let early = early.filter(|_| !explaining);
    if let (Some(early), Hint::Claim { .. }) = (&early, &cx.facts.task.hint) {
        return Ok(early.clone());
    }

    let instance = match (presence(cx)?, early) {
        (Presence::Gone(ending), _) => {
            let wait = cx.defer_to_karpenter(cx.gone_since().plus(RELEASE_GRACE), Step::Release);
            return wait.map_or_else(|| release(cx, claim, ending), Ok);
        }
        (_, Some(early)) => return Ok(early),
        (Presence::Unsure(_), _) if !claim.meta.is_held() => {
            return Ok(Decision::ignored("the claim is already released"));
        }
        (Presence::Unsure(standing), _) => return settle(standing),
        (Presence::Ours(instance), _) => instance,
    };

    let standing = explain(cx, claim, instance)?;
    if standing.block.as_ref().is_some_and(excuses_karpenter) {
        return settle(standing);
    }
    let was_shifted = claim.conditions.block().is_some_and(|(block, _)| block.reason == Reason::ZonalShift);
    let just_freed = claim.conditions.block().is_some_and(|(block, _)| excuses_karpenter(&block));
    let since = if just_freed { cx.now } else { last_movement(cx, claim) };
    let takeover = since.plus(STALLED);
    if (was_shifted || cx.now >= takeover)
        && let Some(block) = zonal_shift(cx, claim)?
    {
        return settle(Standing::blocked(standing.step, claim.moved(), block));
    }
    if cx.now >= takeover && !explaining {
        let message = "Karpenter has not moved this unblocked claim for 10 minutes, so nodeclaim-reaper drives it";
        let mark = Action::Annotate(vec![Note::TakenOverAt.at(cx.now)]);
        return Ok(Decision::again(standing.step, vec![mark, Action::TakeOver, Action::warn("TakenOver", message)]));
    }
    settle(Standing { since, wake: Some(standing.wake.map_or(takeover, |wake| wake.min(takeover))), ..standing })
}

/// A pod inside its grace period is movement too.
fn last_movement(cx: Context, claim: &Claim) -> Timestamp {
    let pods = cx.facts.pods.iter().flatten().filter_map(|pod| pod.deleted);
    pods.chain(claim.meta.time(Note::UnblockedAt)).fold(claim.moved(), Ord::max).min(cx.now)
}

fn explain(cx: Context, claim: &Claim, instance: &Instance) -> Result<Standing, Need> {
    let id = &instance.id;
    let accepted = claim.conditions.reached(Stage::InstanceTerminating);
    if !instance.state.is_alive() {
        return Ok(cx.awaiting_shutdown(id, accepted.unwrap_or(cx.now)));
    }
    if let Some(accepted) = accepted {
        let (_, asked_at) = cx.sighting()?;
        return Ok(if asked_at < accepted.plus(TERMINATE_GRACE) {
            cx.awaiting_shutdown(id, accepted)
        } else {
            Standing::blocked(Step::Shutdown, accepted, Block::ineffective(id))
        });
    }
    if cx.node()?.is_some() && instance.state.runs_pods() {
        // Karpenter writes its conditions; this copy only dates the steps that it has not written.
        let mut conditions = claim.conditions.clone();
        conditions.advance(Stage::Drained, Truth::Unknown, "Draining", claim.moved());
        conditions.advance(Stage::VolumesDetached, Truth::Unknown, "AwaitingVolumeDetachment", {
            claim.conditions.reached(Stage::Drained).unwrap_or(cx.now)
        });
        if let Some(Progress::Wait(standing)) = evacuate(cx, &mut conditions, claim.deadline(), false)? {
            return Ok(name_bad_deadline(claim, standing));
        }
    }
    let since = claim.moved();
    if cx.policy.explain_only || cx.now >= since.plus(TERMINATE_GRACE) {
        if let Some(block) = zonal_shift(cx, claim)? {
            return Ok(Standing::blocked(Step::Terminate, since, block));
        }
        if let Some(protection) = cx.facts.protection.ok_or(Need::Protection)? {
            return Ok(Standing::blocked(Step::Terminate, since, Block::protection(id, protection)));
        }
    }
    let detail = format!("nothing holds {id}, yet it has not been terminated. Check Karpenter's log");
    let wake = Some(since.plus(TERMINATE_GRACE));
    Ok(Standing { wake, ..Standing::waiting(Step::Terminate, Wait::Karpenter, since, detail) })
}

fn zonal_shift(cx: Context, claim: &Claim) -> Result<Option<Block>, Need> {
    let shifts = cx.facts.zonal_shifts.as_ref().ok_or(Need::ZonalShifts)?;
    let recorded = claim.conditions.block().filter(|(block, _)| block.reason == Reason::ZonalShift);
    let zone = claim.provider.zone().filter(|zone| shifts.is_active(zone, recorded.map(|(_, since)| since), cx.now));
    Ok(zone.map(Block::zonal_shift))
}
