//! The reason and message of a claim's `TerminationBlocked` condition.

use super::printable;
use serde::{Deserialize, Serialize};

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
}
