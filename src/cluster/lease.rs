//! The fleet's Lease, and what its holder says there. The label and the annotations are a stored format.

use super::{
    Kube,
    client::{Call, LEASES, Selection, decode, escaped},
    wire::read_time_of_event,
};
use crate::model::{Fault, Renewal, ZonalShifts, printable, secs};
use async_trait::async_trait;
use http::Method;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use std::{collections::BTreeSet, sync::Arc, time::Duration};

/// With the polls on either side, a dead leader is replaced within 15 s.
pub const LASTS: Duration = secs(12);
const LABEL: &str = "nodeclaim-reaper/fleet";
const LEADER: &str = "nodeclaim-reaper/leader";
const ZONAL_SHIFTS: &str = "nodeclaim-reaper/zonal-shifts";
const POSTED: &str = "nodeclaim-reaper/posted";

#[derive(Clone, Default)]
pub struct Lease {
    /// `None` until it has been created.
    pub version: Option<String>,
    pub holder: Option<String>,
    pub renewal: Option<Renewal>,
    /// From the holder, or the last one.
    pub leader: Option<Leader>,
    pub zonal_shifts: ZonalShifts,
    /// The ids of posts about orphans and takeovers, where an earlier release has left them. A write removes them.
    pub posted: BTreeSet<String>,
    /// All of it as it was read, since an update replaces the whole object.
    pub object: Value,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Leader {
    pub holder: String,
    #[serde(flatten)]
    pub queues: QueueNames,
    pub trouble: Option<Trouble>,
    /// How many it holds, over all of its clusters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leases: Option<usize>,
}

/// The queues that a fleet reads. No work queue means the one in memory.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueNames {
    pub queue: Option<String>,
    pub events: Option<String>,
}

/// What keeps a replica from leading, the least serious first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Trouble {
    Sweep,
    Queue,
    Cache,
}

impl QueueNames {
    pub fn work_queue(&self) -> String {
        self.queue.as_deref().map_or("a queue in its own memory".into(), printable)
    }

    pub fn overlap(&self, other: &Self) -> bool {
        self.without_hosts().any(|ours| other.without_hosts().any(|theirs| ours == theirs))
    }

    /// One broker goes by several names.
    fn without_hosts(&self) -> impl Iterator<Item = &str> {
        [&self.queue, &self.events].into_iter().flatten().filter_map(|name| name.split(" at ").next())
    }
}

impl<'de> Deserialize<'de> for Lease {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Value::deserialize(deserializer)?;
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let annotation = |key| metadata["annotations"][key].as_str().unwrap_or_default();
        let holder = spec["holderIdentity"].as_str().filter(|holder| !holder.is_empty()).map(String::from);
        let leader = serde_json::from_str::<Leader>(annotation(LEADER)).ok();
        let renewed = spec["renewTime"].as_str().or(spec["acquireTime"].as_str()).and_then(read_time_of_event);
        let lasts = secs(spec["leaseDurationSeconds"].as_u64().unwrap_or(15));
        Ok(Self {
            version: metadata["resourceVersion"].as_str().map(Into::into),
            leader: leader.filter(|leader| holder.as_ref().is_none_or(|holder| *holder == leader.holder)),
            holder,
            renewal: renewed.map(|at| Renewal { at, lasts }),
            zonal_shifts: serde_json::from_str(annotation(ZONAL_SHIFTS)).unwrap_or_default(),
            posted: serde_json::from_str(annotation(POSTED)).unwrap_or_default(),
            object,
        })
    }
}

/// Where the election keeps its Lease.
#[async_trait]
pub trait LeaseStore: Send + Sync {
    async fn read(&self) -> Result<Option<Lease>, Fault>;
    /// Creates or updates it, as renewed now. Answers it as written, or a conflict if it has changed since it was read.
    async fn write(&self, lease: Lease) -> Result<Lease, Fault>;
}

pub struct KubeLease {
    kube: Arc<Kube>,
    collection: String,
    name: String,
}

impl KubeLease {
    pub fn new(kube: Arc<Kube>, namespace: Option<&str>, name: &str) -> Self {
        let namespace = escaped(namespace.unwrap_or(kube.namespace())).to_string();
        Self {
            collection: format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"),
            kube,
            name: name.into(),
        }
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection, escaped(&self.name))
    }
}

#[async_trait]
impl LeaseStore for KubeLease {
    async fn read(&self) -> Result<Option<Lease>, Fault> {
        self.kube.get(Call::LEASE, &self.path()).await
    }

    async fn write(&self, lease: Lease) -> Result<Lease, Fault> {
        let (mut object, now) = (lease.object, format!("{:.6}", Timestamp::now()));
        let metadata = &mut object["metadata"];
        metadata["name"] = json!(self.name);
        metadata["labels"][LABEL] = json!("true");
        metadata["annotations"][LEADER] = json!(lease.leader).to_string().into();
        metadata["annotations"][ZONAL_SHIFTS] = json!(lease.zonal_shifts).to_string().into();
        metadata["annotations"].as_object_mut().map(|annotations| annotations.remove(POSTED));
        let spec = &mut object["spec"];
        if lease.holder.is_some() && spec["holderIdentity"] != json!(lease.holder) {
            let transitions = spec["leaseTransitions"].as_i64().map_or(0, |count| (count + 1).min(i32::MAX.into()));
            (spec["acquireTime"], spec["leaseTransitions"]) = (json!(now), json!(transitions));
        }
        spec["holderIdentity"] = json!(lease.holder);
        spec["renewTime"] = json!(now);
        spec["leaseDurationSeconds"] = json!(LASTS.as_secs());
        let (method, path) = match lease.version {
            Some(_) => (Method::PUT, self.path()),
            None => (Method::POST, self.collection.clone()),
        };
        decode(&self.kube.call(Call::LEASE, method, &path, Some(&object)).await?)
    }
}

impl Kube {
    /// In any namespace.
    pub(super) async fn leases_named(&self, name: &str) -> Result<Vec<Lease>, Fault> {
        self.list(Call::LEASE, LEASES, Selection::Field("metadata.name", name)).await
    }

    /// The Lease of every fleet in the cluster.
    pub async fn fleet_leases(&self) -> Result<Vec<Lease>, Fault> {
        self.list(Call::LEASE, LEASES, Selection::Label(LABEL)).await
    }
}
