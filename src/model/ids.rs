//! Identifiers. Those that reach an EC2 filter are validated, because filters expand `*` and `?`.

use super::printable;
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr, sync::Arc};

macro_rules! id {
    ($name:ident, $valid:expr, $expected:literal) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                if $valid(text) {
                    Ok(Self(text.into()))
                } else {
                    Err(format!("\"{}\" is not {}", printable(text), $expected))
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

id!(InstanceId, is_instance_id, "an EC2 instance id");
id!(Uid, is_word, "a Kubernetes UID");
id!(ClusterName, is_word, "a cluster name (up to 100 letters, digits, '-', '_' and '.')");

fn is_instance_id(text: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
    text.strip_prefix("i-").is_some_and(|digits| (8..=17).contains(&digits.len()) && is_hex(digits))
}

fn is_word(text: &str) -> bool {
    (1..=100).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

/// Whether a claim, Node, Lease or volume claim could have this name.
pub fn is_object_name(text: &str) -> bool {
    let is_letter_or_digit = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text.starts_with(is_letter_or_digit)
        && text.chars().all(|c| is_letter_or_digit(c) || c == '-' || c == '.')
}

impl ClusterName {
    /// For a command that needs none and was given none.
    pub fn unknown() -> Self {
        Self("unknown".into())
    }
}

impl InstanceId {
    /// The ids that a sentence from EC2 mentions.
    pub fn named_in(text: &str) -> impl Iterator<Item = Self> {
        text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter_map(|word| word.parse().ok())
    }
}

/// The `providerID` of a claim or Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Provider {
    Unset,
    Invalid(String),
    Ec2 { zone: String, instance: InstanceId },
}

impl Provider {
    pub fn parse(text: &str) -> Self {
        let ec2 = || {
            let (zone, instance) = text.strip_prefix("aws:///")?.split_once('/').filter(|(zone, _)| is_word(zone))?;
            Some(Self::Ec2 { zone: zone.into(), instance: instance.parse().ok()? })
        };
        if text.is_empty() { Self::Unset } else { ec2().unwrap_or_else(|| Self::Invalid(printable(text))) }
    }

    pub fn instance(&self) -> Option<&InstanceId> {
        match self {
            Self::Ec2 { instance, .. } => Some(instance),
            Self::Unset | Self::Invalid(_) => None,
        }
    }

    pub fn zone(&self) -> Option<&str> {
        match self {
            Self::Ec2 { zone, .. } => Some(zone),
            Self::Unset | Self::Invalid(_) => None,
        }
    }

    /// The zone, if it lies outside `region`. Local and Wavelength zones also start with their region.
    pub fn zone_outside(&self, region: &str) -> Option<&str> {
        let zone = self.zone()?;
        let inside = zone.strip_prefix(region).is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()));
        (!inside).then_some(zone)
    }
}
