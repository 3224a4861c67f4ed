//! The settings of one cluster.

mod escalation;
mod interruptions;

pub use escalation::{
    After, Force, ForceOverride, ForceRule, MoveOverride, MoveRule, Moving, RollOverride, RollRule, Rolling,
};
pub use interruptions::{Interruptions, OnRebalance, OnWarning, Rules};

use crate::model::{Aim, ClusterName, Remedy, Windows, parse_duration};
use serde::{Deserialize, Deserializer, de::Error};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Mode {
    /// We drive every termination.
    Own,
    /// Karpenter drives. We name what blocks it, and take over where it does not move.
    Assist,
    /// Plans as `Own` does. The actions are logged and not carried out.
    Observe,
}

#[derive(Clone, Debug)]
pub struct Policy {
    /// As in its instances' tags.
    pub cluster: ClusterName,
    /// Its key under `[clusters]`, where the file has that table.
    pub entry: Option<ClusterName>,
    pub region: String,
    /// For the remedies that are read outside the cluster: on a terminal, or in a post.
    pub aim: Aim,
    pub mode: Mode,
    /// Whether a `terminated` event can be expected to end the wait for shutdown.
    pub event_source: bool,
    pub resync_interval: Duration,
    pub sweep_interval: Duration,
    /// How many passes a replica runs at once.
    pub concurrency: usize,
    /// The name of Karpenter's Lease, and how long it is expired before `assist` takes over.
    pub karpenter_lease: String,
    pub takeover_after: Duration,
    pub orphan_min_age: Duration,
    pub terminate_orphans: bool,
    pub max_orphans: Option<usize>,
    pub delete_stopped: bool,
    pub release_volumes: bool,
    pub deregistration_delay: Duration,
    pub interruptions: Interruptions,
    pub force: Force,
    pub moving: Moving,
    pub rolling: Rolling,
    /// For the NodePools that have none of their own.
    pub window: Windows,
    /// The label that names a pod's owner, on the pod or else on its namespace.
    pub owner_label: Option<String>,
    /// How long a block lasts before its owners are told.
    pub notify_after: Duration,
    pub has_webhook: bool,
}

impl Policy {
    /// What we call the cluster in messages, records, metrics and commands. Two clusters may share a name, but no key.
    pub fn key(&self) -> &ClusterName {
        self.entry.as_ref().unwrap_or(&self.cluster)
    }

    /// A NodePool's window, in its table for rolls or for forces, holds for both unless each table has one.
    pub fn roll_window(&self, nodepool: Option<&str>) -> &Windows {
        let (of_rolls, of_forces) = self.own_windows(nodepool);
        of_rolls.or(of_forces).unwrap_or(&self.window)
    }

    pub fn force_window(&self, nodepool: Option<&str>) -> &Windows {
        let (of_rolls, of_forces) = self.own_windows(nodepool);
        of_forces.or(of_rolls).unwrap_or(&self.window)
    }

    fn own_windows(&self, nodepool: Option<&str>) -> (Option<&Windows>, Option<&Windows>) {
        let of_rolls = nodepool.and_then(|name| self.rolling.nodepools.get(name)?.window.as_ref());
        (of_rolls, nodepool.and_then(|name| self.force.nodepools.get(name)?.window.as_ref()))
    }

    /// One of our own commands, for this cluster.
    pub fn command(&self, words: &[&str]) -> Option<Remedy> {
        Remedy::reaper(&[words, &["--cluster-name", self.key().as_str()]].concat())
    }

    /// For posts. A pod has no context, and a command that named none would change whichever cluster is current.
    pub fn aimed_at(self, context: Option<String>) -> Self {
        let context = context.or(Some(self.key().to_string()));
        Self { aim: Aim { context, ..Aim::default() }, ..self }
    }

    /// One of our own commands, to be shown to the operator.
    pub fn aimed_command(&self, words: &[&str]) -> Option<Remedy> {
        self.command(words)?.aimed(&self.aim)
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map(Some).map_err(D::Error::custom)
}

/// One window, or a list of them.
fn windows<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Windows>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a window, or a list of windows")]
    enum Written {
        One(String),
        Several(Vec<String>),
    }
    let text = match Written::deserialize(deserializer)? {
        Written::One(text) => text,
        Written::Several(texts) => texts.join(";"),
    };
    text.parse().map(Some).map_err(D::Error::custom)
}
