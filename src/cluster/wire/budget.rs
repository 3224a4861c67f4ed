//! PodDisruptionBudgets.

use super::Object;
use crate::model::{Budget, BudgetStatus, Limit};
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::core::Selector;
use serde::Deserialize;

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
    /// Its namespace and name.
    pub fn key(&self) -> (String, String) {
        (self.0.metadata.namespace.clone(), self.0.metadata.name.clone())
    }

    pub fn version(&self) -> String {
        self.0.metadata.resource_version.clone()
    }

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
            generation: metadata.generation,
            limit,
            manager: metadata.controller(),
            coverage: None,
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
            version: metadata.resource_version,
        })
    }
}
