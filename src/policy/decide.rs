//! The way in: picks the plan that fits the message and the claim.

use super::{
    action::{Action, guard},
    assess::steps::drain,
    drift,
    escalate::{escalate, moves},
    facts::{
        Facts, Need,
        config::{Mode, Policy},
        context::Context,
        driver::Driver,
    },
    interruptions::{self, maintenance_due},
    outcome::Decision,
    plan::{Plan, Planned, Then, posts},
    termination::{assist, orphan, own},
};
use crate::model::{Claim, ConditionType, Hint, InstanceState};
use jiff::Timestamp;

/// Says what to do next, or which fact it needs first.
pub fn decide(facts: &Facts, policy: &Policy, now: Timestamp) -> Result<Decision, Need> {
    let cx = Context { facts, policy, now };
    let plan = match facts.claim() {
        _ if let Some(plan) = drift::settle(cx)? => plan,
        _ if let Some(plan) = moves::settle(cx)? => plan,
        None => moves::begin(cx, orphan::plan(cx)?)?,
        Some(claim) if !claim.is_ec2 => Plan::ignore("the claim is not of an EC2NodeClass"),
        Some(claim) if claim.is_terminating() => while_terminating(cx, claim)?,
        Some(claim) => while_alive(cx, claim)?,
    };
    Ok(Decision { plan: guarded(cx, plan)?, made_at: now })
}

/// Guards fail closed: what cannot be undone needs each of its proofs, and is not done once a call has failed.
fn guarded(cx: Context, mut plan: Plan) -> Planned {
    if let Some(refusal) = Plan::after_failure(cx).filter(|_| plan.actions.iter().any(Action::is_irreversible)) {
        return Ok(refusal);
    }
    if let Some(deadline) = plan.actions.iter().find_map(Action::our_deadline) {
        plan.actions.splice(..0, drain::ahead_of_deadline(cx, deadline)?);
    }
    if cx.policy.mode != Mode::Observe {
        guard::require_proofs(cx.facts, &plan.actions)?;
    }
    Ok(plan)
}

fn while_alive(cx: Context, claim: &Claim) -> Planned {
    let is_due = cx.facts.order.is_none() && maintenance_due(claim, cx.policy).is_some_and(|due| due <= cx.now);
    match drift::plan(cx, claim)? {
        Some(roll) if !roll.actions.is_empty() => Ok(roll),
        Some(roll) if cx.facts.order.is_some() || (matches!(roll.then, Then::Pause(_)) && !is_due) => Ok(roll),
        Some(_) | None => interruptions::plan(cx, claim),
    }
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
    escalate(cx, claim, moves::begin(cx, plan)?)
}

fn is_news(state: InstanceState, claim: &Claim) -> bool {
    match state {
        InstanceState::Pending | InstanceState::Running => false,
        InstanceState::ShuttingDown => claim.conditions.reached(ConditionType::InstanceTerminating).is_none(),
        InstanceState::Stopping | InstanceState::Stopped | InstanceState::Terminated => true,
    }
}
