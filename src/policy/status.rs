//! What the commands tell an operator about a terminating claim.

use super::{
    config::Policy,
    context::Context,
    explain::{Explanation, explain},
    facts::{Facts, Need},
    identity::Identity,
    phase::Step,
    release::ALREADY_RELEASED,
};
use crate::model::{Block, Claim, Reason, printable};
use jiff::Timestamp;
use std::time::Duration;

/// These show only to whoever tries, so what the fleet recorded is the best that a reader has.
const FOUND_BY_TRYING: [Reason; 6] = [
    Reason::Unauthorized,
    Reason::EvictionRefused,
    Reason::TerminateIneffective,
    Reason::TerminationProtection,
    Reason::Stalled,
    Reason::ZonalShift,
];

#[derive(Debug)]
pub struct Status {
    pub step: Step,
    pub block: Option<Block>,
    /// What it waits for, where nothing is seen to block it.
    pub waiting_for: Option<String>,
}

/// Someone is asking now, so nothing is given time to pass by itself.
pub fn status(claim: &Claim, facts: &Facts, policy: &Policy, now: Timestamp) -> Result<Status, Need> {
    let cx = Context { facts, policy, now };
    let recorded = claim.conditions.block().map(|(block, _)| block);
    if facts.answers.failure.is_some() {
        return Ok(Status { step: Step::Inspect, block: recorded, waiting_for: None });
    }
    let recorded = recorded.filter(|block| FOUND_BY_TRYING.contains(&block.reason));
    Ok(match explain(cx, claim, Duration::ZERO)? {
        Explanation::Gone(_) => {
            let finalizers = printable(&claim.meta.finalizers.join(", "));
            let waiting_for = format!("the instance is gone; finalizers left: {finalizers}");
            Status { step: Step::Release, block: None, waiting_for: Some(waiting_for) }
        }
        Explanation::Released => {
            Status { step: Step::Inspect, block: recorded, waiting_for: Some(ALREADY_RELEASED.into()) }
        }
        Explanation::Held(pause) | Explanation::Free(pause) => {
            let pause = pause.or_stalled(cx);
            match pause.block {
                Some(stall) if stall.reason == Reason::Stalled => {
                    Status { step: pause.step, block: recorded.or(Some(stall)), waiting_for: None }
                }
                Some(block) => Status { step: pause.step, block: Some(block), waiting_for: None },
                None => Status { step: pause.step, block: recorded, waiting_for: Some(pause.detail) },
            }
        }
    })
}

/// Whether a command should stop waiting for this block to lift.
pub fn needs_a_person(reason: Reason, facts: &Facts) -> bool {
    match reason {
        Reason::TerminationProtection
        | Reason::Unauthorized
        | Reason::InvalidProviderID
        | Reason::NotOwned
        | Reason::WrongRegion => true,
        // For an orphan that has just been listed, it is a stale read.
        Reason::InstanceNotVisible => {
            facts.claim().is_some() && !facts.observed.identity.as_ref().is_some_and(Identity::is_confirmed)
        }
        Reason::PodDisruptionBudget
        | Reason::DoNotDisrupt
        | Reason::VolumeAttachment
        | Reason::EvictionRefused
        | Reason::TerminateIneffective
        | Reason::SlowShutdown
        | Reason::Stalled
        | Reason::ZonalShift => false,
    }
}
