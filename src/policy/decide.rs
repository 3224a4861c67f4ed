//! The way in: picks the plan that fits the message and the claim.

use super::{
    assist,
    config::Policy,
    context::Context,
    driver::Driver,
    escalate::escalate,
    facts::{Facts, Need},
    interruptions, orphan,
    outcome::Decision,
    own,
    plan::{Plan, Planned},
    posts,
};
use crate::model::{Claim, ConditionType, Hint, InstanceState};
use jiff::Timestamp;

/// Says what to do next, or which fact it needs first.
pub fn decide(facts: &Facts, policy: &Policy, now: Timestamp) -> Result<Decision, Need> {
    let cx = Context { facts, policy, now };
    let plan = match facts.claim() {
        None => orphan::plan(cx)?,
        Some(claim) if !claim.is_ec2 => Plan::ignore("the claim is not of an EC2NodeClass"),
        Some(claim) if claim.is_terminating() => while_terminating(cx, claim)?,
        Some(claim) => interruptions::plan(cx, claim)?,
    };
    Ok(Decision { plan, made_at: now })
}

fn while_terminating(cx: Context, claim: &Claim) -> Planned {
    match cx.facts.task.hint {
        Hint::Claim { .. } => move_on(cx, claim),
        Hint::StateChange { state, .. } if is_news(state, claim) => move_on(cx, claim),
        Hint::Warning { .. } => interruptions::plan(cx, claim),
        Hint::Follow { .. } | Hint::Orphan { .. } => {
            Ok(Plan::after_failure(cx).unwrap_or(Plan::ignore("the instance has a claim")))
        }
        Hint::StateChange { .. } | Hint::Node { .. } | Hint::Maintenance { .. } | Hint::Rebalance { .. } => {
            Ok(Plan::ignore("the claim is already terminating"))
        }
    }
}

fn move_on(cx: Context, claim: &Claim) -> Planned {
    if let Some(plan) = posts::tidy(cx, claim) {
        return Ok(plan);
    }
    let plan = match Driver::of_claim(cx, claim) {
        Driver::Reaper => own::plan(cx, claim)?,
        Driver::Karpenter => assist::plan(cx, claim)?,
    };
    escalate(cx, claim, plan)
}

fn is_news(state: InstanceState, claim: &Claim) -> bool {
    match state {
        InstanceState::Pending | InstanceState::Running => false,
        InstanceState::ShuttingDown => claim.conditions.reached(ConditionType::InstanceTerminating).is_none(),
        InstanceState::Stopping | InstanceState::Stopped | InstanceState::Terminated => true,
    }
}
