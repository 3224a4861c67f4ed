//! What makes pods, and how far a change to it would last.

use std::{collections::BTreeMap, fmt};

/// What a pod's owners would call the thing that makes it: the Deployment, and not its ReplicaSet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub kind: String,
    pub name: String,
}

impl Workload {
    pub fn has_replicas(&self) -> bool {
        ["Deployment", "StatefulSet", "ReplicaSet"].contains(&self.kind.as_str())
    }

    /// As kubectl takes it.
    pub fn path(&self) -> String {
        format!("{}/{}", self.kind.to_lowercase(), self.name)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkloadSpec {
    pub replicas: i64,
    pub template_labels: BTreeMap<String, String>,
    pub template_is_do_not_disrupt: bool,
    /// Whether a change to its template replaces all its pods.
    pub rolls_out: bool,
    /// The operator's resource that it is made from. That would undo a change.
    pub manager: Option<Workload>,
    pub scaler: Scaler,
}

/// What sets a workload's replicas.
#[derive(Clone, Debug, PartialEq)]
pub enum Scaler {
    Nothing,
    Autoscaler(Autoscaler),
    /// The autoscalers may not be listed.
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Autoscaler {
    pub name: String,
    pub target: Workload,
    pub least: i64,
    pub most: i64,
    pub manager: Option<Workload>,
}
