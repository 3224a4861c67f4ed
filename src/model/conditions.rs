//! A claim's status conditions, and the few ways in which we change them.

use super::{Block, Reason, TimeExt, printable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Tells our `InstanceTerminating` from Karpenter's without a further write. A stored format.
const OUR_TERMINATE: &str = "Followed by nodeclaim-reaper until EC2 reports the instance terminated";

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum ConditionType {
    Launched,
    Initialized,
    Drifted,
    DisruptionReason,
    Drained,
    VolumesDetached,
    InstanceTerminating,
    TerminationBlocked,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub kind: Box<str>,
    pub status: ConditionStatus,
    pub reason: Option<Box<str>>,
    pub message: Option<Box<str>>,
    pub since: Timestamp,
    /// The time as someone else wrote it, where `since` would not be written back the same.
    pub since_text: Option<Box<str>>,
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: ConditionType) -> Option<&Condition> {
        let kind: &str = kind.into();
        self.0.iter().find(|condition| &*condition.kind == kind)
    }

    /// When its step began, if it is under way.
    pub fn pending(&self, kind: ConditionType) -> Option<Timestamp> {
        self.get(kind).filter(|condition| condition.status == ConditionStatus::Unknown).map(|condition| condition.since)
    }

    /// When it became True, if it is.
    pub fn reached(&self, kind: ConditionType) -> Option<Timestamp> {
        self.get(kind).filter(|condition| condition.status == ConditionStatus::True).map(|condition| condition.since)
    }

    pub fn terminated_by_us(&self) -> bool {
        self.get(ConditionType::InstanceTerminating).is_some_and(|c| c.message.as_deref() == Some(OUR_TERMINATE))
    }

    /// The recorded block, and since when it has had this reason.
    pub fn block(&self) -> Option<(Block, Timestamp)> {
        let condition = self
            .get(ConditionType::TerminationBlocked)
            .filter(|condition| condition.status == ConditionStatus::True)?;
        let message = condition.message.as_deref().map(printable).unwrap_or_default();
        Some((Block { reason: condition.reason.as_deref()?.parse().ok()?, message }, condition.since))
    }

    /// Since when it has been blocked for this reason, if it is.
    pub fn blocked_since(&self, reason: Reason) -> Option<Timestamp> {
        self.block().filter(|(block, _)| block.reason == reason).map(|(_, since)| since)
    }

    pub fn block_reason(&self) -> Option<Reason> {
        self.block().map(|(block, _)| block.reason)
    }

    /// Moves a condition forward. Never moving one back or rewording it is what keeps us from fighting Karpenter.
    pub fn advance(&mut self, kind: ConditionType, status: ConditionStatus, reason: &str, now: Timestamp) {
        let is_forward = match self.get(kind).map(|condition| condition.status) {
            None => true,
            Some(ConditionStatus::Unknown) => status != ConditionStatus::Unknown,
            Some(ConditionStatus::False) => status == ConditionStatus::True,
            Some(ConditionStatus::True) => false,
        };
        if is_forward {
            let message = if kind == ConditionType::InstanceTerminating { OUR_TERMINATE } else { "" };
            self.put(kind, status, reason, message, now.whole());
        }
    }

    pub fn reach(&mut self, kind: ConditionType, now: Timestamp) {
        self.advance(kind, ConditionStatus::True, kind.into(), now);
    }

    pub fn remove(&mut self, kind: ConditionType) {
        let kind: &str = kind.into();
        self.0.retain(|condition| &*condition.kind != kind);
    }

    /// The time moves with the reason, because it is evidence of how long that reason has held.
    pub fn set_block(&mut self, block: Option<&Block>, now: Timestamp) {
        let Some(block) = block else { return self.remove(ConditionType::TerminationBlocked) };
        let since = self.blocked_since(block.reason).unwrap_or(now.whole());
        self.put(ConditionType::TerminationBlocked, ConditionStatus::True, block.reason.into(), &block.message, since);
    }

    /// Deletion raises the generation, and Karpenter reads a condition of an older one as unhealthy.
    pub fn restamped(mut self, generation: i64) -> Self {
        for condition in &mut self.0 {
            condition.observed_generation = Some(generation);
        }
        self
    }

    pub fn put(&mut self, kind: ConditionType, status: ConditionStatus, reason: &str, message: &str, since: Timestamp) {
        let kind: &str = kind.into();
        let (reason, message) = (Some(reason.into()), Some(message.into()));
        let condition = Condition {
            kind: kind.into(),
            status,
            reason,
            message,
            since,
            since_text: None,
            observed_generation: None,
        };
        match self.0.iter_mut().find(|old| &*old.kind == kind) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }
}
