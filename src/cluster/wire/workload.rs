//! Deployments, StatefulSets, ReplicaSets, DaemonSets and their autoscalers.

use super::{Object, Reference};
use crate::model::{Autoscaler, DO_NOT_DISRUPT, Scaler, Workload, WorkloadSpec};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use std::collections::BTreeMap;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: i64,
    template: Template,
    paused: bool,
    /// A Deployment's.
    strategy: Option<IgnoredAny>,
    /// A StatefulSet's or a DaemonSet's.
    update_strategy: UpdateStrategy,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMetadata {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UpdateStrategy {
    r#type: String,
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RollingUpdate {
    partition: i64,
}

impl<'de> Deserialize<'de> for WorkloadSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<Spec, IgnoredAny> { metadata, spec, .. } = Object::deserialize(deserializer)?;
        let UpdateStrategy { r#type, rolling_update } = spec.update_strategy;
        Ok(Self {
            replicas: spec.replicas,
            template_is_do_not_disrupt: spec.template.metadata.annotations.contains_key(DO_NOT_DISRUPT),
            template_labels: spec.template.metadata.labels,
            rolls_out: (spec.strategy.is_some() && !spec.paused)
                || (r#type == "RollingUpdate" && rolling_update.partition == 0),
            manager: metadata.controller(),
            scaler: Scaler::Unknown,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AutoscalerSpec {
    scale_target_ref: Reference,
    min_replicas: i64,
    max_replicas: i64,
}

impl<'de> Deserialize<'de> for Autoscaler {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<AutoscalerSpec, IgnoredAny> { metadata, spec, .. } = Object::deserialize(deserializer)?;
        let Reference { kind, name, .. } = spec.scale_target_ref;
        let (target, least, most) = (Workload { kind, name }, spec.min_replicas, spec.max_replicas);
        Ok(Self { target, least, most, manager: metadata.controller(), name: metadata.name })
    }
}
