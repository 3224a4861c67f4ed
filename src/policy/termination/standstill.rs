//! Since when a drain by Karpenter has stood still. No condition changes as pods leave, so we count the pods.
//!
//! A chain remembers the count only until the next resync. So a drain that does stand still has it noted on its claim,
//! and one that moves costs no write.

use crate::{
    model::{Annotation, Claim, ConditionType, PodCount, TimeExt, mins},
    policy::{action::Action, facts::context::Context, plan::pause::Pause},
};
use jiff::Timestamp;
use std::time::Duration;

/// A healthy drain never goes this long without a pod leaving or stopping.
const WORTH_NOTING: Duration = mins(1);

/// When a pod may last have left. `None` unless the drain has begun and is not known to be over.
pub fn since(cx: Context, claim: &Claim) -> Option<Timestamp> {
    let count = pod_count(cx, claim)?;
    Some(noted(claim, count).map_or(cx.pods_unchanged_since(), |noted| noted.min(cx.now)))
}

/// The write that notes it, if one is due. `pause` dates from the last movement that the claim itself shows.
pub fn note(cx: Context, claim: &Claim, pause: &Pause) -> Option<Action> {
    let count = pod_count(cx, claim).filter(|count| noted(claim, *count).is_none())?;
    let (since, task) = (cx.pods_unchanged_since(), &cx.facts.task);
    let chain_is_too_short = task.expires.after(task.since) < 2 * WORTH_NOTING;
    let is_due = cx.now.after(since.max(pause.since)) >= WORTH_NOTING || chain_is_too_short && pause.is_overdue(cx.now);
    is_due.then(|| Action::Annotate(vec![Annotation::Standstill.json(&PodCount { count, since: since.whole() })]))
}

fn pod_count(cx: Context, claim: &Claim) -> Option<usize> {
    let ends = [ConditionType::Drained, ConditionType::InstanceTerminating];
    let is_draining = cx.facts.nodes().any(|node| node.is_tainted())
        && ends.into_iter().all(|end| claim.conditions.reached(end).is_none());
    cx.facts.observed.pods.as_ref().filter(|_| is_draining).map(Vec::len)
}

fn noted(claim: &Claim, count: usize) -> Option<Timestamp> {
    let noted: PodCount = claim.meta.json(Annotation::Standstill)?;
    (noted.count == count).then_some(noted.since)
}
