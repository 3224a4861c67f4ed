//! When a claim that nobody has deleted should be.

pub mod deletion;
mod instance;
mod maintenance;
mod rebalance;

pub use maintenance::maintenance_due;

use super::{
    assess::{
        phase::Step,
        steps::inspect::{Inspection, inspect},
    },
    facts::{Order, context::Context, driver::Driver},
    plan::{
        Plan, Planned,
        head_start::{RELEASE_GRACE, defer_to_karpenter},
        pause::Pause,
    },
};
use crate::model::{Cause, Claim, Hint, TimeExt};
use deletion::delete;

pub fn plan(cx: Context, claim: &Claim) -> Planned {
    if let Some(plan) = Plan::after_failure(cx) {
        return Ok(plan);
    }
    match (&cx.facts.task.hint, &cx.facts.order) {
        (Hint::Follow { .. } | Hint::Orphan { .. }, _) => Ok(Plan::ignore("the instance has a claim")),
        (_, Some(order)) if order.roll.is_some() => Ok(Plan::ignore("it is not to be rolled")),
        (_, Some(order)) => ordered(cx, claim, order),
        (Hint::Node { name, .. }, None) => node_deleted(cx, claim, name),
        (Hint::StateChange { state, .. }, None) => instance::changed_state(cx, *state),
        (Hint::Warning { cause, ends_at, .. }, None) => instance::will_be_taken(cx, claim, *cause, *ends_at),
        (Hint::Maintenance { event, start, as_of, .. }, None) => {
            Ok(maintenance::schedule(cx, claim, event, *start, *as_of))
        }
        (Hint::Claim { .. }, None) => maintenance::delete_if_due(cx, claim),
        (Hint::Rebalance { .. }, None) => rebalance::plan(cx, claim),
    }
}

/// An operator has named the claim, so only a sign of the wrong cluster, region or account stops its deletion.
fn ordered(cx: Context, claim: &Claim, order: &Order) -> Planned {
    if let Inspection::Unconfirmed(blocker) = inspect(cx)?
        && deletion::points_elsewhere(cx, blocker.in_words(cx).reason)
    {
        return Ok(Plan::pause(Pause::unconfirmed(cx, &[blocker])));
    }
    Ok(Plan::act(Step::Inspect, delete(order.cause, order.deadline_for(claim, cx.now))))
}

fn node_deleted(cx: Context, claim: &Claim, name: &str) -> Planned {
    let deleted = match cx.node()? {
        Some(node) => node.meta.deleted,
        // A Node without the finalizer goes at once. Karpenter keeps its claim, so beside Karpenter we do too.
        None if Driver::of_cluster(cx) == Driver::Karpenter => None,
        None => (claim.node_name.as_deref() == Some(name)).then_some(cx.now),
    };
    let Some(deleted) = deleted else { return Ok(Plan::ignore("the Node is not being deleted")) };
    if let Some(grace) = defer_to_karpenter(cx, Step::Inspect, deleted.plus(RELEASE_GRACE)) {
        return Ok(grace);
    }
    Ok(Plan::done(Step::Inspect, delete(Cause::NodeDeleted, vec![])))
}
