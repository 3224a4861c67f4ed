//! Nodes, pods and their volumes.

use super::{Metadata, Object, Time};
use crate::model::{
    Attachment, DO_NOT_DISRUPT, LB_EXCLUSION, Node, Pod, PodPhase, Provider, Say, TEMPLATE_HASH, Taint, TimeExt,
    Toleration, Workload, refuses_moves, secs,
};
use serde::{Deserialize, Deserializer};

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
    taints: Vec<Taint>,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CoreStatus {
    phase: PodPhase,
    start_time: Time,
    conditions: Vec<CoreCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CoreCondition {
    r#type: String,
    status: String,
    last_transition_time: Time,
}

impl CoreStatus {
    fn ready(&self) -> Option<&CoreCondition> {
        self.conditions.iter().find(|condition| condition.r#type == "Ready")
    }

    fn is_ready(&self) -> bool {
        self.ready().is_some_and(|ready| ready.status == "True")
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<NodeSpec, CoreStatus> { metadata, spec, status } = Object::deserialize(deserializer)?;
        let changed = status
            .ready()
            .and_then(|ready| ready.last_transition_time.of_event())
            .unwrap_or(metadata.creation_timestamp);
        Ok(Self {
            provider: Provider::parse(&spec.provider_id),
            taints: spec.taints,
            unschedulable: spec.unschedulable,
            excluded_from_load_balancers: metadata.labels.get(LB_EXCLUSION).is_some_and(|value| value == "karpenter"),
            do_not_disrupt: metadata.annotations.get(DO_NOT_DISRUPT).is_some_and(|value| value == "true"),
            unready_since: (!status.is_ready()).then_some(changed),
            meta: metadata.into(),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSpec {
    node_name: String,
    source: Volume,
}

/// Serves for a pod's volume and for an attachment's source.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Volume {
    pub name: String,
    persistent_volume_name: Option<String>,
    pub persistent_volume_claim: Option<ClaimedVolume>,
    pub aws_elastic_block_store: Option<serde::de::IgnoredAny>,
    ephemeral: Option<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ClaimedVolume {
    pub claim_name: String,
}

impl<'de> Deserialize<'de> for Attachment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<AttachmentSpec, serde::de::IgnoredAny> { metadata, spec, .. } = Object::deserialize(deserializer)?;
        Ok(Self {
            meta: metadata.into(),
            node: spec.node_name,
            volume: spec.source.persistent_volume_name.filter(|name| !name.is_empty()),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    priority_class_name: String,
    restart_policy: String,
    termination_grace_period_seconds: Option<i64>,
    tolerations: Vec<Toleration>,
    volumes: Vec<Volume>,
}

impl<'de> Deserialize<'de> for Pod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<PodSpec, CoreStatus> { mut metadata, spec, status } = Object::deserialize(deserializer)?;
        let owned_by = |kind| metadata.owner_references.iter().any(|owner| owner.kind == kind);
        let volume_claim = |volume: Volume| match volume.persistent_volume_claim {
            Some(claimed) => Some(claimed.claim_name),
            None => volume.ephemeral.map(|_| format!("{}-{}", metadata.name, volume.name)),
        };
        Ok(Self {
            phase: status.phase,
            ready: status.is_ready(),
            ends_by_itself: ["Never", "OnFailure"].contains(&spec.restart_policy.as_str()),
            mirror: owned_by("Node") || metadata.annotations.contains_key("kubernetes.io/config.mirror"),
            daemon: owned_by("DaemonSet"),
            critical: ["system-cluster-critical", "system-node-critical"].contains(&spec.priority_class_name.as_str()),
            tolerations: spec.tolerations,
            started: status.start_time.of_event().unwrap_or(metadata.creation_timestamp),
            grace: secs(spec.termination_grace_period_seconds.unwrap_or(30).max(0).unsigned_abs()),
            deleted: metadata.deletion_timestamp.or_never(),
            stopping_since: (metadata.deletion_timestamp.or_never())
                .map(|end| end.minus(secs(metadata.deletion_grace_period_seconds.unsigned_abs()))),
            volume_claims: spec.volumes.into_iter().filter_map(volume_claim).collect(),
            do_not_disrupt: metadata.annotations.remove(DO_NOT_DISRUPT),
            refuses_moves: refuses_moves(&metadata.annotations),
            say: Say::of(&metadata.annotations),
            node: spec.node_name,
            workload: workload_of(&metadata),
            finalizers: metadata.finalizers,
            labels: metadata.labels,
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            version: metadata.resource_version,
        })
    }
}

/// A ReplicaSet is named after its Deployment or Rollout and the hash that its pods carry, which saves reading it.
pub(super) fn workload_of(pod: &Metadata) -> Option<Workload> {
    let owner = pod.controller()?;
    let parent = |(label, kind): (&str, &str)| {
        let name = owner.name.strip_suffix(pod.labels.get(label)?.as_str())?.strip_suffix('-')?;
        (owner.kind == "ReplicaSet").then(|| Workload { kind: kind.into(), name: name.into() })
    };
    let parent =
        [(TEMPLATE_HASH, "Deployment"), ("rollouts-pod-template-hash", "Rollout")].into_iter().find_map(parent);
    Some(parent.unwrap_or(owner))
}

#[derive(Deserialize)]
pub struct VolumeClaim {
    spec: Option<VolumeClaimSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeClaimSpec {
    volume_name: Option<String>,
    #[serde(default)]
    access_modes: Vec<String>,
}

impl VolumeClaim {
    pub fn serves_many_nodes(&self) -> bool {
        let mut modes = self.spec.iter().flat_map(|spec| &spec.access_modes);
        modes.any(|mode| mode == "ReadWriteMany" || mode == "ReadOnlyMany")
    }

    pub fn volume(self) -> Option<String> {
        self.spec?.volume_name
    }
}
