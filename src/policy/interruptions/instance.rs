//! An instance that has died or stopped under its claim, or that EC2 is about to take.

use super::deletion::{delete, wait_for_confirmation};
use crate::{
    model::{Cause, Claim, InstanceState, TimeExt, secs},
    policy::{
        action::Action,
        assess::phase::Step,
        facts::{config::OnWarning, context::Context},
        plan::{Plan, Planned, dead_volumes, head_start::give_head_start},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// Pods should have stopped a little before EC2 takes the instance.
const WARNING_MARGIN: Duration = secs(10);

pub fn changed_state(cx: Context, reported: InstanceState) -> Planned {
    let cause_of = |state| match state {
        InstanceState::Pending | InstanceState::Running => None,
        InstanceState::Stopping | InstanceState::Stopped => cx.policy.delete_stopped.then_some(Cause::InstanceStopped),
        InstanceState::ShuttingDown | InstanceState::Terminated => Some(Cause::InstanceTerminated),
    };
    if cause_of(reported).is_none() {
        return Ok(Plan::ignore("the state calls for nothing"));
    }
    let (description, _) = cx.description()?;
    let Some(cause) = description.instance().and_then(|instance| cause_of(instance.state)) else {
        return Ok(Plan::ignore("EC2 does not confirm the state"));
    };
    // Karpenter gets no head start on this: it does not do it, and once it has released the Node nobody can.
    if let Some(plan) = dead_volumes::free(cx)? {
        return Ok(plan);
    }
    if let Some(wait) = wait_for_confirmation(cx)?.or_else(|| give_head_start(cx)) {
        return Ok(wait);
    }
    Ok(Plan::done(Step::Inspect, delete(cause, vec![])))
}

/// A Spot interruption, or the end of a capacity reservation.
pub fn will_be_taken(cx: Context, claim: &Claim, cause: Cause, ends_at: Timestamp) -> Planned {
    let rule = cx.policy.interruptions.rule(claim, |rules| {
        if cause == Cause::CapacityReservationInterruption { rules.capacity_reservation } else { rules.spot }
    });
    let deadline = match rule.unwrap_or_default() {
        OnWarning::Delete => vec![],
        OnWarning::DeleteWithDeadline => claim.shorten_deadline(ends_at.minus(WARNING_MARGIN), cause.into(), cx.now),
    };
    let actions = if claim.is_terminating() {
        if deadline.is_empty() {
            return Ok(Plan::ignore("the claim is already terminating"));
        }
        vec![Action::Annotate(deadline)]
    } else {
        if let Some(head_start) = give_head_start(cx) {
            return Ok(head_start);
        }
        delete(cause, deadline)
    };
    Ok(wait_for_confirmation(cx)?.unwrap_or(Plan::done(Step::Inspect, actions)))
}
