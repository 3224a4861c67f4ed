//! What holds a termination, in words that name the object and the remedy.
//! A message holds no counter or age, so that it is written once.

use super::{Attachment, Class, Facts, Fault, InstanceId, Pod, Protection};
use crate::text::printable;
use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
pub enum Reason {
    PodDisruptionBudget,
    DoNotDisrupt,
    VolumeAttachment,
    TerminationProtection,
    Unauthorized,
    NotOwned,
    WrongRegion,
    InvalidProviderID,
    InstanceNotVisible,
    EvictionRefused,
    TerminateIneffective,
    SlowShutdown,
    Stalled,
    ZonalShift,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Block {
    pub reason: Reason,
    pub message: String,
}

impl Block {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: printable(message.as_ref()) }
    }

    /// Whether it suggests that we are looking at the wrong cluster, region or account.
    pub fn points_elsewhere(&self, facts: &Facts) -> bool {
        match self.reason {
            Reason::NotOwned | Reason::WrongRegion => true,
            Reason::InstanceNotVisible => facts.identity.as_ref().is_none_or(|identity| !identity.is_confirmed()),
            _ => false,
        }
    }

    pub(super) fn budget(pod: &Pod, budget: &str) -> Self {
        let namespace = &pod.namespace;
        let message = format!(
            "PodDisruptionBudget {namespace}/{budget} does not allow evicting pod {pod}. \
             Add healthy replicas or relax it: kubectl -n {namespace} edit pdb {budget}"
        );
        Self::new(Reason::PodDisruptionBudget, message)
    }

    pub(super) fn do_not_disrupt(pod: &Pod) -> Self {
        let message = format!(
            "Pod {pod} is annotated karpenter.sh/do-not-disrupt. \
             Let it finish, or run: kubectl -n {} annotate pod {} karpenter.sh/do-not-disrupt-",
            pod.namespace, pod.name
        );
        Self::new(Reason::DoNotDisrupt, message)
    }

    pub(super) fn eviction_refused(pod: &Pod, why: &str) -> Self {
        let message = format!(
            "Eviction of pod {pod} is refused. Fix the cause, or run: kubectl -n {} delete pod {} (cause: {why})",
            pod.namespace, pod.name
        );
        Self::new(Reason::EvictionRefused, message)
    }

    pub(super) fn deletion_refused(pod: &Pod, why: &str) -> Self {
        let message = format!(
            "Pod {pod} is due to be deleted for the deadline, and admission refuses that. Fix the cause, or go on \
             without the pod by `nodeclaim-reaper terminate --deadline` (cause: {why})"
        );
        Self::new(Reason::EvictionRefused, message)
    }

    pub(super) fn zonal_shift(zone: &str) -> Self {
        let message = format!(
            "Zone {zone} is under a zonal shift, and Karpenter terminates nothing there until it ends. \
             Wait for that, or end this claim now with `nodeclaim-reaper terminate`"
        );
        Self::new(Reason::ZonalShift, message)
    }

    pub(super) fn attachment(attachment: &Attachment) -> Self {
        let (name, volume) = (&attachment.meta.name, attachment.volume.as_deref().unwrap_or_default());
        let message = format!(
            "VolumeAttachment {name} (volume {volume}) is still attached to Node {}. \
             Check its CSI driver: kubectl describe volumeattachment {name}",
            attachment.node
        );
        Self::new(Reason::VolumeAttachment, message)
    }

    pub(super) fn protection(id: &InstanceId, protection: Protection) -> Self {
        let message = format!(
            "Instance {id} has {protection} protection. If it may go, run: \
             aws ec2 modify-instance-attribute --instance-id {id} --no-disable-api-{protection}"
        );
        Self::new(Reason::TerminationProtection, message)
    }

    pub(super) fn ineffective(id: &InstanceId) -> Self {
        let message = format!(
            "EC2 accepted TerminateInstances for {id}, but the instance is still alive. \
             The call is being repeated; if this lasts, look it up in CloudTrail and contact AWS Support"
        );
        Self::new(Reason::TerminateIneffective, message)
    }

    pub(super) fn slow_shutdown(id: &InstanceId) -> Self {
        let message = format!(
            "Instance {id} is slow to shut down. Bare metal and GPU types can be; \
             if it does not end, contact AWS Support"
        );
        Self::new(Reason::SlowShutdown, message)
    }

    pub(super) fn stalled(detail: &str) -> Self {
        Self::new(Reason::Stalled, format!("No progress: {detail}"))
    }

    /// The block for a fault that will not pass by itself.
    pub(super) fn of_fault(fault: &Fault, instance: Option<&InstanceId>) -> Option<Self> {
        match (fault.class, instance) {
            (Class::Retryable | Class::Stale, _) => None,
            (Class::Permanent, _) => Some(Self::stalled(&fault.message)),
            (Class::Protected(protection), Some(id)) => Some(Self::protection(id, protection)),
            (Class::Protected(_), None) => Some(Self::new(Reason::TerminationProtection, &fault.message)),
            (Class::Blocked(Reason::Unauthorized), _) => {
                let message = format!("A permission is missing; `nodeclaim-reaper doctor` names each one. {fault}");
                Some(Self::new(Reason::Unauthorized, message))
            }
            (Class::Blocked(reason), _) => Some(Self::new(reason, &fault.message)),
        }
    }
}
