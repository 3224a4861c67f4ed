//! Cordon, drain, detach and hold: all that comes between a running Node and Terminate.

use super::{
    Action, Block, Conditions, Need, Node, Note, Stage, Step, TimeExt, Truth, Wait, decide::Context, drain::drain,
    secs, standing::Standing,
};
use jiff::Timestamp;
use std::time::Duration;

/// Long enough to catch pods that were scheduled just as the taint landed.
const MIN_DRAIN: Duration = secs(5);
/// A detach takes seconds; one that takes longer is a block.
const SLOW_DETACH: Duration = secs(30);

pub(super) enum Progress {
    Act(Step, Vec<Action>),
    Wait(Standing),
}

/// Taints and labels each Node, then deletes it if Karpenter's finalizer will hold it.
pub(super) fn cordon(cx: Context) -> Vec<Action> {
    cx.facts.nodes().flat_map(|node| cordon_one(cx, node)).collect()
}

fn cordon_one(cx: Context, node: &Node) -> Vec<Action> {
    let (name, mut notes) = (&node.meta.name, vec![]);
    let claimless = cx.facts.claim.is_none();
    let cordoned = node.is_tainted() && node.excluded_from_load_balancers;
    // The mark keeps the work alive should the claim and every message be lost.
    if !node.is_tainted() || node.meta.time(Note::CordonedAt).is_none() {
        let by_karpenter = node.meta.deleted.filter(|_| node.is_tainted() && !claimless);
        notes.push(Note::CordonedAt.at(by_karpenter.unwrap_or(cx.now)));
    }
    if let Some(deadline) = cx.facts.order.and_then(|order| order.deadline).filter(|_| claimless)
        && node.meta.time(Note::Deadline).is_none_or(|current| deadline.whole() < current)
    {
        notes.push(Note::Deadline.at(deadline));
    }
    let patch = (!cordoned || !notes.is_empty()).then(|| Action::Cordon(name.clone(), notes));
    let delete = (node.meta.is_held() && node.meta.deleted.is_none()).then(|| Action::DeleteNode(name.clone()));
    patch.into_iter().chain(delete).collect()
}

/// Advances `conditions` as far as the Node allows. `None` means that the instance may be terminated.
pub(super) fn evacuate(
    cx: Context,
    conditions: &mut Conditions,
    deadline: Option<Timestamp>,
    acting: bool,
) -> Result<Option<Progress>, Need> {
    let now = cx.now;
    let overdue = deadline.is_some_and(|deadline| now >= deadline);
    let or_deadline = |time: Timestamp| deadline.map_or(time, |deadline| time.min(deadline));

    conditions.advance(Stage::Drained, Truth::Unknown, "Draining", now);
    let draining = conditions.pending(Stage::Drained);
    if let Some(progress) = drain(cx, draining.or(conditions.reached(Stage::Drained)).unwrap_or(now), deadline, acting)?
    {
        return Ok(Some(progress));
    }
    let cordoned = cx.facts.nodes().filter_map(|node| node.meta.time(Note::CordonedAt)).max();
    // A time that is still ahead is wrong, and waiting for it could take years.
    let earliest = draining
        .max(cordoned.filter(|cordoned| *cordoned < now.plus(MIN_DRAIN)))
        .map(|start| start.min(now).surely_plus(MIN_DRAIN));
    if let Some(earliest) = earliest.filter(|earliest| acting && now < *earliest) {
        let detail = "watching for pods that raced the taint".into();
        return Ok(Some(Progress::Wait(Standing::until(Step::Drain, Wait::Drain, earliest, detail))));
    }
    conditions.reach(Stage::Drained, now);

    // An inline volume goes with its pod, so Karpenter does not wait for it either.
    let mut attachments = cx.facts.attachments.iter().filter(|attachment| attachment.volume.is_some()).peekable();
    let kept =
        if attachments.peek().is_some() { cx.facts.kept_volumes.as_deref().ok_or(Need::KeptVolumes)? } else { &[] };
    match attachments.find(|attachment| attachment.volume.as_ref().is_some_and(|volume| !kept.contains(volume))) {
        None => conditions.reach(Stage::VolumesDetached, now),
        Some(_) if overdue => {
            conditions.advance(Stage::VolumesDetached, Truth::False, "TerminationGracePeriodElapsed", now)
        }
        Some(attachment) => {
            conditions.advance(Stage::VolumesDetached, Truth::Unknown, "AwaitingVolumeDetachment", now);
            let since = conditions.get(Stage::VolumesDetached).map_or(now, |condition| condition.since);
            let slow = since.plus(SLOW_DETACH);
            let standing = if now < slow && !cx.policy.explain_only {
                let detail = format!("VolumeAttachment {} is detaching", attachment.meta.name);
                Standing {
                    wake: Some(or_deadline(slow)),
                    ..Standing::waiting(Step::Detach, Wait::Detach, since, detail)
                }
            } else {
                Standing { wake: deadline, ..Standing::blocked(Step::Detach, since, Block::attachment(attachment)) }
            };
            return Ok(Some(Progress::Wait(standing)));
        }
    }

    let hold = cx.policy.deregistration_delay;
    let end = or_deadline(conditions.reached(Stage::Drained).unwrap_or(now).surely_plus(hold));
    Ok((acting && !hold.is_zero() && now < end).then(|| {
        Progress::Wait(Standing::until(
            Step::Hold,
            Wait::Deregistration,
            end,
            "load balancers are deregistering it".into(),
        ))
    }))
}
