//! While the Node is cordoned: move what can be moved, and wait for Karpenter, until the time is up.

use super::{
    gate::Gate,
    pods::{Pods, pods, room, unshown, why_in_vain},
    room::Room,
    settle::call_off,
};
use crate::{
    model::{Annotation, Cause, Claim, Pod, Roll, TimeExt, secs},
    policy::{
        action::Action,
        assess::{
            phase::{Stage, Step},
            steps::pods::to_leave,
        },
        escalate::{escalate, moves},
        facts::{Need, RollDeadline, context::Context},
        interruptions::deletion::{delete, wait_for_confirmation},
        plan::{
            Plan, Planned,
            pace::Pace,
            pause::{Pause, Wait},
            turn::{self, Progress, Turn},
        },
        termination::trace,
    },
};
use jiff::Timestamp;
use std::time::Duration;

const OWNERS_HEAD_START: Duration = secs(20);

pub fn plan(cx: Context, claim: &Claim, roll: &Roll) -> Planned {
    let pods = pods(cx, claim, roll.until)?;
    // Karpenter would evict only once nothing else holds the Node, and the Deployment's next move cannot wait for that.
    let is_replaced = |(pod, stage): &&(&Pod, Stage)| {
        matches!(stage, Stage::Replaced(_)) && cx.facts.eviction(pod).is_none() && !cx.is_do_not_disrupt(pod)
    };
    let replaced: Vec<_> = pods.moves.iter().filter(is_replaced).map(|(pod, _)| (*pod).clone()).collect();
    if !replaced.is_empty() {
        cx.live_node()?;
        return Ok(Plan::act(Step::Drain, vec![Action::Evict(replaced)]));
    }

    let mut pause = waiting(cx, roll, &pods)?;
    let forced_from = forced_from(cx, claim, roll, &pods)?;
    // Only whoever began it knows whether it is to end in a force.
    let is_own = roll.by.as_ref() == cx.facts.order.as_ref().map(|order| &order.by);
    let mut ends = if is_own { roll.until } else { roll.until.plus(OWNERS_HEAD_START) };
    if let Some(from) = forced_from {
        if cx.now >= from
            && let Some(plan) = delete_in_turn(cx, claim, &pause)?
        {
            return Ok(plan);
        }
        // The NodePool's budget may be in use just then.
        ends = ends.max(from.plus(cx.policy.rolling.rule(claim).timeout));
    }
    pause = forced_from.into_iter().chain([ends]).filter(|time| *time > cx.now).fold(pause, Pause::waking_by);
    if cx.now >= ends {
        return call_off(cx, roll, &format!("its time ran out: {}", cause(&pause)), true);
    }
    if let Some(why) = why_in_vain(cx, &pods)? {
        return call_off(cx, roll, &why, false);
    }
    if is_own && forced_from.is_none() && pods.moves.is_empty() && has_a_failed_move(cx, roll, &pause)? {
        return call_off(cx, roll, cause(&pause), true);
    }
    escalate(cx, claim, moves::begin_among(cx, pods.moves, Plan::pause(pause))?)
}

fn waiting(cx: Context, roll: &Roll, pods: &Pods) -> Result<Pause, Need> {
    let blockers: Vec<_> = pods.blockers.iter().map(|(blocker, _)| blocker.clone()).collect();
    let pause = Pause::new(Step::Drain, Wait::Roll, roll.since, "no pod holds it, and Karpenter has yet to replace it");
    pause.paced(Pace::BLOCKED).held_by(cx, &blockers).moving(cx, &pods.moves)
}

fn cause(pause: &Pause) -> &str {
    pause.block.as_ref().map_or(&pause.detail, |block| block.cause())
}

/// Its pod is not tried again for an hour, and other Nodes are waiting for the place.
fn has_a_failed_move(cx: Context, roll: &Roll, pause: &Pause) -> Result<bool, Need> {
    let held: Vec<_> = cx.pods()?.iter().filter(|pod| pause.names(pod)).map(|pod| &pod.uid).collect();
    Ok(cx.facts.moves().any(|one| one.since >= roll.since && one.failure().is_some() && held.contains(&&one.uid)))
}

/// When the claim is deleted if pods still hold it. `None` where it is not to be.
fn forced_from(cx: Context, claim: &Claim, roll: &Roll, pods: &Pods) -> Result<Option<Timestamp>, Need> {
    let gate = Gate::of(cx);
    if pods.holds.is_empty() || !gate.may_force(claim, &pods.holds) {
        return Ok(None);
    }
    let Some(deadline) = gate.deadline() else { return Ok(roll.by.is_none().then_some(roll.until)) };
    let from = deadline.at.minus(longest_grace(cx, deadline)?);
    // A move puts off no deadline. But a Node whose turn has come after that is owed its moves.
    let has_moves_first = roll.since >= from && !pods.moves.is_empty();
    Ok((!has_moves_first && unshown(cx, deadline)?.is_empty()).then_some(from))
}

/// As much of the pods' grace periods as the preview has promised them.
fn longest_grace(cx: Context, deadline: &RollDeadline) -> Result<Duration, Need> {
    Ok(to_leave(cx)?.iter().map(|pod| pod.grace).max().unwrap_or_default().min(deadline.span))
}

/// Rolls that end together take turns at what the NodePool's budgets allow. `None` where it is not this one's turn.
fn delete_in_turn(cx: Context, claim: &Claim, pause: &Pause) -> Result<Option<Plan>, Need> {
    if !cx.facts.observed.karpenter.replaces_nodes() {
        return Ok(None);
    }
    let Room::Open(places) = room(cx, claim)? else { return Ok(None) };
    if let Some(wait) = wait_for_confirmation(cx)? {
        return Ok(Some(wait));
    }
    // One that has been deleted counts against the budgets themselves.
    let progress = |other: &Claim| {
        let is_rival = other.nodepool == claim.nodepool && !other.is_terminating();
        if is_rival { Progress::NotBegun } else { Progress::Irrelevant }
    };
    let (key, mark) = (Annotation::DeletionTurn, |mark| Plan::act(Step::Inspect, vec![Action::Annotate(vec![mark])]));
    Ok(match turn::ask(cx, claim, key, places, progress)? {
        Turn::Go => Some(delete_claim(cx, claim, pause)?),
        Turn::Take => Some(mark(key.at(cx.now))),
        Turn::Wait => Some(Plan::pause(Pause::new(Step::Inspect, Wait::Roll, cx.now, "it waits for its turn"))),
        Turn::StepBack => claim.meta.annotation(key).map(|_| mark((key, None))),
    })
}

/// From here the claim is an ordinary termination, which Karpenter or `own` drives.
fn delete_claim(cx: Context, claim: &Claim, pause: &Pause) -> Planned {
    let mut annotations = vec![];
    if let Some((deadline, order)) = Gate::of(cx).deadline().zip(cx.facts.order.as_ref()) {
        // A Node whose turn has come late still gives its pods their time.
        let at = deadline.at.max(cx.now.surely_plus(longest_grace(cx, deadline)?));
        annotations.extend(claim.shorten_deadline(at, &order.by, cx.now));
        annotations.extend(trace::held_pods(cx, claim, pause));
    }
    Ok(Plan::act(Step::Inspect, delete(Cause::Drifted, annotations)))
}
