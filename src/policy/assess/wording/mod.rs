//! Each blocker in words that name the object and the remedy.
//! A message holds no counter or age, so that it is written on a claim once.

mod budget_fixes;
mod moves;
mod pods;

pub use budget_fixes::{kubectl, merge_patch};
pub use moves::{quoted, why_not_replaced};
pub use pods::{about_pod, finding_of_pod, ignored_annotation};

use super::phase::{Blocker, NotGone, PodCause};
use crate::{
    model::{Block, Class, Fault, Finding, Protection, Reason, Remedy, finalizer_removal},
    policy::facts::{config::Policy, context::Context, identity::Mismatch},
};

impl Blocker<'_> {
    pub fn in_words(&self, cx: Context) -> Finding {
        let Policy { cluster, region, .. } = cx.policy;
        let about_instance = |reason, why: String| about_instance(cx, reason, why);
        match self {
            Self::InvalidProviderId(text) => about_instance(
                Reason::InvalidProviderID,
                format!(
                    "Provider id \"{text}\" is not of the form aws:///<zone>/<instance id>. \
                     Find the instance by its karpenter.sh/nodeclaim tag and correct status.providerID"
                ),
            ),
            Self::UnrecordedLaunch(instance) => {
                let why = format!(
                    "The claim never got a provider id, and instance {instance} may have been launched for it: it is \
                     of the same NodePool and time, and has no claim. The claim stays until that instance has ended"
                );
                let remedy = cx.policy.command(&["terminate", instance.as_str()]);
                Finding { remedy, ..Finding::new(Reason::InvalidProviderID, "Instance", instance.as_str(), why) }
            }
            Self::WrongRegion { instance, zone } => about_instance(
                Reason::WrongRegion,
                format!(
                    "Instance {instance} is in zone {zone}, but the AWS region is {region}. \
                     Check AWS_REGION and the kubeconfig"
                ),
            ),
            Self::OtherCluster { instance, owner } => about_instance(
                Reason::NotOwned,
                format!(
                    "Instance {instance} is tagged for cluster {owner}, not {cluster}. \
                     Check --cluster-name and the kubeconfig"
                ),
            ),
            Self::MissingTags(instance) => about_instance(
                Reason::NotOwned,
                format!(
                    "Instance {instance} lacks the tag kubernetes.io/cluster/{cluster}=owned or karpenter.sh/nodepool. \
                     Restore the tags if it is Karpenter's, or terminate it yourself"
                ),
            ),
            Self::OtherClaim { instance, claim } => about_instance(
                Reason::NotOwned,
                format!(
                    "Instance {instance} also belongs to NodeClaim {claim}, which is not being deleted. \
                     Delete that claim too, or correct this one's status.providerID"
                ),
            ),
            Self::NotVisible { instance, why_not_gone } => about_instance(
                Reason::InstanceNotVisible,
                format!(
                    "EC2 does not show instance {instance}, which is no proof that it is gone: {}",
                    why_not_gone.message(cx.policy)
                ),
            ),
            Self::WrongSettings(identity) => {
                let reason = match identity.mismatch() {
                    Some(Mismatch::Cluster { .. }) => Reason::NotOwned,
                    Some(Mismatch::Region { .. }) => Reason::WrongRegion,
                    Some(Mismatch::Account { .. }) | None => Reason::InstanceNotVisible,
                };
                about_instance(reason, format!("Nothing is released: {}", identity.doubt(cx.policy)))
            }
            Self::DoubtfulOrphan { instance, identity } => about_instance(
                Reason::NotOwned,
                format!("Instance {instance} is not ended: {}", identity.doubt(cx.policy)),
            ),
            Self::Pod(pod, cause @ PodCause::DeletionRefused(_)) => {
                Finding { remedy: terminate(cx, &["--deadline", "0s"]), ..finding_of_pod(pod, cause, cx.owner_of(pod)) }
            }
            Self::Pod(pod, cause) => moves::with_last_move(cx, pod, finding_of_pod(pod, cause, cx.owner_of(pod))),
            Self::Attachment(attachment) => {
                let (name, node) = (&attachment.meta.name, &attachment.node);
                let why = format!(
                    "VolumeAttachment {name} (volume {}) is still attached to Node {node}. \
                     Check its CSI driver, or end the instance with the volume on it",
                    attachment.volume.as_deref().unwrap_or_default(),
                );
                let remedy = terminate(cx, &["--deadline", "0s"]);
                Finding { remedy, ..Finding::new(Reason::VolumeAttachment, "VolumeAttachment", name, why) }
            }
            Self::ZonalShift { zone } => {
                let why =
                    format!("Zone {zone} is under a zonal shift, and Karpenter terminates nothing there until it ends");
                Finding { remedy: terminate(cx, &[]), ..about_instance(Reason::ZonalShift, why) }
            }
            Self::Protected { instance, protection } => Finding {
                remedy: Remedy::aws(&[
                    "ec2",
                    "modify-instance-attribute",
                    "--region",
                    region,
                    "--instance-id",
                    instance.as_str(),
                    &format!("--no-disable-api-{protection}"),
                ]),
                ..about_instance(
                    Reason::TerminationProtection,
                    format!("Instance {instance} has {protection} protection"),
                )
            },
            Self::TerminateIneffective(instance) => about_instance(
                Reason::TerminateIneffective,
                format!(
                    "EC2 accepted TerminateInstances for {instance}, but the instance is still alive. \
                     The call is being repeated; if this lasts, look it up in CloudTrail and contact AWS Support"
                ),
            ),
            Self::SlowShutdown(instance) => about_instance(
                Reason::SlowShutdown,
                format!(
                    "Instance {instance} is slow to shut down. Bare metal and GPU types can be; \
                     if it does not end, contact AWS Support"
                ),
            ),
            Self::Finalizer { kind, meta, index } => {
                let (name, finalizer) = (&meta.name, &meta.finalizers[*index]);
                let why =
                    format!("{kind} {name} is kept by the finalizer {finalizer}. Check the controller that added it");
                let object = format!("{}/{name}", kind.to_lowercase());
                let remedy =
                    Remedy::kubectl(&["patch", &object, "--type", "json", "-p", &finalizer_removal(finalizer, *index)]);
                Finding { remedy, ..Finding::new(Reason::Finalizer, kind, name, why) }
            }
            Self::Stalled(detail) => about_instance(Reason::Stalled, format!("No progress: {detail}")),
        }
    }
}

/// The claim stands in where there is no instance id.
pub fn about_instance(cx: Context, reason: Reason, why: impl AsRef<str>) -> Finding {
    match cx.facts.instance_id() {
        Some(id) => Finding::new(reason, "Instance", id.as_str(), why),
        None => Finding::new(reason, "NodeClaim", cx.facts.claim().map_or("", |claim| &claim.meta.name), why),
    }
}

/// A block that only the fleet could find. Its remedy is made anew, since anyone may have written the message.
pub fn finding_of_recorded(cx: Context, block: &Block) -> Finding {
    let protected =
        |protection| Some(Blocker::Protected { instance: cx.facts.instance_id()?, protection }.in_words(cx));
    let protections = [Protection::Termination, Protection::Stop].into_iter();
    let same = protections.filter_map(protected).find(|finding| finding.why == block.cause());
    same.unwrap_or_else(|| about_instance(cx, block.reason, block.cause()))
}

fn terminate(cx: Context, flags: &[&str]) -> Option<Remedy> {
    let claim = cx.facts.claim().map(|claim| claim.meta.name.as_str());
    let name = claim.or(cx.facts.instance_id().map(|id| id.as_str()))?;
    cx.policy.command(&[&["terminate", name], flags].concat())
}

impl NotGone<'_> {
    fn message(self, policy: &Policy) -> String {
        match self {
            Self::Unconfirmed(identity) => identity.doubt(policy).to_string(),
            Self::NodeIsReady(node) => format!("Node {node} is Ready. Check that the credentials are for its account"),
            Self::TooSoon => "it is being looked up again, and needs no action".into(),
        }
    }
}

/// `None` for a fault that may pass by itself.
pub fn finding_of_fault(cx: Context, fault: &Fault) -> Option<Finding> {
    Some(match (fault.class, cx.facts.instance_id()) {
        (Class::Retryable | Class::Stale, _) => return None,
        (Class::Permanent, _) => Blocker::Stalled(&fault.message).in_words(cx),
        (Class::Protected(protection), Some(instance)) => Blocker::Protected { instance, protection }.in_words(cx),
        (Class::Protected(_), None) => about_instance(cx, Reason::TerminationProtection, &fault.message),
        (Class::Blocked(reason @ Reason::Unauthorized), _) => about_instance(
            cx,
            reason,
            format!("A permission is missing; `nodeclaim-reaper doctor` names each one. {fault}"),
        ),
        (Class::Blocked(reason), _) => about_instance(cx, reason, &fault.message),
    })
}
