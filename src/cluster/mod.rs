//! The Kubernetes side: reads, caches, Leases and the writer.

mod budgets;
mod cache;
mod client;
mod connect;
mod demand;
pub mod errors;
mod freshness;
pub mod kubeconfig;
pub mod lease;
pub mod login;
mod stream;
mod survey;
mod watch;
mod wire;
mod workloads;
mod writer;

pub use budgets::ASK_AGAIN_AFTER;
pub use cache::{Cache, Change, is_newer};
pub use client::{Call, Kube, Selection, decode};
pub use kubeconfig::NoKubeconfig;
pub use survey::PastEvent;
pub use workloads::Workloads;
pub use writer::{Changed, Writer};

use crate::model::{Autoscaler, Budget, Claim, Coverage, Fault, Node, Pod, Renewal, Shift, Workload, WorkloadSpec};
use async_trait::async_trait;
use futures::stream::BoxStream;
use serde_json::Value;
use tokio::time::Instant;

/// What a pass asks of the API server. Every read is live.
#[async_trait]
pub trait Api: Send + Sync {
    async fn claim(&self, name: &str) -> Result<Option<Claim>, Fault>;
    /// A consistent list.
    async fn claims(&self) -> Result<Vec<Claim>, Fault>;
    async fn node(&self, name: &str) -> Result<Option<Node>, Fault>;
    async fn pods(&self, node: &str) -> Result<PodList, Fault>;
    /// What becomes of that Node's pods after the list with that version.
    async fn watch_pods(&self, node: &str, version: &str) -> Result<Changes<Pod>, Fault>;
    async fn budgets(&self, namespace: &str) -> Result<Vec<Budget>, Fault>;
    /// The pods that it selects, on whichever Node.
    async fn covered_by(&self, budget: &Budget) -> Result<Coverage, Fault>;
    /// `None` unless it is one of Kubernetes' own kinds.
    async fn workload(&self, namespace: &str, workload: &Workload) -> Result<Option<WorkloadSpec>, Fault>;
    async fn autoscalers(&self, namespace: &str) -> Result<Vec<Autoscaler>, Fault>;
    async fn namespace_label(&self, namespace: &str, key: &str) -> Result<Option<String>, Fault>;
    /// The volume that a PersistentVolumeClaim is bound to.
    async fn volume(&self, namespace: &str, claim: &str) -> Result<Option<String>, Fault>;
    /// The freshest Lease of that name in any namespace.
    async fn freshest_lease(&self, name: &str) -> Result<Option<Renewal>, Fault>;
    /// What Karpenter's Events say of zonal shifts, by zone.
    async fn zonal_shifts(&self) -> Result<Vec<(String, Shift)>, Fault>;
    /// Only the writer calls this. It answers `Fault::stale` in place of sending the request after `send_by`.
    async fn write(&self, write: Write<'_>, body: Value, send_by: Option<Instant>) -> Result<Written, Fault>;
}

#[derive(Default)]
pub struct PodList {
    pub pods: Vec<Pod>,
    pub version: String,
}

/// One event of a watch.
pub enum Seen<T> {
    Applied(T),
    Deleted(T),
    /// Nothing has changed up to this version.
    Bookmark(String),
}

pub type Changes<T> = BoxStream<'static, Result<Seen<T>, Fault>>;

#[derive(Clone, Copy, Debug)]
pub enum Write<'a> {
    PatchClaim(&'a str),
    PatchClaimStatus(&'a str),
    DeleteClaim(&'a str),
    PatchNode(&'a str),
    DeleteNode(&'a str),
    DeleteNodePool(&'a str),
    PatchNodeClass(&'a str),
    DeleteNodeClass(&'a str),
    Evict(&'a Pod),
    /// An eviction as a dry run.
    TryEvict(&'a Pod),
    DeletePod(&'a Pod),
    /// In that namespace.
    CreateEvent(&'a str),
}

/// The object as a write left it.
pub enum Written {
    Claim(Claim),
    Node(Node),
    Nothing,
}

/// Stands for a cluster whose API server the operator has declared gone.
pub struct NoCluster;

#[async_trait]
impl Api for NoCluster {
    async fn claim(&self, _: &str) -> Result<Option<Claim>, Fault> {
        Ok(None)
    }

    async fn claims(&self) -> Result<Vec<Claim>, Fault> {
        Ok(vec![])
    }

    async fn node(&self, _: &str) -> Result<Option<Node>, Fault> {
        Ok(None)
    }

    async fn pods(&self, _: &str) -> Result<PodList, Fault> {
        Ok(PodList::default())
    }

    async fn watch_pods(&self, _: &str, _: &str) -> Result<Changes<Pod>, Fault> {
        Err(Fault::permanent("there is no cluster to watch"))
    }

    async fn budgets(&self, _: &str) -> Result<Vec<Budget>, Fault> {
        Ok(vec![])
    }

    async fn covered_by(&self, _: &Budget) -> Result<Coverage, Fault> {
        Ok(Coverage::default())
    }

    async fn workload(&self, _: &str, _: &Workload) -> Result<Option<WorkloadSpec>, Fault> {
        Ok(None)
    }

    async fn autoscalers(&self, _: &str) -> Result<Vec<Autoscaler>, Fault> {
        Ok(vec![])
    }

    async fn namespace_label(&self, _: &str, _: &str) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    async fn volume(&self, _: &str, _: &str) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    async fn freshest_lease(&self, _: &str) -> Result<Option<Renewal>, Fault> {
        Ok(None)
    }

    async fn zonal_shifts(&self) -> Result<Vec<(String, Shift)>, Fault> {
        Ok(vec![])
    }

    async fn write(&self, _: Write<'_>, _: Value, _: Option<Instant>) -> Result<Written, Fault> {
        Err(Fault::permanent("there is no cluster to write to"))
    }
}
