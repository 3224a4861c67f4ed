//! The parts of a NodeClaim, Node and VolumeAttachment that a termination depends on.

use super::{Conditions, InstanceId, Provider, Stage, TimeExt, Uid, read_time};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, time::Duration};

pub const FINALIZER: &str = "karpenter.sh/termination";
pub const TAINT: &str = "karpenter.sh/disrupted";
pub const NODEPOOL: &str = "karpenter.sh/nodepool";
pub const LB_EXCLUSION: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// The annotations that we read or write. Their keys and values are a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum Note {
    #[strum(serialize = "karpenter.sh/nodeclaim-termination-timestamp")]
    Deadline,
    #[strum(serialize = "nodeclaim-reaper/cause")]
    Cause,
    #[strum(serialize = "nodeclaim-reaper/maintenance")]
    Maintenance,
    #[strum(serialize = "nodeclaim-reaper/rebalance-turn")]
    RebalanceTurn,
    #[strum(serialize = "nodeclaim-reaper/blocked-by")]
    BlockedBy,
    #[strum(serialize = "nodeclaim-reaper/unblocked-at")]
    UnblockedAt,
    #[strum(serialize = "nodeclaim-reaper/taken-over-at")]
    TakenOverAt,
    #[strum(serialize = "nodeclaim-reaper/cordoned-at")]
    CordonedAt,
}

/// Changes to annotations. `None` removes one.
pub type Notes = Vec<(Note, Option<String>)>;

impl Note {
    pub fn at(self, time: Timestamp) -> (Note, Option<String>) {
        (self, Some(time.whole().to_string()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Meta {
    pub name: String,
    pub uid: Uid,
    pub version: String,
    pub generation: i64,
    pub created: Timestamp,
    pub deleted: Option<Timestamp>,
    pub finalizers: Vec<String>,
    pub notes: BTreeMap<Note, String>,
}

impl Meta {
    pub fn is_held(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    pub fn note(&self, note: Note) -> Option<&str> {
        self.notes.get(&note).map(|value| value.trim())
    }

    pub fn time(&self, note: Note) -> Option<Timestamp> {
        read_time(self.note(note)?)
    }

    pub fn annotate(&mut self, notes: &Notes) {
        for (note, value) in notes {
            match value {
                Some(value) => self.notes.insert(*note, value.clone()),
                None => self.notes.remove(note),
            };
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub meta: Meta,
    /// Whether its `nodeClassRef` is an EC2NodeClass. Other claims are left alone.
    pub is_ec2: bool,
    pub nodepool: Option<String>,
    pub grace_period: Option<Duration>,
    pub provider: Provider,
    pub node_name: Option<String>,
    pub conditions: Conditions,
}

impl Claim {
    pub fn instance(&self) -> Option<&InstanceId> {
        self.provider.instance()
    }

    pub fn is_terminating(&self) -> bool {
        self.is_ec2 && self.meta.deleted.is_some()
    }

    /// The deadline that `terminationGracePeriod` alone gives.
    pub fn grace_deadline(&self) -> Option<Timestamp> {
        Some(self.meta.deleted?.plus(self.grace_period?))
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.meta.time(Note::Deadline).or_else(|| self.grace_deadline())
    }

    /// The annotation that brings the deadline forward to `wanted`. A deadline is never put back.
    pub fn shorten_deadline(&self, wanted: Timestamp, now: Timestamp) -> Notes {
        let current = self.deadline().or_else(|| self.grace_period.map(|period| now.plus(period)));
        if current.is_none_or(|current| wanted.whole() < current) { vec![Note::Deadline.at(wanted)] } else { vec![] }
    }

    /// The last progress that the claim itself shows.
    pub fn moved(&self) -> Timestamp {
        let stages = [Stage::Drained, Stage::VolumesDetached, Stage::InstanceTerminating];
        let times = stages.map(|stage| self.conditions.get(stage).map(|condition| condition.since));
        times.into_iter().chain([self.meta.deleted]).flatten().max().unwrap_or(self.meta.created)
    }

    /// Whether the claim shows that we, not Karpenter, took it to its end.
    pub fn bears_our_mark(&self) -> bool {
        self.meta.notes.contains_key(&Note::TakenOverAt) || self.conditions.terminated_by_us()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub meta: Meta,
    pub provider: Provider,
    pub taints: Vec<Taint>,
    pub excluded_from_load_balancers: bool,
    /// `None` while it is Ready.
    pub unready_since: Option<Timestamp>,
}

impl Node {
    pub fn instance(&self) -> Option<&InstanceId> {
        self.provider.instance()
    }

    pub fn is_tainted(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == TAINT && taint.effect == "NoSchedule")
    }

    pub fn is_terminating(&self) -> bool {
        self.meta.deleted.is_some() && self.meta.is_held()
    }

    /// Whether we have begun to drain it and not yet released it. That work goes on even with no claim or message.
    pub fn is_being_ended_by_us(&self) -> bool {
        self.meta.notes.contains_key(&Note::CordonedAt) && (self.meta.deleted.is_none() || self.meta.is_held())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

impl Taint {
    pub fn disrupted() -> Self {
        Self { key: TAINT.into(), effect: "NoSchedule".into(), value: None, time_added: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub meta: Meta,
    pub node: String,
    pub volume: Option<String>,
}
