//! The Kubernetes side: reads, caches, Leases and the writer.

mod cache;
pub mod census;
mod changed_pods;
mod client;
mod collections;
mod connect;
mod demand;
pub mod errors;
mod feed;
pub mod kubeconfig;
pub mod lease;
pub mod login;
mod moves;
mod no_cluster;
mod routes;
mod stirs;
mod store;
mod stream;
mod survey;
mod watch;
pub mod wire;
mod workloads;
mod writer;

pub use cache::{Cache, Change};
pub use changed_pods::PodChange;
pub use client::{Call, Kube, Selection, decode};
pub use kubeconfig::NoKubeconfig;
pub use moves::{read_parent, read_restraints};
pub use no_cluster::NoCluster;
pub use stirs::Stir;
pub use store::{Store, Stored, is_newer};
pub use survey::PastEvent;
pub use watch::{watch, watch_claims_and_nodes};
pub use workloads::Workloads;
pub use writer::{Changed, Writer};

use crate::model::{
    Attachment, Autoscaler, Budget, Claim, Coverage, Deployment, Fault, Node, NodePool, Pod, Renewal, Restraints, Say,
    Shift, Uid, Workload, WorkloadSpec,
};
use async_trait::async_trait;
use futures::stream::BoxStream;
use jiff::Timestamp;
use serde_json::Value;
use std::time::Duration;
use tokio::time::Instant;

/// All objects of one kind, for the watches that fill the cache.
#[async_trait]
pub trait Collection<T>: Send + Sync {
    /// A consistent list. Returns the version to watch from.
    async fn list_all(&self, take: &mut (dyn FnMut(T) + Send)) -> Result<String, Fault>;
    /// The version of a consistent read.
    async fn latest_version(&self) -> Result<String, Fault>;
    /// All that has changed since `version`. The server ends the watch after `lasts`.
    async fn watch_from(&self, version: &str, lasts: Duration) -> Result<Changes<T>, Fault>;
}

/// What we ask of the API server. Every read is live.
#[async_trait]
pub trait Api:
    Collection<Claim> + Collection<Node> + Collection<Attachment> + Collection<Budget> + Collection<PodChange>
{
    async fn claim(&self, name: &str) -> Result<Option<Claim>, Fault>;
    /// A consistent list.
    async fn claims(&self) -> Result<Vec<Claim>, Fault>;
    async fn node(&self, name: &str) -> Result<Option<Node>, Fault>;
    async fn pods(&self, node: &str) -> Result<PodList, Fault>;
    /// It holds one page at a time.
    async fn all_pods(&self, take: &mut (dyn FnMut(Pod) + Send)) -> Result<(), Fault>;
    /// What becomes of that Node's pods after the list with that version.
    async fn watch_pods(&self, node: &str, version: &str) -> Result<Changes<Pod>, Fault>;
    async fn budgets(&self, namespace: &str) -> Result<Vec<Budget>, Fault>;
    async fn all_budgets(&self) -> Result<Vec<Budget>, Fault>;
    /// The pods that it selects, on whichever Node.
    async fn covered_by(&self, budget: &Budget) -> Result<Coverage, Fault>;
    /// `None` unless it is one of Kubernetes' own kinds.
    async fn workload(&self, namespace: &str, workload: &Workload) -> Result<Option<WorkloadSpec>, Fault>;
    /// With its pods.
    async fn deployment(&self, namespace: &str, name: &str) -> Result<Option<Deployment>, Fault>;
    /// What the Services, NetworkPolicies and namespaces of the whole cluster say.
    async fn restraints(&self) -> Result<Restraints, Fault>;
    async fn autoscalers(&self, namespace: &str) -> Result<Vec<Autoscaler>, Fault>;
    async fn namespace_label(&self, namespace: &str, key: &str) -> Result<Option<String>, Fault>;
    async fn namespace_say(&self, namespace: &str) -> Result<Say, Fault>;
    /// The volume that a PersistentVolumeClaim is bound to.
    async fn volume(&self, namespace: &str, claim: &str) -> Result<Option<String>, Fault>;
    /// The freshest Lease of that name in any namespace.
    async fn freshest_lease(&self, name: &str) -> Result<Option<Renewal>, Fault>;
    /// What Karpenter's Events say of zonal shifts, by zone.
    async fn zonal_shifts(&self) -> Result<Vec<(String, Shift)>, Fault>;
    /// Without their usage.
    async fn nodepools(&self) -> Result<Vec<NodePool>, Fault>;
    /// Karpenter's Events that say that a claim's pods fit nowhere else: the claim, the time and the message.
    async fn lacks_of_room(&self) -> Result<Vec<(Uid, Timestamp, String)>, Fault>;
    /// Of the Events with that reason in the default namespace.
    async fn event_messages(&self, reason: &str) -> Result<Vec<String>, Fault>;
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
    PatchPod(&'a Pod),
    DeletePod(&'a Pod),
    /// In that namespace.
    CreateEvent(&'a str),
}

/// The object as a write left it.
pub enum Written {
    Claim(Claim),
    Node(Node),
    Pod(Pod),
    Nothing,
}
