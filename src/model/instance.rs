//! What EC2 says about an instance.

use super::{ClusterName, InstanceId, NODEPOOL, printable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum InstanceState {
    Pending,
    Running,
    Stopping,
    Stopped,
    ShuttingDown,
    Terminated,
}

impl InstanceState {
    /// The high byte of the code is internal to EC2.
    pub fn from_code(code: i32) -> Option<Self> {
        match code & 0xff {
            0 => Some(Self::Pending),
            16 => Some(Self::Running),
            32 => Some(Self::ShuttingDown),
            48 => Some(Self::Terminated),
            64 => Some(Self::Stopping),
            80 => Some(Self::Stopped),
            _ => None,
        }
    }

    pub fn is_alive(self) -> bool {
        !matches!(self, Self::ShuttingDown | Self::Terminated)
    }

    pub fn runs_pods(self) -> bool {
        matches!(self, Self::Pending | Self::Running)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: InstanceId,
    pub state: InstanceState,
    pub kind: String,
    pub launched: Option<Timestamp>,
    /// The clusters named by `kubernetes.io/cluster/<name>=owned` tags.
    pub owners: Vec<String>,
    pub nodepool: Option<String>,
    pub claim_name: Option<String>,
}

impl Instance {
    pub fn untagged(id: InstanceId, state: InstanceState, kind: &str, launched: Option<Timestamp>) -> Self {
        Self { id, state, kind: printable(kind), launched, owners: vec![], nodepool: None, claim_name: None }
    }

    pub fn tag(&mut self, key: &str, value: &str) {
        match key.strip_prefix("kubernetes.io/cluster/") {
            Some(cluster) if value == "owned" => self.owners.push(cluster.into()),
            None if key == NODEPOOL => self.nodepool = Some(printable(value)),
            None if key == "karpenter.sh/nodeclaim" => self.claim_name = Some(printable(value)),
            _ => {}
        }
    }

    pub fn is_in(&self, cluster: &ClusterName) -> bool {
        self.owners.iter().any(|owner| owner == cluster.as_str())
    }

    /// The one test of whether we may ever terminate it.
    pub fn is_karpenters_in(&self, cluster: &ClusterName) -> bool {
        self.is_in(cluster) && self.nodepool.is_some()
    }

    pub fn other_owner(&self, cluster: &ClusterName) -> Option<String> {
        self.owners.first().filter(|_| !self.is_in(cluster)).map(|owner| printable(owner))
    }
}

/// What DescribeInstances answered about one id.
#[derive(Clone, Debug, PartialEq)]
pub enum Description {
    Found(Instance),
    /// A lookup by id answered `InvalidInstanceID.NotFound`, or left it out, as it does once an instance has aged out.
    NotFound,
}

impl Description {
    pub fn instance(&self) -> Option<&Instance> {
        match self {
            Self::Found(instance) => Some(instance),
            Self::NotFound => None,
        }
    }
}

/// An attribute of an instance that makes EC2 refuse to terminate it.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Protection {
    Termination,
    Stop,
}
