//! Whether an instance is gone, and whether it is ours to end. Both worst bugs are guarded here.

use super::{
    Block, Claim, Ending, Facts, Identity, Instance, InstanceId, Need, Provider, Reason, Sighting, Stage, State, Step,
    TimeExt, Wait, decide::Context, mins, secs, standing::Standing,
};
use jiff::Timestamp;
use std::time::Duration;

/// How long EC2 may take to show a new instance, and Karpenter to record its id.
const SETTLING: Duration = mins(5);
/// The least time between two misses that count as two.
const SECOND_LOOK: Duration = secs(5);

pub(super) enum Presence<'a> {
    Gone(Ending),
    /// Visible, not terminated, and tagged as this cluster's.
    Ours(&'a Instance),
    Unsure(Standing),
}

pub(super) fn presence(cx: Context<'_>) -> Result<Presence<'_>, Need> {
    let (claim, provider) = (cx.facts.claim.as_deref(), cx.facts.provider());
    if let Some(Provider::Invalid(text)) = provider {
        let message = format!(
            "Provider id \"{text}\" is not of the form aws:///<zone>/<instance id>. \
             Find the instance by its karpenter.sh/nodeclaim tag and correct status.providerID"
        );
        return Ok(unsure(cx, Reason::InvalidProviderID, message));
    }
    let Some(id) = cx.facts.instance_id() else { return never_launched(cx, claim) };
    if let Some(zone) = provider.and_then(|provider| provider.zone_outside(&cx.policy.region)) {
        let region = &cx.policy.region;
        let message = format!(
            "Instance {id} is in zone {zone}, but the AWS region is {region}. Check AWS_REGION and the kubeconfig"
        );
        return Ok(unsure(cx, Reason::WrongRegion, message));
    }
    match cx.sighting()? {
        (Sighting::Seen(instance), _) => visible(cx, instance),
        (Sighting::NotFound, at) => Ok(match reason_to_doubt(cx, claim, at)? {
            None => Presence::Gone(Ending::NotFound),
            Some(doubt) => not_visible(cx, id, &doubt),
        }),
    }
}

fn unsure<'a>(cx: Context, reason: Reason, message: String) -> Presence<'a> {
    let recorded = cx.facts.claim.as_ref().and_then(|claim| claim.conditions.block());
    let since = match recorded {
        Some((block, since)) if block.reason == reason => since,
        _ if cx.facts.claim.is_some() => cx.now,
        _ => cx.facts.task.since,
    };
    Presence::Unsure(Standing::blocked(Step::Inspect, since, Block::new(reason, message)))
}

fn not_visible<'a>(cx: Context, id: &InstanceId, doubt: &str) -> Presence<'a> {
    unsure(
        cx,
        Reason::InstanceNotVisible,
        format!("EC2 does not show instance {id}, which is no proof that it is gone: {doubt}"),
    )
}

fn never_launched<'a>(cx: Context, claim: Option<&Claim>) -> Result<Presence<'a>, Need> {
    if let Some(settled) = claim.map(|claim| claim.meta.created.surely_plus(SETTLING))
        && cx.now < settled
    {
        let detail = "the claim has no provider id yet and may be in mid-launch".into();
        return Ok(Presence::Unsure(Standing::until(Step::Inspect, Wait::Launch, settled, detail)));
    }
    let identity = cx.identity()?;
    Ok(match identity.mismatch() {
        Some(mismatch) => unsure(cx, mismatch.reason(), format!("Nothing is released: {}", identity.doubt(cx.policy))),
        None => Presence::Gone(Ending::NeverLaunched),
    })
}

fn visible<'a>(cx: Context, instance: &'a Instance) -> Result<Presence<'a>, Need> {
    let (id, cluster) = (&instance.id, &cx.policy.cluster);
    let terminated = instance.state == State::Terminated;
    let message = match instance.other_owner(cluster) {
        // Another cluster's tag more likely means that our own name is wrong, unless we know better.
        Some(owner) if !terminated || *cx.identity()? != Identity::Matched => format!(
            "Instance {id} is tagged for cluster {owner}, not {cluster}. Check --cluster-name and the kubeconfig"
        ),
        // EC2 drops the tags of a terminated instance before it drops the instance.
        _ if terminated => return Ok(Presence::Gone(Ending::Terminated)),
        _ if !instance.is_karpenters_in(cluster) => format!(
            "Instance {id} lacks the tag kubernetes.io/cluster/{cluster}=owned or karpenter.sh/nodepool. \
             Restore the tags if it is Karpenter's, or terminate it yourself"
        ),
        _ => match &cx.facts.rival {
            Some(rival) => format!(
                "Instance {id} also belongs to NodeClaim {rival}, which is not being deleted. \
                 Delete that claim too, or correct this one's status.providerID"
            ),
            None => return Ok(Presence::Ours(instance)),
        },
    };
    Ok(unsure(cx, Reason::NotOwned, message))
}

/// "Not found" may be a stale read or the wrong account. `None` means that neither is left.
fn reason_to_doubt(cx: Context, claim: Option<&Claim>, asked_at: Timestamp) -> Result<Option<String>, Need> {
    const LOOKING: &str = "it is being looked up again, and needs no action";
    let identity = cx.identity()?;
    if !identity.is_confirmed() {
        return Ok(Some(identity.doubt(cx.policy)));
    }
    let node = cx.live_node()?;
    if let Some(node) = cx.facts.nodes().find(|node| node.unready_since.is_none()) {
        let name = &node.meta.name;
        return Ok(Some(format!("Node {name} is Ready. Check that the credentials are for its account")));
    }
    let proven = match (claim, node) {
        (Some(claim), _) => {
            let missed = claim.conditions.block().filter(|(block, _)| block.reason == Reason::InstanceNotVisible);
            missed.is_some_and(|(_, since)| is_long_missing(claim, since, asked_at))
        }
        (None, Some(node)) => {
            node.unready_since.is_some_and(|since| asked_at >= since.max(node.meta.created).surely_plus(SETTLING))
        }
        (None, None) => false,
    };
    // Another replica may have seen the instance and withdrawn the block. No version guards a Node's release against that.
    if proven && claim.is_some() {
        cx.facts.read_at.claim.ok_or(Need::LiveClaim)?;
    }
    Ok((!proven).then(|| LOOKING.into()))
}

fn is_long_missing(claim: &Claim, first_missed: Timestamp, asked_at: Timestamp) -> bool {
    let launched = claim.conditions.get(Stage::Launched).map_or(claim.meta.created, |launched| launched.since);
    asked_at >= launched.surely_plus(SETTLING) && asked_at >= first_missed.surely_plus(SECOND_LOOK)
}

/// The same test, for a command that has been following the instance since someone else removed `claim`.
pub fn stays_unseen(claim: &Claim, facts: &Facts) -> bool {
    matches!(facts.sighting, Some((Sighting::NotFound, at)) if is_long_missing(claim, facts.task.since, at))
        && facts.identity.as_ref().is_some_and(Identity::is_confirmed)
        && facts.node.is_none()
        && !facts.task.memory.outlived_claim
}
