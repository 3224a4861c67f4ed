//! Whether an instance is gone, and whether it is ours to end. This is what keeps us from ending the wrong
//! instance, and from releasing a claim whose instance lives.

use super::unfinished::Unfinished;
use crate::{
    model::{
        Claim, ConditionType, Description, Ending, FINALIZER, Instance, InstanceState, Provider, Reason, SETTLING,
        TimeExt, mins, secs,
    },
    policy::{
        assess::phase::{Blocker, NotGone, Phase},
        facts::{Facts, Need, context::Context, identity::Identity},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// Between the API server and EC2.
const CLOCK_SKEW: Duration = mins(1);
/// The least time between two misses that count as two.
const SECOND_LOOK: Duration = secs(5);

pub enum Inspection<'a> {
    Gone(Ending),
    Launching {
        until: Timestamp,
    },
    Unconfirmed(Blocker<'a>),
    /// Visible, not terminated, and tagged as this cluster's.
    Ours(&'a Instance),
}

pub fn inspect(cx: Context<'_>) -> Result<Inspection<'_>, Need> {
    let provider = cx.facts.provider();
    if let Some(Provider::Invalid(text)) = provider {
        return Ok(Inspection::Unconfirmed(Blocker::InvalidProviderId(text)));
    }
    let Some(instance) = cx.facts.instance_id() else { return without_instance(cx) };
    if let Some(zone) = provider.and_then(|provider| provider.zone_outside(&cx.policy.region)) {
        return Ok(Inspection::Unconfirmed(Blocker::WrongRegion { instance, zone }));
    }
    match cx.description()? {
        (Description::Found(instance), _) => found(cx, instance),
        (Description::NotFound, asked_at) => Ok(match why_not_gone(cx, asked_at)? {
            Some(why_not_gone) => Inspection::Unconfirmed(Blocker::NotVisible { instance, why_not_gone }),
            None => Inspection::Gone(Ending::NotFound),
        }),
    }
}

/// The recorded block is evidence of a miss, so it must go as soon as the instance is seen.
pub fn reappeared<'a>(cx: Context<'a>, _: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    let recorded = cx.facts.claim().and_then(|claim| claim.conditions.block_reason());
    Ok((recorded == Some(Reason::InstanceNotVisible)).then(|| Phase::Reappeared.into()))
}

/// Other controllers' finalizers on the claim and on its Nodes, once those are being deleted.
pub fn other_finalizers(facts: &Facts) -> Vec<Blocker<'_>> {
    let claim = facts.claim().map(|claim| ("NodeClaim", &claim.meta));
    let nodes = facts.nodes().map(|node| ("Node", &node.meta));
    let mut blockers = vec![];
    for (kind, meta) in claim.into_iter().chain(nodes).filter(|(_, meta)| meta.deleted.is_some()) {
        let others = (0..meta.finalizers.len()).filter(|index| meta.finalizers[*index] != FINALIZER);
        blockers.extend(others.map(|index| Blocker::Finalizer { kind, meta, index }));
    }
    blockers
}

/// Karpenter may have launched one, and stopped before it wrote the id.
fn without_instance(cx: Context<'_>) -> Result<Inspection<'_>, Need> {
    let launch = cx.facts.claim().and_then(|claim| Some((claim, claim.launch_ends()?)));
    if let Some(claim) = cx.facts.claim() {
        let until = launch.map_or(claim.meta.created.surely_plus(SETTLING), |(_, ends)| ends);
        if cx.now < until {
            return Ok(Inspection::Launching { until });
        }
    }
    let identity = cx.identity()?;
    if let Some((claim, ended)) = launch.filter(|_| identity.mismatch().is_none()) {
        let claimless = cx.facts.observed.claimless.as_deref().ok_or(Need::Claimless)?;
        if let Some(instance) = claimless.iter().find(|instance| may_be_of(instance, claim, ended)) {
            return Ok(Inspection::Unconfirmed(Blocker::UnrecordedLaunch(&instance.id)));
        }
    }
    if !identity.is_right_account() {
        return Ok(Inspection::Unconfirmed(Blocker::WrongSettings(identity)));
    }
    Ok(Inspection::Gone(Ending::NeverLaunched))
}

fn may_be_of(instance: &Instance, claim: &Claim, launch_ended: Timestamp) -> bool {
    let Some(name) = &instance.claim_name else {
        let of_that_time = claim.meta.created.minus(CLOCK_SKEW)..=launch_ended.plus(CLOCK_SKEW);
        return instance.is_of_nodepool_of(claim) && instance.launched.is_none_or(|at| of_that_time.contains(&at));
    };
    *name == claim.meta.name
}

fn found<'a>(cx: Context<'a>, found: &'a Instance) -> Result<Inspection<'a>, Need> {
    let (instance, cluster) = (&found.id, &cx.policy.cluster);
    let is_terminated = found.state == InstanceState::Terminated;
    // Another cluster's tag more likely means that our own name is wrong, unless we know better.
    if let Some(owner) = found.other_owner(cluster)
        && (!is_terminated || *cx.identity()? != Identity::Matched)
    {
        return Ok(Inspection::Unconfirmed(Blocker::OtherCluster { instance, owner }));
    }
    // EC2 drops the tags of a terminated instance before it drops the instance.
    if is_terminated {
        return Ok(Inspection::Gone(Ending::Terminated));
    }
    if !found.is_karpenters_in(cluster) {
        return Ok(Inspection::Unconfirmed(Blocker::MissingTags(instance)));
    }
    if let Some(claim) = &cx.facts.observed.other_claim {
        return Ok(Inspection::Unconfirmed(Blocker::OtherClaim { instance, claim }));
    }
    Ok(Inspection::Ours(found))
}

/// "Not found" may be a stale read or the wrong account. `None` means that neither is left.
fn why_not_gone(cx: Context<'_>, asked_at: Timestamp) -> Result<Option<NotGone<'_>>, Need> {
    let identity = cx.identity()?;
    if !identity.is_right_account() {
        return Ok(Some(NotGone::Unconfirmed(identity)));
    }
    let node = cx.live_node()?;
    if let Some(ready) = cx.facts.nodes().find(|node| node.is_ready()) {
        return Ok(Some(NotGone::NodeIsReady(&ready.meta.name)));
    }
    let is_proved = match (cx.facts.claim(), node) {
        (Some(claim), _) => {
            let first_missed = claim.conditions.blocked_since(Reason::InstanceNotVisible);
            first_missed.is_some_and(|first_missed| is_long_missing(claim, first_missed, asked_at))
        }
        (None, Some(node)) => {
            let silent_since = node.unready_since.map(|since| since.max(node.meta.created));
            silent_since.is_some_and(|since| asked_at >= since.surely_plus(SETTLING))
        }
        (None, None) => false,
    };
    if !is_proved {
        return Ok(Some(NotGone::TooSoon));
    }
    // Another replica may have seen the instance and withdrawn the block. No version guards a Node's release against that.
    if cx.facts.claim().is_some() {
        cx.facts.observed.read_at.claim.ok_or(Need::LiveClaim)?;
    }
    Ok(None)
}

fn is_long_missing(claim: &Claim, first_missed: Timestamp, asked_at: Timestamp) -> bool {
    let launched = claim.conditions.get(ConditionType::Launched).map_or(claim.meta.created, |launched| launched.since);
    asked_at >= launched.surely_plus(SETTLING) && asked_at >= first_missed.surely_plus(SECOND_LOOK)
}

/// The same test, for a command that has been following the instance since someone else removed `claim`.
pub fn stays_unseen(claim: &Claim, facts: &Facts) -> bool {
    let Some((Description::NotFound, asked_at)) = facts.observed.description else { return false };
    is_long_missing(claim, facts.task.since, asked_at)
        && facts.observed.identity.as_ref().is_some_and(Identity::is_right_account)
        && facts.observed.node.is_none()
        && !facts.task.memory.outlived_claim
}
