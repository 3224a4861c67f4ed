//! The settings of one cluster.

use crate::model::{Aim, Claim, ClusterName, Remedy, mins, parse_duration};
use serde::{Deserialize, Deserializer, de::Error};
use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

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

#[derive(Clone, Debug)]
pub struct Force {
    pub cluster: ForceRule,
    pub nodepools: BTreeMap<String, ForceOverride>,
}

#[derive(Clone, Copy, Debug)]
pub struct ForceRule {
    pub after: ForceAfter,
    pub warn_before: Duration,
    pub grace: Duration,
    pub limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum ForceAfter {
    Off,
    Terminating(Duration),
}

/// A NodePool's table of the file. What it leaves out is as for the cluster.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ForceOverride {
    pub force_after: Option<ForceAfter>,
    #[serde(deserialize_with = "duration")]
    pub warn_before: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub force_grace: Option<Duration>,
    pub force_limit: Option<NonZeroUsize>,
}

impl TryFrom<String> for ForceAfter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            Ok(Self::Off)
        } else {
            parse_duration(&text).map(Self::Terminating)
        }
    }
}

impl Force {
    pub fn is_ever_on(&self) -> bool {
        let mut settings = self.nodepools.values().filter_map(|pool| pool.force_after).chain([self.cluster.after]);
        settings.any(|after| after != ForceAfter::Off)
    }

    pub(crate) fn rule(&self, claim: &Claim) -> ForceRule {
        let Some(pool) = self.pool_of(claim) else { return self.cluster };
        ForceRule {
            after: pool.force_after.unwrap_or(self.cluster.after),
            warn_before: pool.warn_before.unwrap_or(self.cluster.warn_before),
            grace: pool.force_grace.unwrap_or(self.cluster.grace),
            limit: pool.force_limit.map_or(self.cluster.limit, usize::from),
        }
    }

    /// A NodePool with a limit of its own is counted apart; all others share the cluster's.
    pub(crate) fn group<'a>(&self, claim: &'a Claim) -> Option<&'a str> {
        let has_own_limit = self.pool_of(claim)?.force_limit.is_some();
        claim.nodepool.as_deref().filter(|_| has_own_limit)
    }

    fn pool_of(&self, claim: &Claim) -> Option<&ForceOverride> {
        self.nodepools.get(claim.nodepool.as_deref()?)
    }
}

#[derive(Clone, Debug)]
pub struct Moving {
    pub cluster: MoveRule,
    pub nodepools: BTreeMap<String, MoveOverride>,
}

#[derive(Clone, Copy, Debug)]
pub struct MoveRule {
    pub is_on: bool,
    pub timeout: Duration,
}

/// A NodePool's table of the file. What it leaves out is as for the cluster.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MoveOverride {
    pub move_pods: Option<bool>,
    #[serde(deserialize_with = "duration")]
    pub move_timeout: Option<Duration>,
}

impl Moving {
    pub fn is_ever_on(&self) -> bool {
        self.cluster.is_on || self.nodepools.values().any(|pool| pool.move_pods == Some(true))
    }

    pub fn rule(&self, nodepool: Option<&str>) -> MoveRule {
        let Some(pool) = self.table_of(nodepool) else { return self.cluster };
        MoveRule {
            is_on: pool.move_pods.unwrap_or(self.cluster.is_on),
            timeout: pool.move_timeout.unwrap_or(self.cluster.timeout),
        }
    }

    /// Whether the NodePool's own table turns it off, which no flag overrides.
    pub fn is_refused_by(&self, nodepool: Option<&str>) -> bool {
        self.table_of(nodepool).is_some_and(|pool| pool.move_pods == Some(false))
    }

    fn table_of(&self, nodepool: Option<&str>) -> Option<&MoveOverride> {
        self.nodepools.get(nodepool?)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Interruptions {
    pub cluster: Rules,
    pub nodepools: BTreeMap<String, Rules>,
}

/// One table of the file. What it leaves out comes from the cluster's table, then from the default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    pub spot: Option<OnWarning>,
    pub capacity_reservation: Option<OnWarning>,
    pub maintenance: Option<OnMaintenance>,
    #[serde(default, deserialize_with = "duration")]
    pub maintenance_lead: Option<Duration>,
    pub rebalance: Option<OnRebalance>,
    pub rebalance_limit: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnWarning {
    #[default]
    Delete,
    DeleteWithDeadline,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnMaintenance {
    #[default]
    Delete,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnRebalance {
    #[default]
    Event,
    Delete,
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map(Some).map_err(D::Error::custom)
}

impl Interruptions {
    fn pool_of(&self, claim: &Claim) -> Option<&Rules> {
        self.nodepools.get(claim.nodepool.as_deref()?)
    }

    pub(crate) fn rule<T>(&self, claim: &Claim, pick: impl Fn(&Rules) -> Option<T>) -> Option<T> {
        self.pool_of(claim).and_then(&pick).or_else(|| pick(&self.cluster))
    }

    /// `None` where maintenance is ignored.
    pub(crate) fn maintenance_lead(&self, claim: &Claim) -> Option<Duration> {
        match self.rule(claim, |rules| rules.maintenance).unwrap_or_default() {
            OnMaintenance::Delete => Some(self.rule(claim, |rules| rules.maintenance_lead).unwrap_or(mins(24 * 60))),
            OnMaintenance::Ignore => None,
        }
    }

    /// A NodePool with a limit of its own is counted apart; all others share the cluster's.
    pub(crate) fn rebalance_group<'a>(&self, claim: &'a Claim) -> Option<&'a str> {
        let has_own_limit = self.pool_of(claim)?.rebalance_limit.is_some();
        claim.nodepool.as_deref().filter(|_| has_own_limit)
    }
}
