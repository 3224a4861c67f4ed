//! What a command would do to a Node's pods, to be shown before it does.

use crate::{
    model::{Finding, ObjectRef, Pod, Reason, TimeExt, printable},
    policy::{
        assess::{
            steps::{moving, pods},
            wording::finding_of_pod,
        },
        facts::{Facts, Need, config::Policy, context::Context},
    },
};
use jiff::Timestamp;
use serde::Serialize;
use std::time::Duration;

#[derive(Default)]
pub struct Preview {
    pub at_stake: Vec<PodAtStake>,
    /// How many more are simply evicted.
    pub others: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodAtStake {
    pub namespace: String,
    pub pod: String,
    pub workload: Option<String>,
    pub owner: Option<String>,
    /// Empty where it is evicted now, unless its budget closes first or its grace period is cut.
    pub held_by: Vec<Reason>,
    /// Whether its replacement starts first, so that its budget lets it go.
    pub moved: bool,
    /// From now until it is deleted whatever protects it. `None` without a deadline.
    pub deleted_in_seconds: Option<u64>,
    /// What the deadline leaves of its grace period, where that is less than it asks for.
    pub grace_cut_to_seconds: Option<u64>,
    #[serde(skip)]
    pub object: ObjectRef,
    #[serde(skip)]
    pub findings: Vec<Finding>,
}

/// `ordered` is the time from now until the command's deadline.
pub fn preview(facts: &Facts, policy: &Policy, now: Timestamp, ordered: Option<Duration>) -> Result<Preview, Need> {
    let cx = Context { facts, policy, now };
    if cx.node()?.is_none() {
        return Ok(Preview::default());
    }
    let existing = facts.claim().map_or(cx.deadline(), |claim| claim.deadline_if_deleted(now));
    let left = existing.map(|deadline| deadline.after(now)).into_iter().chain(ordered).min();
    let (leaving, protected) = (pods::to_leave(cx)?, pods::protected(cx)?);
    let mut preview = Preview::default();
    for &pod in &leaving {
        let causes = if pod.deleted.is_none() { pods::what_holds(cx, pod)? } else { vec![] };
        let wanted_grace = pod.deleted.map_or(pod.grace, |gone_by| gone_by.after(now));
        let cut_to = left.filter(|left| *left < wanted_grace);
        if causes.is_empty() && cut_to.is_none() && !(left.is_some() && protected.contains(&pod)) {
            preview.others += 1;
            continue;
        }
        cx.require_owners([pod].into_iter())?;
        if left.is_some() && !causes.is_empty() {
            pods::require_coverage(cx)?;
        }
        let findings: Vec<_> = causes.iter().map(|cause| finding_of_pod(pod, cause, None)).collect();
        preview.at_stake.push(PodAtStake {
            held_by: findings.iter().map(|finding| finding.reason).collect(),
            findings,
            moved: !causes.is_empty() && moving::stage(cx, pod)?.is_some(),
            deleted_in_seconds: left.map(|left| left.saturating_sub(wanted_grace).as_secs()),
            grace_cut_to_seconds: cut_to.map(|left| left.as_secs().max(1)),
            ..named(cx, pod)
        });
    }
    Ok(preview)
}

fn named(cx: Context, pod: &Pod) -> PodAtStake {
    PodAtStake {
        namespace: pod.namespace.clone(),
        pod: pod.name.clone(),
        workload: pod.workload.as_ref().map(|workload| printable(&workload.to_string())),
        owner: cx.owner_of(pod).map(printable),
        held_by: vec![],
        moved: false,
        deleted_in_seconds: None,
        grace_cut_to_seconds: None,
        object: pod.into(),
        findings: vec![],
    }
}
