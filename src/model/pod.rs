//! A pod as a drain sees it.

use super::{Say, TAINT, TimeExt, Uid, Workload, mins, read_duration, time::read_go_duration};
use jiff::Timestamp;
use serde::Deserialize;
use std::{collections::BTreeMap, fmt, time::Duration};

pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// A pod this long past its deletion time has lost its kubelet or is held by a finalizer.
const STUCK_AFTER: Duration = mins(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum PodPhase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    pub version: String,
    pub node: String,
    /// `None` for a bare pod.
    pub workload: Option<Workload>,
    pub labels: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub phase: PodPhase,
    pub ready: bool,
    /// Its `restartPolicy` is not `Always`, as with the pod of a Job or a workflow.
    pub ends_by_itself: bool,
    pub mirror: bool,
    pub daemon: bool,
    pub critical: bool,
    pub tolerations: Vec<Toleration>,
    pub do_not_disrupt: Option<String>,
    pub refuses_moves: bool,
    pub say: Say,
    pub started: Timestamp,
    pub grace: Duration,
    /// The end of its grace period, once it is being deleted.
    pub deleted: Option<Timestamp>,
    /// When it was first deleted.
    pub stopping_since: Option<Timestamp>,
    pub volume_claims: Vec<String>,
}

/// How the value of `do-not-disrupt` is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    /// Exactly `true`, or a duration as Go writes one.
    Karpenters,
    /// Also what was plainly meant, such as `True` or `7d`.
    Lenient,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

impl Toleration {
    /// The taint with that key, no value and the effect `NoSchedule`.
    fn tolerates(&self, key: &str) -> bool {
        let value_matches = match self.operator.as_str() {
            "Exists" => true,
            "" | "Equal" => self.value.is_empty(),
            _ => false,
        };
        value_matches && ["", key].contains(&self.key.as_str()) && ["", "NoSchedule"].contains(&self.effect.as_str())
    }
}

impl Pod {
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    pub fn is_of(&self, kind: &str) -> bool {
        self.workload.as_ref().is_some_and(|workload| workload.kind == kind)
    }

    /// The grace period, in seconds, that ends at the deadline. The API server counts one from the first deletion,
    /// which someone else may have made at any time since the pod was listed.
    pub fn grace_until(&self, deadline: Timestamp, listed_at: Timestamp) -> u64 {
        deadline.after(self.stopping_since.unwrap_or(listed_at).whole()).as_secs().max(1)
    }

    pub fn stuck_at(&self) -> Option<Timestamp> {
        self.deleted.map(|deleted| deleted.plus(STUCK_AFTER))
    }

    /// Whether a drain leaves it on the Node, and so its volumes attached.
    pub fn stays(&self, now: Timestamp) -> bool {
        self.mirror
            || self.tolerations.iter().any(|toleration| toleration.tolerates(TAINT))
            || self.stuck_at().is_some_and(|stuck| now > stuck)
    }

    /// Whether one like it could be scheduled on a cordoned Node.
    pub fn tolerates_a_cordon(&self) -> bool {
        self.tolerations.iter().any(|toleration| toleration.tolerates("node.kubernetes.io/unschedulable"))
    }

    /// Lower tiers leave first, so that applications keep their DNS, network and log shipping.
    pub fn tier(&self) -> (bool, bool) {
        (self.critical, self.daemon)
    }

    pub fn is_do_not_disrupt(&self, reading: Reading, now: Timestamp) -> bool {
        self.protected_until(reading).is_some_and(|until| now < until)
    }

    /// Until when `karpenter.sh/do-not-disrupt` protects it.
    pub fn protected_until(&self, reading: Reading) -> Option<Timestamp> {
        let value = self.do_not_disrupt.as_deref()?;
        let is_lenient = reading == Reading::Lenient;
        if value == "true" || is_lenient && value.trim().eq_ignore_ascii_case("true") {
            return Some(Timestamp::MAX);
        }
        let span = read_go_duration(value).or_else(|| read_duration(value).filter(|_| is_lenient))?;
        Some(self.started.plus(span))
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
