//! What the commands tell an operator about a terminating claim.

use crate::{
    model::{Block, Claim, Finding, MoveStatus, Reason, printable},
    policy::{
        assess::{
            movable::Obstacle,
            phase::{Blocker, Step},
            steps::{blockers, detach, inspect::other_finalizers, moving, pods},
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
    pub moves: Vec<MoveStatus>,
}

impl Status {
    fn new(step: Step, blockers: Vec<Finding>, waiting_for: Option<String>) -> Self {
        Self { step, block: Finding::block(&blockers), blockers, waiting_for, moves: vec![] }
    }
}

/// Someone is asking now, so nothing is given time to pass by itself.
pub fn status(claim: &Claim, facts: &Facts, policy: &Policy, now: Timestamp) -> Result<Status, Need> {
    let cx = Context { facts, policy: &as_the_cluster_shows(Context { facts, policy, now }, claim)?, now };
    let mut status = where_it_stands(cx, claim)?;
    status.blockers = status.blockers.into_iter().map(|blocker| judged(cx, blocker)).collect::<Result<_, _>>()?;
    if facts.observed.pods.is_some() {
        status.moves = moving::all(cx)?.iter().map(|(pod, stage)| stage.in_words(pod, now)).collect();
    }
    Ok(status)
}

/// A reader does not know the fleet's settings. Our cordon shows that we drive, and a move that this Node has, or that
/// it waits for, shows that pods are moved.
fn as_the_cluster_shows(cx: Context, claim: &Claim) -> Result<Policy, Need> {
    let mode = if cx.facts.nodes().any(|node| node.is_being_ended_by_us()) { Mode::Own } else { Mode::Assist };
    let mut is_on = cx.facts.moves().any(|listed| listed.is_open());
    for pod in cx.facts.observed.pods.iter().flatten().filter(|_| !claim.is_held()) {
        is_on |= moving::ahead_of(cx, pod)?.is_some();
    }
    let mut policy = Policy { mode, ..cx.policy.clone() };
    policy.moving.cluster.is_on = is_on;
    policy.moving.nodepools.retain(|_, pool| pool.move_pods == Some(false));
    Ok(policy)
}

fn judged(cx: Context, blocker: Finding) -> Result<Finding, Need> {
    let may_move = !cx.policy.moving.is_refused_by(cx.nodepool());
    let obstacle = match cx.facts.observed.pods.iter().flatten().find(|pod| Some(&pod.uid) == blocker.pod_uid()) {
        None => Some(Obstacle::NoPod),
        Some(_) if blocker.reason == Reason::Finalizer => Some(Obstacle::NotHeldByABudget),
        Some(pod) if may_move && moving::ahead_of(cx, pod)?.is_some() => None,
        Some(pod) => moving::judge(cx, pod)?.err(),
    };
    Ok(blocker.judged(obstacle))
}

fn where_it_stands(cx: Context, claim: &Claim) -> Result<Status, Need> {
    let Context { facts, policy, now } = cx;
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
                Some(_) => Status { block: pause.block, ..Status::new(pause.step, pause.findings, None) },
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
        blockers(cx)?
    };
    Ok(blockers.iter().map(|blocker| blocker.in_words(cx)).collect())
}

/// What will keep the claim or its Nodes once Karpenter's finalizer is off them.
pub fn left_by_finalizers(facts: &Facts, policy: &Policy, now: Timestamp) -> Vec<Finding> {
    let in_words = |blocker: &Blocker| blocker.in_words(Context { facts, policy, now }).judged(Some(Obstacle::NoPod));
    other_finalizers(facts).iter().map(in_words).collect()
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
        | Reason::ZonalShift
        | Reason::NodeDoNotDisrupt
        | Reason::NodePoolBudget => false,
    }
}
