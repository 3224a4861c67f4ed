//! The plan for a claim that Karpenter drives: name what blocks it, and step in only when Karpenter does not move.

use super::{
    action::Action,
    block_change,
    context::Context,
    driver::{HEAD_START, defer_to_karpenter, give_release_grace},
    explain::{ABANDONED_AFTER, Explanation, explain, holds_any_driver},
    pause::{PATIENCE, Pause},
    phase::Step,
    plan::{Plan, Planned},
    release,
    retry::Pace,
    steps::inspect::{Inspection, inspect},
};
use crate::model::{Annotation, Block, Claim, Fault, TimeExt, mins};
use std::time::Duration;

const LASTING_FAILURE: Duration = mins(1);

pub fn plan(cx: Context, claim: &Claim) -> Planned {
    if let Some(fault) = &cx.facts.answers.failure {
        return Ok(after_failure(cx, claim, fault));
    }
    let deleted = claim.meta.deleted.unwrap_or(cx.now);
    if let Some(head_start) = defer_to_karpenter(cx, Step::Inspect, deleted.plus(HEAD_START)) {
        // Only an event is worth a look this early.
        let is_gone = cx.facts.task.hint.is_event() && matches!(inspect(cx)?, Inspection::Gone(_));
        if !is_gone {
            return Ok(head_start);
        }
    }
    match explain(cx, claim, PATIENCE)? {
        Explanation::Gone(ending) => match give_release_grace(cx) {
            Some(grace) => Ok(grace),
            None => release::claim(cx, claim, ending),
        },
        Explanation::Released => Ok(Plan::ignore(release::ALREADY_RELEASED)),
        Explanation::Held(pause) => Ok(report(cx, claim, pause)),
        Explanation::Free(pause) => {
            let takeover = pause.since.plus(ABANDONED_AFTER);
            if cx.now >= takeover {
                return Ok(take_over(cx, pause.step));
            }
            let wake = pause.wake.map_or(takeover, |wake| wake.min(takeover));
            Ok(report(cx, claim, Pause { wake: Some(wake), ..pause }))
        }
    }
}

/// Pauses, with the block on the claim. The other conditions are Karpenter's to write.
fn report(cx: Context, claim: &Claim, pause: Pause) -> Plan {
    let (pause, change) = block_change::compare(cx, claim, pause.paced(Pace::Slow));
    let Some(change) = change else { return Plan::pause(pause) };
    let is_held = |block: &Option<Block>| block.as_ref().is_some_and(|block| holds_any_driver(block.reason));
    let mut annotations = vec![];
    // Without this, a claim that was blocked for an hour would look abandoned the moment it is freed.
    if is_held(&change.old) && !is_held(&change.new) {
        annotations.push(Annotation::UnblockedAt.at(cx.now));
    }
    Plan::pause_after(change.actions(cx, claim, claim.conditions.clone(), annotations), pause)
}

/// With the annotation on the claim, the next plan is `own`'s.
fn take_over(cx: Context, step: Step) -> Plan {
    let message = "Karpenter has not moved this unblocked claim for 10 minutes, so nodeclaim-reaper drives it";
    let mark = Action::Annotate(vec![Annotation::TakenOverAt.at(cx.now)]);
    Plan::act(step, vec![mark, Action::TakeOver, Action::warn("TakenOver", message)])
}

/// Our own trouble does not block Karpenter, so it goes on the claim only if it lasts and nothing moves, or if it is
/// about this very instance.
fn after_failure(cx: Context, claim: &Claim, fault: &Fault) -> Plan {
    let failing_since = cx.facts.task.memory.failing_since.unwrap_or(cx.now);
    let pause = Pause::failed(cx, Step::Inspect, claim.moved(), fault);
    let is_karpenters_too = pause.lasting_error && !fault.about.is_empty();
    let nothing_moves = pause.is_overdue(cx.now) && cx.now.after(failing_since) >= LASTING_FAILURE;
    if is_karpenters_too || nothing_moves {
        return report(cx, claim, pause);
    }
    Plan::pause(Pause { since: failing_since, ..pause }.or_stalled(cx))
}
