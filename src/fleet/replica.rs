//! Starts one replica's tasks, supervises them and stops them.

use super::{
    Cluster, Connector, Election, Leader, Publisher, Source, Stop, Worker, http, observer_queue::ObserverQueue,
    tasks::Tasks,
};
use crate::{
    cluster::{Cache, Kube},
    model::{Fault, secs},
    policy::{Mode, longest_chain},
    queue::{Memory, Queue},
    runtime::{Clock, Outage},
    telemetry::Dependency,
    webhook::Webhook,
};
use anyhow::Context;
use std::{future::pending, pin::pin, sync::Arc, time::Duration};
use tokio::{net::TcpListener, time::sleep};
use tracing::{info, warn};

const PROBE_EVERY: Duration = secs(5);

#[derive(Default)]
struct Replica {
    stop: Stop,
    /// These end with the process.
    services: Tasks,
    /// These get time to finish.
    workers: Tasks,
}

struct Queues {
    work: Arc<dyn Queue>,
    sources: Vec<Source>,
    outcomes: Option<Arc<dyn Queue>>,
}

pub async fn run(connector: &Connector, interrupted: impl Future<Output = ()>) -> anyhow::Result<()> {
    let mut interrupted = pin!(interrupted);
    let mut replica = Replica::default();
    let account_check = tokio::select! {
        started = replica.start(connector) => started?,
        () = &mut interrupted => return Ok(()),
    };
    let health = &connector.telemetry.health;
    let supervise = async {
        tokio::join!(replica.services.supervise(health), replica.workers.supervise(health));
        pending().await
    };
    let result = tokio::select! {
        () = interrupted => Ok(()),
        Err(mismatch) = account_check => Err(mismatch),
        never = supervise => never,
    };
    info!("stopping");
    replica.stop.carry_out(replica.workers.finish()).await;
    result
}

impl Replica {
    /// Returns the check of `--account-id`, which goes on for as long as STS is away.
    async fn start<'a>(
        &mut self,
        connector: &'a Connector,
    ) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<'a>> {
        let Connector { settings, telemetry, .. } = connector;
        let policy = connector.policy()?;
        let kube = Arc::new(connector.kube().await?);
        let cache = Arc::new(Cache::new(telemetry.metrics.clone()));
        let addresses = &settings.replica.listen.0[..];
        let listener = TcpListener::bind(addresses).await.with_context(|| format!("cannot listen on {addresses:?}"))?;
        info!(version = env!("CARGO_PKG_VERSION"), cluster = %policy.cluster, mode = %policy.mode, region = policy.region, listen = %listener.local_addr()?, "starting");
        for dependency in [Dependency::Cache, Dependency::Ec2, Dependency::Queue] {
            telemetry.health.starting(dependency);
        }
        let routes = http::routes(telemetry.clone(), telemetry.metrics.registry(&policy)?, cache.clone());
        self.services.spawn("http", axum::serve(listener, routes).into_future());

        let mut account = connector.check_account().await;
        match account {
            Err(ref error) if error.is::<Fault>() => warn!(%error, "cannot check --account-id yet"),
            Err(mismatch) => return Err(mismatch),
            Ok(_) => {}
        }
        let mut queues = open_queues(connector).await?;
        let mut cluster = Cluster::new(policy, Clock::System, telemetry.clone(), kube.clone(), cache, connector.ec2());
        cluster.outcomes = queues.outcomes.take();
        cluster.posts = Some(queues.work.clone());
        if cluster.policy.mode != Mode::Observe {
            cluster.webhook = settings.escalation.webhook.clone().map(Webhook::new);
        }
        let cluster = Arc::new(cluster);
        self.spawn_workers(connector, &cluster, &kube, queues)?;
        self.spawn_services(connector, &cluster, kube);

        Ok(async move {
            while account.as_ref().is_err_and(|error| error.is::<Fault>()) {
                sleep(PROBE_EVERY).await;
                account = connector.check_account().await;
            }
            if account? {
                cluster.identity_check.confirm_account();
            }
            Ok(())
        })
    }

    fn spawn_workers(
        &mut self,
        connector: &Connector,
        cluster: &Arc<Cluster>,
        kube: &Arc<Kube>,
        mut queues: Queues,
    ) -> anyhow::Result<()> {
        let replica = &connector.settings.replica;
        let mut gauged = vec![("work", queues.work.clone())];
        gauged.extend(queues.dead_letters().map(|queue| ("dead_letter", queue)));
        let election = match cluster.policy.mode {
            Mode::Own | Mode::Assist => {
                let lease = Arc::new(connector.fleet_lease(kube.clone()));
                Some(Election::new(lease, cluster.clone(), replica_name(), connector.queue_names()?))
            }
            // Holding a Lease is a write, so each replica leads itself.
            Mode::Observe => {
                queues.keep_off_shared(connector, kube)?;
                None
            }
        };
        let publisher = Publisher::new(cluster.clone(), queues.work.clone());
        let leader = Leader::new(publisher, replica.resync_interval, replica.sweep_interval, gauged);
        self.workers.spawn("bridge", leader.run(election, self.stop.drain.clone()));

        let longest_chain = longest_chain(&cluster.policy, replica.resync_interval, replica.sweep_interval);
        let worker = Worker::new(cluster.clone(), queues.work, replica.concurrency, longest_chain, self.stop.clone());
        for source in queues.sources {
            self.workers.spawn("worker", worker.clone().consume(source));
        }
        Ok(())
    }

    fn spawn_services(&mut self, connector: &Connector, cluster: &Arc<Cluster>, kube: Arc<Kube>) {
        let cache = cluster.cache.clone();
        self.services.spawn("watches", async move { kube.watch(&cache).await });

        let watched = cluster.clone();
        let lease = connector.settings.karpenter.karpenter_lease.clone();
        let takeover_after = connector.settings.replica.takeover_after;
        self.services.spawn("karpenter", async move { watched.watch_karpenter(&lease, takeover_after).await });

        self.services.spawn("probe", probe_ec2(cluster.clone()));
    }
}

impl Queues {
    async fn open(connector: &Connector) -> anyhow::Result<Self> {
        let (work, events) = (connector.work_queue().await?, connector.events_queue().await?);
        let dead_letters = connector.dead_letter_queue(&[&work, &events]).await?.map(|opened| opened.queue);
        let work = match work {
            Some(opened) => opened.queue,
            None => Arc::new(Memory::default()),
        };
        let source =
            |queue, dependency| Source { queue, dead_letters: dead_letters.clone(), dependency: Some(dependency) };
        let mut sources = vec![source(work.clone(), Dependency::Queue)];
        sources.extend(events.map(|opened| source(opened.queue, Dependency::Events)));
        Ok(Self { work, sources, outcomes: connector.outcomes_queue().await?.map(|opened| opened.queue) })
    }

    fn dead_letters(&self) -> Option<Arc<dyn Queue>> {
        self.sources.iter().find_map(|source| source.dead_letters.clone())
    }

    /// `observe` keeps its own messages in memory, and reads the other queues only while no acting fleet does.
    fn keep_off_shared(&mut self, connector: &Connector, kube: &Arc<Kube>) -> anyhow::Result<()> {
        let (names, lease_name) = (connector.queue_names()?, &connector.settings.fleet.lease_name);
        let work_is_shared = connector.settings.queues.queue.is_some();
        for source in &mut self.sources {
            if work_is_shared || !Arc::ptr_eq(&source.queue, &self.work) {
                let shared = source.queue.clone();
                source.queue = Arc::new(ObserverQueue::new(shared, kube.clone(), lease_name.clone(), names.clone()));
            }
        }
        if work_is_shared {
            self.work = Arc::new(Memory::default());
            self.sources.push(Source { queue: self.work.clone(), dead_letters: self.dead_letters(), dependency: None });
        }
        Ok(())
    }
}

/// Waits out an outage. A queue that does not exist or refuses us is a configuration error.
async fn open_queues(connector: &Connector) -> anyhow::Result<Queues> {
    let mut outage = Outage::default();
    loop {
        let fault = match Queues::open(connector).await {
            Ok(queues) => return Ok(queues),
            Err(error) => error.downcast::<Fault>()?,
        };
        connector.telemetry.health.report(Dependency::Queue, Some(&fault));
        outage.pause(&fault).await;
    }
}

fn replica_name() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "replica".into());
    format!("{host}_{}_{:08x}", std::process::id(), fastrand::u32(..))
}

async fn probe_ec2(cluster: Arc<Cluster>) {
    loop {
        if !cluster.telemetry.health.is_up(Dependency::Ec2) {
            let _ = cluster.ec2.probe().await;
        }
        sleep(PROBE_EVERY).await;
    }
}
