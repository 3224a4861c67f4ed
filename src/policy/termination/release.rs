//! The end: removing Karpenter's finalizer from the Nodes and the claim of an instance that is gone.

use super::block_change;
use crate::{
    model::{Annotation, Claim, Ending, FINALIZER, Finisher, Record, TimeExt},
    policy::{
        action::Action,
        assess::phase::Step,
        facts::{Need, context::Context},
        plan::{Plan, Planned},
    },
};

pub const ALREADY_RELEASED: &str = "the claim is already released";

pub fn nodes(cx: Context) -> Result<Vec<Action>, Need> {
    cx.node()?;
    let mut actions = vec![];
    for node in cx.facts.nodes() {
        if node.meta.deleted.is_none() {
            actions.push(Action::DeleteNode(node.meta.name.clone()));
        }
        if node.meta.has_finalizer() {
            actions.push(Action::ReleaseNode(node.meta.name.clone()));
        }
    }
    Ok(actions)
}

/// The record goes out before the finalizer does, so that a crash between them can only repeat it.
pub fn claim(cx: Context, claim: &Claim, ending: Ending) -> Planned {
    let mut actions = nodes(cx)?;
    // Another controller's finalizer will keep the claim, so the work is not over with ours.
    let is_kept = claim.meta.finalizers.iter().any(|finalizer| finalizer != FINALIZER);
    let conclude = if is_kept { Plan::act } else { Plan::done };
    if !claim.meta.has_finalizer() {
        return Ok(conclude(Step::Release, actions));
    }
    // Tells the replica that sees the claim go that we finished it, and not Karpenter.
    if !claim.bears_our_mark() {
        actions.push(Action::Annotate(vec![Annotation::TakenOverAt.at(cx.now)]));
    }
    if !cx.facts.answers.recorded {
        actions.push(Action::Record(Box::new(record(cx, claim, ending))));
    }
    if is_kept && claim.conditions.block().is_some() {
        actions.push(block_change::clear(cx, claim));
    }
    actions.push(Action::ReleaseClaim);
    // A claim that never had a Node is spared the write: those come and go in thousands when launches fail.
    if claim.node_name.is_some() {
        actions.push(Action::progress("Released", "The instance is gone, so the finalizer was removed"));
    }
    Ok(conclude(Step::Release, actions))
}

fn record(cx: Context, claim: &Claim, ending: Ending) -> Record {
    let mut record =
        Record { ending, finished_by: Finisher::Reaper, ..Record::of_claim(claim, cx.policy.key(), cx.now) };
    record.times.cordoned = cx.facts.observed.node.as_ref().and_then(|node| node.meta.time(Annotation::CordonedAt));
    record.times.gone = Some(cx.gone_since().whole());
    record.times.released = Some(cx.now.whole());
    record
}
