//! What the commands tell an operator about a terminating claim.

use crate::{
    model::{Block, Claim, Finding, Reason, printable},
    policy::{
        assess::{
            phase::{Blocker, Step},
            steps::{detach, inspect::other_finalizers, pods},
            wording::finding_of_recorded,
        },
        facts::{
            Facts, Need,
            config::{Mode, Policy},
            context::Context,
            identity::Identity,
        },
        termination::{
            explain::{Explanation, explain},
            release::ALREADY_RELEASED,
        },
    },
};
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
    /// The first blocker, as the claim's condition would name it.
    pub block: Option<Block>,
    pub blockers: Vec<Finding>,
    /// What it waits for, where nothing is seen to block it.
    pub waiting_for: Option<String>,
}

impl Status {
    fn new(step: Step, blockers: Vec<Finding>, waiting_for: Option<String>) -> Self {
        Self { step, block: Finding::block(&blockers), blockers, waiting_for }
    }
}

/// Someone is asking now, so nothing is given time to pass by itself.
pub fn status(claim: &Claim, facts: &Facts, policy: &Policy, now: Timestamp) -> Result<Status, Need> {
    // A reader does not know the fleet's mode, but our cordon shows that we drive.
    let mode = if facts.nodes().any(|node| node.is_being_ended_by_us()) { Mode::Own } else { Mode::Assist };
    let cx = Context { facts, policy: &Policy { mode, ..policy.clone() }, now };
    let recorded = claim.conditions.block().map(|(block, _)| finding_of_recorded(cx, &block));
    if facts.answers.failure.is_some() {
        let mut blockers = without_ec2(cx, claim)?;
        blockers.extend(recorded.filter(|recorded| blockers.iter().all(|found| found.reason != recorded.reason)));
        return Ok(Status::new(Step::Inspect, blockers, None));
    }
    let recorded: Vec<_> = recorded.into_iter().filter(|found| FOUND_BY_TRYING.contains(&found.reason)).collect();
    Ok(match explain(cx, claim, Duration::ZERO)? {
        Explanation::Gone(_) => {
            let finalizers = printable(&claim.meta.finalizers.join(", "));
            let waiting_for = format!("the instance is gone; finalizers left: {finalizers}");
            Status::new(Step::Release, left_by_finalizers(facts, policy, now), Some(waiting_for))
        }
        Explanation::Released => Status::new(Step::Inspect, recorded, Some(ALREADY_RELEASED.into())),
        Explanation::Held(pause) | Explanation::Free(pause) => {
            let pause = pause.or_stalled(cx);
            match pause.block.as_ref().map(|block| block.reason) {
                Some(Reason::Stalled) if !recorded.is_empty() => Status::new(pause.step, recorded, None),
                Some(_) => Status { step: pause.step, block: pause.block, blockers: pause.findings, waiting_for: None },
                None => Status::new(pause.step, recorded, Some(pause.detail)),
            }
        }
    })
}

/// What the cluster alone can tell.
fn without_ec2(cx: Context, claim: &Claim) -> Result<Vec<Finding>, Need> {
    let blockers = if !claim.meta.has_finalizer() {
        other_finalizers(cx.facts)
    } else if cx.node()?.is_none() {
        vec![]
    } else if pods::to_leave(cx)?.is_empty() {
        detach::still_attached(cx)?.into_iter().map(Blocker::Attachment).collect()
    } else {
        pods::blockers(cx)?
    };
    Ok(blockers.iter().map(|blocker| blocker.in_words(cx)).collect())
}

/// What will keep the claim or its Nodes once Karpenter's finalizer is off them.
pub fn left_by_finalizers(facts: &Facts, policy: &Policy, now: Timestamp) -> Vec<Finding> {
    other_finalizers(facts).iter().map(|blocker| blocker.in_words(Context { facts, policy, now })).collect()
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
            facts.claim().is_some() && !facts.observed.identity.as_ref().is_some_and(Identity::is_right_account)
        }
        // A drain stops waiting for a pod's finalizer by itself.
        Reason::Finalizer => facts.claim().is_some_and(|claim| !claim.meta.has_finalizer()),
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
