//! The parts of a NodeClaim that a termination depends on.

use super::{
    Annotation, Annotations, ConditionType, Conditions, InstanceId, Meta, Provider, Reason, TimeExt, mins, secs,
};
use jiff::Timestamp;
use std::time::Duration;

/// How long EC2 may take to show a new instance, and Karpenter to record its id.
pub const SETTLING: Duration = mins(5);
/// How long after a claim's deletion a launch that had begun may still happen.
const LAST_LAUNCH: Duration = secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub meta: Meta,
    /// Whether its `nodeClassRef` is an EC2NodeClass. Other claims are left alone.
    pub is_ec2: bool,
    pub nodepool: Option<String>,
    pub grace_period: Option<Duration>,
    pub expire_after: Option<Duration>,
    pub provider: Provider,
    pub node_name: Option<String>,
    pub conditions: Conditions,
}

impl Claim {
    /// Whether it shows that a budget or `do-not-disrupt` blocks its termination.
    pub fn is_held(&self) -> bool {
        self.conditions.block_reason().is_some_and(super::Reason::is_tenants_choice)
    }

    pub fn instance(&self) -> Option<&InstanceId> {
        self.provider.instance()
    }

    pub fn is_terminating(&self) -> bool {
        self.is_ec2 && self.meta.deleted.is_some()
    }

    /// For one that is deleted with no provider id: when no launch for it can be under way any more.
    pub fn launch_ends(&self) -> Option<Timestamp> {
        let deleted = self.meta.deleted.filter(|_| self.provider == Provider::Unset)?;
        Some(self.meta.created.surely_plus(SETTLING).max(deleted.plus(LAST_LAUNCH)))
    }

    /// Whether it has no provider id and will never get one. Its instance, if there is one, is then an orphan.
    pub fn has_lost_track(&self, now: Timestamp) -> bool {
        self.launch_ends().is_some_and(|end| now >= end)
    }

    /// The deadline that `terminationGracePeriod` alone gives.
    pub fn grace_deadline(&self) -> Option<Timestamp> {
        Some(self.meta.deleted?.plus(self.grace_period?))
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.meta.time(Annotation::Deadline).or_else(|| self.grace_deadline())
    }

    /// The deadline that it has, or would get from being deleted now.
    pub fn deadline_if_deleted(&self, now: Timestamp) -> Option<Timestamp> {
        self.deadline().or(self.grace_period.map(|period| now.plus(period)))
    }

    /// The annotations that make `wanted` the deadline and say who set it, unless the claim has an earlier one.
    pub fn shorten_deadline(&self, wanted: Timestamp, by: &str, now: Timestamp) -> Annotations {
        match self.deadline_if_deleted(now) {
            Some(current) if current <= wanted.whole() => vec![],
            Some(_) | None => {
                vec![
                    Annotation::Deadline.at(wanted),
                    (Annotation::DeadlineSetBy, Some(format!("{} {by}", wanted.whole()))),
                ]
            }
        }
    }

    /// The last progress that the claim itself shows.
    pub fn moved(&self) -> Timestamp {
        let steps = [ConditionType::Drained, ConditionType::VolumesDetached, ConditionType::InstanceTerminating];
        let transitions =
            steps.into_iter().filter_map(|step| self.conditions.get(step)).map(|condition| condition.since);
        transitions.chain(self.meta.deleted).max().unwrap_or(self.meta.created)
    }

    /// Every reason that has blocked it, oldest first.
    pub fn blocked_by(&self) -> Vec<Reason> {
        let names = self.meta.annotation(Annotation::BlockedBy).unwrap_or_default().split(',');
        Reason::distinct(names.filter_map(|name| name.parse().ok()))
    }

    /// Whether the claim shows that we, not Karpenter, took it to its end.
    pub fn bears_our_mark(&self) -> bool {
        self.meta.annotations.contains_key(&Annotation::TakenOverAt) || self.conditions.terminated_by_us()
    }
}
