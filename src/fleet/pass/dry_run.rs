//! What `observe` does in place of an action.

use crate::{
    model::{Annotation, Annotations, ConditionStatus, ConditionType, Eviction, FINALIZER, Node, Pod, Relabel, Taint},
    policy::{Action, Facts},
};
use jiff::Timestamp;
use std::sync::Arc;

/// Changes the facts as the action would, so that the pass goes on to show its later actions.
pub fn pretend(action: &Action, facts: &mut Facts, now: Timestamp) {
    facts.answers.dry_run = true;
    match action {
        Action::Annotate(annotations) | Action::Force(annotations) | Action::BeginRoll(annotations) => {
            if let Some(claim) = &mut facts.observed.claim {
                Arc::make_mut(claim).meta.annotate(annotations);
            }
        }
        Action::SetConditions(conditions) => {
            if let Some(claim) = &mut facts.observed.claim {
                Arc::make_mut(claim).conditions = conditions.clone();
            }
        }
        Action::Cordon(name, annotations) => cordon(name, annotations, facts),
        Action::CordonForRoll(name, roll) | Action::UndoRoll(name, roll) => {
            if let Some(node) = node_named(name, facts) {
                node.meta.annotate(&vec![Annotation::Roll.json(roll)]);
                node.unschedulable = roll.is_open();
            }
        }
        Action::DeleteNode(name) => {
            if let Some(node) = node_named(name, facts) {
                node.meta.deleted = Some(now);
            }
        }
        Action::MarkOutOfService(name) => {
            if let Some(node) = node_named(name, facts) {
                node.taints.push(Taint::out_of_service(now));
            }
        }
        Action::ReleaseNode(name) => {
            if let Some(node) = node_named(name, facts) {
                node.meta.finalizers.retain(|finalizer| finalizer != FINALIZER);
            }
        }
        Action::ReleaseClaim => {
            if let Some(claim) = &mut facts.observed.claim {
                Arc::make_mut(claim).meta.finalizers.retain(|finalizer| finalizer != FINALIZER);
            }
        }
        Action::NotifyTenants(events) => {
            facts.answers.notified.extend(events.iter().map(|(about, _)| (about.uid.clone(), true)));
        }
        Action::WarnTenants(events) => {
            facts.answers.warned = Some((events.iter().map(|(pod, _)| pod.uid.clone()).collect(), true));
        }
        Action::RemindTenants(_) => facts.answers.reminded = Some(true),
        Action::Post(_) => facts.answers.posted = Some(true),
        Action::Evict(pods) | Action::TryEvict(pods) | Action::DeletePods(pods, _) | Action::RemoveDeadPods(pods) => {
            facts.answers.evictions.extend(pods.iter().map(|pod| (pod.uid.clone(), Eviction::Pretended)));
        }
        Action::Terminate(..) => facts.answers.terminate = Some(Ok(())),
        Action::ListMoves(name, moves) => {
            if let Some(node) = node_named(name, facts) {
                node.meta.annotate(&vec![Annotation::of_moves(moves)]);
            }
        }
        Action::DetachPod(pod, _) => relabel(pod, Relabel::Detach, facts),
        Action::PutPodBack(pod) => relabel(pod, Relabel::PutBack, facts),
        Action::DeleteDetachedPod(pod) => {
            facts.observed.pods.iter_mut().for_each(|pods| pods.retain(|other| other.uid != pod.uid))
        }
        Action::DeleteClaim(_) => {
            if let Some(claim) = &mut facts.observed.claim {
                Arc::make_mut(claim).meta.deleted.get_or_insert(now);
            }
        }
        Action::ReportMove(..)
        | Action::Record(_)
        | Action::RecordAgain(_)
        | Action::Notify(_)
        | Action::NoteProgress(_)
        | Action::TakeOver => {}
    }
}

/// Dated back to the deletion, or no pass would get beyond the least time that a drain takes.
fn cordon(name: &str, annotations: &Annotations, facts: &mut Facts) {
    let mut began = facts.task.since;
    if let Some(claim) = &mut facts.observed.claim
        && let Some(deleted) = claim.meta.deleted
    {
        began = deleted;
        Arc::make_mut(claim).conditions.advance(ConditionType::Drained, ConditionStatus::Unknown, "Draining", deleted);
    }
    if let Some(node) = node_named(name, facts) {
        node.meta.annotate(annotations);
        node.meta.annotate(&vec![Annotation::CordonedAt.at(began)]);
        node.taints.push(Taint::disrupted());
        node.excluded_from_load_balancers = true;
    }
}

fn relabel(pod: &Pod, how: Relabel, facts: &mut Facts) {
    if let Some(listed) = facts.observed.pods.iter_mut().flatten().find(|listed| listed.uid == pod.uid) {
        listed.labels = how.applied_to(&pod.labels);
    }
}

fn node_named<'a>(name: &str, facts: &'a mut Facts) -> Option<&'a mut Node> {
    let mut nodes = facts.observed.node.iter_mut().chain(&mut facts.observed.duplicate_nodes);
    nodes.find(|node| node.meta.name == name).map(Arc::make_mut)
}
