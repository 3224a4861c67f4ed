//! A claim's status conditions, and the few ways in which we change them.

use super::{Block, TimeExt};
use crate::text::printable;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Tells our `InstanceTerminating` from Karpenter's without a further write. A stored format.
const OUR_TERMINATE: &str = "Followed by nodeclaim-reaper until EC2 reports the instance terminated";

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum Stage {
    Launched,
    DisruptionReason,
    Drained,
    VolumesDetached,
    InstanceTerminating,
    TerminationBlocked,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Truth {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub kind: Box<str>,
    pub status: Truth,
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
    pub fn get(&self, stage: Stage) -> Option<&Condition> {
        let kind: &str = stage.into();
        self.0.iter().find(|condition| &*condition.kind == kind)
    }

    /// When the stage began, if it is under way.
    pub fn pending(&self, stage: Stage) -> Option<Timestamp> {
        self.get(stage).filter(|condition| condition.status == Truth::Unknown).map(|condition| condition.since)
    }

    /// When the stage became True, if it is.
    pub fn reached(&self, stage: Stage) -> Option<Timestamp> {
        self.get(stage).filter(|condition| condition.status == Truth::True).map(|condition| condition.since)
    }

    pub fn terminated_by_us(&self) -> bool {
        self.get(Stage::InstanceTerminating).is_some_and(|c| c.message.as_deref() == Some(OUR_TERMINATE))
    }

    /// The recorded block, and since when it has had this reason.
    pub fn block(&self) -> Option<(Block, Timestamp)> {
        let condition = self.get(Stage::TerminationBlocked).filter(|condition| condition.status == Truth::True)?;
        let message = condition.message.as_deref().map(printable).unwrap_or_default();
        Some((Block { reason: condition.reason.as_deref()?.parse().ok()?, message }, condition.since))
    }

    /// Moves a stage forward. Never moving one back or rewording it is what keeps us from fighting Karpenter.
    pub fn advance(&mut self, stage: Stage, status: Truth, reason: &str, now: Timestamp) {
        if self.get(stage).is_none_or(|c| c.status != status && c.status != Truth::True && status != Truth::Unknown) {
            let message = if stage == Stage::InstanceTerminating { OUR_TERMINATE } else { "" };
            self.put(stage, status, reason, message, now.whole());
        }
    }

    pub fn reach(&mut self, stage: Stage, now: Timestamp) {
        self.advance(stage, Truth::True, stage.into(), now);
    }

    pub fn remove(&mut self, stage: Stage) {
        let kind: &str = stage.into();
        self.0.retain(|condition| &*condition.kind != kind);
    }

    /// The time moves with the reason, because it is evidence of how long that reason has held.
    pub fn set_block(&mut self, block: Option<&Block>, now: Timestamp) {
        let Some(block) = block else { return self.remove(Stage::TerminationBlocked) };
        let same_reason = self.block().filter(|(old, _)| old.reason == block.reason);
        let since = same_reason.map_or(now.whole(), |(_, since)| since);
        self.put(Stage::TerminationBlocked, Truth::True, block.reason.into(), &block.message, since);
    }

    /// Deletion raises the generation, and Karpenter reads a condition of an older one as unhealthy.
    pub fn restamped(mut self, generation: i64) -> Self {
        for condition in &mut self.0 {
            condition.observed_generation = Some(generation);
        }
        self
    }

    pub fn put(&mut self, stage: Stage, status: Truth, reason: &str, message: &str, since: Timestamp) {
        let kind: &str = stage.into();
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
