//! Whether an instance is gone, and whether it is ours to end. This is what keeps us from ending the wrong
//! instance, and from releasing a claim whose instance lives.

use super::unfinished::Unfinished;
use crate::{
    model::{
        Claim, ConditionType, Description, Ending, FINALIZER, Instance, InstanceState, Provider, Reason, TimeExt, mins,
        secs,
    },
    policy::{
        context::Context,
        facts::{Facts, Need},
        identity::Identity,
        phase::{Blocker, NotGone, Phase},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// How long EC2 may take to show a new instance, and Karpenter to record its id.
const SETTLING: Duration = mins(5);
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

fn without_instance(cx: Context<'_>) -> Result<Inspection<'_>, Need> {
    if let Some(claim) = cx.facts.claim() {
        let until = claim.meta.created.surely_plus(SETTLING);
        if cx.now < until {
            return Ok(Inspection::Launching { until });
        }
    }
    let identity = cx.identity()?;
    Ok(match identity.mismatch() {
        Some(_) => Inspection::Unconfirmed(Blocker::WrongSettings(identity)),
        None => Inspection::Gone(Ending::NeverLaunched),
    })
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
    if !identity.is_confirmed() {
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
        && facts.observed.identity.as_ref().is_some_and(Identity::is_confirmed)
        && facts.observed.node.is_none()
        && !facts.task.memory.outlived_claim
}
