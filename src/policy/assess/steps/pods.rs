//! Which of a Node's pods must leave, whose turn it is, and what holds each.

use crate::{
    model::{Budget, Closed, Eviction, Pod, Reading, TimeExt, secs},
    policy::{
        assess::phase::PodCause,
        facts::{Need, context::Context},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// How long after a pod's grace period a controller gets to remove its finalizer.
pub const FINALIZER_PATIENCE: Duration = secs(10);

/// By tier and then by name, so that a block names the same pod each time.
pub fn to_leave(cx: Context<'_>) -> Result<Vec<&Pod>, Need> {
    let mut pods: Vec<&Pod> = cx.pods()?.iter().collect();
    pods.retain(|pod| !pod.is_finished() && !pod.stays(cx.now) && !is_given_up(cx, pod));
    pods.sort_by_key(|pod| (pod.tier(), &pod.namespace, &pod.name));
    Ok(pods)
}

/// The pods of the lowest tier that still need an eviction.
pub fn next_tier<'a>(cx: Context, pods: &[&'a Pod]) -> Vec<&'a Pod> {
    let lowest = pods.first().map(|pod| pod.tier());
    pods.iter().copied().filter(|pod| Some(pod.tier()) == lowest && needs_eviction(cx, pod)).collect()
}

/// For a caller that is about to say which pods a budget covers.
pub fn require_coverage(cx: Context) -> Result<(), Need> {
    if cx.facts.observed.budgets_have_coverage { Ok(()) } else { Err(Need::Coverage) }
}

/// Those whose turn it is, that nothing is seen to hold, and that this pass has not asked about.
pub fn unexplained(cx: Context<'_>) -> Result<Vec<&Pod>, Need> {
    let mut unexplained = vec![];
    for pod in next_tier(cx, &to_leave(cx)?) {
        if cx.facts.eviction(pod).is_none() && what_holds(cx, pod)?.is_empty() {
            unexplained.push(pod);
        }
    }
    Ok(unexplained)
}

/// Those whose protection a deadline could override: annotated, or under a budget even if that is open now.
pub fn protected(cx: Context<'_>) -> Result<Vec<&Pod>, Need> {
    let (mut pods, budgets) = (to_leave(cx)?, cx.budgets()?);
    pods.retain(|pod| pod.deleted.is_none() && (cx.is_do_not_disrupt(pod) || !budgets_of(pod, budgets).is_empty()));
    Ok(pods)
}

/// The API server's answer if this pass has one, and otherwise the answer that the budgets foretell.
pub fn what_holds<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Vec<PodCause<'a>>, Need> {
    let mut causes = match cx.facts.eviction(pod) {
        None | Some(Eviction::Pretended) => return Ok(predict(pod, cx.budgets()?, cx.reading(), cx.now)),
        Some(Eviction::Budget { name, .. }) => {
            let budget = cx.budgets()?.iter().find(|budget| budget.name == *name && budget.namespace == pod.namespace);
            vec![match budget {
                Some(budget) => PodCause::Budget { budget, closed: budget.refuses(pod).unwrap_or(Closed::InUse) },
                None => PodCause::UnlistedBudget(name),
            }]
        }
        Some(Eviction::Refused(why)) => match budgets_of(pod, cx.budgets()?) {
            several if several.len() > 1 => vec![PodCause::SeveralBudgets(several)],
            _ => vec![PodCause::EvictionRefused(why)],
        },
        Some(
            Eviction::Accepted
            | Eviction::WouldPass
            | Eviction::Undeletable(_)
            | Eviction::Postponed
            | Eviction::Failed(_),
        ) => vec![],
    };
    // The API server knows nothing of it.
    if cx.is_do_not_disrupt(pod) {
        causes.insert(0, PodCause::DoNotDisrupt);
    }
    Ok(causes)
}

/// Karpenter's annotation and the eviction API's own rules, applied to the budgets' status.
pub fn predict<'a>(pod: &Pod, budgets: &'a [Budget], reading: Reading, now: Timestamp) -> Vec<PodCause<'a>> {
    let mut causes = vec![];
    if pod.is_do_not_disrupt(reading, now) {
        causes.push(PodCause::DoNotDisrupt);
    }
    let covering = budgets_of(pod, budgets);
    match covering[..] {
        [] => {}
        [budget] => causes.extend(budget.refuses(pod).map(|closed| PodCause::Budget { budget, closed })),
        [_, _, ..] => causes.push(PodCause::SeveralBudgets(covering)),
    }
    causes
}

pub fn budgets_of<'a>(pod: &Pod, budgets: &'a [Budget]) -> Vec<&'a Budget> {
    budgets.iter().filter(|budget| budget.governs(pod)).collect()
}

/// One that is due for deletion does not, so from then on its budget is no blocker, whoever drives.
pub fn needs_eviction(cx: Context, pod: &Pod) -> bool {
    pod.deleted.is_none() && !is_due_for_deletion(cx, pod)
}

/// Only by being deleted now can it have its grace period before the deadline.
pub fn is_due_for_deletion(cx: Context, pod: &Pod) -> bool {
    cx.deadline().is_some_and(|deadline| cx.now.plus(pod.grace) >= deadline)
}

/// Admission will not delete it, and an operator's deadline has passed.
fn is_given_up(cx: Context, pod: &Pod) -> bool {
    cx.facts.overrides_admission()
        && cx.facts.ordered_deadline().is_some_and(|deadline| cx.now >= deadline)
        && matches!(cx.facts.eviction(pod), Some(Eviction::Undeletable(_)))
}
