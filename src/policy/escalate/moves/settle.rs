//! Ends the moves that a Node lists, or undoes them. It runs before any other plan, and also where moving is off.

use super::{
    course::{Course, next_for},
    event,
};
use crate::{
    model::{Annotation, CalledOff, Move, MoveResult, Node, Parent, Pod, TimeExt, listed, secs},
    policy::{
        action::{Action, KubeEvent},
        assess::phase::Step,
        facts::{Need, context::Context},
        plan::{
            Plan,
            awaited::Awaited,
            pause::{Pause, Wait},
        },
    },
};
use std::time::Duration;

/// The time that a ReplicaSet and a budget get to take in a pod that has been put back, before it is judged again.
const ADOPTION: Duration = secs(1);

pub fn settle(cx: Context) -> Result<Option<Plan>, Need> {
    let is_recall = cx.facts.order.as_ref().is_some_and(|order| order.recall.is_some());
    if cx.facts.answers.failure.is_some() {
        return Ok(Plan::after_failure(cx).filter(|_| is_recall));
    }
    for node in cx.facts.nodes() {
        let mut actions = update_list(cx, node)?;
        if actions.is_empty() {
            actions = undo(cx, node)?;
        }
        if !actions.is_empty() {
            return Ok(Some(Plan::act(Step::Drain, actions)));
        }
    }
    if is_recall {
        return Ok(Some(Plan::done(Step::Drain, vec![])));
    }
    let adoption = Pause::until(Step::Drain, Wait::Move, cx.now.plus(ADOPTION), "a pod has been put back");
    Ok((!cx.facts.answers.put_back.is_empty()).then(|| Plan::pause(adoption.awaiting(Awaited::Time))))
}

/// Drops the moves whose pods have left, and ends those that cannot go on.
fn update_list(cx: Context, node: &Node) -> Result<Vec<Action>, Need> {
    let (mut kept, mut moved, mut reports) = (vec![], vec![], vec![]);
    for mut one in node.moves() {
        let pod = pod_of(cx, &one)?;
        let was_detached = pod.is_none_or(|pod| one.has_detached(pod));
        let Some(pod) = pod.filter(|pod| is_running(cx, pod)) else {
            if one.is_open() && was_detached {
                let result = result_of(cx, &one)?;
                moved.extend((result == MoveResult::Moved).then(|| one.clone()));
                reports.push(report_end(&one, result, node));
            }
            continue;
        };
        match next_for(cx, &one, pod)? {
            Course::GoOn => {}
            Course::Renew(until) => one.until = until,
            Course::Evict => return cx.live_node().map(|_| vec![Action::Evict(vec![pod.clone()])]),
            Course::CallOff(called_off) => {
                reports.extend((was_detached || called_off.failed).then(|| report_undoing(&one, &called_off)));
                one.called_off = Some(called_off);
            }
        }
        kept.push(one);
    }
    if kept == node.moves() {
        return Ok(vec![]);
    }
    let for_the_record = cx.facts.claim().filter(|_| !moved.is_empty()).map(|claim| {
        let name = |one: &Move| format!("{}/{}", one.lineage.namespace, one.pod);
        let mut changes = claim.note_owners(moved.iter().filter_map(|one| Some((name(one), one.owner.clone()?))));
        changes.push(Annotation::MovedPods.json(&listed(claim.moved_pods().into_iter().chain(moved.iter().map(name)))));
        Action::Annotate(changes)
    });
    // The reports come last, so that only the replica whose list was written makes them.
    Ok(for_the_record.into_iter().chain([Action::ListMoves(node.meta.name.clone(), kept)]).chain(reports).collect())
}

/// Gives the pods of moves that have been called off back to their ReplicaSets.
fn undo(cx: Context, node: &Node) -> Result<Vec<Action>, Need> {
    let mut actions = vec![];
    for one in node.moves().into_iter().filter(|one| !one.is_open()) {
        let Some(pod) = pod_of(cx, &one)?.filter(|pod| one.has_detached(pod)) else { continue };
        if cx.facts.answers.refused_moves.contains_key(&pod.uid) {
            continue;
        }
        // The cache may not have a new move of the same pod yet.
        cx.live_node()?;
        match cx.parent(&one.lineage)? {
            parent if one.has_lost(parent) => actions.push(Action::DeleteDetachedPod(Box::new(pod.clone()))),
            // Nothing would adopt it. It serves until its budget lets it go.
            Parent::Deployment(deployment) if !deployment.has_the_replica_set => {}
            _ => actions.push(Action::PutPodBack(Box::new(pod.clone()))),
        }
    }
    Ok(actions)
}

fn pod_of<'a>(cx: Context<'a>, one: &Move) -> Result<Option<&'a Pod>, Need> {
    Ok(cx.pods()?.iter().find(|pod| pod.uid == one.uid))
}

fn is_running(cx: Context, pod: &Pod) -> bool {
    pod.deleted.is_none() && !pod.is_finished() && !cx.facts.is_terminated()
}

fn result_of(cx: Context, ended: &Move) -> Result<MoveResult, Need> {
    let Parent::Deployment(deployment) = cx.parent(&ended.lineage)? else { return Ok(MoveResult::CutShort) };
    let ready = deployment.pods.iter().filter(|pod| pod.uid != ended.uid && pod.ready_since.is_some()).count();
    Ok(if ready as i64 >= ended.replicas.min(deployment.replicas) { MoveResult::Moved } else { MoveResult::CutShort })
}

fn report_end(ended: &Move, result: MoveResult, node: &Node) -> Action {
    let left = format!("Pod {} has left Node {}", ended.pod, node.meta.name);
    let said = match result {
        MoveResult::Moved => KubeEvent::normal("MoveEnded", format!("{left}, after its replacement had started")),
        MoveResult::CutShort | MoveResult::Failed | MoveResult::Undone => {
            KubeEvent::warning("MoveEnded", format!("{left} before its replacement was ready"))
        }
    };
    Action::ReportMove(result, event(ended, said))
}

fn report_undoing(one: &Move, called_off: &CalledOff) -> Action {
    let message = format!("The move of pod {} is undone: {}", one.pod, called_off.why);
    let result = if called_off.failed { MoveResult::Failed } else { MoveResult::Undone };
    let said = KubeEvent { warning: called_off.failed, ..KubeEvent::normal("MoveUndone", message) };
    Action::ReportMove(result, event(one, said))
}
