//! A Deployment as a move sees it, its pods, and the selectors that a move could upset.

use super::{
    Metadata, Object, Time,
    core::{Volume, workload_of},
};
use crate::model::{
    Deployment, HashSelector, MOVING, PodPhase, Replica, Say, Strategy, TEMPLATE_HASH, Workload, refuses_moves, secs,
};
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::core::Selector;
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use std::collections::BTreeMap;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: i64,
    selector: LabelSelector,
    paused: bool,
    min_ready_seconds: i64,
    strategy: WireStrategy,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStrategy {
    r#type: String,
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_surge: IntOrString,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMetadata,
    spec: TemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMetadata {
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TemplateSpec {
    node_name: String,
    volumes: Vec<Volume>,
}

/// Serves for a Deployment and for a pod.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    replicas: i64,
    updated_replicas: i64,
    phase: PodPhase,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<Container>,
    container_statuses: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    message: String,
    last_transition_time: Time,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: Option<Cause>,
    terminated: Option<Cause>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
}

impl Status {
    fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == kind && condition.status == status)
    }

    fn trouble(&self) -> Option<String> {
        let of_container = |container: &Container| {
            let Cause { reason } = container.state.waiting.as_ref().or(container.state.terminated.as_ref())?;
            (reason != "Completed").then(|| format!("container {}: {reason}", container.name))
        };
        let said = |kind| self.condition(kind, "False").map(|condition| condition.message.clone());
        let mut containers = self.init_container_statuses.iter().chain(&self.container_statuses);
        let trouble = said("PodScheduled").or_else(|| containers.find_map(of_container)).or_else(|| said("Ready"));
        trouble.filter(|trouble| !trouble.is_empty())
    }
}

impl WireStrategy {
    fn read(&self) -> Strategy {
        // A share is rounded up, so any above zero gives a pod.
        let surges = match &self.rolling_update.max_surge {
            IntOrString::Int(count) => *count > 0,
            IntOrString::String(share) => share.trim_end_matches('%').parse::<u64>().is_ok_and(|share| share > 0),
        };
        match self.r#type.as_str() {
            "RollingUpdate" if surges => Strategy::RollingWithSurge,
            "RollingUpdate" => Strategy::RollingWithoutSurge,
            _ => Strategy::Recreate,
        }
    }
}

/// Without its pods, and without what only its volume claims can tell.
impl<'de> Deserialize<'de> for Deployment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<Spec, Status> { metadata, spec, status } = Object::deserialize(deserializer)?;
        let Template { metadata: template, spec: pod } = spec.template;
        let leaves_its_pods = metadata.finalizers.iter().any(|finalizer| finalizer == "orphan");
        let disk = pod.volumes.iter().find(|volume| volume.aws_elastic_block_store.is_some());
        Ok(Self {
            replicas: spec.replicas,
            selector: spec.selector.try_into().unwrap_or_default(),
            template_labels: template.labels,
            strategy: spec.strategy.read(),
            is_paused: spec.paused,
            is_rolling_out: status.observed_generation < metadata.generation
                || status.updated_replicas < status.replicas,
            is_going: metadata.deletion_timestamp.or_never().is_some() && !leaves_its_pods,
            min_ready: secs(spec.min_ready_seconds.max(0).unsigned_abs()),
            names_a_node: !pod.node_name.is_empty(),
            single_node_volume: disk.map(|volume| volume.name.clone()),
            volume_claims: (pod.volumes.into_iter())
                .filter_map(|volume| Some(volume.persistent_volume_claim?.claim_name))
                .collect(),
            replica_failure: status.condition("ReplicaFailure", "True").map(|failure| failure.message.clone()),
            pods: vec![],
            has_the_replica_set: true,
            uid: metadata.uid,
        })
    }
}

#[derive(Deserialize)]
pub struct PodObject(Object<IgnoredAny, Status>);

impl PodObject {
    /// `None` unless it is a pod of that Deployment, and neither stopping nor finished.
    pub fn replica_of(self, deployment: &str) -> Option<Replica> {
        let Object { mut metadata, status, .. } = self.0;
        let is_its = workload_of(&metadata)? == Workload { kind: "Deployment".into(), name: deployment.into() };
        let has_ended = matches!(status.phase, PodPhase::Succeeded | PodPhase::Failed);
        if !is_its || has_ended || metadata.deletion_timestamp.or_never().is_some() {
            return None;
        }
        let since = |ready: &Condition| ready.last_transition_time.of_event().unwrap_or(metadata.creation_timestamp);
        Some(Replica {
            ready_since: status.condition("Ready", "True").map(since),
            trouble: status.trouble(),
            hash: metadata.labels.remove(TEMPLATE_HASH)?,
            name: metadata.name,
            uid: metadata.uid,
        })
    }
}

#[derive(Deserialize)]
pub struct Namespace {
    metadata: Metadata,
}

impl Namespace {
    pub fn label(mut self, key: &str) -> Option<String> {
        self.metadata.labels.remove(key)
    }

    pub fn say(&self) -> Say {
        Say::of(&self.metadata.annotations)
    }

    pub fn name_if_it_refuses_moves(self) -> Option<String> {
        refuses_moves(&self.metadata.annotations).then_some(self.metadata.name)
    }
}

/// A Service or a NetworkPolicy.
#[derive(Deserialize)]
pub struct Selecting(Object<SelectingSpec, IgnoredAny>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SelectingSpec {
    selector: BTreeMap<String, String>,
    pod_selector: LabelSelector,
    ingress: Vec<Rule>,
    egress: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rule {
    #[serde(alias = "to")]
    from: Vec<Peer>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Peer {
    pod_selector: LabelSelector,
    namespace_selector: Option<IgnoredAny>,
}

impl Selecting {
    /// Those of its selectors that name a label which a move changes.
    pub fn hash_selectors(self, kind: &str) -> Vec<HashSelector> {
        let Object { metadata: Metadata { name, namespace, .. }, spec, .. } = self.0;
        let own = [LabelSelector { match_labels: Some(spec.selector), match_expressions: None }, spec.pod_selector];
        let own = own.map(|pod_selector| Peer { pod_selector, namespace_selector: None });
        let peers = spec.ingress.into_iter().chain(spec.egress).flat_map(|rule| rule.from);
        let read = |peer: Peer| {
            Some(HashSelector {
                object: format!("{kind} {namespace}/{name}"),
                namespace: peer.namespace_selector.is_none().then(|| namespace.clone()),
                selector: Selector::try_from(peer.pod_selector).ok()?,
            })
        };
        own.into_iter().chain(peers).filter(|peer| names_the_hash(&peer.pod_selector)).filter_map(read).collect()
    }
}

fn names_the_hash(selector: &LabelSelector) -> bool {
    let labels = selector.match_labels.iter().flat_map(BTreeMap::keys);
    let mut keys = labels.chain(selector.match_expressions.iter().flatten().map(|expression| &expression.key));
    keys.any(|key| key == TEMPLATE_HASH || key == MOVING)
}
