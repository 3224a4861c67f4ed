//! A PodDisruptionBudget, and the eviction API's rules for it.

use super::{Pod, Uid};
use kube::core::{Selector, SelectorExt};

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    pub version: String,
    pub selector: Selector,
    pub limit: Limit,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub always_allows_unready: bool,
    pub status: BudgetStatus,
}

#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum Limit {
    #[strum(to_string = "minAvailable is {0}")]
    MinAvailable(i64),
    #[strum(to_string = "minAvailable is {0}")]
    MinAvailableShare(String),
    #[strum(to_string = "maxUnavailable is {0}")]
    MaxUnavailable(String),
    #[strum(to_string = "it sets neither minAvailable nor maxUnavailable")]
    Unset,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BudgetStatus {
    /// Whether the controller has seen the latest spec.
    pub is_current: bool,
    /// The controller cannot find how many replicas the pods' owner wants.
    pub sync_failed: bool,
    pub allowed: i64,
    pub healthy: i64,
    pub desired: i64,
    pub expected: i64,
}

/// Why a budget refuses an eviction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Closed {
    /// It would refuse even with every replica ready.
    NoSpare,
    /// Its limit is relative to a number of replicas, which these pods do not have.
    Uncountable,
    PodUnready,
    OthersUnready,
    /// It allows some now, but nothing replaces these pods, so it closes before all have gone.
    NotReplaced,
    /// Evictions under way have used it up, or its status is not current.
    InUse,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.namespace && self.selector.matches(&pod.labels)
    }

    /// `None` where it would let the pod go now.
    pub fn refuses(&self, pod: &Pod) -> Option<Closed> {
        let BudgetStatus { is_current, allowed, healthy, desired, expected, .. } = self.status;
        let lets_unready_go = self.always_allows_unready || (desired > 0 && healthy >= desired);
        if (!pod.ready && lets_unready_go) || (is_current && allowed > 0) {
            return None;
        }
        Some(if self.is_uncountable() {
            Closed::Uncountable
        } else if !is_current {
            Closed::InUse
        } else if !pod.ready {
            Closed::PodUnready
        } else if desired >= expected {
            Closed::NoSpare
        } else {
            Closed::OthersUnready
        })
    }

    /// Whether it stays closed however well its pods become.
    pub fn never_opens(&self) -> bool {
        self.is_uncountable() || (self.status.is_current && self.status.desired >= self.status.expected)
    }

    fn is_uncountable(&self) -> bool {
        let is_relative = !matches!(self.limit, Limit::MinAvailable(_));
        self.status.sync_failed || (is_relative && self.status.is_current && self.status.expected == 0)
    }
}
