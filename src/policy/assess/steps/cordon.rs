//! The first writes: the deadline goes on the claim, and each Node is tainted and then deleted.

use super::unfinished::Unfinished;
use crate::{
    model::{Annotation, Annotations, Claim, Instance, Node, TimeExt},
    policy::{
        action::Action,
        assess::phase::Phase,
        facts::{Need, context::Context},
    },
};

pub fn cordon<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    Ok((!missing_writes(cx).is_empty()).then(|| Phase::Cordon(instance).into()))
}

pub fn missing_writes(cx: Context) -> Vec<Action> {
    let mut writes = vec![];
    writes.extend(cx.facts.claim().and_then(|claim| record_deadline(cx, claim)));
    for node in cx.facts.nodes() {
        writes.extend(taint(cx, node));
        writes.extend(delete(node));
    }
    writes
}

fn record_deadline(cx: Context, claim: &Claim) -> Option<Action> {
    let mut changes = cx.facts.order.as_ref().map_or(vec![], |order| order.deadline_for(claim, cx.now));
    if changes.is_empty() && !claim.meta.annotations.contains_key(&Annotation::Deadline) {
        changes.extend(claim.grace_deadline().map(|deadline| Annotation::Deadline.at(deadline)));
    }
    (!changes.is_empty()).then_some(Action::Annotate(changes))
}

fn taint(cx: Context, node: &Node) -> Option<Action> {
    let annotations = missing_annotations(cx, node);
    let is_done = node.is_tainted() && node.excluded_from_load_balancers && annotations.is_empty();
    (!is_done).then(|| Action::Cordon(node.meta.name.clone(), annotations))
}

/// They keep the work alive should the claim and every message be lost.
fn missing_annotations(cx: Context, node: &Node) -> Annotations {
    let has_claim = cx.facts.claim().is_some();
    let mut annotations = vec![];
    if !node.is_tainted() || node.meta.time(Annotation::CordonedAt).is_none() {
        let by_karpenter = node.meta.deleted.filter(|_| node.is_tainted() && has_claim);
        annotations.push(Annotation::CordonedAt.at(by_karpenter.unwrap_or(cx.now)));
    }
    if !has_claim
        && let Some(ordered) = cx.facts.ordered_deadline()
        && node.meta.time(Annotation::Deadline).is_none_or(|current| ordered.whole() < current)
    {
        annotations.push(Annotation::Deadline.at(ordered));
    }
    annotations
}

/// Without the finalizer the Node would go at once, undrained.
fn delete(node: &Node) -> Option<Action> {
    let is_due = node.meta.has_finalizer() && node.meta.deleted.is_none();
    is_due.then(|| Action::DeleteNode(node.meta.name.clone()))
}
