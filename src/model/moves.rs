//! A move: a pod is detached from its ReplicaSet, so that its replacement starts before it leaves.
//!
//! The pod's Node lists its moves in an annotation, which is a stored format. A tenant can write a pod's labels but not
//! that list, so only the list shows that a move is ours.

use super::{Annotation, Claim, Node, ObjectRef, Parent, Pod, Uid, mins};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, time::Duration};

/// The label by which a ReplicaSet selects its pods.
pub const TEMPLATE_HASH: &str = "pod-template-hash";
/// The label that holds the hash while a pod is detached.
pub const MOVING: &str = "nodeclaim-reaper/moving";
/// The annotation with which a pod or a namespace refuses moves.
pub const MAY_MOVE: &str = "nodeclaim-reaper/move";

/// The Deployment that a pod is of, and which of its ReplicaSets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lineage {
    pub namespace: String,
    pub deployment: String,
    pub hash: String,
}

impl Lineage {
    pub fn of(pod: &Pod) -> Option<Self> {
        let workload = pod.workload.as_ref().filter(|_| pod.is_of("Deployment"))?;
        let hash = pod.labels.get(TEMPLATE_HASH)?.clone();
        Some(Self { namespace: pod.namespace.clone(), deployment: workload.name.clone(), hash })
    }

    pub fn shares_deployment_with(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.deployment == other.deployment
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    pub pod: String,
    pub uid: Uid,
    #[serde(flatten)]
    pub lineage: Lineage,
    pub deployment_uid: Uid,
    /// The pod's, for the record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// How many the Deployment wanted when the move began.
    pub replicas: i64,
    pub since: Timestamp,
    /// When it times out.
    pub until: Timestamp,
    /// The command that began it. `None` for the fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// It stays listed while its pod exists, so that a slow replica's detach is undone too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub called_off: Option<CalledOff>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CalledOff {
    pub at: Timestamp,
    pub why: String,
    /// Whether it was tried and did not work.
    pub failed: bool,
}

/// How a move has ended. The names are the values of a metric's label.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum MoveResult {
    Moved,
    Failed,
    /// Called off through no fault of the replacement's.
    Undone,
    /// The pod went before its replacement was available, as at a deadline.
    CutShort,
}

/// A move as `status` shows it.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveStatus {
    pub namespace: String,
    pub pod: String,
    pub workload: String,
    /// These two are `None` until the pod is detached.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub waits_for: String,
}

impl MoveStatus {
    pub fn sentence(&self) -> String {
        format!("pod {}/{} ({}) is being moved: {}", self.namespace, self.pod, self.workload, self.waits_for)
    }
}

impl Move {
    pub fn is_open(&self) -> bool {
        self.called_off.is_none()
    }

    pub fn failure(&self) -> Option<&CalledOff> {
        self.called_off.as_ref().filter(|called_off| called_off.failed)
    }

    /// Whether the pod is as this move's patch left it.
    pub fn has_detached(&self, pod: &Pod) -> bool {
        pod.uid == self.uid
            && pod.labels.get(MOVING) == Some(&self.lineage.hash)
            && !pod.labels.contains_key(TEMPLATE_HASH)
    }

    /// Whether the Deployment has been deleted along with the pod's ReplicaSet. Another may have its name by now.
    pub fn has_lost(&self, parent: &Parent) -> bool {
        match parent {
            Parent::Gone => true,
            Parent::Deployment(deployment) => deployment.uid != self.deployment_uid && !deployment.has_the_replica_set,
            Parent::OrphanedReplicaSet | Parent::Unknown(_) => false,
        }
    }

    pub fn deployment(&self) -> ObjectRef {
        ObjectRef {
            api_version: "apps/v1",
            kind: "Deployment",
            namespace: Some(self.lineage.namespace.clone()),
            name: self.lineage.deployment.clone(),
            uid: self.deployment_uid.clone(),
        }
    }
}

/// The one change that we make to a pod: the hash goes from one label to the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relabel {
    Detach,
    PutBack,
}

impl Relabel {
    /// The label that goes, and the one that takes its value.
    pub fn keys(self) -> (&'static str, &'static str) {
        match self {
            Self::Detach => (TEMPLATE_HASH, MOVING),
            Self::PutBack => (MOVING, TEMPLATE_HASH),
        }
    }

    pub fn applied_to(self, labels: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let ((from, to), mut labels) = (self.keys(), labels.clone());
        let hash = labels.remove(from);
        labels.extend(hash.map(|hash| (to.into(), hash)));
        labels
    }
}

/// Whether these annotations of a pod or a namespace refuse moves. Any value but a yes does, so a typo is safe.
pub fn refuses_moves(annotations: &BTreeMap<String, String>) -> bool {
    annotations.get(MAY_MOVE).is_some_and(|value| !value.trim().eq_ignore_ascii_case("true"))
}

impl Node {
    pub fn moves(&self) -> Vec<Move> {
        self.meta.json(Annotation::Moves).unwrap_or_default()
    }
}

/// How long after it was last seen to wait for a move a claim does not count as stuck.
pub const MOVE_EXCUSES_FOR: Duration = mins(40);

impl Claim {
    pub fn awaits_a_move(&self, now: Timestamp) -> bool {
        let noted = self.meta.time(Annotation::AwaitedMoveAt).filter(|_| self.conditions.block_reason().is_none());
        noted.is_some_and(|at| now.duration_since(at).unsigned_abs() < MOVE_EXCUSES_FOR)
    }

    /// As `namespace/name`: those that left after their replacements had come.
    pub fn moved_pods(&self) -> Vec<String> {
        self.meta.json(Annotation::MovedPods).unwrap_or_default()
    }
}

impl Annotation {
    /// The change that makes these the Node's moves.
    pub fn of_moves(moves: &[Move]) -> (Self, Option<String>) {
        if moves.is_empty() { (Self::Moves, None) } else { Self::Moves.json(&moves) }
    }
}
