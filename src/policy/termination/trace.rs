//! Notes on the claim which pods hold it and which a deadline has overridden, for wake-ups, metrics, `status` and the record.

use crate::{
    model::{
        Annotation, Annotations, Budget, Claim, Eviction, HeldPod, MAX_LISTED, MOVE_EXCUSES_FOR, Pod, TimeExt, listed,
        printable, shortened,
    },
    policy::{
        assess::{phase::Removals, steps::pods},
        facts::{Need, context::Context},
        plan::pause::{Pause, Wait},
    },
};

const REFUSAL_CHARS: usize = 280;

/// The changes, if any, that bring the claim's list up to date with the pause.
pub fn held_pods(cx: Context, claim: &Claim, pause: &Pause) -> Annotations {
    // A call that failed says nothing about them.
    if cx.facts.has_failed() && pause.findings.iter().all(|finding| finding.pod.is_none()) {
        return vec![];
    }
    let mut pods: Vec<_> =
        cx.facts.observed.pods.iter().flatten().filter(|pod| pause.names(pod)).map(|pod| held(cx, pod)).collect();
    pods.sort_by(|a, b| a.uid.cmp(&b.uid));
    pods.truncate(MAX_LISTED);
    let mut changes = claim.note_holders(&pause.findings, cx.now);
    if pods == claim.held_pods() {
        return changes;
    }
    changes.extend(owners(cx, claim, cx.facts.observed.pods.iter().flatten().filter(|pod| pause.names(pod))));
    changes.extend(add_forced(claim, claim.forced_pods_by(cx.now)));
    changes.push(if pods.is_empty() { (Annotation::HeldPods, None) } else { Annotation::HeldPods.json(&pods) });
    changes
}

/// A Deployment's replicas are moved one at a time, so the last may rightly wait for hours. This keeps it from paging.
pub fn awaited_move(cx: Context, claim: &Claim, pause: &Pause) -> Annotations {
    let noted = claim.meta.time(Annotation::AwaitedMoveAt).or(claim.meta.deleted).unwrap_or(cx.now);
    let is_due = pause.wait == Wait::Move && pause.block.is_none() && cx.now.after(noted) > MOVE_EXCUSES_FOR / 2;
    Vec::from_iter(is_due.then(|| Annotation::AwaitedMoveAt.at(cx.now)))
}

/// Written before the deletions, so that no crash leaves one out of the record.
pub fn forced_pods<'a>(cx: Context<'a>, claim: &Claim, removals: &Removals<'a>) -> Result<Annotations, Need> {
    cx.require_owners(removals.forced())?;
    let mut changes = add_forced(claim, removals.forced().map(Pod::to_string).collect());
    changes.extend(owners(cx, claim, removals.forced()));
    Ok(changes)
}

fn owners<'a>(cx: Context<'a>, claim: &Claim, pods: impl Iterator<Item = &'a Pod>) -> Annotations {
    claim.note_owners(pods.filter_map(|pod| Some((pod.to_string(), printable(cx.owner_of(pod)?)))))
}

fn add_forced(claim: &Claim, pods: Vec<String>) -> Annotations {
    let known = claim.forced_pods();
    let all = listed(known.iter().cloned().chain(pods));
    if all == known { vec![] } else { vec![Annotation::ForcedPods.json(&all)] }
}

fn held(cx: Context, pod: &Pod) -> HeldPod {
    // A reader sees overlapping budgets for itself, and also when they no longer overlap.
    let all = cx.facts.observed.budgets.as_deref().unwrap_or_default();
    let overlap = pods::budgets_of(pod, all).len() > 1;
    let answer = cx.facts.eviction(pod).filter(|answer| !(overlap && matches!(answer, Eviction::Refused(_))));
    let quoted = |why| Some(shortened(why, REFUSAL_CHARS));
    let budgets = match answer {
        Some(Eviction::Budget { name, .. }) => vec![name.clone()],
        Some(_) | None => Budget::holding(pod, all).into_iter().map(|index| all[index].name.clone()).collect(),
    };
    HeldPod {
        unready: !pod.ready && !budgets.is_empty(),
        budgets,
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        uid: pod.uid.clone(),
        grace_seconds: pod.deleted.is_none().then_some(pod.grace.as_secs()),
        eviction_refused: if let Some(Eviction::Refused(why)) = answer { quoted(why) } else { None },
        deletion_refused: if let Some(Eviction::Undeletable(why)) = answer { quoted(why) } else { None },
    }
}
