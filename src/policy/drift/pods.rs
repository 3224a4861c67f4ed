//! What a pass sees on a drifted Node: the pods that hold it, and those that are being moved.

use super::{
    gate::Gate,
    holds::{Hold, Outlook, behind_a_cordon, causes, may_pods_hold},
    room::Room,
};
use crate::{
    model::{Claim, Pod},
    policy::{
        assess::{
            movable::Obstacle,
            phase::{Blocker, Stage},
            steps::{
                moving,
                pods::{protected, require_coverage, to_leave},
            },
        },
        facts::{Need, RollDeadline, context::Context},
    },
};
use jiff::Timestamp;

#[derive(Default)]
pub struct Pods<'a> {
    pub holds: Vec<Hold>,
    pub moves: Vec<(&'a Pod, Stage<'a>)>,
    /// Of the pods that no move will free, each with its pod's outlook.
    pub blockers: Vec<(Blocker<'a>, Outlook)>,
}

/// For a roll that lasts `until` then.
pub fn pods<'a>(cx: Context<'a>, claim: &Claim, until: Timestamp) -> Result<Pods<'a>, Need> {
    let mut found = Pods::default();
    if !cx.node()?.is_some_and(|node| may_pods_hold(claim, node)) {
        return Ok(found);
    }
    let mut pods: Vec<_> = cx.pods()?.iter().filter(|pod| pod.deleted.is_none() && !pod.is_finished()).collect();
    pods.sort_by_key(|pod| (&pod.namespace, &pod.name));
    for pod in pods {
        let causes = causes(pod, cx.budgets()?, cx.now);
        // A move opens the budget, and must still be seen through.
        if causes.is_empty() && cx.move_of(pod)?.is_none() {
            continue;
        }
        require_coverage(cx)?;
        cx.require_owners([pod].into_iter())?;
        let stage = if pod.tolerates_a_cordon() { None } else { moving::stage(cx, pod)? };
        let obstacle = match stage {
            Some(_) => None,
            None if cx.move_rule().is_on => behind_a_cordon(pod, moving::judge(cx, pod)?.err()),
            None => Some(Obstacle::NodePoolRefuses),
        };
        let hold = Hold::of(pod, &causes, obstacle.as_ref(), until, cx.now);
        let outlook = hold.outlook;
        found.holds.extend((!causes.is_empty()).then_some(hold));
        match stage {
            Some(stage) => found.moves.push((pod, stage)),
            None => found.blockers.extend(causes.into_iter().map(|cause| (Blocker::Pod(pod, cause), outlook))),
        }
    }
    Ok(found)
}

/// Those that the deadline could force, and that the operator was not shown. While there is one, nothing is forced.
pub fn unshown<'a>(cx: Context<'a>, deadline: &RollDeadline) -> Result<Vec<&'a Pod>, Need> {
    let (mut pods, protected) = (to_leave(cx)?, protected(cx)?);
    let is_at_stake = |pod: &Pod| pod.deleted.is_none() && (protected.contains(&pod) || pod.grace > deadline.span);
    pods.retain(|pod| is_at_stake(pod) && !deadline.shown.contains(&pod.uid));
    Ok(pods)
}

/// Why the Node can neither clear nor be forced by the command's deadline, if a pod that has come to stay is the cause.
pub fn why_in_vain(cx: Context, pods: &Pods) -> Result<Option<String>, Need> {
    let needs_a_force = Outlook::of_all(&pods.holds) == Some(Outlook::Stays);
    let Some(deadline) = Gate::of(cx).deadline().filter(|_| needs_a_force) else { return Ok(None) };
    let leaves = |pod: &Pod| pod.ends_by_itself || pods.moves.iter().any(|(moved, _)| moved.uid == pod.uid);
    let newcomer = unshown(cx, deadline)?.into_iter().find(|pod| !leaves(pod));
    Ok(newcomer.map(|pod| format!("the preview did not show pod {pod}, which a deadline could force")))
}

pub fn room(cx: Context, claim: &Claim) -> Result<Room, Need> {
    Ok(match cx.facts.observed.nodepool.as_ref().ok_or(Need::NodePool)? {
        Ok(pool) => Room::of(claim.nodepool.as_deref().unwrap_or_default(), pool.as_ref(), cx.now),
        Err(fault) => Room::Unknown(fault.clone()),
    })
}
