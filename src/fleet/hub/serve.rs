//! One entry of `[clusters]`: learns its account, connects, confirms its identity, and only then works on it.

use super::Hub;
use crate::{
    aws::Ec2,
    cluster::{Cache, Kube},
    fleet::{Cluster, Connector, Election, Lanes, Leader, Member, Publisher, Worker},
    model::{Fault, error_chain, secs},
    policy::{Mode, Policy, longest_chain},
    runtime::Clock,
    telemetry::{Dependency, Telemetry},
    webhook::Webhook,
};
use parking_lot::Mutex;
use std::{future::pending, sync::Arc, time::Duration};
use tokio::{sync::Notify, time::sleep};
use tracing::info;

const LONGEST_PAUSE: Duration = secs(30);
const REREAD_EVERY: Duration = secs(5);

pub struct Entry {
    pub connector: Connector,
    pub policy: Policy,
    pub member: Arc<Member>,
    pub webhook: Option<Arc<Webhook>>,
    pub kube: Mutex<Option<Arc<Kube>>>,
    /// EKS has named another API server, as after the cluster was made anew.
    pub moved: Notify,
}

impl Entry {
    pub fn new(connector: Connector, policy: Policy, member: Member, webhook: Option<Arc<Webhook>>) -> Self {
        Self { connector, policy, member: Arc::new(member), webhook, kube: Mutex::new(None), moved: Notify::new() }
    }

    pub fn served_through(&self) -> Option<Arc<Kube>> {
        self.member.served_by().and(self.kube.lock().clone())
    }

    /// Never returns.
    pub(super) async fn serve(&self, hub: &Hub) {
        let account = self.until_it_works(Dependency::Ec2, || self.connector.account()).await;
        self.member.account.get_or_init(|| account.clone());
        let ec2 = hub.accounts.ec2(&self.connector, &account, &self.policy.region);
        self.member.telemetry.health.rely_on(ec2.health().clone());
        tokio::join!(self.stay_connected(hub, &ec2), self.look_out_for_departure(&ec2, &account));
    }

    async fn until_it_works<T, F: Future<Output = anyhow::Result<T>>>(
        &self,
        dependency: Dependency,
        attempt: impl Fn() -> F,
    ) -> T {
        let mut pause = secs(1);
        loop {
            let result = attempt().await.map_err(|error| Fault::unavailable(error_chain(&*error)));
            self.member.telemetry.health.report(dependency, result.as_ref().err());
            if let Ok(value) = result {
                return value;
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn stay_connected(&self, hub: &Hub, ec2: &Ec2) {
        loop {
            let connect = || async { Ok((self.kubeconfig().await, self.connector.kube().await?)) };
            let (kubeconfig, kube) = self.until_it_works(Dependency::Kubernetes, connect).await;
            let kube = Arc::new(kube);
            *self.kube.lock() = Some(kube.clone());
            let cluster = self.cluster(hub, kube.clone(), ec2.for_another_cluster());
            tokio::select! {
                () = kube.watch(&cluster.cache) => {}
                () = self.work_on(hub, &cluster, kube.clone()) => {}
                () = self.moved.notified() => info!("EKS names another API server, so we connect anew"),
                () = self.until_outdated(kubeconfig) => info!("its kubeconfig has changed, so we connect anew"),
            }
            (*self.member.worker.lock(), *self.kube.lock()) = (None, None);
            // Passes that are still running must not trust it.
            cluster.cache.abandon();
            let Telemetry { health, metrics } = &self.member.telemetry;
            health.starting(Dependency::Cache);
            health.starting(Dependency::Identity);
            for gauge in [&metrics.leader, &metrics.orphans, &metrics.oldest_orphan, &metrics.takeover_active] {
                gauge.set(0);
            }
        }
    }

    async fn kubeconfig(&self) -> Option<Vec<u8>> {
        tokio::fs::read(self.connector.settings.access.kubeconfig.as_ref()?).await.ok()
    }

    /// A connection that works is kept, whatever the file says by now.
    async fn until_outdated(&self, kubeconfig: Option<Vec<u8>>) {
        let needed = [Dependency::Kubernetes, Dependency::Cache, Dependency::Identity];
        while needed.iter().all(|needed| self.member.telemetry.health.is_up(*needed))
            || self.kubeconfig().await == kubeconfig
        {
            sleep(REREAD_EVERY).await;
        }
    }

    fn cluster(&self, hub: &Hub, kube: Arc<Kube>, ec2: Ec2) -> Arc<Cluster> {
        let telemetry = self.member.telemetry.clone();
        let cache = Arc::new(Cache::new(telemetry.metrics.clone()));
        // A post is read among those of other clusters.
        let policy = self.policy.clone().aimed_at(kube.context.clone());
        let mut cluster = Cluster::new(policy, Clock::System, telemetry, kube.clone(), cache, ec2);
        cluster.outcomes = hub.outcomes.clone();
        cluster.posts = Some(hub.outbox.work.clone());
        cluster.webhook = self.webhook.clone();
        cluster.identity_check.witness = self.connector.witness(&kube);
        Arc::new(cluster)
    }

    /// Never returns, so that the watches outlast the passes of a replica that is stopping.
    async fn work_on(&self, hub: &Hub, cluster: &Arc<Cluster>, kube: Arc<Kube>) {
        let (outbox, election) = match self.policy.mode {
            Mode::Own | Mode::Assist => {
                let lease = Arc::new(self.connector.fleet_lease(kube.clone()));
                let election = Election::new(lease, cluster.clone(), hub.name.clone(), hub.queue_names.clone());
                (&hub.outbox, Some(election.spread_by(hub.spread.clone())))
            }
            Mode::Observe => (&hub.private_outbox, None),
        };
        let settings = &self.connector.settings;
        let (resync, sweep) = (settings.replica.resync_interval, settings.replica.sweep_interval);
        // From here on it hears of claims that vanish, which no resync would find.
        let leader = Leader::new(Publisher::new(cluster.clone(), outbox.work.clone()), resync, sweep, vec![]);
        let lanes = Lanes::among_many(settings.replica.concurrency, hub.common_room.clone());
        let longest_chain = longest_chain(&self.policy, resync, sweep);
        self.member.admit(Worker::new(cluster.clone(), outbox.clone(), lanes, longest_chain, hub.stop.clone())).await;
        info!(name = %self.policy.cluster, mode = %self.policy.mode, server = kube.server, "serving");
        tokio::join!(
            hub.leaders.track_future(leader.run(election, hub.stop.drain.clone())),
            cluster.watch_karpenter(&settings.karpenter.karpenter_lease, settings.replica.takeover_after),
        );
        pending().await
    }
}
