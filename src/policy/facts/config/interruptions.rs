//! The settings for what AWS announces.

use super::duration;
use crate::model::{Claim, mins};
use serde::Deserialize;
use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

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
