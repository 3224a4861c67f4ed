//! Undoes a roll that is no longer wanted, and keeps its two marks in step. It runs before any other plan.
//!
//! The claim's mark is written first and removed last. So the limit counts every cordon of ours, and whoever comes
//! after a crash finds what to finish or undo.

use crate::{
    model::{Annotation, CalledOff, Claim, Fault, Node, Roll, TimeExt, printable, secs},
    policy::{
        action::{Action, KubeEvent},
        assess::phase::Step,
        facts::{Need, config::After, context::Context},
        plan::{Plan, Planned},
    },
};
use std::time::Duration;

/// A roll whose Node has not been cordoned by then was refused or left by a crash.
const CORDONED_WITHIN: Duration = secs(30);
/// Lets the roll's own plan end it first, which knows why.
const LAST_CHANCE: Duration = secs(30);
const NOT_CORDONED: &str = "the Node could not be cordoned";

pub fn settle(cx: Context) -> Result<Option<Plan>, Need> {
    let (claim, is_recall) = (cx.facts.claim(), cx.facts.order.as_ref().is_some_and(|order| order.recall.is_some()));
    if claim.is_some_and(Claim::is_terminating) {
        return Ok(None);
    }
    if let Some(fault) = &cx.facts.answers.failure {
        return Ok(claim.and_then(|claim| after_a_refusal(cx, claim, fault)));
    }
    if is_recall && claim.is_some() {
        cx.facts.observed.read_at.claim.ok_or(Need::LiveClaim)?;
    }
    let placed = claim.and_then(Claim::roll);
    if placed.is_none() && cx.open_roll().is_none() {
        return Ok(None);
    }
    let Some(node) = cx.live_node()? else { return Ok(placed.map(|_| give_up_place(cx))) };
    let roll = match (node.roll(), placed.clone()) {
        _ if node.meta.deleted.is_some() => return Ok(None),
        (Some(roll), _) if roll.is_open() => roll,
        (Some(last), Some(placed)) if last.since >= placed.since => return Ok(Some(give_up_place(cx))),
        (_, Some(placed)) => placed,
        (_, None) => return Ok(None),
    };
    if let Some((why, failed)) = why_unwanted(cx, &roll, node) {
        return call_off(cx, &roll, why, failed).map(Some);
    }
    // Someone has removed the claim's mark. If it is only that this pass has not seen it, the write conflicts.
    let marks = vec![Annotation::Roll.json(&roll), Annotation::RollTurn.at(roll.since)];
    Ok(placed.is_none().then(|| Plan::act(Step::Inspect, vec![Action::Annotate(marks)])))
}

/// A Node that refuses every patch must not keep the place from the others, so its claim notes the failure.
fn after_a_refusal(cx: Context, claim: &Claim, fault: &Fault) -> Option<Plan> {
    let is_refused = fault.http_status.is_some_and(|status| [400, 403, 422].contains(&status));
    let roll = claim.roll().filter(|roll| is_refused && has_lapsed(cx, roll) && cx.open_roll().is_none())?;
    Some(call_off_on_the_claim(cx, roll, &format!("{NOT_CORDONED}: {fault}"), true))
}

/// For a roll whose Node has not been cordoned.
pub fn call_off_on_the_claim(cx: Context, roll: Roll, why: &str, failed: bool) -> Plan {
    let called_off = Some(CalledOff { at: cx.now, why: printable(why), failed });
    let marks = vec![Annotation::Roll.json(&Roll { called_off, ..roll }), (Annotation::RollTurn, None)];
    Plan::act(Step::Inspect, vec![Action::Annotate(marks)])
}

fn has_lapsed(cx: Context, roll: &Roll) -> bool {
    cx.now.after(roll.since) > CORDONED_WITHIN
}

fn give_up_place(cx: Context) -> Plan {
    let mut marks = vec![Annotation::Roll, Annotation::RollTurn, Annotation::DeletionTurn];
    // A deletion that was cut short has left these, and a later one must not find a deadline that has passed.
    if let Some(claim) = cx.facts.claim().filter(|claim| claim.is_deleted_for_a_roll()) {
        marks.extend([Annotation::Cause, Annotation::Held, Annotation::HeldPods]);
        let has_our_deadline = claim.meta.annotations.contains_key(&Annotation::DeadlineSetBy);
        marks.extend([Annotation::Deadline, Annotation::DeadlineSetBy].into_iter().filter(|_| has_our_deadline));
    }
    Plan::act(Step::Inspect, vec![Action::Annotate(marks.into_iter().map(|mark| (mark, None)).collect())])
}

/// With whether that counts as a failure, after which the fleet waits a day.
fn why_unwanted(cx: Context, roll: &Roll, node: &Node) -> Option<(&'static str, bool)> {
    let Some(claim) = cx.facts.claim() else { return Some(("its claim has gone", false)) };
    // A command and the fleet have settings of their own, so neither turns off the other's rolls.
    let is_fleets_own = cx.facts.order.is_none() && roll.by.is_none();
    let is_cordoned = node.open_roll().is_some();
    if cx.facts.order.as_ref().is_some_and(|order| order.recalls(roll.by.as_ref())) {
        Some(("an operator has stopped it", false))
    } else if is_fleets_own && cx.policy.rolling.rule(claim).after == After::Off {
        Some(("rolling has been turned off", false))
    } else if claim.drifted_at().is_none() {
        Some(("the claim is no longer drifted", false))
    } else if node.do_not_disrupt {
        Some(("the Node has been annotated against it", false))
    } else if is_cordoned && !node.unschedulable {
        Some(("someone has uncordoned the Node", true))
    } else if !is_cordoned && node.unschedulable {
        Some(("someone else has cordoned the Node", false))
    } else if !is_cordoned && has_lapsed(cx, roll) {
        Some((NOT_CORDONED, true))
    } else if cx.now > roll.until.plus(roll.until.after(roll.since) + LAST_CHANCE) {
        // A roll may wait for its force as long again. Whatever fails, it gets no more.
        Some(("its time ran out twice over. The log says if a call failed, or its instance was not confirmed", true))
    } else {
        None
    }
}

/// Lifts our cordon. The Node then no longer has to go, which undoes its moves.
pub fn call_off(cx: Context, roll: &Roll, why: &str, failed: bool) -> Planned {
    let Some(node) = cx.live_node()? else { return Ok(give_up_place(cx)) };
    let called_off = CalledOff { at: cx.now, why: printable(why), failed };
    let message = printable(&format!("The roll of Node {} is undone: {why}", node.meta.name));
    let round = roll.since.as_second().unsigned_abs();
    let event = KubeEvent { warning: failed, round, ..KubeEvent::normal("RollUndone", message) };
    let undo = Action::UndoRoll(node.meta.name.clone(), Roll { called_off: Some(called_off), ..roll.clone() });
    Ok(Plan::act(Step::Cordon, vec![undo, Action::Notify(event)]))
}
