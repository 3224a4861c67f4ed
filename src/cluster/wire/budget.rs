//! PodDisruptionBudgets.

use super::Object;
use crate::model::{Budget, BudgetStatus, Limit};
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::core::{Expression, Selector};
use serde::{Deserialize, Deserializer};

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

impl<'de> Deserialize<'de> for Budget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BudgetObject::deserialize(deserializer).map(BudgetObject::into_budget)
    }
}

/// No label has one of no values.
fn selecting_nothing() -> Selector {
    Expression::In(String::new(), [].into()).into()
}

impl BudgetObject {
    /// `None` for one that selects nothing.
    pub fn read(self) -> Option<Budget> {
        Some(self.into_budget()).filter(|budget| budget.selector != selecting_nothing())
    }

    fn into_budget(self) -> Budget {
        let Object { metadata, spec, status } = self.0;
        let limit = match (spec.max_unavailable, spec.min_available) {
            (Some(IntOrString::Int(most)), _) => Limit::MaxUnavailable(most.to_string()),
            (Some(IntOrString::String(most)), _) => Limit::MaxUnavailable(most),
            (None, Some(IntOrString::Int(least))) => Limit::MinAvailable(least.into()),
            (None, Some(IntOrString::String(least))) => Limit::MinAvailableShare(least),
            (None, None) => Limit::Unset,
        };
        Budget {
            selector: spec.selector.and_then(|selector| selector.try_into().ok()).unwrap_or_else(selecting_nothing),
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
        }
    }
}
