//! Emptying a Node, one tier of pods at a time.

use super::{
    blockers, moving,
    pods::{FINALIZER_PATIENCE, is_due_for_deletion, next_tier, predict, to_leave},
    unfinished::{Unfinished, can_run_pods},
};
use crate::{
    model::{Annotation, Claim, ConditionType, Eviction, Instance, Pod, TimeExt, secs},
    policy::{
        action::{Action, KubeEvent},
        assess::phase::{Drain, Phase, Removals},
        facts::{Need, context::Context},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// Long enough to catch pods that were scheduled just as the taint landed.
const MIN_DRAIN: Duration = secs(5);

/// Unfinished until this pass has had an answer about each pod whose turn it is.
pub fn evict<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    if !can_run_pods(cx, instance)? {
        return Ok(None);
    }
    let pods = to_leave(cx)?;
    let is_unasked = |pod: &Pod| cx.facts.eviction(pod).is_none();
    let is_to_delete = |pod: &Pod| match (pod.deleted, cx.deadline()) {
        (Some(_), Some(deadline)) => outstays(cx, pod, deadline),
        (None, _) | (_, None) => is_due_for_deletion(cx, pod),
    };

    let mut delete = pods.clone();
    delete.retain(|pod| is_unasked(pod) && is_to_delete(pod));
    let mut evict = vec![];
    for pod in next_tier(cx, &pods) {
        if is_unasked(pod) && !cx.is_do_not_disrupt(pod) && !moving::must_stay(cx, pod)? {
            evict.push(pod);
        }
    }
    if cx.goes_by_watched_budgets() {
        let (budgets, held) = (cx.budgets()?, cx.facts.claim().map(Claim::held_pods).unwrap_or_default());
        let was_refused = |pod: &Pod| held.iter().any(|held| held.uid == pod.uid && held.eviction_refused.is_none());
        evict.retain(|pod| !was_refused(pod) || predict(pod, budgets, cx.reading(), cx.now).is_empty());
    }
    if delete.is_empty() && evict.is_empty() {
        return Ok(None);
    }
    Ok(Some(Phase::Evict(Removals { evict, delete }).into()))
}

/// Whether it is stopping, and has until later than the deadline. Once that has passed, a pod still gets a second.
fn outstays(cx: Context, pod: &Pod, deadline: Timestamp) -> bool {
    pod.deleted.is_some_and(|gone_by| gone_by > deadline.max(cx.now.surely_plus(secs(2))))
}

/// Karpenter shortens a stopping pod's grace period as if that counted from now, which kills the pod early. So before
/// we set a deadline, we give such pods exactly until then, and Karpenter finds nothing to shorten.
pub fn ahead_of_deadline(cx: Context, deadline: Timestamp) -> Result<Option<Action>, Need> {
    if cx.node()?.is_none() {
        return Ok(None);
    }
    let mut pods = to_leave(cx)?;
    // Each is asked once, or a slow webhook would keep the deadline from ever being written.
    pods.retain(|pod| outstays(cx, pod, deadline) && cx.facts.eviction(pod).is_none());
    if pods.is_empty() {
        return Ok(None);
    }
    cx.live_node()?;
    Ok(Some(Action::DeletePods(pods.into_iter().cloned().collect(), deadline)))
}

/// Unfinished until the Node is empty.
pub fn drain<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    if !can_run_pods(cx, instance)? {
        return Ok(None);
    }
    let pods = to_leave(cx)?;
    let Some(&first_pod) = pods.first() else { return Ok(None) };

    let (mut failure, mut retry_after) = (None, None);
    for answer in pods.iter().filter_map(|pod| cx.facts.eviction(pod)) {
        if let Eviction::Failed(fault) = answer {
            failure = failure.or(Some(fault));
        } else if let Eviction::Budget { retry_after: asked_for, .. } = answer {
            retry_after = retry_after.max(*asked_for);
        }
    }
    let drain = Drain {
        first_pod,
        last_departure: pods.iter().filter_map(|pod| departure(cx, pod)).max(),
        next_change: pods.iter().filter_map(|pod| next_change(cx, pod)).min(),
        retry_after,
        failure,
        moves: if cx.facts.nodes().all(|node| node.is_tainted()) { moving::all(cx)? } else { vec![] },
    };
    Ok(Some(Unfinished { phase: Phase::Drain(drain), blockers: blockers(cx)? }))
}

/// Unfinished until `MIN_DRAIN` after the taint.
pub fn late_pods<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    if !can_run_pods(cx, instance)? {
        return Ok(None);
    }
    Ok(late_pods_until(cx).map(|until| Phase::LatePods { until }.into()))
}

/// The end of `MIN_DRAIN`, if that is still ahead.
pub fn late_pods_until(cx: Context) -> Option<Timestamp> {
    let cordoned = cx.facts.nodes().filter_map(|node| node.meta.time(Annotation::CordonedAt)).max();
    // A time that is still ahead is wrong, and waiting for it could take years.
    let cordoned = cordoned.filter(|cordoned| *cordoned < cx.now.plus(MIN_DRAIN));
    let until = match cx.facts.tainted_at().filter(|tainted| cordoned.is_some_and(|cordoned| cordoned <= *tainted)) {
        Some(tainted) => tainted.min(cx.now).plus(MIN_DRAIN),
        None => draining_since(cx).max(cordoned)?.min(cx.now).surely_plus(MIN_DRAIN),
    };
    (cx.now < until).then_some(until)
}

fn draining_since(cx: Context) -> Option<Timestamp> {
    let conditions = &cx.facts.claim()?.conditions;
    match conditions.get(ConditionType::Drained) {
        Some(_) => conditions.pending(ConditionType::Drained),
        None => Some(cx.now.whole()),
    }
}

impl Removals<'_> {
    /// Those to delete that are not merely being hurried.
    pub fn forced(&self) -> impl Iterator<Item = &Pod> {
        self.delete.iter().copied().filter(|pod| pod.deleted.is_none())
    }

    pub fn actions(&self, cx: Context) -> Result<Vec<Action>, Need> {
        // Pods are listed by Node name, and names are reused.
        cx.live_node()?;
        let owned = |pods: &[&Pod]| pods.iter().copied().cloned().collect();
        let mut actions = vec![];
        if let Some(deadline) = cx.deadline().filter(|_| !self.delete.is_empty()) {
            actions.push(Action::DeletePods(owned(&self.delete), deadline));
        }
        if self.forced().next().is_some() {
            let event =
                KubeEvent::warning("DeadlineReached", "Its Node's deadline has come, so it is deleted and not evicted");
            actions.push(Action::NotifyTenants(self.forced().map(|pod| (pod.into(), event.clone())).collect()));
        }
        if !self.evict.is_empty() {
            actions.push(Action::Evict(owned(&self.evict)));
        }
        Ok(actions)
    }
}

/// When it set off, if it has.
fn departure(cx: Context, pod: &Pod) -> Option<Timestamp> {
    if let Some(since) = pod.stopping_since {
        return Some(since.min(cx.now));
    }
    let just_evicted = cx.facts.eviction(pod) == Some(&Eviction::Accepted);
    just_evicted.then_some(cx.now)
}

fn next_change(cx: Context, pod: &Pod) -> Option<Timestamp> {
    let falls_due = cx.deadline().filter(|_| pod.deleted.is_none()).map(|deadline| deadline.minus(pod.grace));
    let counts_as_stuck = pod.stuck_at().map(|stuck| stuck.plus(secs(1)));
    let is_kept = pod.deleted.filter(|_| !pod.finalizers.is_empty()).map(|gone_by| gone_by.plus(FINALIZER_PATIENCE));
    [falls_due, pod.protected_until(cx.reading()), counts_as_stuck, is_kept]
        .into_iter()
        .flatten()
        .filter(|time| *time > cx.now)
        .min()
}
