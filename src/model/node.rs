//! The parts of a Node and a VolumeAttachment that a termination depends on.

use super::{Annotation, InstanceId, Meta, Provider, TimeExt};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub const TAINT: &str = "karpenter.sh/disrupted";
/// Tells the controller-manager that the machine is off, so that it may detach volumes that were never unmounted.
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
pub const LB_EXCLUSION: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub meta: Meta,
    pub provider: Provider,
    pub taints: Vec<Taint>,
    /// Cordoned, as by `kubectl cordon`.
    pub unschedulable: bool,
    pub excluded_from_load_balancers: bool,
    /// Karpenter then never chooses to replace it. It holds no drain.
    pub do_not_disrupt: bool,
    /// `None` while it is Ready.
    pub unready_since: Option<Timestamp>,
}

impl Node {
    pub fn instance(&self) -> Option<&InstanceId> {
        self.provider.instance()
    }

    pub fn is_ready(&self) -> bool {
        self.unready_since.is_none()
    }

    pub fn is_tainted(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == TAINT && taint.effect == "NoSchedule")
    }

    pub fn out_of_service(&self) -> Option<&Taint> {
        self.taints.iter().find(|taint| taint.key == OUT_OF_SERVICE)
    }

    pub fn is_terminating(&self) -> bool {
        self.meta.deleted.is_some() && self.meta.has_finalizer()
    }

    /// Whether we have begun to drain it and not yet released it. That work goes on even with no claim or message.
    pub fn is_being_ended_by_us(&self) -> bool {
        self.meta.annotations.contains_key(&Annotation::CordonedAt)
            && (self.meta.deleted.is_none() || self.meta.has_finalizer())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

impl Taint {
    pub fn disrupted() -> Self {
        Self { key: TAINT.into(), effect: "NoSchedule".into(), value: None, time_added: None }
    }

    pub fn out_of_service(now: Timestamp) -> Self {
        let (value, time_added) = (Some("nodeshutdown".into()), Some(now.whole().to_string()));
        Self { key: OUT_OF_SERVICE.into(), effect: "NoExecute".into(), value, time_added }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub meta: Meta,
    pub node: String,
    pub volume: Option<String>,
}
