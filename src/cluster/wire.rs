//! Reads API objects straight into the few fields we use, which is what keeps the caches small.
//!
//! One object that cannot be read fails its whole list, so no value that the API server accepts may be an error here.

use crate::model::{
    Attachment, Budget, BudgetStatus, Claim, Condition, ConditionStatus, Conditions, LB_EXCLUSION, Limit, Meta,
    NODEPOOL, Node, Pod, PodPhase, Provider, Shift, Taint, TimeExt, Toleration, Uid, Workload, is_object_name, mins,
    read_duration, read_time, secs,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::core::Selector;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::{collections::BTreeMap, time::Duration};

/// More than any clock is wrong by.
const CLOCK_SKEW: Duration = mins(60);

/// The time of something that has happened. One that is unreadable or far ahead says nothing, and a wait that counted
/// from it would never end.
pub fn read_time_of_event(text: &str) -> Option<Timestamp> {
    read_time(text).filter(|time| *time < Timestamp::now().plus(CLOCK_SKEW))
}

/// A time as it is written.
#[derive(Default, Deserialize)]
struct Time(Option<String>);

impl Time {
    fn of_event(&self) -> Option<Timestamp> {
        read_time_of_event(self.0.as_deref()?)
    }

    /// For the times that the API server sets. That of a pod's deletion is ahead by its grace period, however long.
    fn or_never(&self) -> Option<Timestamp> {
        self.0.as_deref().map(|text| read_time(text).unwrap_or(Timestamp::MAX))
    }
}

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
    #[serde(default)]
    deletion_timestamp: Time,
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
    name: String,
    controller: bool,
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
            deleted: metadata.deletion_timestamp.or_never(),
            finalizers: metadata.finalizers,
            annotations: metadata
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
    conditions: Vec<WireCondition>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireCondition {
    r#type: Box<str>,
    status: ConditionStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Box<str>>,
    #[serde(default)]
    last_transition_time: Box<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    observed_generation: Option<serde_json::Number>,
}

impl WireCondition {
    /// `created` stands in for a time that says nothing.
    fn read(self, created: Timestamp) -> Condition {
        let (text, since) = (self.last_transition_time.clone(), read_time_of_event(&self.last_transition_time));
        let is_as_we_write_it = since.is_some() && text.len() == "2027-01-05T08:00:00Z".len() && text.ends_with('Z');
        Condition {
            kind: self.r#type,
            status: self.status,
            reason: self.reason,
            message: self.message,
            since: since.unwrap_or(created),
            since_text: (!is_as_we_write_it).then_some(text),
            observed_generation: self.observed_generation.and_then(|generation| generation.as_i64()),
        }
    }
}

impl Serialize for Conditions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().cloned().map(|condition| WireCondition {
            r#type: condition.kind,
            status: condition.status,
            reason: condition.reason,
            message: condition.message,
            last_transition_time: condition.since_text.unwrap_or_else(|| condition.since.to_string().into()),
            observed_generation: condition.observed_generation.map(Into::into),
        }))
    }
}

impl<'de> Deserialize<'de> for Claim {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<ClaimSpec, ClaimStatus> { mut metadata, spec, status } = Object::deserialize(deserializer)?;
        let mut conditions: Vec<_> =
            status.conditions.into_iter().map(|condition| condition.read(metadata.creation_timestamp)).collect();
        conditions.shrink_to_fit();
        // A claim from before Karpenter 1.0 may leave either out.
        let Reference { group, kind, .. } = spec.node_class_ref;
        Ok(Self {
            is_ec2: ["karpenter.k8s.aws", ""].contains(&&*group) && ["EC2NodeClass", ""].contains(&&*kind),
            nodepool: metadata.labels.remove(NODEPOOL),
            grace_period: spec.termination_grace_period.and_then(|period| read_duration(&period)),
            provider: Provider::parse(&status.provider_id),
            node_name: status.node_name.filter(|name| is_object_name(name)),
            conditions: Conditions(conditions),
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

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimedVolume {
    claim_name: String,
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
            started: status.start_time.of_event().unwrap_or(metadata.creation_timestamp),
            grace: secs(spec.termination_grace_period_seconds.unwrap_or(30).max(0).unsigned_abs()),
            deleted: metadata.deletion_timestamp.or_never(),
            volume_claims: spec.volumes.into_iter().filter_map(volume_claim).collect(),
            do_not_disrupt: metadata.annotations.remove("karpenter.sh/do-not-disrupt"),
            node: spec.node_name,
            workload: workload_of(&metadata),
            finalizers: metadata.finalizers,
            labels: metadata.labels,
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
        })
    }
}

/// A ReplicaSet is named after its Deployment or Rollout and the hash that its pods carry, which saves reading it.
fn workload_of(pod: &Metadata) -> Option<Workload> {
    let owner = pod.owner_references.iter().find(|owner| owner.controller)?;
    let parent = |(label, kind): (&str, &str)| {
        let name = owner.name.strip_suffix(pod.labels.get(label)?.as_str())?.strip_suffix('-')?;
        (owner.kind == "ReplicaSet").then(|| Workload { kind: kind.into(), name: name.into() })
    };
    let parent =
        [("pod-template-hash", "Deployment"), ("rollouts-pod-template-hash", "Rollout")].into_iter().find_map(parent);
    Some(parent.unwrap_or_else(|| Workload { kind: owner.kind.clone(), name: owner.name.clone() }))
}

#[derive(Deserialize)]
pub struct BudgetObject(Object<BudgetSpec, WireBudgetStatus>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BudgetSpec {
    selector: Option<LabelSelector>,
    min_available: Option<IntOrString>,
    max_unavailable: Option<IntOrString>,
    unhealthy_pod_eviction_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireBudgetStatus {
    observed_generation: i64,
    disruptions_allowed: i64,
    current_healthy: i64,
    desired_healthy: i64,
    expected_pods: i64,
    conditions: Vec<BudgetCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BudgetCondition {
    reason: String,
}

impl BudgetObject {
    /// `None` for one that selects nothing.
    pub fn read(self) -> Option<Budget> {
        let Object { metadata, spec, status } = self.0;
        let limit = match (spec.max_unavailable, spec.min_available) {
            (Some(IntOrString::Int(most)), _) => Limit::MaxUnavailable(most.to_string()),
            (Some(IntOrString::String(most)), _) => Limit::MaxUnavailable(most),
            (None, Some(IntOrString::Int(least))) => Limit::MinAvailable(least.into()),
            (None, Some(IntOrString::String(least))) => Limit::MinAvailableShare(least),
            (None, None) => Limit::Unset,
        };
        Some(Budget {
            selector: Selector::try_from(spec.selector?).ok()?,
            limit,
            always_allows_unready: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
            status: BudgetStatus {
                is_current: status.observed_generation >= metadata.generation,
                sync_failed: status.conditions.iter().any(|condition| condition.reason == "SyncFailed"),
                allowed: status.disruptions_allowed,
                healthy: status.current_healthy,
                desired: status.desired_healthy,
                expected: status.expected_pods,
            },
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
        })
    }
}

/// Any object, for its name and labels alone.
#[derive(Deserialize)]
pub struct Labelled {
    metadata: Metadata,
}

impl Labelled {
    pub fn name(self) -> String {
        self.metadata.name
    }

    pub fn label(mut self, key: &str) -> Option<String> {
        self.metadata.labels.remove(key)
    }
}

#[derive(Deserialize)]
pub struct VolumeClaim {
    spec: Option<VolumeClaimSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeClaimSpec {
    volume_name: Option<String>,
}

impl VolumeClaim {
    pub fn volume(self) -> Option<String> {
        self.spec?.volume_name
    }
}

/// An Event on a NodePool.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShiftEvent {
    reason: String,
    message: String,
    last_timestamp: Time,
    event_time: Time,
}

impl ShiftEvent {
    pub fn shift(self) -> Option<(String, Shift)> {
        let active = match self.reason.as_str() {
            "ZonalShiftActive" => true,
            "ZonalShiftCleared" => false,
            _ => return None,
        };
        let at = self.last_timestamp.of_event().or(self.event_time.of_event())?;
        let zone = self.message.split_once(" zone ")?.1.split(' ').next().filter(|zone| is_object_name(zone))?;
        Some((zone.into(), Shift { at, active }))
    }
}
