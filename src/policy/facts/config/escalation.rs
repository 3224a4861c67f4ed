//! The settings for moving, rolling and forcing, of which a NodePool can have its own.

use super::{duration, windows};
use crate::model::{Claim, Windows, parse_duration};
use serde::Deserialize;
use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

#[derive(Clone, Debug)]
pub struct Force {
    pub cluster: ForceRule,
    pub nodepools: BTreeMap<String, ForceOverride>,
}

#[derive(Clone, Copy, Debug)]
pub struct ForceRule {
    pub after: After,
    pub warn_before: Duration,
    pub grace: Duration,
    /// How long tenants may put a force off.
    pub max_delay: Duration,
    pub limit: usize,
}

/// How long a claim must have been terminating, or drifted, before we step in.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum After {
    Off,
    Lasting(Duration),
}

/// A NodePool's table of the file. What it leaves out is as for the cluster.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ForceOverride {
    pub force_after: Option<After>,
    #[serde(deserialize_with = "duration")]
    pub warn_before: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub force_grace: Option<Duration>,
    pub force_limit: Option<NonZeroUsize>,
    #[serde(deserialize_with = "duration")]
    pub max_delay: Option<Duration>,
    #[serde(deserialize_with = "windows")]
    pub window: Option<Windows>,
}

impl TryFrom<String> for After {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Helm's YAML turns a bare `off` into `false`.
        let is_off = ["off", "false"].iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        if is_off { Ok(Self::Off) } else { parse_duration(&text).map(Self::Lasting) }
    }
}

impl Force {
    pub fn is_ever_on(&self) -> bool {
        let mut settings = self.nodepools.values().filter_map(|pool| pool.force_after).chain([self.cluster.after]);
        settings.any(|after| after != After::Off)
    }

    pub(crate) fn rule(&self, claim: &Claim) -> ForceRule {
        self.rule_of(claim.nodepool.as_deref())
    }

    pub fn rule_of(&self, nodepool: Option<&str>) -> ForceRule {
        let Some(pool) = nodepool.and_then(|name| self.nodepools.get(name)) else { return self.cluster };
        ForceRule {
            after: pool.force_after.unwrap_or(self.cluster.after),
            warn_before: pool.warn_before.unwrap_or(self.cluster.warn_before),
            grace: pool.force_grace.unwrap_or(self.cluster.grace),
            max_delay: pool.max_delay.unwrap_or(self.cluster.max_delay),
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

#[derive(Clone, Debug)]
pub struct Rolling {
    pub cluster: RollRule,
    pub nodepools: BTreeMap<String, RollOverride>,
}

#[derive(Clone, Copy, Debug)]
pub struct RollRule {
    pub after: After,
    pub limit: usize,
    pub timeout: Duration,
}

/// A NodePool's table of the file. What it leaves out is as for the cluster.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RollOverride {
    pub roll_after: Option<After>,
    pub roll_limit: Option<NonZeroUsize>,
    #[serde(deserialize_with = "duration")]
    pub roll_timeout: Option<Duration>,
    #[serde(deserialize_with = "windows")]
    pub window: Option<Windows>,
}

impl Rolling {
    pub fn is_ever_on(&self) -> bool {
        let mut settings = self.nodepools.values().filter_map(|pool| pool.roll_after).chain([self.cluster.after]);
        settings.any(|after| after != After::Off)
    }

    pub fn rule(&self, claim: &Claim) -> RollRule {
        let Some(pool) = self.pool_of(claim) else { return self.cluster };
        RollRule {
            after: pool.roll_after.unwrap_or(self.cluster.after),
            limit: pool.roll_limit.map_or(self.cluster.limit, usize::from),
            timeout: pool.roll_timeout.unwrap_or(self.cluster.timeout),
        }
    }

    /// A NodePool with a limit of its own is counted apart; all others share the cluster's.
    pub fn group<'a>(&self, claim: &'a Claim) -> Option<&'a str> {
        let has_own_limit = self.pool_of(claim)?.roll_limit.is_some();
        claim.nodepool.as_deref().filter(|_| has_own_limit)
    }

    fn pool_of(&self, claim: &Claim) -> Option<&RollOverride> {
        self.nodepools.get(claim.nodepool.as_deref()?)
    }
}
