//! What our own messages carry, and what becomes of a message. A task's JSON is a stored format.

use super::{Cause, Claim, InstanceId, InstanceState, Node, Reason, Record, Uid};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Where a message tells us to look.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(tag = "kind", rename_all = "kebab-case", rename_all_fields = "camelCase")]
#[strum(serialize_all = "snake_case")]
pub enum Hint {
    Claim {
        name: String,
        uid: Uid,
    },
    Node {
        name: String,
        uid: Uid,
        instance: Option<InstanceId>,
    },
    /// `at` is the time of EC2's event. The sweep sends these without one.
    StateChange {
        instance: InstanceId,
        state: InstanceState,
        at: Option<Timestamp>,
    },
    Warning {
        instance: InstanceId,
        cause: Cause,
        ends_at: Timestamp,
    },
    /// No `start` means that the event is cancelled or over.
    Maintenance {
        instance: InstanceId,
        event: String,
        start: Option<Timestamp>,
        as_of: Timestamp,
    },
    Rebalance {
        instance: InstanceId,
    },
    /// A deleting claim vanished; this is what it last showed.
    Follow {
        record: Box<Record>,
    },
    Orphan {
        instance: InstanceId,
    },
}

impl Hint {
    pub fn claim(claim: &Claim) -> Self {
        Self::Claim { name: claim.meta.name.clone(), uid: claim.meta.uid.clone() }
    }

    pub fn node(node: &Node) -> Self {
        Self::Node { name: node.meta.name.clone(), uid: node.meta.uid.clone(), instance: node.instance().cloned() }
    }

    pub fn instance(&self) -> Option<&InstanceId> {
        match self {
            Self::Claim { .. } => None,
            Self::Node { instance, .. } => instance.as_ref(),
            Self::Follow { record } => record.instance_id.as_ref(),
            Self::StateChange { instance, .. }
            | Self::Warning { instance, .. }
            | Self::Maintenance { instance, .. }
            | Self::Rebalance { instance }
            | Self::Orphan { instance } => Some(instance),
        }
    }

    /// Whether it reports something that AWS did or plans.
    pub fn is_event(&self) -> bool {
        match self {
            Self::StateChange { .. } | Self::Warning { .. } | Self::Maintenance { .. } | Self::Rebalance { .. } => true,
            Self::Claim { .. } | Self::Node { .. } | Self::Follow { .. } | Self::Orphan { .. } => false,
        }
    }
}

/// One link of a chain of messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub hint: Hint,
    /// When the chain began.
    pub since: Timestamp,
    /// When the chain ends, so that a resync replaces it and does not add to it.
    pub expires: Timestamp,
    /// A redelivery or a resync, which yields to fresh work.
    #[serde(default)]
    pub repeat: bool,
    #[serde(default)]
    pub memory: Memory,
}

/// What earlier passes of a chain saw. It paces waits and fills in records, and never proves an instance gone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Memory {
    pub gone_since: Option<Timestamp>,
    pub terminated_at: Option<Timestamp>,
    /// When this chain tainted the Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tainted_at: Option<Timestamp>,
    pub failing_since: Option<Timestamp>,
    pub outlived_claim: bool,
    pub blocked: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<PodCount>,
    /// Those that a deadline overrode, where there is no claim to keep them on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub forced_pods: Vec<String>,
    /// The name of the Node, which an orphan's record needs after it has gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

/// How many pods the Node had, and since when. While that stays the same, the drain stands still.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodCount {
    pub count: usize,
    pub since: Timestamp,
}

impl Task {
    pub fn until(hint: Hint, now: Timestamp, expires: Timestamp) -> Self {
        Self { hint, since: now, expires, repeat: false, memory: Memory::default() }
    }

    /// Whether a pass for this task makes one for `other` needless.
    pub fn covers(&self, other: &Self) -> bool {
        if let Hint::StateChange { instance, state, .. } = &self.hint
            && let Hint::StateChange { instance: other_instance, state: other_state, .. } = &other.hint
        {
            let is_as_urgent = other.repeat || !self.repeat;
            return instance == other_instance && state == other_state && is_as_urgent;
        }
        self.hint == other.hint && self.memory == other.memory && self.expires >= other.expires
    }
}

/// What became of a message. The names are also the values of a metric's label.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Fate {
    Done,
    Ignored,
    NotOurs,
    Retry,
    Blocked,
    Merged,
    Deferred,
    PutBack,
    DeadLettered,
    /// Bad, with no dead-letter queue to take it.
    Dropped,
    /// Given back to the queue unhandled.
    Returned,
}
