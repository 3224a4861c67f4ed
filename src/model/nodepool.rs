//! A NodePool's disruption budgets, and how many of its Nodes use them up.

use super::{Claim, ConditionType, Node, TimeExt, cron::Schedule, mins, read_duration};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A termination that has lasted this long will not soon give its place in the budget back.
const USUAL_TERMINATION: Duration = mins(15);

#[derive(Clone, Debug)]
pub struct NodePool {
    pub name: String,
    pub budgets: Vec<PoolBudget>,
    pub usage: Usage,
}

/// As the NodePool has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolBudget {
    pub nodes: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasons: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration: Option<String>,
}

impl Default for PoolBudget {
    fn default() -> Self {
        Self { nodes: "10%".into(), reasons: None, schedule: None, duration: None }
    }
}

/// What one budget says of drift now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allows {
    Any,
    /// That many at once, until then.
    AtMost(usize, Timestamp),
    /// Karpenter cannot read it, and then disrupts no Node of the pool, whatever its reasons are.
    Invalid,
}

impl PoolBudget {
    /// `nodes` is how many the pool has.
    pub fn allows(&self, nodes: usize, now: Timestamp) -> Allows {
        let until = match (&self.schedule, &self.duration) {
            (None, None) => Some(Timestamp::MAX),
            (pattern, lasts) => {
                let lasts = lasts.as_deref().and_then(read_duration).unwrap_or_default();
                match Schedule::new(pattern.as_deref().unwrap_or_default(), lasts) {
                    Some(schedule) => schedule.active_until(now),
                    None => return Allows::Invalid,
                }
            }
        };
        let most = match self.nodes.strip_suffix('%') {
            Some(percent) => percent.parse().ok().map(|percent: usize| percent.saturating_mul(nodes).div_ceil(100)),
            None => self.nodes.parse().ok(),
        };
        let is_for_drift = self.reasons.as_ref().is_none_or(|reasons| reasons.iter().any(|one| one == "Drifted"));
        match (until, most) {
            (Some(_), None) => Allows::Invalid,
            (Some(until), Some(most)) if is_for_drift => Allows::AtMost(most, until),
            (Some(_), Some(_)) | (None, _) => Allows::Any,
        }
    }
}

/// The Nodes that Karpenter counts for a pool's budgets.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub nodes: usize,
    /// Being replaced or deleted, and on their way.
    pub leaving: usize,
    /// The claims of those that are not Ready, or whose termination is blocked or slow.
    pub stuck: Vec<String>,
}

impl Usage {
    pub fn add(&mut self, claim: &Claim, node: Option<&Node>, now: Timestamp) {
        let is_counted =
            claim.is_initialized() && claim.conditions.reached(ConditionType::InstanceTerminating).is_none();
        let Some(node) = node.filter(|_| is_counted) else { return };
        self.nodes += 1;
        let is_stuck = match claim.meta.deleted.or(node.meta.deleted) {
            Some(deleted) => claim.conditions.block_reason().is_some() || now.after(deleted) > USUAL_TERMINATION,
            None => !node.is_ready() && !node.is_tainted(),
        };
        if is_stuck {
            self.stuck.push(claim.meta.name.clone());
        } else if claim.meta.deleted.is_some() || node.meta.deleted.is_some() || node.is_tainted() {
            self.leaving += 1;
        }
    }
}
