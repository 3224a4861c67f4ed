//! What a claim's annotations keep about its tenants' pods and its deadline. All of it is a stored format.

use super::{Annotation, Claim, TimeExt, Uid, printable, read_time, secs};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The most pods or blockers in an annotation, a record or a post. A Node has up to 110 pods by default.
pub const MAX_LISTED: usize = 110;

/// A pod that held the Node at the last look.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldPod {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    /// `None` once it is being deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u64>,
    /// Those of its namespace that refuse it, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<String>,
    /// Budgets have other rules for such a pod. Noted only where one refuses it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unready: bool,
    /// What admission answered, which only whoever asks can learn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eviction_refused: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_refused: Option<String>,
}

/// Each of these pods had its Event by `at`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ForceWarning {
    pub at: Timestamp,
    pub pods: Vec<Uid>,
    /// The time that they were last shown. No force comes sooner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due: Option<Timestamp>,
    /// From when `max_delay` counts, which no later warning moves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay_from: Option<Timestamp>,
}

impl ForceWarning {
    pub fn new(now: Timestamp, pods: Vec<Uid>) -> Self {
        Self { at: now.whole(), pods, due: None, delay_from: None }
    }
}

impl Claim {
    /// The last one.
    pub fn force_warning(&self) -> Option<ForceWarning> {
        self.meta.json(Annotation::ForceWarning)
    }

    /// When its pods have been told that it may be forced, if that is still to come.
    pub fn force_due(&self) -> Option<Timestamp> {
        let is_to_come = self.is_held() && self.meta.time(Annotation::ForcedAt).is_none();
        self.force_warning()?.due.filter(|due| is_to_come && self.deadline().is_none_or(|deadline| *due < deadline))
    }

    pub fn held_pods(&self) -> Vec<HeldPod> {
        self.meta.json(Annotation::HeldPods).unwrap_or_default()
    }

    /// As `namespace/name`: those that the deadline is known to have overridden.
    pub fn forced_pods(&self) -> Vec<String> {
        self.meta.json(Annotation::ForcedPods).unwrap_or_default()
    }

    /// Those, with the pods that were held when last seen and whose time under the deadline has come since.
    pub fn forced_pods_by(&self, now: Timestamp) -> Vec<String> {
        let mut pods = self.forced_pods();
        for pod in self.held_pods() {
            let falls_due = self.deadline().zip(pod.grace_seconds).map(|(deadline, grace)| deadline.minus(secs(grace)));
            if falls_due.is_some_and(|due| due <= now) {
                pods.push(format!("{}/{}", pod.namespace, pod.name));
            }
        }
        listed(pods)
    }

    /// Who or what set the deadline, if there is one.
    pub fn deadline_set_by(&self) -> Option<String> {
        let deadline = self.deadline()?;
        // It starts with the deadline that it is about, since anyone may change that one afterwards.
        let ours = self.meta.annotation(Annotation::DeadlineSetBy).and_then(|text| text.split_once(' '));
        Some(match ours {
            Some((time, by)) if read_time(time) == Some(deadline) => printable(by),
            _ if self.grace_deadline().map(TimeExt::whole) == Some(deadline.whole()) => "terminationGracePeriod".into(),
            _ => "annotation".into(),
        })
    }
}

/// Sorted, each once, and of bounded size.
pub fn listed(pods: impl IntoIterator<Item = String>) -> Vec<String> {
    let pods: std::collections::BTreeSet<_> = pods.into_iter().map(|pod| printable(&pod)).collect();
    pods.into_iter().take(MAX_LISTED).collect()
}
