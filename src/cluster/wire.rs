//! Reads API objects straight into the few fields we use, which is what keeps the caches small.

use crate::{
    termination::{
        Attachment, Claim, Conditions, LB_EXCLUSION, Meta, NODEPOOL, Node, Phase, Pod, Provider, Taint, Toleration,
        Uid, read_duration, secs,
    },
    text::printable,
};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;

#[derive(Deserialize)]
#[serde(bound = "Spec: Deserialize<'de> + Default, Status: Deserialize<'de> + Default")]
struct Object<Spec, Status> {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    #[serde(default)]
    namespace: String,
    uid: Uid,
    resource_version: String,
    #[serde(default)]
    generation: i64,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<Timestamp>,
    #[serde(default)]
    finalizers: Vec<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(default)]
    owner_references: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    group: String,
    kind: String,
}

impl From<Metadata> for Meta {
    fn from(mut metadata: Metadata) -> Self {
        metadata.finalizers.shrink_to_fit();
        Self {
            name: metadata.name,
            uid: metadata.uid,
            version: metadata.resource_version,
            generation: metadata.generation,
            created: metadata.creation_timestamp,
            deleted: metadata.deletion_timestamp,
            finalizers: metadata.finalizers,
            notes: metadata
                .annotations
                .into_iter()
                .filter_map(|(key, value)| Some((key.parse().ok()?, value)))
                .collect(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    node_class_ref: Reference,
    termination_grace_period: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimStatus {
    #[serde(rename = "providerID")]
    provider_id: String,
    node_name: Option<String>,
    conditions: Conditions,
}

impl<'de> Deserialize<'de> for Claim {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<ClaimSpec, ClaimStatus> { mut metadata, spec, mut status } = Object::deserialize(deserializer)?;
        status.conditions.0.shrink_to_fit();
        Ok(Self {
            is_ec2: spec.node_class_ref.group == "karpenter.k8s.aws" && spec.node_class_ref.kind == "EC2NodeClass",
            nodepool: metadata.labels.remove(NODEPOOL),
            grace_period: spec.termination_grace_period.and_then(|period| read_duration(&period)),
            provider: Provider::parse(&status.provider_id),
            node_name: status.node_name.filter(|name| !name.is_empty()).as_deref().map(printable),
            conditions: status.conditions,
            meta: metadata.into(),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CoreStatus {
    phase: Phase,
    start_time: Option<Timestamp>,
    conditions: Vec<CoreCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CoreCondition {
    r#type: String,
    status: String,
    last_transition_time: Option<Timestamp>,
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
        let changed =
            status.ready().and_then(|ready| ready.last_transition_time).unwrap_or(metadata.creation_timestamp);
        Ok(Self {
            provider: Provider::parse(&spec.provider_id),
            taints: spec.taints,
            excluded_from_load_balancers: metadata.labels.get(LB_EXCLUSION).is_some_and(|value| value == "karpenter"),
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
struct Volume {
    name: String,
    persistent_volume_name: Option<String>,
    persistent_volume_claim: Option<ClaimedVolume>,
    ephemeral: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimedVolume {
    claim_name: String,
}

impl<'de> Deserialize<'de> for Attachment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<AttachmentSpec, serde::de::IgnoredAny> { metadata, spec, .. } = Object::deserialize(deserializer)?;
        Ok(Self { meta: metadata.into(), node: spec.node_name, volume: spec.source.persistent_volume_name })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    priority_class_name: String,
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
            mirror: owned_by("Node") || metadata.annotations.contains_key("kubernetes.io/config.mirror"),
            daemon: owned_by("DaemonSet"),
            critical: ["system-cluster-critical", "system-node-critical"].contains(&spec.priority_class_name.as_str()),
            tolerations: spec.tolerations,
            started: status.start_time.unwrap_or(metadata.creation_timestamp),
            grace: secs(spec.termination_grace_period_seconds.unwrap_or(30).max(0).unsigned_abs()),
            deleted: metadata.deletion_timestamp,
            volume_claims: spec.volumes.into_iter().filter_map(volume_claim).collect(),
            do_not_disrupt: metadata.annotations.remove("karpenter.sh/do-not-disrupt"),
            labels: metadata.labels,
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
        })
    }
}
