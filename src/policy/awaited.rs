//! What a pause is waiting for, exactly enough that a watch can tell when another pass is worth its calls.

use super::{
    facts::Facts,
    phase::{Blocker, PodCause},
};
use crate::model::{Attachment, Budget, Pod, Uid};
use jiff::Timestamp;
use std::collections::BTreeSet;

#[derive(Clone, Debug)]
pub enum Awaited {
    /// Nothing can change before the pause's own time is up.
    Time,
    Pods(Box<PodWait>),
    Attachments(AttachmentWait),
}

#[derive(Clone, Debug)]
pub struct PodWait {
    pub node: String,
    /// Of the list that the pass read. A watch from there misses nothing.
    pub version: String,
    listed: BTreeSet<Uid>,
    /// The pods of the lowest tier, which must all go before anything else happens.
    tier: BTreeSet<Uid>,
    held: Vec<Pod>,
    /// Each budget that holds a pod, with that pod.
    budgets: Vec<(Budget, Pod)>,
}

impl PodWait {
    /// `to_leave` is in the order of the tiers. `None` where the pods are not one Node's.
    pub(super) fn new(facts: &Facts, to_leave: &[&Pod], blockers: &[Blocker]) -> Option<Self> {
        let first = to_leave.first()?;
        let mut wait = Self {
            node: first.node.clone(),
            version: facts.observed.pods_version.clone()?,
            listed: facts.observed.pods.iter().flatten().map(|pod| pod.uid.clone()).collect(),
            tier: to_leave.iter().filter(|pod| pod.tier() == first.tier()).map(|pod| pod.uid.clone()).collect(),
            held: vec![],
            budgets: vec![],
        };
        for blocker in blockers {
            let Blocker::Pod(pod, cause) = blocker else { continue };
            wait.held.push((*pod).clone());
            let budgets = match cause {
                PodCause::Budget { budget, .. } => &[*budget][..],
                PodCause::SeveralBudgets(budgets) => budgets,
                PodCause::DoNotDisrupt
                | PodCause::UnlistedBudget(_)
                | PodCause::EvictionRefused(_)
                | PodCause::DeletionRefused(_)
                | PodCause::Finalizer(_) => &[],
            };
            if wait.tier.contains(&pod.uid) {
                wait.budgets.extend(budgets.iter().map(|budget| ((*budget).clone(), (*pod).clone())));
            }
        }
        Some(wait)
    }

    pub fn is_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn has_budgets(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// Takes in a change to one of the Node's pods, and says whether that ends the wait.
    pub fn is_ended_by(&mut self, pod: &Pod, still_exists: bool, now: Timestamp) -> bool {
        let has_left = !still_exists || pod.is_finished() || pod.stays(now);
        if let Some(held) = self.held.iter().find(|held| held.uid == pod.uid) {
            return has_left || pod != held;
        }
        if has_left {
            return self.tier.remove(&pod.uid) && self.tier.is_empty();
        }
        !self.listed.contains(&pod.uid)
    }

    /// Whether one has changed so that it would let its pod go. `current` gives a budget as it is now.
    pub fn a_budget_has_opened(&self, current: impl Fn(&Budget) -> Option<Budget>) -> bool {
        let has_changed = |seen: &Budget, now: &Budget| (&seen.version, seen.status) != (&now.version, now.status);
        self.budgets.iter().any(|(seen, pod)| {
            current(seen).is_none_or(|now| has_changed(seen, &now) && (!now.covers(pod) || now.refuses(pod).is_none()))
        })
    }
}

#[derive(Clone, Debug)]
pub struct AttachmentWait {
    names: Vec<String>,
    until: Detach,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Detach {
    Begun,
    Finished,
}

impl AttachmentWait {
    pub(super) fn until_detaching(attachments: &[&Attachment]) -> Self {
        Self { until: Detach::Begun, ..Self::until_gone(attachments) }
    }

    pub(super) fn until_gone(attachments: &[&Attachment]) -> Self {
        let names = attachments.iter().map(|attachment| attachment.meta.name.clone()).collect();
        Self { names, until: Detach::Finished }
    }

    /// `current` gives the attachment of that name, if there is one.
    pub fn is_over<A: AsRef<Attachment>>(&self, current: impl Fn(&str) -> Option<A>) -> bool {
        let mut left = self.names.iter().filter_map(|name| current(name));
        left.all(|attachment| self.until == Detach::Begun && attachment.as_ref().meta.deleted.is_some())
    }
}
