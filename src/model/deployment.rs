//! What a move must know of a pod's Deployment, and of the cluster around it.

use super::{Fault, TimeExt, Uid};
use jiff::Timestamp;
use kube::core::Selector;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// What stands behind a `Lineage`.
#[derive(Clone, Debug)]
pub enum Parent {
    Deployment(Box<Deployment>),
    /// The Deployment was deleted with `--cascade=orphan`.
    OrphanedReplicaSet,
    Gone,
    /// RBAC does not let us read it.
    Unknown(Fault),
}

#[derive(Clone, Debug)]
pub struct Deployment {
    pub uid: Uid,
    pub replicas: i64,
    pub selector: Selector,
    pub template_labels: BTreeMap<String, String>,
    pub strategy: Strategy,
    pub is_paused: bool,
    /// Its controller has yet to see its spec, or some of its pods are of an older template.
    pub is_rolling_out: bool,
    /// It is being deleted along with its pods.
    pub is_going: bool,
    pub min_ready: Duration,
    /// Its template has a `nodeName`, which no taint keeps away.
    pub names_a_node: bool,
    /// The PersistentVolumeClaims that all its pods share.
    pub volume_claims: Vec<String>,
    /// A volume of theirs that is not known to be usable from two Nodes at once.
    pub single_node_volume: Option<String>,
    /// Why its ReplicaSet cannot create a pod, such as a quota.
    pub replica_failure: Option<String>,
    /// Its ReplicaSets' pods that are neither stopping nor finished.
    pub pods: Vec<Replica>,
    /// That of the `Lineage` which it was read for. A rollout may have removed it.
    pub has_the_replica_set: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Recreate,
    RollingWithoutSurge,
    RollingWithSurge,
}

#[derive(Clone, Debug)]
pub struct Replica {
    pub name: String,
    pub uid: Uid,
    pub hash: String,
    /// `None` while it is not Ready.
    pub ready_since: Option<Timestamp>,
    /// What the scheduler or the kubelet says keeps it from starting.
    pub trouble: Option<String>,
}

impl Deployment {
    /// When that pod has been Ready for `minReadySeconds`.
    pub fn available_at(&self, pod: &Replica) -> Option<Timestamp> {
        let since = pod.ready_since?;
        Some(if self.min_ready.is_zero() { Timestamp::MIN } else { since.surely_plus(self.min_ready) })
    }

    pub fn is_available(&self, pod: &Replica, now: Timestamp) -> bool {
        self.available_at(pod).is_some_and(|time| time <= now)
    }
}

/// What the rest of the cluster has to say against moves.
#[derive(Debug, Default)]
pub struct Restraints {
    pub refusing_namespaces: BTreeSet<String>,
    /// Those of Services and NetworkPolicies that name a label which a move changes.
    pub selectors: Vec<HashSelector>,
    /// Karpenter then evicts as soon as a budget opens, whoever drives.
    pub karpenter_runs: bool,
}

#[derive(Debug)]
pub struct HashSelector {
    /// Such as `Service shop/web`.
    pub object: String,
    /// Of the pods that it selects among. `None` where they may be of any.
    pub namespace: Option<String>,
    pub selector: Selector,
}
