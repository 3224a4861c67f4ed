//! Which Nodes could not be drained, from one look at each pod. It keeps only what it will report.

use super::{phase::PodCause, steps::pods, wording::finding_of_pod};
use crate::model::{Budget, Closed, Finding, Pod, Reason};
use jiff::Timestamp;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    /// Until someone changes something.
    Never,
    /// It would be `Never`, but for the claim's `terminationGracePeriod`.
    AtDeadline,
    /// It may lift by itself.
    NotNow,
}

/// One cause in one workload, with one of its pods as the example.
#[derive(Debug, Serialize)]
pub struct Prediction {
    #[serde(flatten)]
    pub finding: Finding,
    pub nodes: BTreeSet<String>,
    pub verdict: Verdict,
}

/// Whether a Node's claim will get a deadline.
#[derive(Clone, Copy, PartialEq)]
pub enum Bound {
    ByDeadline,
    Unbounded,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    verdict: Verdict,
    namespace: String,
    /// A bare pod is a workload of its own.
    workload: String,
    reason: Reason,
    why: String,
}

/// The ready pods under an open budget that nothing would replace.
struct Unreplaced {
    allowed: i64,
    /// A DaemonSet's are replaced once a new Node comes.
    has_daemons: bool,
    /// By Node: how many, and the first.
    nodes: BTreeMap<String, (i64, Finding)>,
}

pub struct Forecast {
    nodes: BTreeMap<String, Bound>,
    /// By namespace.
    budgets: BTreeMap<String, Vec<Budget>>,
    owner_label: Option<String>,
    now: Timestamp,
    predictions: BTreeMap<Key, Prediction>,
    /// By the budget's namespace and name.
    unreplaced: BTreeMap<(String, String), Unreplaced>,
}

impl Forecast {
    pub fn new(
        nodes: BTreeMap<String, Bound>,
        all_budgets: Vec<Budget>,
        owner_label: Option<String>,
        now: Timestamp,
    ) -> Self {
        let mut budgets: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for budget in all_budgets {
            budgets.entry(budget.namespace.clone()).or_default().push(budget);
        }
        Self { nodes, budgets, owner_label, now, predictions: BTreeMap::new(), unreplaced: BTreeMap::new() }
    }

    pub fn add(&mut self, pod: &Pod) {
        if !self.nodes.contains_key(&pod.node) || pod.is_finished() || pod.stays(self.now) || pod.deleted.is_some() {
            return;
        }
        let budgets = self.budgets.get(&pod.namespace).map_or(&[][..], Vec::as_slice);
        let owner = self.owner_label.as_ref().and_then(|label| pod.labels.get(label)).map(String::as_str);
        let found: Vec<_> = (pods::predict(pod, budgets, self.now).iter())
            .map(|cause| (finding_of_pod(pod, cause, owner), verdict_of(pod, cause)))
            .collect();

        // A DaemonSet's pod is replaced only on a Node that is new.
        if (pod.workload.is_none() || pod.daemon)
            && pod.ready
            && let [budget] = pods::budgets_of(pod, budgets)[..]
            && budget.refuses(pod).is_none()
        {
            let key = (budget.namespace.clone(), budget.name.clone());
            let unreplaced = self.unreplaced.entry(key).or_insert(Unreplaced {
                allowed: budget.status.allowed,
                has_daemons: false,
                nodes: BTreeMap::new(),
            });
            unreplaced.has_daemons |= pod.daemon;
            let example = || (0, finding_of_pod(pod, &PodCause::Budget { budget, closed: Closed::NotReplaced }, owner));
            unreplaced.nodes.entry(pod.node.clone()).or_insert_with(example).0 += 1;
        }
        for (finding, verdict) in found {
            self.note(&pod.node, finding, verdict);
        }
    }

    /// By verdict, namespace and workload.
    pub fn finish(mut self) -> Vec<Prediction> {
        for Unreplaced { allowed, has_daemons, nodes } in std::mem::take(&mut self.unreplaced).into_values() {
            let in_all: i64 = nodes.values().map(|(count, _)| count).sum();
            for (node, (count, finding)) in nodes {
                if count > allowed {
                    self.note(&node, finding, Verdict::Never);
                } else if in_all > allowed {
                    // Which Node is left holding it depends on the order in which they go.
                    self.note(&node, finding, if has_daemons { Verdict::NotNow } else { Verdict::Never });
                }
            }
        }
        self.predictions.into_values().collect()
    }

    fn note(&mut self, node: &str, finding: Finding, mut verdict: Verdict) {
        if verdict == Verdict::Never && self.nodes.get(node) == Some(&Bound::ByDeadline) {
            verdict = Verdict::AtDeadline;
        }
        let key = Key {
            verdict,
            namespace: finding.namespace.clone().unwrap_or_default(),
            workload: finding.workload.clone().or(finding.pod.clone()).unwrap_or_default(),
            reason: finding.reason,
            why: finding.why.clone(),
        };
        let prediction = self.predictions.entry(key).or_insert(Prediction { finding, nodes: BTreeSet::new(), verdict });
        prediction.nodes.insert(node.into());
    }
}

fn verdict_of(pod: &Pod, cause: &PodCause) -> Verdict {
    let lasts = match cause {
        PodCause::DoNotDisrupt => pod.protected_until() == Some(Timestamp::MAX),
        PodCause::Budget { budget, .. } => budget.never_opens(),
        PodCause::SeveralBudgets(_) => true,
        PodCause::UnlistedBudget(_)
        | PodCause::EvictionRefused(_)
        | PodCause::DeletionRefused(_)
        | PodCause::Finalizer(_) => false,
    };
    // A Job's pod ends by itself.
    if lasts && !pod.is_of("Job") { Verdict::Never } else { Verdict::NotNow }
}
