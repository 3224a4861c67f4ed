//! When a claim that nobody has deleted should be.

use super::{
    Action, Cause, Claim, Decision, Hint, Need, Note, Notes, Sighting, State, Step, TimeExt,
    assist::{HEAD_START, RELEASE_GRACE},
    decide::{Context, Decided},
    maintenance,
    policy::OnWarning,
    presence::{Presence, presence},
    rebalance, secs,
};
use jiff::Timestamp;
use std::time::Duration;

/// Pods should have stopped a little before EC2 takes the instance.
const WARNING_MARGIN: Duration = secs(10);

pub(super) fn decide(cx: Context, claim: &Claim) -> Decided {
    if let Some(decision) = cx.after_failure() {
        return Ok(decision);
    }
    if let Some(order) = cx.facts.order {
        if let Presence::Unsure(standing) = presence(cx)?
            && standing.block.as_ref().is_some_and(|block| block.points_elsewhere(cx.facts))
        {
            return Ok(standing.unrecorded(cx));
        }
        let notes = order.deadline.map_or(vec![], |deadline| claim.shorten_deadline(deadline, cx.now));
        return Ok(Decision::again(Step::Inspect, delete(order.cause, notes)));
    }
    match &cx.facts.task.hint {
        Hint::Node { name, .. } => node_deleted(cx, claim, name),
        Hint::StateChange { state, .. } => ghost(cx, *state),
        Hint::Warning { cause, ends_at, .. } => warning(cx, claim, *cause, *ends_at),
        Hint::Maintenance { event, start, as_of, .. } => Ok(maintenance::plan(cx, claim, event, *start, *as_of)),
        Hint::Rebalance { .. } => rebalance::decide(cx, claim),
        Hint::Claim { .. } => maintenance::decide(cx, claim),
        Hint::Follow { .. } | Hint::Orphan { .. } => Ok(Decision::ignored("the instance has a claim")),
    }
}

/// The bridge sees the deletion and starts the chain that terminates the claim.
pub(super) fn delete(cause: Cause, mut notes: Notes) -> Vec<Action> {
    notes.push((Note::Cause, Some(cause.to_string())));
    vec![Action::Annotate(notes), Action::DeleteClaim, Action::notify(cause.into(), format!("Deleted for {cause}"))]
}

/// Karpenter would act on our deletion, so a wrong account or cluster name must not get that far.
pub(super) fn unless_ours(cx: Context) -> Result<Option<Decision>, Need> {
    Ok(match presence(cx)? {
        Presence::Gone(_) | Presence::Ours(_) => None,
        Presence::Unsure(standing) => Some(standing.unrecorded(cx)),
    })
}

fn node_deleted(cx: Context, claim: &Claim, name: &str) -> Decided {
    let deleted = match cx.node()? {
        Some(node) => node.meta.deleted,
        // A Node without the finalizer goes at once. Karpenter keeps its claim, so beside Karpenter we do too.
        None => (cx.drives_all() && claim.node_name.as_deref() == Some(name)).then_some(cx.now),
    };
    Ok(match deleted {
        None => Decision::ignored("the Node is not being deleted"),
        Some(deleted) => cx
            .defer_to_karpenter(deleted.plus(RELEASE_GRACE), Step::Inspect)
            .unwrap_or_else(|| Decision::done(Step::Inspect, delete(Cause::NodeDeleted, vec![]))),
    })
}

fn ghost(cx: Context, reported: State) -> Decided {
    let cause_of = |state: State| match state {
        State::Pending | State::Running => None,
        State::Stopping | State::Stopped => cx.policy.delete_stopped.then_some(Cause::InstanceStopped),
        State::ShuttingDown | State::Terminated => Some(Cause::InstanceTerminated),
    };
    if cause_of(reported).is_none() {
        return Ok(Decision::ignored("the state calls for nothing"));
    }
    let confirmed = match cx.sighting()?.0 {
        Sighting::Seen(instance) => cause_of(instance.state),
        Sighting::NotFound => None,
    };
    let Some(cause) = confirmed else { return Ok(Decision::ignored("EC2 does not confirm the state")) };
    let wait = unless_ours(cx)?.or_else(|| cx.defer_to_karpenter(cx.facts.task.since.plus(HEAD_START), Step::Inspect));
    Ok(wait.unwrap_or_else(|| Decision::done(Step::Inspect, delete(cause, vec![]))))
}

fn warning(cx: Context, claim: &Claim, cause: Cause, ends_at: Timestamp) -> Decided {
    let rule = cx.policy.interruptions.rule(claim, |rules| match cause {
        Cause::CapacityReservationInterruption => rules.capacity_reservation,
        _ => rules.spot,
    });
    let notes = match rule.unwrap_or_default() {
        OnWarning::Delete => vec![],
        OnWarning::DeleteWithDeadline => claim.shorten_deadline(ends_at.minus(WARNING_MARGIN), cx.now),
    };
    if claim.is_terminating() && notes.is_empty() {
        return Ok(Decision::ignored("the claim is already terminating"));
    }
    let wait = cx.defer_to_karpenter(cx.facts.task.since.plus(HEAD_START), Step::Inspect);
    if let Some(wait) = wait.filter(|_| !claim.is_terminating()) {
        return Ok(wait);
    }
    let actions = if claim.is_terminating() { vec![Action::Annotate(notes)] } else { delete(cause, notes) };
    Ok(unless_ours(cx)?.unwrap_or_else(|| Decision::done(Step::Inspect, actions)))
}
