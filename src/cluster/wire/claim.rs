//! NodeClaims, and their conditions in both directions.

use super::{Object, Reference, read_time_of_event};
use crate::model::{Claim, Condition, ConditionStatus, Conditions, NODEPOOL, Provider, is_object_name, read_duration};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    node_class_ref: Reference,
    termination_grace_period: Option<String>,
    expire_after: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimStatus {
    #[serde(rename = "providerID")]
    provider_id: String,
    node_name: Option<String>,
    conditions: Vec<WireCondition>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireCondition {
    r#type: Box<str>,
    status: ConditionStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Box<str>>,
    #[serde(default)]
    last_transition_time: Box<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    observed_generation: Option<serde_json::Number>,
}

impl WireCondition {
    /// `created` stands in for a time that says nothing.
    fn read(self, created: Timestamp) -> Condition {
        let (text, since) = (self.last_transition_time.clone(), read_time_of_event(&self.last_transition_time));
        let is_as_we_write_it = since.is_some() && text.len() == "2027-01-05T08:00:00Z".len() && text.ends_with('Z');
        Condition {
            kind: self.r#type,
            status: self.status,
            reason: self.reason,
            message: self.message,
            since: since.unwrap_or(created),
            since_text: (!is_as_we_write_it).then_some(text),
            observed_generation: self.observed_generation.and_then(|generation| generation.as_i64()),
        }
    }
}

impl Serialize for Conditions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().cloned().map(|condition| WireCondition {
            r#type: condition.kind,
            status: condition.status,
            reason: condition.reason,
            message: condition.message,
            last_transition_time: condition.since_text.unwrap_or_else(|| condition.since.to_string().into()),
            observed_generation: condition.observed_generation.map(Into::into),
        }))
    }
}

impl<'de> Deserialize<'de> for Claim {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<ClaimSpec, ClaimStatus> { mut metadata, spec, status } = Object::deserialize(deserializer)?;
        let mut conditions: Vec<_> =
            status.conditions.into_iter().map(|condition| condition.read(metadata.creation_timestamp)).collect();
        conditions.shrink_to_fit();
        Ok(Self {
            is_ec2: spec.node_class_ref.is_ec2_node_class(),
            nodepool: metadata.labels.remove(NODEPOOL),
            grace_period: spec.termination_grace_period.and_then(|period| read_duration(&period)),
            expire_after: spec.expire_after.and_then(|span| read_duration(&span)),
            provider: Provider::parse(&status.provider_id),
            node_name: status.node_name.filter(|name| is_object_name(name)),
            conditions: Conditions(conditions),
            meta: metadata.into(),
        })
    }
}
