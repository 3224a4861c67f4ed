//! A PodDisruptionBudget, and the eviction API's rules for it.

use super::{Coverage, Pod, PodPhase, Uid, Workload};
use kube::core::{Selector, SelectorExt};
use std::{collections::BTreeMap, sync::Arc};

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    pub version: String,
    /// Of its spec.
    pub generation: i64,
    pub selector: Selector,
    pub limit: Limit,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub always_allows_unready: bool,
    /// The operator's resource that it is made from. That would undo a change.
    pub manager: Option<Workload>,
    pub status: BudgetStatus,
    /// Read only for one that holds a pod.
    pub coverage: Option<Arc<Coverage>>,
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

impl Limit {
    /// How many of that many replicas must be healthy. `None` where it says nothing that can be read.
    pub fn desired_of(&self, replicas: i64) -> Option<i64> {
        let amount = |text: &str| match text.strip_suffix('%') {
            Some(percent) => Some((percent.parse::<i64>().ok()?.saturating_mul(replicas).saturating_add(99)) / 100),
            None => text.parse().ok(),
        };
        match self {
            Self::MinAvailable(least) => Some(*least),
            Self::MinAvailableShare(least) => amount(least),
            Self::MaxUnavailable(most) => Some(replicas.saturating_sub(amount(most)?).max(0)),
            Self::Unset => None,
        }
    }

    /// Whether one of that many healthy replicas could go.
    pub fn spares_one_of(&self, replicas: i64) -> bool {
        self.desired_of(replicas).is_some_and(|desired| desired < replicas)
    }

    /// Where it is written, with dots between the keys.
    pub fn field(&self) -> &'static str {
        if matches!(self, Self::MaxUnavailable(_)) { "spec.maxUnavailable" } else { "spec.minAvailable" }
    }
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

    /// The API server evicts a pod that has not started whatever its budgets say.
    pub fn governs(&self, pod: &Pod) -> bool {
        pod.phase != PodPhase::Pending && self.covers(pod)
    }

    /// The places in `budgets` of those that keep the pod from being evicted now.
    pub fn holding(pod: &Pod, budgets: &[Self]) -> Vec<usize> {
        let governing: Vec<_> = (0..budgets.len()).filter(|index| budgets[*index].governs(pod)).collect();
        match governing[..] {
            [only] if budgets[only].refuses(pod).is_none() => vec![],
            _ => governing,
        }
    }

    /// How many of its pods could be healthy at once.
    pub fn attainable(&self) -> i64 {
        self.coverage.as_ref().map_or(self.status.expected, |coverage| coverage.attainable(&self.selector))
    }

    /// Whether it would let a pod that it covers go now.
    pub fn lets_go(&self, is_ready: bool) -> bool {
        let BudgetStatus { is_current, allowed, healthy, desired, .. } = self.status;
        let lets_unready_go = self.always_allows_unready || (desired > 0 && healthy >= desired);
        (!is_ready && lets_unready_go) || (is_current && allowed > 0)
    }

    /// `None` where it would let the pod go now.
    pub fn refuses(&self, pod: &Pod) -> Option<Closed> {
        let BudgetStatus { is_current, desired, .. } = self.status;
        if self.lets_go(pod.ready) {
            return None;
        }
        Some(if self.is_uncountable() {
            Closed::Uncountable
        } else if !is_current {
            Closed::InUse
        } else if !pod.ready {
            Closed::PodUnready
        } else if desired >= self.attainable() {
            Closed::NoSpare
        } else {
            Closed::OthersUnready
        })
    }

    /// Whether it stays closed however well its pods become.
    pub fn never_opens(&self) -> bool {
        self.is_uncountable() || (self.status.is_current && self.status.desired >= self.attainable())
    }

    fn is_uncountable(&self) -> bool {
        let is_relative = !matches!(self.limit, Limit::MinAvailable(_));
        self.status.sync_failed || (is_relative && self.status.is_current && self.status.expected == 0)
    }
}

/// All of a cluster's, by namespace.
#[derive(Default)]
pub struct Budgets(BTreeMap<String, Vec<Budget>>);

impl Budgets {
    pub fn new(all: Vec<Budget>) -> Self {
        let mut budgets = Self::default();
        for budget in all {
            budgets.0.entry(budget.namespace.clone()).or_default().push(budget);
        }
        budgets
    }

    pub fn of(&self, namespace: &str) -> &[Budget] {
        self.0.get(namespace).map_or(&[], Vec::as_slice)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Budget> {
        self.0.values_mut().flatten()
    }

    /// For a caller that goes through every pod of the cluster, and so need not ask for each budget's.
    pub fn count(&mut self, pod: &Pod) {
        for budget in self.0.get_mut(&pod.namespace).into_iter().flatten().filter(|budget| budget.covers(pod)) {
            Arc::make_mut(budget.coverage.get_or_insert_default()).add(pod);
        }
    }
}
