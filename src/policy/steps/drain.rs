//! Which pods leave a Node next, and which of them hold it.

use super::unfinished::{Unfinished, can_run_pods};
use crate::{
    model::{Annotation, ConditionType, Eviction, Instance, Pod, PodPhase, TimeExt, secs},
    policy::{
        action::Action,
        context::Context,
        facts::Need,
        phase::{Blocker, Drain, Phase, Removals},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// Long enough to catch pods that were scheduled just as the taint landed.
const MIN_DRAIN: Duration = secs(5);

/// Unfinished until this pass has had an answer about each pod whose turn it is.
pub fn evict<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    let pods = pods_to_leave(cx, instance)?;
    let is_unasked = |pod: &Pod| cx.facts.eviction(pod).is_none();
    let grace = secs(cx.deadline().map_or(0, |deadline| deadline.after(cx.now).as_secs()).max(1));
    // A pod that is already leaving is hurried only if it would outstay the deadline.
    let outstays = |pod: &Pod| pod.deleted.is_none_or(|gone_by| gone_by > cx.now.surely_plus(grace + secs(1)));

    let mut delete = pods.clone();
    delete.retain(|pod| is_unasked(pod) && is_due_for_deletion(cx, pod) && outstays(pod));
    let mut evict = next_tier(cx, &pods);
    evict.retain(|pod| is_unasked(pod) && !is_do_not_disrupt(cx, pod));
    if delete.is_empty() && evict.is_empty() {
        return Ok(None);
    }
    Ok(Some(Phase::Evict(Removals { evict, delete, grace }).into()))
}

/// Unfinished until the Node is empty.
pub fn drain<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    let pods = pods_to_leave(cx, instance)?;
    let Some(&first_pod) = pods.first() else { return Ok(None) };

    let (mut blockers, mut failure) = (vec![], None);
    for &pod in &pods {
        match cx.facts.eviction(pod) {
            Some(Eviction::Undeletable(why)) => blockers.push(Blocker::DeletionRefused { pod, why }),
            Some(Eviction::Failed(fault)) => failure = failure.or(Some(fault)),
            Some(Eviction::Accepted | Eviction::Budget { .. } | Eviction::Refused(_) | Eviction::Postponed) | None => {}
        }
    }
    for pod in next_tier(cx, &pods) {
        blockers.extend(what_holds(cx, pod)?);
    }
    let drain = Drain {
        first_pod,
        last_departure: pods.iter().filter_map(|pod| departure(cx, pod)).max(),
        next_change: pods.iter().filter_map(|pod| next_change(cx, pod)).min(),
        failure,
    };
    Ok(Some(Unfinished { phase: Phase::Drain(drain), blockers }))
}

/// Unfinished until `MIN_DRAIN` after the taint.
pub fn late_pods<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    if !can_run_pods(cx, instance)? {
        return Ok(None);
    }
    let draining_since = cx.facts.claim().and_then(|claim| match claim.conditions.get(ConditionType::Drained) {
        Some(_) => claim.conditions.pending(ConditionType::Drained),
        None => Some(cx.now.whole()),
    });
    let cordoned = cx.facts.nodes().filter_map(|node| node.meta.time(Annotation::CordonedAt)).max();
    // A time that is still ahead is wrong, and waiting for it could take years.
    let cordoned = cordoned.filter(|cordoned| *cordoned < cx.now.plus(MIN_DRAIN));
    let Some(began) = draining_since.max(cordoned) else { return Ok(None) };
    let until = began.min(cx.now).surely_plus(MIN_DRAIN);
    Ok((cx.now < until).then(|| Phase::LatePods { until }.into()))
}

impl Removals<'_> {
    pub fn actions(&self, cx: Context) -> Result<Vec<Action>, Need> {
        // Pods are listed by Node name, and names are reused.
        cx.live_node()?;
        let owned = |pods: &[&Pod]| pods.iter().copied().cloned().collect();
        let mut actions = vec![];
        if !self.delete.is_empty() {
            actions.push(Action::DeletePods(owned(&self.delete), self.grace));
        }
        if !self.evict.is_empty() {
            actions.push(Action::Evict(owned(&self.evict)));
        }
        Ok(actions)
    }
}

/// By tier and then by name, so that a block names the same pod each time.
fn pods_to_leave<'a>(cx: Context<'a>, instance: &Instance) -> Result<Vec<&'a Pod>, Need> {
    if !can_run_pods(cx, instance)? {
        return Ok(vec![]);
    }
    let mut pods: Vec<&Pod> = cx.pods()?.iter().collect();
    pods.retain(|pod| !pod.is_finished() && !pod.stays(cx.now) && !is_given_up(cx, pod));
    pods.sort_by_key(|pod| (pod.tier(), &pod.namespace, &pod.name));
    Ok(pods)
}

/// The pods of the lowest tier that still need an eviction. One that is due for deletion is not among them, so from then
/// on its budget is no blocker, whoever drives.
fn next_tier<'a>(cx: Context, pods: &[&'a Pod]) -> Vec<&'a Pod> {
    let lowest = pods.first().map(|pod| pod.tier());
    let needs_eviction = |pod: &Pod| pod.deleted.is_none() && !is_due_for_deletion(cx, pod);
    pods.iter().copied().filter(|pod| Some(pod.tier()) == lowest && needs_eviction(pod)).collect()
}

/// The API server's answer if this pass has one, and otherwise the answer that the budgets foretell.
fn what_holds<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Option<Blocker<'a>>, Need> {
    if is_do_not_disrupt(cx, pod) {
        return Ok(Some(Blocker::DoNotDisrupt(pod)));
    }
    Ok(match cx.facts.eviction(pod) {
        None => predict(cx, pod)?,
        Some(Eviction::Budget { name, retry_after }) => {
            Some(Blocker::Budget { pod, budget: name, retry_after: *retry_after })
        }
        Some(Eviction::Refused(why)) => Some(Blocker::EvictionRefused { pod, why }),
        Some(Eviction::Accepted | Eviction::Undeletable(_) | Eviction::Postponed | Eviction::Failed(_)) => None,
    })
}

/// The eviction API's own rules, applied to the budgets' status.
fn predict<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Option<Blocker<'a>>, Need> {
    if pod.phase == PodPhase::Pending {
        return Ok(None);
    }
    let covering: Vec<_> = cx.budgets()?.iter().filter(|budget| budget.covers.contains(&pod.uid)).collect();
    Ok(match covering[..] {
        [] => None,
        [budget] if budget.allows_healthy || (!pod.ready && budget.allows_unhealthy) => None,
        [budget] => Some(Blocker::Budget { pod, budget: &budget.name, retry_after: None }),
        [first, second, ..] => Some(Blocker::TwoBudgets { pod, budgets: [&first.name, &second.name] }),
    })
}

fn is_do_not_disrupt(cx: Context, pod: &Pod) -> bool {
    pod.protected_until().is_some_and(|until| cx.now < until)
}

/// Only by being deleted now can it have its grace period before the deadline.
fn is_due_for_deletion(cx: Context, pod: &Pod) -> bool {
    cx.deadline().is_some_and(|deadline| cx.now.plus(pod.grace) >= deadline)
}

/// Admission will not delete it, and an operator's deadline has passed.
fn is_given_up(cx: Context, pod: &Pod) -> bool {
    cx.facts.overrides_admission()
        && cx.facts.ordered_deadline().is_some_and(|deadline| cx.now >= deadline)
        && matches!(cx.facts.eviction(pod), Some(Eviction::Undeletable(_)))
}

/// When it set off, if it has.
fn departure(cx: Context, pod: &Pod) -> Option<Timestamp> {
    if let Some(gone_by) = pod.deleted {
        return Some(gone_by.minus(pod.grace).min(cx.now));
    }
    // A pretended eviction moves no pod, so in `observe` a held pod ends as a stall.
    let just_evicted = cx.facts.eviction(pod) == Some(&Eviction::Accepted) && !cx.facts.answers.dry_run;
    just_evicted.then_some(cx.now)
}

fn next_change(cx: Context, pod: &Pod) -> Option<Timestamp> {
    let falls_due = cx.deadline().filter(|_| pod.deleted.is_none()).map(|deadline| deadline.minus(pod.grace));
    let counts_as_stuck = pod.stuck_at().map(|stuck| stuck.plus(secs(1)));
    [falls_due, pod.protected_until(), counts_as_stuck].into_iter().flatten().filter(|time| *time > cx.now).min()
}
