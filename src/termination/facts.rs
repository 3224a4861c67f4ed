//! Everything that `decide` may look at.

use super::{
    Attachment, Budget, Cause, Claim, Fault, Identity, InstanceId, Karpenter, Node, Pod, Protection, ReadAt, Reason,
    Record, Sighting, State, TimeExt, Uid, ZonalShifts, mins,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// Where a message tells us to look. Its JSON is a stored format.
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
        state: State,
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

    fn shelf_life(&self) -> Duration {
        match self {
            Self::Maintenance { .. } => mins(14 * 24 * 60),
            Self::Rebalance { .. } | Self::Follow { .. } => mins(60),
            Self::Claim { .. }
            | Self::Node { .. }
            | Self::StateChange { .. }
            | Self::Warning { .. }
            | Self::Orphan { .. } => mins(10),
        }
    }

    /// Whether it reports something that AWS did or plans.
    pub fn is_event(&self) -> bool {
        matches!(
            self,
            Self::StateChange { .. } | Self::Warning { .. } | Self::Maintenance { .. } | Self::Rebalance { .. }
        )
    }
}

/// One link of a chain of messages. Its JSON is a stored format.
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
    pub failing_since: Option<Timestamp>,
    pub outlived_claim: bool,
    pub blocked: Option<Reason>,
}

impl Task {
    pub fn until(hint: Hint, now: Timestamp, expires: Timestamp) -> Self {
        Self { hint, since: now, expires, repeat: false, memory: Memory::default() }
    }

    /// Whether a pass for this task makes one for `other` needless.
    pub fn covers(&self, other: &Self) -> bool {
        match (&self.hint, &other.hint) {
            (Hint::StateChange { instance: a, state: x, .. }, Hint::StateChange { instance: b, state: y, .. }) => {
                (a, x) == (b, y) && (other.repeat || !self.repeat)
            }
            (this, that) => this == that && self.expires >= other.expires && other.memory == self.memory,
        }
    }

    /// A chain that no resync would replace lasts as long as its news is of use.
    pub fn of_news(hint: Hint, now: Timestamp) -> Self {
        let expires = now.plus(hint.shelf_life());
        Self::until(hint, now, expires)
    }

    /// With no time beyond what a fleet could have written, so that every chain ends. `longest_chain` is what the
    /// settings allow one that a resync or a sweep starts.
    pub fn capped(mut self, now: Timestamp, longest_chain: Duration) -> Self {
        let Memory { gone_since, terminated_at, failing_since, .. } = &mut self.memory;
        for time in [gone_since, terminated_at, failing_since].into_iter().flatten().chain([&mut self.since]) {
            *time = now.min(*time);
        }
        self.expires = self.expires.min(self.since.plus(self.hint.shelf_life()).plus(longest_chain));
        self
    }

    /// Every reason that its JSON holds.
    pub fn reasons(&self) -> impl Iterator<Item = Reason> {
        let recorded = if let Hint::Follow { record } = &self.hint { &record.blocked_by[..] } else { &[] };
        recorded.iter().copied().chain(self.memory.blocked)
    }
}

/// An operator's request. It never travels in a message.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub cause: Cause,
    pub deadline: Option<Timestamp>,
    /// Whether, once the deadline has passed, pods that admission will not delete stop holding the Node.
    pub overrides_admission: bool,
}

/// The API server's answer to an eviction or a pod deletion.
#[derive(Clone, Debug, PartialEq)]
pub enum Eviction {
    Accepted,
    Budget {
        name: String,
        retry_after: Option<Duration>,
    },
    Refused(String),
    /// Admission refused to delete it.
    Undeletable(String),
    /// Not asked in this pass, because the pods before it took too long.
    Postponed,
    Failed(Fault),
}

/// A fact that costs a call, and that `decide` cannot go on without.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Instance,
    /// The claim from the API server, read after the sighting.
    LiveClaim,
    /// The Nodes, or their absence, from the API server and not the cache.
    LiveNode,
    /// The claim, its rivals and its Nodes again, once the cache is known to be caught up.
    CaughtUp,
    Pods,
    Budgets,
    KeptVolumes,
    Identity,
    /// All claims, as they are at some moment after this is asked.
    Claims,
    Protection,
    ZonalShifts,
}

#[derive(Clone, Debug)]
pub struct Facts {
    pub task: Task,
    pub order: Option<Order>,
    pub karpenter: Karpenter,
    pub claim: Option<Arc<Claim>>,
    /// Another claim that names the same instance and is not being deleted.
    pub rival: Option<String>,
    pub node: Option<Arc<Node>>,
    /// Further Nodes with the same provider id. They are drained and released along with `node`.
    pub twins: Vec<Arc<Node>>,
    pub attachments: Vec<Arc<Attachment>>,

    // Read on demand, one for each `Need`.
    /// With the time at which we asked, since the answer is no newer than that.
    pub sighting: Option<(Sighting, Timestamp)>,
    pub sighted_before: bool,
    pub read_at: ReadAt,
    pub pods: Option<Vec<Pod>>,
    pub budgets: Option<Vec<Budget>>,
    pub kept_volumes: Option<Vec<String>>,
    pub identity: Option<Identity>,
    pub claims: Option<Arc<[Arc<Claim>]>>,
    pub protection: Option<Option<Protection>>,
    pub zonal_shifts: Option<ZonalShifts>,

    // What this pass's own actions answered.
    pub evictions: BTreeMap<Uid, Eviction>,
    pub terminate: Option<Result<(), Fault>>,
    pub recorded: bool,
    /// In `observe`: the claim and the Node are as our actions would have left them.
    pub pretended: bool,
    pub failure: Option<Fault>,
}

impl Facts {
    pub fn new(task: Task, karpenter: Karpenter) -> Self {
        Self {
            task,
            order: None,
            karpenter,
            claim: None,
            rival: None,
            node: None,
            twins: vec![],
            attachments: vec![],
            sighting: None,
            sighted_before: false,
            read_at: ReadAt::default(),
            pods: None,
            budgets: None,
            kept_volumes: None,
            identity: None,
            claims: None,
            protection: None,
            zonal_shifts: None,
            evictions: BTreeMap::new(),
            terminate: None,
            recorded: false,
            pretended: false,
            failure: None,
        }
    }

    /// The cluster's word outranks the message's.
    pub fn instance_id(&self) -> Option<&InstanceId> {
        match (&self.claim, &self.node) {
            (Some(claim), _) => claim.instance(),
            (None, Some(node)) => node.instance(),
            (None, None) => self.task.hint.instance(),
        }
    }

    pub fn provider(&self) -> Option<&super::Provider> {
        self.claim.as_ref().map(|claim| &claim.provider).or(self.node.as_ref().map(|node| &node.provider))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.node.iter().chain(&self.twins)
    }

    pub fn set_nodes(&mut self, mut nodes: Vec<Arc<Node>>) {
        self.node = (!nodes.is_empty()).then(|| nodes.remove(0));
        self.twins = nodes;
    }

    /// Whether an earlier pass of this chain ended in a block or an error, and nothing says that it is over.
    pub fn was_in_trouble(&self) -> bool {
        let memory = &self.task.memory;
        let still_blocked = self.claim.as_ref().is_none_or(|claim| claim.conditions.block().is_some());
        memory.failing_since.is_some() || memory.blocked.is_some() && still_blocked
    }

    /// Whether a call of this pass failed, as opposed to being answered with a no.
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
            || matches!(self.terminate, Some(Err(_)))
            || self.evictions.values().any(|eviction| matches!(eviction, Eviction::Failed(_)))
    }

    /// The pods that admission refused to delete in this pass.
    pub fn undeletable_pods(&self) -> Vec<String> {
        let is_refused = |pod: &&Pod| matches!(self.evictions.get(&pod.uid), Some(Eviction::Undeletable(_)));
        self.pods.iter().flatten().filter(is_refused).map(Pod::to_string).collect()
    }

    pub fn instance(&self) -> Option<&super::Instance> {
        self.sighting.as_ref()?.0.instance()
    }
}
