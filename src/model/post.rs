//! Something to tell the webhook. Its JSON, in a message or an annotation, is a stored format.

use super::{Finding, InstanceId, MAX_LISTED, printable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PostType {
    Blocked,
    Drifted,
    Warning,
    Forced,
    Takeover,
    Orphan,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Post {
    pub r#type: PostType,
    /// The same for each repeat.
    pub id: String,
    /// When it was first queued.
    pub time: Timestamp,
    pub claim: Option<String>,
    pub instance_id: Option<InstanceId>,
    /// For a block or a warning the earliest time of any force, and for a force the deadline.
    pub due: Option<Timestamp>,
    pub blockers: Vec<Finding>,
}

impl Post {
    pub fn new(r#type: PostType, id: String, time: Timestamp) -> Self {
        Self { r#type, id, time, claim: None, instance_id: None, due: None, blockers: vec![] }
    }

    /// With each text and list cut to the size that we would have written.
    pub fn bounded(self) -> Self {
        Self {
            id: printable(&self.id),
            claim: self.claim.as_deref().map(printable),
            blockers: self.blockers.into_iter().take(MAX_LISTED).map(Finding::bounded).collect(),
            ..self
        }
    }
}
