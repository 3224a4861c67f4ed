//! Begins the moves that are due.
//!
//! Replicas share no lock. Each lists its move and then reads the other Nodes' lists, so of two that race for one
//! Deployment, at least one sees the other.

use super::event;
use crate::{
    model::{Deployment, Eviction, Lineage, Move, Pod, TimeExt, printable},
    policy::{
        action::{Action, KubeEvent},
        assess::{
            phase::{Stage, Step},
            steps::moving,
        },
        facts::{Need, context::Context},
        plan::{Plan, Planned, Then, pause::Wait},
    },
};

/// Goes on from a plan that ends in a wait for a move, if one is due.
pub fn begin(cx: Context, plan: Plan) -> Planned {
    if !matches!(&plan.then, Then::Pause(pause) if pause.wait == Wait::Move) {
        return Ok(plan);
    }
    begin_among(cx, moving::all(cx)?, plan)
}

/// The same, for a caller that has picked the pods itself.
pub fn begin_among(cx: Context, moves: Vec<(&Pod, Stage)>, plan: Plan) -> Planned {
    let mut due = vec![];
    for (pod, stage) in moves {
        if let Stage::Due(deployment) = stage {
            due.push((pod, deployment));
        }
    }
    // Admission answers before the budget does, and may refuse the eviction whatever the budget says.
    let unasked = due.iter().filter(|(pod, _)| cx.facts.eviction(pod).is_none());
    let unasked: Vec<_> = unasked.map(|(pod, _)| (*pod).clone()).collect();
    if !unasked.is_empty() {
        return Ok(Plan::act(Step::Drain, vec![Action::TryEvict(unasked)]));
    }
    due.retain(|(pod, _)| matches!(cx.facts.eviction(pod), Some(Eviction::Budget { .. } | Eviction::Pretended)));
    if due.is_empty() {
        return Ok(plan);
    }
    if !cx.facts.observed.moves.restraints_are_fresh {
        return Err(Need::FreshRestraints);
    }
    cx.require_owners(due.iter().map(|(pod, _)| *pod))?;
    let mut actions = list(cx, &due);
    if actions.is_empty() {
        actions = detach(cx, &due)?;
    }
    Ok(if actions.is_empty() { plan } else { Plan::act(Step::Drain, actions) })
}

/// One pod of each Deployment. The others then queue behind it.
fn list(cx: Context, due: &[(&Pod, &Deployment)]) -> Vec<Action> {
    for node in cx.facts.nodes() {
        let mut moves = node.moves();
        for (pod, deployment) in due.iter().filter(|(pod, _)| pod.node == node.meta.name) {
            let Some(lineage) = Lineage::of(pod) else { continue };
            let is_running = |other: &Move| other.is_open() && other.lineage.shares_deployment_with(&lineage);
            if !moves.iter().any(is_running) {
                moves.retain(|earlier| earlier.uid != pod.uid);
                moves.push(new_move(cx, pod, lineage, deployment));
            }
        }
        if moves != node.moves() {
            return vec![Action::ListMoves(node.meta.name.clone(), moves)];
        }
    }
    vec![]
}

fn new_move(cx: Context, pod: &Pod, lineage: Lineage, deployment: &Deployment) -> Move {
    Move {
        pod: pod.name.clone(),
        uid: pod.uid.clone(),
        lineage,
        deployment_uid: deployment.uid.clone(),
        owner: cx.owner_of(pod).map(printable),
        replicas: deployment.replicas,
        since: cx.now,
        until: cx.now.plus(cx.move_rule().timeout),
        by: cx.facts.order.as_ref().map(|order| order.by.clone()),
        called_off: None,
    }
}

fn detach(cx: Context, due: &[(&Pod, &Deployment)]) -> Result<Vec<Action>, Need> {
    let mut actions = vec![];
    for &(pod, deployment) in due {
        let Some(open) = cx.move_of(pod)?.filter(Move::is_open) else { continue };
        // An only replica has no rival.
        if deployment.replicas > 1 && !cx.facts.observed.moves.elsewhere_is_caught_up {
            return Err(Need::CaughtUpMoves);
        }
        let message = format!(
            "Node {} is being removed, and a PodDisruptionBudget holds pod {}. That pod is detached from its \
             ReplicaSet, and keeps running until its replacement is available",
            pod.node, pod.name
        );
        actions.push(Action::DetachPod(Box::new(pod.clone()), event(&open, KubeEvent::normal("MoveBegun", message))));
    }
    Ok(actions)
}
