//! The record of one termination. Its JSON is a stored format, described in docs/records.md.

use super::{
    Annotation, Claim, ClusterName, ConditionStatus, ConditionType, Held, Instance, InstanceId, MAX_LISTED, Reason,
    Uid, listed, printable,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const SCHEMA_VERSION: u32 = 1;

/// Why we deleted a claim.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display, strum::IntoStaticStr)]
pub enum Cause {
    NodeDeleted,
    InstanceTerminated,
    InstanceStopped,
    SpotInterruption,
    CapacityReservationInterruption,
    ScheduledMaintenance,
    RebalanceRecommendation,
    Drifted,
    Operator,
    Teardown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Finisher {
    Reaper,
    Karpenter,
    Unknown,
}

/// How we know that the instance is gone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Terminated,
    NotFound,
    NeverLaunched,
    /// Following it reached the time limit.
    Unconfirmed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub schema_version: u32,
    pub id: String,
    pub cluster: ClusterName,
    pub uid: Option<Uid>,
    pub name: Option<String>,
    pub node_pool: Option<String>,
    pub instance_id: Option<InstanceId>,
    pub cause: String,
    pub times: Times,
    pub blocked_by: Vec<Reason>,
    pub finished_by: Finisher,
    pub ending: Ending,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline_set_by: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forced_pods: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moved_pods: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<Held>,
    /// Of the forced and the moved pods that have one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_owners: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Times {
    pub deleted: Option<Timestamp>,
    pub cordoned: Option<Timestamp>,
    pub drained: Option<Timestamp>,
    pub volumes_detached: Option<Timestamp>,
    pub terminating: Option<Timestamp>,
    pub gone: Option<Timestamp>,
    pub released: Option<Timestamp>,
}

impl Record {
    /// All that the claim itself can tell.
    pub fn of_claim(claim: &Claim, cluster: &ClusterName, now: Timestamp) -> Self {
        let conditions = &claim.conditions;
        let disruption =
            conditions.get(ConditionType::DisruptionReason).and_then(|condition| condition.reason.as_deref());
        let detached = conditions
            .get(ConditionType::VolumesDetached)
            .filter(|condition| condition.status != ConditionStatus::Unknown);
        let terminating = conditions.reached(ConditionType::InstanceTerminating);
        let (forced_pods, moved_pods) = (claim.forced_pods_by(terminating.unwrap_or(now)), listed(claim.moved_pods()));
        let freed = [conditions.reached(ConditionType::Drained), terminating].into_iter().flatten().fold(now, Ord::min);
        Self {
            schema_version: SCHEMA_VERSION,
            id: format!("{cluster}/{}", claim.meta.uid),
            cluster: cluster.clone(),
            uid: Some(claim.meta.uid.clone()),
            name: Some(claim.meta.name.clone()),
            node_pool: claim.nodepool.clone(),
            instance_id: claim.instance().cloned(),
            cause: printable(claim.meta.annotation(Annotation::Cause).or(disruption).unwrap_or("Unknown")),
            times: Times {
                deleted: claim.meta.deleted,
                drained: conditions.reached(ConditionType::Drained),
                volumes_detached: detached.map(|condition| condition.since),
                terminating,
                ..Times::default()
            },
            blocked_by: claim.blocked_by(),
            finished_by: match terminating {
                _ if claim.bears_our_mark() => Finisher::Reaper,
                Some(_) => Finisher::Karpenter,
                None => Finisher::Unknown,
            },
            ending: Ending::Unconfirmed,
            node: claim.node_name.clone(),
            deadline: claim.deadline(),
            deadline_set_by: claim.deadline_set_by(),
            held: claim.held_until(freed),
            pod_owners: owners_of(forced_pods.iter().chain(&moved_pods), &claim.pod_owners()),
            forced_pods,
            moved_pods,
        }
    }

    /// With each text and list cut to the size that we would have written.
    pub fn bounded(self) -> Self {
        let (forced_pods, moved_pods) = (listed(self.forced_pods), listed(self.moved_pods));
        Self {
            id: printable(&self.id),
            name: self.name.as_deref().map(printable),
            node_pool: self.node_pool.as_deref().map(printable),
            cause: printable(&self.cause),
            blocked_by: Reason::distinct(self.blocked_by),
            node: self.node.as_deref().map(printable),
            deadline_set_by: self.deadline_set_by.as_deref().map(printable),
            held: self.held.into_iter().take(MAX_LISTED).map(Held::bounded).collect(),
            pod_owners: owners_of(forced_pods.iter().chain(&moved_pods), &self.pod_owners),
            forced_pods,
            moved_pods,
            ..self
        }
    }

    pub fn of_orphan(id: &InstanceId, instance: Option<&Instance>, cluster: &ClusterName) -> Self {
        Self {
            schema_version: SCHEMA_VERSION,
            id: format!("{cluster}/{id}"),
            cluster: cluster.clone(),
            uid: None,
            name: instance.and_then(|instance| instance.claim_name.clone()),
            node_pool: instance.and_then(|instance| instance.nodepool.clone()),
            instance_id: Some(id.clone()),
            cause: "Orphan".into(),
            times: Times::default(),
            blocked_by: vec![],
            finished_by: Finisher::Reaper,
            ending: Ending::Unconfirmed,
            node: None,
            deadline: None,
            deadline_set_by: None,
            forced_pods: vec![],
            moved_pods: vec![],
            held: vec![],
            pod_owners: BTreeMap::new(),
        }
    }
}

fn owners_of<'a>(pods: impl Iterator<Item = &'a String>, known: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    pods.filter_map(|pod| Some((pod.clone(), printable(known.get(pod)?)))).collect()
}
