//! What a pause is waiting for, exactly enough that a watch can tell when another pass is worth its calls.

use crate::{
    model::{Attachment, Pod, Uid},
    policy::facts::Facts,
};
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
}

impl Awaited {
    /// `to_leave` is in the order of the tiers. `None` where there are none, or where they are not one Node's.
    pub(crate) fn pods(facts: &Facts, to_leave: &[&Pod]) -> Option<Self> {
        let first = to_leave.first()?;
        Some(Self::Pods(Box::new(PodWait {
            node: first.node.clone(),
            version: facts.observed.pods_version.clone()?,
            listed: facts.observed.pods.iter().flatten().map(|pod| pod.uid.clone()).collect(),
            tier: to_leave.iter().filter(|pod| pod.tier() == first.tier()).map(|pod| pod.uid.clone()).collect(),
        })))
    }
}

impl PodWait {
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
