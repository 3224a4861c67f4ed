//! Rolls a drifted Node that pods hold: we clear the way, and Karpenter replaces it.
//!
//! ```text
//! gate ──> a place on the claim ──> the cordon ──> moves ──> Karpenter takes it
//!                                       └──> the timeout: undone, or deleted to be forced
//! ```

mod begin;
mod clear;
pub mod gate;
pub mod holds;
mod pods;
pub mod room;
mod settle;

pub use settle::settle;

use super::{
    facts::{Need, context::Context},
    plan::{Plan, Then, posts},
};
use crate::model::{Annotation, Claim, Hint};
use gate::Gate;

/// For a claim that is not terminating. `None` where this pass is not about a roll.
pub fn plan(cx: Context, claim: &Claim) -> Result<Option<Plan>, Need> {
    let may_roll = cx.facts.order.as_ref().is_none_or(|order| order.roll.is_some());
    let is_begun = claim.roll().is_some() || claim.meta.annotations.contains_key(&Annotation::RollTurn);
    if !matches!(cx.facts.task.hint, Hint::Claim { .. }) || !may_roll || !(is_begun || Gate::of(cx).is_due(claim)) {
        return Ok(None);
    }
    if let Some(plan) = Plan::after_failure(cx).or_else(|| posts::tidy(cx, claim)) {
        return Ok(Some(plan));
    }
    let plan = match cx.open_roll() {
        Some(roll) => clear::plan(cx, claim, &roll)?,
        None => begin::plan(cx, claim)?,
    };
    // `observe` has shown what it would do, and has no roll to come back to.
    let is_shown = cx.facts.answers.dry_run && matches!(plan.then, Then::Pause(_));
    Ok(Some(if is_shown { Plan::done(plan.step, plan.actions) } else { plan }))
}
