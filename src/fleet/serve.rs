//! The one way in which a cluster is started: by a replica that has only that one, by a hub, and by the simulation.

use super::{
    cluster::Cluster,
    leader::{Election, Gauged, Leader, Spread},
    outbox::Outbox,
    scheduler::Scheduler,
    stop::Stop,
    worker::{Consumer, Member, Worker},
};
use crate::{
    cluster::{Cache, lease::QueueNames, watch},
    policy::Mode,
    runtime::Clock,
    telemetry::{Dependency, Telemetry},
};
use jiff::Timestamp;
use std::sync::Arc;
use tracing::info;

/// What the clusters of one replica share.
pub struct Shared {
    pub members: Vec<Arc<Member>>,
    /// As it stands on the Leases.
    pub name: String,
    pub queue_names: QueueNames,
    pub outbox: Arc<Outbox>,
    /// For the clusters in `observe`, whose tasks must not reach a replica that acts.
    pub private_outbox: Arc<Outbox>,
    /// The queues whose depth a leader exports.
    pub gauged: Gauged,
    pub spread: Arc<Spread>,
    pub stop: Stop,
}

impl Shared {
    pub fn consumer(&self, telemetry: Telemetry, clock: Clock, concurrency: usize) -> Arc<Consumer> {
        let (members, outbox, stop) = (self.members.clone(), self.outbox.clone(), self.stop.clone());
        Arc::new(Consumer { members, outbox, telemetry, clock, concurrency, stop })
    }
}

/// Watches the cluster, takes its messages and stands for its Lease, until it is dropped. The watches thus outlast the
/// passes of a replica that is stopping.
pub async fn serve(mut cluster: Cluster, shared: &Shared) {
    let Some(member) = shared.members.iter().find(|member| member.key == *cluster.policy.key()) else { return };
    cluster.posts = Some(shared.outbox.work.clone());
    let cluster = Arc::new(cluster);
    let _served = Served { member, cache: &cluster.cache };
    tokio::join!(watch(&*cluster.api, &cluster.cache, &cluster.telemetry.health), work_on(&cluster, member, shared));
}

async fn work_on(cluster: &Arc<Cluster>, member: &Member, shared: &Shared) {
    let (outbox, lease) = match cluster.policy.mode {
        Mode::Own | Mode::Assist => (&shared.outbox, cluster.lease.clone()),
        // Holding a Lease is a write, so each replica leads itself.
        Mode::Observe => (&shared.private_outbox, None),
    };
    let (name, queues, spread) = (shared.name.clone(), shared.queue_names.clone(), shared.spread.clone());
    let election = lease.map(|lease| Election::new(lease, cluster.clone(), name, queues, spread));
    // From here on it hears of claims that vanish, which no resync would find.
    let leader = Leader::new(cluster.clone(), outbox.work.clone(), shared.gauged.clone());
    if member.is_listed {
        cluster.until_confirmed().await;
    }
    let scheduler = Arc::new(Scheduler::of_fleet(cluster.clone(), outbox.clone(), shared.stop.clone()));
    *member.worker.lock() = Some(Arc::new(Worker::new(scheduler.clone(), outbox.clone())));
    info!(name = %cluster.policy.cluster, mode = %cluster.policy.mode, "serving");
    tokio::join!(
        shared.stop.tasks.track_future(leader.run(election, shared.stop.drain.clone())),
        scheduler.wake_held_claims(),
        cluster.watch_karpenter(),
    );
}

/// Withdraws the cluster when it is dropped.
struct Served<'a> {
    member: &'a Member,
    cache: &'a Cache,
}

impl Drop for Served<'_> {
    fn drop(&mut self) {
        *self.member.worker.lock() = None;
        // Passes that are still running must not trust it.
        self.cache.abandon();
        let Telemetry { health, metrics } = &self.member.telemetry;
        health.starting(Dependency::Cache);
        health.starting(Dependency::Identity);
        for gauge in [&metrics.leader, &metrics.orphans, &metrics.oldest_orphan, &metrics.takeover_active] {
            gauge.set(0);
        }
        metrics.show_drift(&[], Timestamp::MIN);
    }
}
