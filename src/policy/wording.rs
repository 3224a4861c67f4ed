//! Each blocker in words that name the object and the remedy.
//! A message holds no counter or age, so that it is written on a claim once.

use super::{
    config::Policy,
    identity::Mismatch,
    phase::{Blocker, NotGone},
};
use crate::model::{Block, Class, Fault, InstanceId, Pod, Reason};

impl Blocker<'_> {
    pub fn reason(&self) -> Reason {
        match self {
            Self::InvalidProviderId(_) => Reason::InvalidProviderID,
            Self::WrongRegion { .. } => Reason::WrongRegion,
            Self::OtherCluster { .. }
            | Self::MissingTags(_)
            | Self::OtherClaim { .. }
            | Self::DoubtfulOrphan { .. } => Reason::NotOwned,
            Self::NotVisible { .. } => Reason::InstanceNotVisible,
            Self::WrongSettings(identity) => match identity.mismatch() {
                Some(Mismatch::Cluster { .. }) => Reason::NotOwned,
                Some(Mismatch::Region { .. }) => Reason::WrongRegion,
                Some(Mismatch::Account { .. }) | None => Reason::InstanceNotVisible,
            },
            Self::DoNotDisrupt(_) => Reason::DoNotDisrupt,
            Self::Budget { .. } => Reason::PodDisruptionBudget,
            Self::TwoBudgets { .. } | Self::EvictionRefused { .. } | Self::DeletionRefused { .. } => {
                Reason::EvictionRefused
            }
            Self::Attachment(_) => Reason::VolumeAttachment,
            Self::ZonalShift { .. } => Reason::ZonalShift,
            Self::Protected { .. } => Reason::TerminationProtection,
            Self::TerminateIneffective(_) => Reason::TerminateIneffective,
            Self::SlowShutdown(_) => Reason::SlowShutdown,
            Self::Stalled(_) => Reason::Stalled,
        }
    }

    pub fn in_words(&self, policy: &Policy) -> Block {
        Block::new(self.reason(), self.message(policy))
    }

    fn message(&self, policy: &Policy) -> String {
        let (cluster, region) = (&policy.cluster, &policy.region);
        match self {
            Self::InvalidProviderId(text) => format!(
                "Provider id \"{text}\" is not of the form aws:///<zone>/<instance id>. \
                 Find the instance by its karpenter.sh/nodeclaim tag and correct status.providerID"
            ),
            Self::WrongRegion { instance, zone } => format!(
                "Instance {instance} is in zone {zone}, but the AWS region is {region}. \
                 Check AWS_REGION and the kubeconfig"
            ),
            Self::OtherCluster { instance, owner } => format!(
                "Instance {instance} is tagged for cluster {owner}, not {cluster}. \
                 Check --cluster-name and the kubeconfig"
            ),
            Self::MissingTags(instance) => format!(
                "Instance {instance} lacks the tag kubernetes.io/cluster/{cluster}=owned or karpenter.sh/nodepool. \
                 Restore the tags if it is Karpenter's, or terminate it yourself"
            ),
            Self::OtherClaim { instance, claim } => format!(
                "Instance {instance} also belongs to NodeClaim {claim}, which is not being deleted. \
                 Delete that claim too, or correct this one's status.providerID"
            ),
            Self::NotVisible { instance, why_not_gone } => format!(
                "EC2 does not show instance {instance}, which is no proof that it is gone: {}",
                why_not_gone.message(policy)
            ),
            Self::WrongSettings(identity) => format!("Nothing is released: {}", identity.doubt(policy)),
            Self::DoubtfulOrphan { instance, identity } => {
                format!("Instance {instance} is not ended: {}", identity.doubt(policy))
            }
            Self::DoNotDisrupt(pod @ Pod { namespace, name, .. }) => format!(
                "Pod {pod} is annotated karpenter.sh/do-not-disrupt. \
                 Let it finish, or run: kubectl -n {namespace} annotate pod {name} karpenter.sh/do-not-disrupt-"
            ),
            Self::Budget { pod: pod @ Pod { namespace, .. }, budget, .. } => format!(
                "PodDisruptionBudget {namespace}/{budget} does not allow evicting pod {pod}. \
                 Add healthy replicas or relax it: kubectl -n {namespace} edit pdb {budget}"
            ),
            Self::TwoBudgets { pod, budgets: [first, second] } => {
                eviction_refused(pod, &format!("PodDisruptionBudgets {first} and {second} both cover it"))
            }
            Self::EvictionRefused { pod, why } => eviction_refused(pod, why),
            Self::DeletionRefused { pod, why } => format!(
                "Pod {pod} is due to be deleted for the deadline, and admission refuses that. Fix the cause, or go on \
                 without the pod by `nodeclaim-reaper terminate --deadline` (cause: {why})"
            ),
            Self::Attachment(attachment) => format!(
                "VolumeAttachment {name} (volume {volume}) is still attached to Node {node}. \
                 Check its CSI driver: kubectl describe volumeattachment {name}",
                name = attachment.meta.name,
                volume = attachment.volume.as_deref().unwrap_or_default(),
                node = attachment.node,
            ),
            Self::ZonalShift { zone } => format!(
                "Zone {zone} is under a zonal shift, and Karpenter terminates nothing there until it ends. \
                 Wait for that, or end this claim now with `nodeclaim-reaper terminate`"
            ),
            Self::Protected { instance, protection } => format!(
                "Instance {instance} has {protection} protection. If it may go, run: \
                 aws ec2 modify-instance-attribute --instance-id {instance} --no-disable-api-{protection}"
            ),
            Self::TerminateIneffective(instance) => format!(
                "EC2 accepted TerminateInstances for {instance}, but the instance is still alive. \
                 The call is being repeated; if this lasts, look it up in CloudTrail and contact AWS Support"
            ),
            Self::SlowShutdown(instance) => format!(
                "Instance {instance} is slow to shut down. Bare metal and GPU types can be; \
                 if it does not end, contact AWS Support"
            ),
            Self::Stalled(detail) => format!("No progress: {detail}"),
        }
    }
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

fn eviction_refused(pod @ Pod { namespace, name, .. }: &Pod, why: &str) -> String {
    format!(
        "Eviction of pod {pod} is refused. Fix the cause, or run: kubectl -n {namespace} delete pod {name} (cause: {why})"
    )
}

/// `None` for a fault that may pass by itself.
pub fn block_of_fault(fault: &Fault, instance: Option<&InstanceId>, policy: &Policy) -> Option<Block> {
    Some(match (fault.class, instance) {
        (Class::Retryable | Class::Stale, _) => return None,
        (Class::Permanent, _) => Blocker::Stalled(&fault.message).in_words(policy),
        (Class::Protected(protection), Some(instance)) => Blocker::Protected { instance, protection }.in_words(policy),
        (Class::Protected(_), None) => Block::new(Reason::TerminationProtection, &fault.message),
        (Class::Blocked(reason @ Reason::Unauthorized), _) => {
            Block::new(reason, format!("A permission is missing; `nodeclaim-reaper doctor` names each one. {fault}"))
        }
        (Class::Blocked(reason), _) => Block::new(reason, &fault.message),
    })
}
