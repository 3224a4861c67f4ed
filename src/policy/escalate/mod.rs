//! What follows when a pod is held, whoever drives. It is moved if it can be. Otherwise its owners are told, then
//! warned, and then it is forced.

mod delay;
mod due;
mod events;
mod force;
pub mod moves;
mod remind;
mod tell;

pub use events::will_be_deleted;
pub use tell::is_owed_word;

use super::{
    facts::context::Context,
    plan::{Plan, Planned, Then, posts},
};
use crate::model::Claim;
use due::Due;

/// Goes on from a plan that ends in a block, if something is due. Otherwise has it wake when something will be.
pub fn escalate(cx: Context, claim: &Claim, mut plan: Plan) -> Planned {
    // A command's operator is watching, and has a deadline of their own to set.
    let is_ours_to_do = cx.facts.order.is_none() && cx.facts.answers.terminate != Some(Ok(()));
    let Then::Pause(pause) = &mut plan.then else { return Ok(plan) };
    if pause.findings.is_empty() || !is_ours_to_do {
        return Ok(plan);
    }
    // Before any write, since the answers may change the block.
    if let Some(ask) = force::ask_admission(cx, claim, pause)? {
        return Ok(Plan::act(plan.step, vec![ask]));
    }
    if let Some(free_at) = posts::busy_until(cx, claim) {
        *pause = pause.clone().waking_by(free_at);
        return Ok(plan);
    }
    for stage in [tell::events, tell::post, force::next, remind::events] {
        match stage(cx, claim, pause)? {
            Due::Nothing => {}
            Due::At(time) => *pause = pause.clone().waking_by(time),
            // The block goes on the claim first.
            Due::Now(_) if !plan.actions.is_empty() => return Ok(Plan::act(plan.step, plan.actions)),
            Due::Now(actions) => return Ok(Plan::act(plan.step, actions)),
        }
    }
    Ok(plan)
}
