//! The pods that hold a Node. One that a move will free does not.

use super::{
    moving,
    pods::{FINALIZER_PATIENCE, needs_eviction, next_tier, require_coverage, to_leave, what_holds},
};
use crate::{
    model::{Eviction, Pod, TimeExt},
    policy::{
        assess::phase::{Blocker, PodCause},
        facts::{Need, context::Context},
    },
};

/// Later tiers count only once the drain is held, since by their turn a budget has usually opened again.
pub fn blockers(cx: Context<'_>) -> Result<Vec<Blocker<'_>>, Need> {
    let pods = to_leave(cx)?;
    let tier = next_tier(cx, &pods);
    let mut held = vec![];
    for &pod in &pods {
        if let Some(Eviction::Undeletable(why)) = cx.facts.eviction(pod) {
            held.push((pod, PodCause::DeletionRefused(why)));
        }
    }
    for &pod in &tier {
        held.extend(unless_moved(cx, pod)?);
    }
    for &pod in &pods {
        if pod.deleted.is_some_and(|gone_by| cx.now >= gone_by.plus(FINALIZER_PATIENCE)) {
            held.extend((0..pod.finalizers.len()).map(|index| (pod, PodCause::Finalizer(index))));
        }
    }
    if !held.is_empty() {
        for &pod in pods.iter().filter(|pod| needs_eviction(cx, pod) && !tier.contains(pod)) {
            held.extend(unless_moved(cx, pod)?);
        }
    }
    if held.iter().any(|(_, cause)| matches!(cause, PodCause::Budget { .. } | PodCause::SeveralBudgets(_))) {
        require_coverage(cx)?;
    }
    cx.require_owners(held.iter().map(|(pod, _)| *pod))?;
    Ok(held.into_iter().map(|(pod, cause)| Blocker::Pod(pod, cause)).collect())
}

fn unless_moved<'a>(cx: Context<'a>, pod: &'a Pod) -> Result<Vec<(&'a Pod, PodCause<'a>)>, Need> {
    let causes = if moving::stage(cx, pod)?.is_some() { vec![] } else { what_holds(cx, pod)? };
    Ok(causes.into_iter().map(|cause| (pod, cause)).collect())
}
