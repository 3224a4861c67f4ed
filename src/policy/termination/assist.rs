//! The plan for a claim that Karpenter drives: name what blocks it, and step in only when Karpenter does not move.

use super::{
    block_change,
    explain::{ABANDONED_AFTER, Explanation, explain, holds_any_driver},
    healthy::{self, STANDS_STILL},
    release, standstill,
};
use crate::{
    model::{Annotation, Block, Claim, Fault, Pod, PostType, TimeExt, mins},
    policy::{
        action::{Action, KubeEvent},
        assess::{
            phase::Step,
            steps::{
                inspect::{Inspection, inspect},
                moving, pods,
            },
            wording::ignored_annotation,
        },
        facts::{Need, context::Context},
        plan::{
            Plan, Planned, Then,
            awaited::Awaited,
            dead_volumes,
            head_start::{HEAD_START, defer_to_karpenter, give_release_grace},
            pace::Pace,
            pause::{PATIENCE, Pause},
            posts,
        },
    },
};
use jiff::Timestamp;
use std::time::Duration;

const LASTING_FAILURE: Duration = mins(1);

pub fn plan(cx: Context, claim: &Claim) -> Planned {
    if let Some(fault) = &cx.facts.answers.failure {
        return Ok(after_failure(cx, claim, fault));
    }
    if let Some(plan) = healthy::after_event(cx, claim) {
        return Ok(plan);
    }
    let deleted = claim.meta.deleted.unwrap_or(cx.now);
    if let Some(head_start) = defer_to_karpenter(cx, Step::Inspect, deleted.plus(HEAD_START))
        && let Some(plan) = unless_cut_short(cx, head_start)?
    {
        return Ok(plan);
    }
    if let Some(pause) = healthy::under_way(cx, claim)? {
        return Ok(Plan::pause(pause.paced(Pace::SLOW)));
    }
    let (pause, takeover) = match explain(cx, claim, PATIENCE)? {
        Explanation::Gone(ending) => {
            let wait = dead_volumes::before_release(cx)?.or_else(|| give_release_grace(cx));
            return wait.map_or_else(|| release::claim(cx, claim, ending), Ok);
        }
        Explanation::Released => return Ok(Plan::ignore(release::ALREADY_RELEASED)),
        Explanation::Held(pause) => (pause, Timestamp::MAX),
        Explanation::Free(mut pause) => {
            if let Some(note) = standstill::note(cx, claim, &pause) {
                return Ok(Plan::act(pause.step, vec![note]));
            }
            pause.since = standstill::since(cx, claim).map_or(pause.since, |since| since.max(pause.since));
            let takeover = pause.since.plus(ABANDONED_AFTER);
            (pause.waking_by(takeover), takeover)
        }
    };
    let unexplained = if pause.step == Step::Drain { pods::unexplained(cx)? } else { vec![] };
    if !unexplained.is_empty() {
        // Only the API server knows what admission would say. A healthy drain never stands still this long.
        let ask_at = cx.pods_unchanged_since().plus(STANDS_STILL);
        // A tenant's block that has just lifted is no trouble: Karpenter has not had its turn yet.
        let showed_trouble = claim.conditions.block().is_some() && !claim.is_held();
        let is_in_trouble = pause.block.is_some() || showed_trouble || pause.is_overdue(cx.now);
        if !is_in_trouble && cx.now < ask_at {
            return Ok(report(cx, claim, pause.waking_by(ask_at)));
        }
        let ask = Action::TryEvict(unexplained.iter().copied().cloned().collect());
        return Ok(Plan::act(
            Step::Drain,
            std::iter::once(ask).chain(tell_of_ignored_annotations(&unexplained)).collect(),
        ));
    }
    if cx.now >= takeover {
        return Ok(take_over(cx, claim, pause.step));
    }
    Ok(report(cx, claim, pause))
}

/// Only an event, or a pod that Karpenter will never get past without a move, is worth a look in its head start.
fn unless_cut_short(cx: Context, mut head_start: Plan) -> Result<Option<Plan>, Need> {
    if cx.facts.task.hint.is_event() && matches!(inspect(cx)?, Inspection::Gone(_)) {
        return Ok(None);
    }
    let Some(node) = cx.facts.observed.node.as_ref().filter(|_| cx.move_rule().is_on) else {
        return Ok(Some(head_start));
    };
    if node.is_tainted() {
        return Ok(moving::all(cx)?.is_empty().then_some(head_start));
    }
    if let Then::Pause(pause) = &mut head_start.then {
        pause.awaited = Some(Awaited::Taint(node.meta.name.clone()));
    }
    Ok(Some(head_start))
}

/// Their owners believe them to be protected.
fn tell_of_ignored_annotations(pods: &[&Pod]) -> Option<Action> {
    let event = |&pod: &&Pod| {
        let message = format!("This pod is about to be evicted: {}", ignored_annotation(pod)?);
        Some((pod.into(), KubeEvent::warning("DoNotDisruptIgnored", message)))
    };
    let events: Vec<_> = pods.iter().filter_map(event).collect();
    (!events.is_empty()).then_some(Action::NotifyTenants(events))
}

/// Pauses, with the block on the claim. The other conditions are Karpenter's to write.
fn report(cx: Context, claim: &Claim, pause: Pause) -> Plan {
    // Without this, a claim that was blocked for an hour would look abandoned the moment it is freed.
    let note_if_freed = |new: Option<&Block>| {
        let was_held = claim.conditions.block_reason().is_some_and(holds_any_driver);
        let is_held = new.is_some_and(|block| holds_any_driver(block.reason));
        if was_held && !is_held { vec![Annotation::UnblockedAt.at(cx.now)] } else { vec![] }
    };
    let shown = block_change::show(cx, claim, pause.paced(Pace::SLOW), claim.conditions.clone(), note_if_freed);
    Plan::pause_after(shown.actions, shown.pause)
}

/// With the annotation on the claim, the next plan is `own`'s.
fn take_over(cx: Context, claim: &Claim, step: Step) -> Plan {
    let message = "Karpenter has not moved this unblocked claim for 10 minutes, so nodeclaim-reaper drives it";
    let post = posts::about(cx, claim, PostType::Takeover, 0, &[]);
    let mut actions = posts::with(cx, Action::Annotate, vec![Annotation::TakenOverAt.at(cx.now)], post);
    actions.extend([Action::TakeOver, Action::warn("TakenOver", message)]);
    Plan::act(step, actions)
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
