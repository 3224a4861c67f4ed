//! Which pods leave a Node next, and which of them hold it.

use super::{
    Action, Block, Eviction, Need, Phase, Pod, Step, TimeExt, Wait, decide::Context, evacuate::Progress, secs,
    standing::Standing,
};
use jiff::Timestamp;

/// The pods that the drain waits for, by tier and then by name, so that a block names the same pod each time.
fn leaving(cx: Context<'_>) -> Result<Vec<&Pod>, Need> {
    let overridden = cx
        .facts
        .order
        .is_some_and(|order| order.overrides_admission && order.deadline.is_some_and(|deadline| cx.now >= deadline));
    let is_given_up =
        |pod: &Pod| overridden && matches!(cx.facts.evictions.get(&pod.uid), Some(Eviction::Undeletable(_)));
    let mut pods: Vec<&Pod> =
        cx.pods()?.iter().filter(|pod| !pod.is_finished() && !pod.stays(cx.now) && !is_given_up(pod)).collect();
    pods.sort_by_key(|pod| (pod.tier(), &pod.namespace, &pod.name));
    Ok(pods)
}

/// `None` once the Node is empty. Without `acting`, it predicts what the API server would answer.
pub(super) fn drain(
    cx: Context,
    since: Timestamp,
    deadline: Option<Timestamp>,
    acting: bool,
) -> Result<Option<Progress>, Need> {
    let pods = leaving(cx)?;
    let Some(first) = pods.first() else { return Ok(None) };
    let is_due = |pod: &Pod| deadline.is_some_and(|deadline| cx.now.plus(pod.grace) >= deadline);
    let is_protected = |pod: &Pod| pod.protected_until().is_some_and(|until| cx.now < until);
    let tier = pods.iter().copied().filter(|pod| pod.tier() == first.tier() && pod.deleted.is_none() && !is_due(pod));

    if acting {
        let untried = |pod: &&Pod| !cx.facts.evictions.contains_key(&pod.uid);
        let mut actions = vec![];
        if let Some(deadline) = deadline {
            let left = secs(deadline.after(cx.now).as_secs().max(1));
            // A pod that is already leaving is hurried only if it would outstay the deadline.
            let outstays = |pod: &Pod| pod.deleted.is_none_or(|deleted| deleted > cx.now.surely_plus(left + secs(1)));
            let due: Vec<Pod> =
                pods.iter().copied().filter(untried).filter(|p| is_due(p) && outstays(p)).cloned().collect();
            actions.extend((!due.is_empty()).then_some(Action::DeletePods(due, left)));
        }
        let evictable: Vec<Pod> = tier.clone().filter(untried).filter(|pod| !is_protected(pod)).cloned().collect();
        actions.extend((!evictable.is_empty()).then_some(Action::Evict(evictable)));
        if !actions.is_empty() {
            // Pods are listed by Node name, and names are reused.
            cx.live_node()?;
            return Ok(Some(Progress::Act(Step::Drain, actions)));
        }
    }

    let detail =
        format!("pod {first} has not left the Node. See: kubectl -n {} describe pod {}", first.namespace, first.name);
    // Each pod that sets off is progress, so a drain that a budget has just freed is not overdue.
    let set_off = pods.iter().filter_map(|pod| match pod.deleted {
        Some(deleted) => Some(deleted.minus(pod.grace).min(cx.now)),
        None if cx.facts.pretended => None,
        None => (cx.facts.evictions.get(&pod.uid) == Some(&Eviction::Accepted)).then_some(cx.now),
    });
    let since = set_off.fold(since, Ord::max);
    let mut standing = Standing::waiting(Step::Drain, Wait::Drain, since, detail);
    let mut held = pods.iter().find_map(|pod| match cx.facts.evictions.get(&pod.uid) {
        Some(Eviction::Undeletable(why)) => Some(Block::deletion_refused(pod, why)),
        _ => None,
    });
    for pod in tier {
        let predicted = if acting || is_protected(pod) { None } else { predict(cx, pod)? };
        let block = match predicted.as_ref().or(cx.facts.evictions.get(&pod.uid)) {
            _ if is_protected(pod) => Block::do_not_disrupt(pod),
            Some(Eviction::Budget { name, retry_after }) => {
                standing.retry_after = standing.retry_after.max(*retry_after);
                Block::budget(pod, name)
            }
            Some(Eviction::Refused(why)) => Block::eviction_refused(pod, why),
            Some(Eviction::Accepted | Eviction::Undeletable(_) | Eviction::Postponed | Eviction::Failed(_)) | None => {
                continue;
            }
        };
        held.get_or_insert(block);
    }
    let failure = pods.iter().find_map(|pod| match cx.facts.evictions.get(&pod.uid) {
        Some(Eviction::Failed(fault)) => Some(fault),
        _ => None,
    });
    if let Some(block) = held {
        standing = Standing { retry_after: standing.retry_after, ..Standing::blocked(Step::Drain, since, block) };
    } else if let Some(fault) = failure {
        standing = Standing::failed(cx, Step::Drain, since, fault);
    }
    let changes = pods.iter().flat_map(|pod| {
        let due = deadline.filter(|_| pod.deleted.is_none()).map(|deadline| deadline.minus(pod.grace));
        [due, pod.protected_until(), pod.stuck_at().map(|stuck| stuck.plus(secs(1)))]
    });
    standing.wake = changes.flatten().filter(|change| *change > cx.now).min();
    Ok(Some(Progress::Wait(standing)))
}

/// The eviction API's own rules, applied to the budgets' status.
fn predict(cx: Context, pod: &Pod) -> Result<Option<Eviction>, Need> {
    if pod.phase == Phase::Pending {
        return Ok(None);
    }
    let budgets = cx.facts.budgets.as_deref().ok_or(Need::Budgets)?;
    let covering: Vec<_> = budgets.iter().filter(|budget| budget.covers.contains(&pod.uid)).collect();
    Ok(match covering[..] {
        [] => None,
        [budget] if budget.allows_healthy || !pod.ready && budget.allows_unhealthy => None,
        [budget] => Some(Eviction::Budget { name: budget.name.clone(), retry_after: None }),
        [first, second, ..] => {
            Some(Eviction::Refused(format!("PodDisruptionBudgets {} and {} both cover it", first.name, second.name)))
        }
    })
}
