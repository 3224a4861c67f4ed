//! Reads API objects straight into the few fields we use, which is what keeps the caches small.
//!
//! One object that cannot be read fails its whole list, so no value that the API server accepts may be an error here.

mod budget;
mod claim;
mod core;
mod deployment;
mod karpenter;
mod workload;

pub use self::core::VolumeClaim;
pub use budget::BudgetObject;
pub use deployment::{Namespace, PodObject, Selecting};
pub use karpenter::{AnyObject, KarpenterEvent};

use super::PodChange;
use crate::model::{Meta, TimeExt, Uid, Workload, mins, read_time};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use std::{collections::BTreeMap, time::Duration};

/// More than any clock is wrong by.
const CLOCK_SKEW: Duration = mins(60);

/// The time of something that has happened. One that is unreadable or far ahead says nothing, and a wait that counted
/// from it would never end.
pub fn read_time_of_event(text: &str) -> Option<Timestamp> {
    read_time(text).filter(|time| *time < Timestamp::now().plus(CLOCK_SKEW))
}

/// A time as it is written.
#[derive(Default, Deserialize)]
struct Time(Option<String>);

impl Time {
    fn of_event(&self) -> Option<Timestamp> {
        read_time_of_event(self.0.as_deref()?)
    }

    /// For the times that the API server sets. That of a pod's deletion is ahead by its grace period, however long.
    fn or_never(&self) -> Option<Timestamp> {
        self.0.as_deref().map(|text| read_time(text).unwrap_or(Timestamp::MAX))
    }
}

#[derive(Deserialize)]
#[serde(bound = "Spec: Deserialize<'de> + Default, Status: Deserialize<'de> + Default")]
struct Object<Spec, Status> {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    #[serde(default)]
    namespace: String,
    uid: Uid,
    resource_version: String,
    #[serde(default)]
    generation: i64,
    creation_timestamp: Timestamp,
    #[serde(default)]
    deletion_timestamp: Time,
    #[serde(default)]
    deletion_grace_period_seconds: i64,
    #[serde(default)]
    finalizers: Vec<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(default)]
    owner_references: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    group: String,
    kind: String,
    name: String,
    controller: bool,
}

impl Reference {
    /// A reference from before Karpenter 1.0 may leave either out.
    fn is_ec2_node_class(&self) -> bool {
        ["karpenter.k8s.aws", ""].contains(&&*self.group) && ["EC2NodeClass", ""].contains(&&*self.kind)
    }
}

impl Metadata {
    fn controller(&self) -> Option<Workload> {
        let owner = self.owner_references.iter().find(|owner| owner.controller)?;
        Some(Workload { kind: owner.kind.clone(), name: owner.name.clone() })
    }
}

impl From<Metadata> for Meta {
    fn from(mut metadata: Metadata) -> Self {
        metadata.finalizers.shrink_to_fit();
        Self {
            name: metadata.name,
            uid: metadata.uid,
            version: metadata.resource_version,
            generation: metadata.generation,
            created: metadata.creation_timestamp,
            deleted: metadata.deletion_timestamp.or_never(),
            finalizers: metadata.finalizers,
            annotations: metadata
                .annotations
                .into_iter()
                .filter_map(|(key, value)| Some((key.parse().ok()?, value)))
                .collect(),
        }
    }
}

/// Any object, for its metadata alone.
#[derive(Deserialize)]
pub struct Labelled {
    metadata: Metadata,
}

impl Labelled {
    pub fn name(self) -> String {
        self.metadata.name
    }
}

impl<'de> Deserialize<'de> for PodChange {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Labelled { metadata } = Labelled::deserialize(deserializer)?;
        Ok(Self { uid: metadata.uid, version: metadata.resource_version })
    }
}
