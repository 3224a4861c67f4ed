//! An object's metadata, with only the annotations that we read or write.

use super::{TimeExt, Uid, read_time};
use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;

pub const FINALIZER: &str = "karpenter.sh/termination";
pub const NODEPOOL: &str = "karpenter.sh/nodepool";

/// Their keys and values are a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum Annotation {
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
    #[strum(serialize = "nodeclaim-reaper/deadline-set-by")]
    DeadlineSetBy,
    #[strum(serialize = "nodeclaim-reaper/held-pods")]
    HeldPods,
    #[strum(serialize = "nodeclaim-reaper/forced-pods")]
    ForcedPods,
    #[strum(serialize = "nodeclaim-reaper/held")]
    Held,
    #[strum(serialize = "nodeclaim-reaper/pod-owners")]
    PodOwners,
    #[strum(serialize = "nodeclaim-reaper/told")]
    Told,
    #[strum(serialize = "nodeclaim-reaper/told-webhook")]
    ToldWebhook,
    #[strum(serialize = "nodeclaim-reaper/unposted")]
    Unposted,
    #[strum(serialize = "nodeclaim-reaper/force-warning")]
    ForceWarning,
    #[strum(serialize = "nodeclaim-reaper/force-turn")]
    ForceTurn,
    #[strum(serialize = "nodeclaim-reaper/forced-at")]
    ForcedAt,
    #[strum(serialize = "nodeclaim-reaper/standstill")]
    Standstill,
    #[strum(serialize = "nodeclaim-reaper/reminded-at")]
    RemindedAt,
    #[strum(serialize = "nodeclaim-reaper/moves")]
    Moves,
    #[strum(serialize = "nodeclaim-reaper/moved-pods")]
    MovedPods,
    #[strum(serialize = "nodeclaim-reaper/awaited-move-at")]
    AwaitedMoveAt,
    #[strum(serialize = "nodeclaim-reaper/roll")]
    Roll,
    #[strum(serialize = "nodeclaim-reaper/roll-turn")]
    RollTurn,
    #[strum(serialize = "nodeclaim-reaper/deletion-turn")]
    DeletionTurn,
}

/// Changes to annotations. `None` removes one.
pub type Annotations = Vec<(Annotation, Option<String>)>;

impl Annotation {
    pub fn at(self, time: Timestamp) -> (Annotation, Option<String>) {
        (self, Some(time.whole().to_string()))
    }

    pub fn json(self, value: &impl Serialize) -> (Annotation, Option<String>) {
        (self, serde_json::to_string(value).ok())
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
    pub annotations: BTreeMap<Annotation, String>,
}

impl Meta {
    /// Whether it has Karpenter's finalizer. Those of other controllers do not count.
    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    pub fn annotation(&self, key: Annotation) -> Option<&str> {
        self.annotations.get(&key).map(|value| value.trim())
    }

    pub fn time(&self, key: Annotation) -> Option<Timestamp> {
        read_time(self.annotation(key)?)
    }

    /// One that does not parse says nothing.
    pub fn json<T: DeserializeOwned>(&self, key: Annotation) -> Option<T> {
        serde_json::from_str(self.annotation(key)?).ok()
    }

    pub fn annotate(&mut self, changes: &Annotations) {
        for (key, value) in changes {
            match value {
                Some(value) => self.annotations.insert(*key, value.clone()),
                None => self.annotations.remove(key),
            };
        }
    }
}
