//! What a pause is waiting for, exactly enough that a watch can tell when another pass is worth its calls.

use crate::{
    model::{Attachment, Budget, Node, Pod, Uid},
    policy::{assess::phase::Stage, facts::Facts},
};
use jiff::Timestamp;
use std::collections::BTreeSet;

#[derive(Clone, Debug)]
pub enum Awaited {
    /// Nothing can change before the pause's own time is up.
    Time,
    Pods(Box<PodWait>),
    Attachments(AttachmentWait),
    /// The disruption taint, on the Node of that name.
    Taint(String),
    Moves(Box<MoveWait>),
}

#[derive(Clone, Debug)]
pub struct PodWait {
    pub node: String,
    /// Of the list that the pass read. A watch from there misses nothing.
    pub version: String,
    listed: BTreeSet<Uid>,
    /// The pods of the lowest tier, which must all go before anything else happens.
    tier: BTreeSet<Uid>,
}

impl PodWait {
    /// `to_leave` is in the order of the tiers. `None` where there are none, or where they are not one Node's.
    pub(crate) fn until_gone(facts: &Facts, to_leave: &[&Pod]) -> Option<Self> {
        let first = to_leave.first()?;
        Some(Self {
            node: first.node.clone(),
            version: facts.observed.pods_version.clone()?,
            listed: facts.observed.pods.iter().flatten().map(|pod| pod.uid.clone()).collect(),
            tier: to_leave.iter().filter(|pod| pod.tier() == first.tier()).map(|pod| pod.uid.clone()).collect(),
        })
    }

    /// Takes in a change to one of the Node's pods, and says whether that ends the wait.
    pub fn is_ended_by(&mut self, pod: &Pod, still_exists: bool, now: Timestamp) -> bool {
        if !still_exists || pod.is_finished() || pod.stays(now) {
            return self.tier.remove(&pod.uid) && self.tier.is_empty();
        }
        !self.listed.contains(&pod.uid)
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
    pub(crate) fn until_detaching(attachments: &[&Attachment]) -> Self {
        Self { until: Detach::Begun, ..Self::until_gone(attachments) }
    }

    pub(crate) fn until_gone(attachments: &[&Attachment]) -> Self {
        let names = attachments.iter().map(|attachment| attachment.meta.name.clone()).collect();
        Self { names, until: Detach::Finished }
    }

    /// `current` gives the attachment of that name, if there is one.
    pub fn is_over<A: AsRef<Attachment>>(&self, current: impl Fn(&str) -> Option<A>) -> bool {
        let mut left = self.names.iter().filter_map(|name| current(name));
        left.all(|attachment| self.until == Detach::Begun && attachment.as_ref().meta.deleted.is_some())
    }
}

/// A budget counts a replacement once it is Ready, so the replacement itself needs no watching.
#[derive(Clone, Debug, Default)]
pub struct MoveWait {
    /// As the pass saw them.
    pub budgets: Vec<Budget>,
    /// For the pods that have been replaced. Karpenter may have evicted one just before its budget was read.
    pub replaced: Option<PodWait>,
    /// The moves that go first, by their Node's name and their pod.
    ahead: Vec<(String, Uid)>,
}

impl MoveWait {
    pub(crate) fn of(facts: &Facts, moves: &[(&Pod, Stage)], budgets: &[Budget]) -> Self {
        let replaced = moves.iter().filter(|(_, stage)| matches!(stage, Stage::Replaced(_))).map(|(pod, _)| *pod);
        let mut wait = Self { replaced: PodWait::until_gone(facts, &replaced.collect::<Vec<_>>()), ..Self::default() };
        for (pod, stage) in moves {
            match stage {
                Stage::Queued { node, behind } => wait.ahead.push((node.clone(), behind.uid.clone())),
                Stage::Due(_) | Stage::Starting(..) | Stage::Replaced(_) => {
                    let covering = budgets.iter().filter(|budget| budget.covers(pod));
                    wait.budgets.extend(covering.map(|budget| Budget { coverage: None, ..budget.clone() }));
                }
            }
        }
        wait
    }

    /// Whether `newer`, a later version of `seen`, shows a pod that has come or gone.
    pub fn is_ended_by(seen: &Budget, newer: &Budget) -> bool {
        (seen.status.healthy, seen.status.allowed) != (newer.status.healthy, newer.status.allowed)
    }

    /// `current` gives the Node of that name, if there is one.
    pub fn has_its_turn<N: AsRef<Node>>(&self, current: impl Fn(&str) -> Option<N>) -> bool {
        self.ahead.iter().any(|(node, pod)| {
            let moves = current(node).map(|node| node.as_ref().moves()).unwrap_or_default();
            !moves.iter().any(|listed| listed.uid == *pod && listed.is_open())
        })
    }
}
