//! Which of a Node's pods are being moved or are about to be, and how far each is.

use super::pods::{needs_eviction, next_tier, require_coverage, to_leave, what_holds};
use crate::{
    model::{Deployment, Lineage, Move, Parent, Pod, TimeExt, mins},
    policy::{
        assess::{
            movable::{Case, Movable, Obstacle, candidate},
            phase::{PodCause, Stage},
        },
        facts::{Need, context::Context, driver::Driver},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// How long a Deployment is left alone after a move of it has failed.
const AFTER_A_FAILURE: Duration = mins(60);

/// Those that are detached, and those whose turn it is and that a move will free.
pub fn all(cx: Context<'_>) -> Result<Vec<(&Pod, Stage<'_>)>, Need> {
    let pods = to_leave(cx)?;
    let (tier, mut moves) = (next_tier(cx, &pods), vec![]);
    for pod in pods.into_iter().filter(|pod| needs_eviction(cx, pod)) {
        let stage = if tier.contains(&pod) { stage(cx, pod)? } else { of_detached(cx, pod)? };
        moves.extend(stage.map(|stage| (pod, stage)));
    }
    Ok(moves)
}

/// `None` for a pod that no move will free.
pub fn stage<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Option<Stage<'a>>, Need> {
    if let Some(stage) = under_way(cx, pod)? {
        return Ok(Some(stage));
    }
    if !cx.move_rule().is_on {
        return Ok(None);
    }
    let movable = judge(cx, pod)?;
    let is_shown_as_held =
        cx.facts.claim().is_some_and(|claim| claim.held_pods().iter().any(|held| held.uid == pod.uid));
    if movable.as_ref().is_err_and(Obstacle::may_be_a_moves_doing) && !is_shown_as_held {
        // Another replica may have detached a pod of this Node since this pass read its list.
        cx.live_node()?;
    }
    Ok(movable.ok().map(Stage::Due))
}

/// Whether we must not evict it yet. Budgets know nothing of `minReadySeconds`, or of which pod a replacement is for.
pub fn must_stay<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<bool, Need> {
    Ok(matches!(under_way(cx, pod)?, Some(Stage::Starting(..) | Stage::Queued { .. })))
}

fn under_way<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Option<Stage<'a>>, Need> {
    if let Some(stage) = of_detached(cx, pod)? {
        return Ok(Some(stage));
    }
    if !cx.move_rule().is_on {
        return Ok(None);
    }
    Ok(ahead_of(cx, pod)?.map(|(node, behind)| Stage::Queued { node, behind }))
}

fn of_detached<'a>(cx: Context<'a>, pod: &Pod) -> Result<Option<Stage<'a>>, Need> {
    let Some(open) = cx.move_of(pod)?.filter(|listed| listed.is_open() && listed.has_detached(pod)) else {
        return Ok(None);
    };
    let parent = cx.parent(&open.lineage)?;
    Ok(Some(if is_replaced(&open, parent, cx.now) { Stage::Replaced(open) } else { Stage::Starting(open, parent) }))
}

/// The first of its Deployment's other moves, with its Node's name, if only that keeps the pod from its own.
pub fn ahead_of<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Option<(String, Move)>, Need> {
    let Some(lineage) = Lineage::of(pod).filter(|_| !pod.refuses_moves) else { return Ok(None) };
    let mut others = cx.moves_of_deployment(&lineage)?;
    others.retain(|(_, other)| other.uid != pod.uid && other.is_open() && cx.now < other.until);
    let Some(first) = others.into_iter().min_by_key(|(_, other)| (other.since, other.uid.clone())) else {
        return Ok(None);
    };
    let only_budget_holds = what_holds(cx, pod)?.iter().all(|cause| matches!(cause, PodCause::Budget { .. }));
    Ok(only_budget_holds.then_some(first))
}

/// Whether the Deployment would have all its available pods without the detached one.
pub fn is_replaced(open: &Move, parent: &Parent, now: Timestamp) -> bool {
    let Parent::Deployment(deployment) = parent else { return false };
    let available = deployment.pods.iter().filter(|pod| pod.uid != open.uid && deployment.is_available(pod, now));
    available.count() as i64 >= open.replicas.min(deployment.replicas)
}

/// Whether it could be moved, were moving on.
pub fn judge<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Movable<'a>, Need> {
    if cx.move_of(pod)?.is_some_and(|listed| listed.has_detached(pod)) {
        return Ok(Err(Obstacle::StillDetached));
    }
    let (lineage, budget) = match candidate(pod, &what_holds(cx, pod)?, cx.now) {
        Ok(candidate) => candidate,
        Err(obstacle) => return Ok(Err(obstacle)),
    };
    if cx.policy.moving.is_refused_by(cx.nodepool()) {
        return Ok(Err(Obstacle::NodePoolRefuses));
    }
    // An operator who asks for a move has the right to one try.
    let counts_from = if cx.facts.order.is_some() { cx.facts.task.since } else { Timestamp::MIN };
    let moves = cx.moves_of_deployment(&lineage)?;
    if let Some(obstacle) = moves.iter().find_map(|(_, other)| recent_failure(other, counts_from, cx.now)) {
        return Ok(Err(obstacle));
    }
    require_coverage(cx)?;
    let case = Case { pod, lineage, budget, budgets: cx.budgets()?, now: cx.now };
    Ok(case.judge(&cx.facts.observed.moves)?.and_then(|deployment| unless_karpenter_hurries(cx, deployment)))
}

pub fn recent_failure(listed: &Move, counts_from: Timestamp, now: Timestamp) -> Option<Obstacle> {
    let until = listed.failure().filter(|failure| failure.at >= counts_from)?.at.plus(AFTER_A_FAILURE).whole();
    (now < until).then(|| Obstacle::HasFailed { pod: listed.pod.clone(), until })
}

/// It may drive without a Lease to show for it.
fn unless_karpenter_hurries<'a>(cx: Context, deployment: &'a Deployment) -> Movable<'a> {
    let karpenter_drives = cx.facts.claim().is_some_and(|claim| Driver::of_claim(cx, claim) == Driver::Karpenter);
    if karpenter_drives && !deployment.min_ready.is_zero() { Err(Obstacle::MinReady) } else { Ok(deployment) }
}
