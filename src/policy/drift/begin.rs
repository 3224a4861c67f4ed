//! Begins a roll: take a turn, take a place under `roll_limit`, and cordon the Node.

use super::{
    gate::Gate,
    holds::Outlook,
    pods::{Pods, pods, room, why_in_vain},
    settle::call_off_on_the_claim,
};
use crate::{
    model::{Annotation, Claim, Roll, TimeExt, secs},
    policy::{
        action::Action,
        assess::phase::Step,
        escalate::escalate,
        facts::context::Context,
        plan::{
            Plan, Planned, Then,
            pause::{Pause, Wait},
            turn::{self, Progress, Turn},
        },
    },
};

pub fn plan(cx: Context, claim: &Claim) -> Planned {
    let (gate, node) = (Gate::of(cx), cx.node()?);
    // `settle` has found nothing against it.
    if let Some((roll, node)) = claim.roll().zip(node) {
        let message = format!(
            "Node {} is cordoned until {}, so that its pods leave and Karpenter replaces it",
            node.meta.name,
            roll.until.whole()
        );
        let cordon = Action::CordonForRoll(node.meta.name.clone(), roll);
        return Ok(Plan::act(Step::Cordon, vec![cordon, Action::notify("RollBegun", message)]));
    }
    if !gate.is_due(claim) {
        return Ok(step_back(claim).unwrap_or(Plan::ignore("it is not due for a roll")));
    }
    let roll = new_roll(cx, claim, node.and_then(|node| node.roll()));
    let pods = pods(cx, claim, roll.until)?;
    if gate.bar(claim, node, &pods.holds, &room(cx, claim)?).is_some() {
        return pass_over(cx, claim, pods);
    }
    if let Some(why) = why_in_vain(cx, &pods)? {
        return Ok(call_off_on_the_claim(cx, roll, &why, false));
    }
    let rolling = &cx.policy.rolling;
    let progress = |other: &Claim| {
        if rolling.group(other) != rolling.group(claim) {
            Progress::Irrelevant
        } else if other.is_rolling() {
            Progress::UnderWay
        } else if other.is_terminating() {
            Progress::Irrelevant
        } else {
            Progress::NotBegun
        }
    };
    Ok(match turn::ask(cx, claim, Annotation::RollTurn, rolling.rule(claim).limit, progress)? {
        Turn::Go => Plan::act(Step::Inspect, vec![Action::BeginRoll(vec![Annotation::Roll.json(&roll)])]),
        Turn::Take => Plan::act(Step::Inspect, vec![Action::Annotate(vec![Annotation::RollTurn.at(cx.now)])]),
        Turn::Wait => Plan::pause(Pause::new(Step::Inspect, Wait::Roll, cx.now, "it waits for its turn")),
        Turn::StepBack => pass_over(cx, claim, pods)?,
    })
}

fn new_roll(cx: Context, claim: &Claim, last: Option<Roll>) -> Roll {
    // No replica's clock may date it before the Node's last one.
    let since = last.map_or(cx.now, |last| cx.now.max(last.since.plus(secs(1))));
    let deadline = Gate::of(cx).deadline().map_or(cx.now, |deadline| deadline.at.max(cx.now));
    let by = cx.facts.order.as_ref().map(|order| order.by.clone());
    Roll { since, until: deadline.plus(cx.policy.rolling.rule(claim).timeout), by, called_off: None }
}

fn step_back(claim: &Claim) -> Option<Plan> {
    let has_turn = claim.meta.annotations.contains_key(&Annotation::RollTurn);
    has_turn.then(|| Plan::act(Step::Inspect, vec![Action::Annotate(vec![(Annotation::RollTurn, None)])]))
}

/// Tells the owners of the pods that a roll may not get to leave. The leader's next survey brings the next pass.
fn pass_over(cx: Context, claim: &Claim, pods: Pods) -> Planned {
    if let Some(plan) = step_back(claim) {
        return Ok(plan);
    }
    let lasting = pods.blockers.into_iter().filter(|(_, outlook)| *outlook != Outlook::Clears);
    let blockers: Vec<_> = lasting.map(|(blocker, _)| blocker).collect();
    let held = Pause::new(Step::Inspect, Wait::Roll, cx.now, "it is held").held_by(cx, &blockers);
    let plan = escalate(cx, claim, Plan::pause(held))?;
    Ok(if matches!(plan.then, Then::Pause(_)) { Plan::ignore("no roll of it begins now") } else { plan })
}
