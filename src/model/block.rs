//! The reason and message of a claim's `TerminationBlocked` condition.

use super::{Remedy, printable};
use serde::{Deserialize, Serialize};

/// What leads to the remedy at the end of a message.
pub const TO_LIFT_IT: &str = ". To lift it, run: ";

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[strum(ascii_case_insensitive)]
pub enum Reason {
    PodDisruptionBudget,
    DoNotDisrupt,
    VolumeAttachment,
    TerminationProtection,
    Unauthorized,
    NotOwned,
    WrongRegion,
    InvalidProviderID,
    InstanceNotVisible,
    EvictionRefused,
    TerminateIneffective,
    SlowShutdown,
    Stalled,
    ZonalShift,
    Finalizer,
    /// These two keep Karpenter from beginning on a drifted Node, and block no termination.
    NodeDoNotDisrupt,
    NodePoolBudget,
}

impl Reason {
    pub fn is_tenants_choice(self) -> bool {
        matches!(self, Self::PodDisruptionBudget | Self::DoNotDisrupt)
    }

    pub fn distinct(reasons: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut seen = vec![];
        for reason in reasons {
            if !seen.contains(&reason) {
                seen.push(reason);
            }
        }
        seen
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Block {
    pub reason: Reason,
    pub message: String,
}

impl Block {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: printable(message.as_ref()) }
    }

    /// The message without its remedy.
    pub fn cause(&self) -> &str {
        self.message.rsplit_once(TO_LIFT_IT).map_or(&self.message, |(cause, _)| cause)
    }

    /// For a terminal, where a remedy is aimed and may be of any length.
    pub fn with_remedy(&self, remedy: Option<&Remedy>) -> Self {
        let remedy = remedy.map_or(String::new(), |remedy| format!("{TO_LIFT_IT}{remedy}"));
        Self { reason: self.reason, message: format!("{}{remedy}", self.cause()) }
    }
}
