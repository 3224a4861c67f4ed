//! Starts a replica that serves one cluster. What is wrong with that cluster's settings ends the process.

use super::{
    Cluster, Connector, Consumer, Election, Lanes, Leader, Outbox, Publisher, Worker,
    http::{Clusters, Shown},
    queues::Queues,
    replica::{self, Replica},
};
use crate::{
    cluster::{Cache, Kube},
    model::{Fault, secs},
    policy::{Mode, longest_chain},
    runtime::Clock,
    telemetry::Dependency,
    webhook::Webhook,
};
use std::{sync::Arc, time::Duration};
use tokio::time::sleep;
use tracing::{info, warn};

const ASK_STS_EVERY: Duration = secs(5);

/// Returns the check of `--account-id`, which goes on for as long as STS is away.
pub async fn start<'a>(
    replica: &mut Replica,
    connector: &'a Connector,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<'a>> {
    let Connector { settings, telemetry, .. } = connector;
    let policy = connector.policy()?;
    let kube = Arc::new(connector.kube().await?);
    let policy = policy.aimed_at(kube.context.clone());
    let cache = Arc::new(Cache::new(telemetry.metrics.clone()));
    for dependency in [Dependency::Cache, Dependency::Ec2, Dependency::Queue] {
        telemetry.health.starting(dependency);
    }
    let registry = telemetry.metrics.registry(&policy)?;
    let shown = Shown { telemetry: telemetry.clone(), registry, clusters: Clusters::One(cache.clone()) };
    let listen = replica.listen(connector, shown).await?;
    info!(version = env!("CARGO_PKG_VERSION"), cluster = %policy.cluster, mode = %policy.mode, region = policy.region, %listen, "starting");

    let mut account = connector.check_account().await;
    match account {
        Err(ref error) if error.is::<Fault>() => warn!(%error, "cannot check --account-id yet"),
        Err(mismatch) => return Err(mismatch),
        Ok(_) => {}
    }
    let mut queues = Queues::open(connector).await?;
    let mut cluster = Cluster::new(policy, Clock::System, telemetry.clone(), kube.clone(), cache, connector.ec2());
    cluster.identity_check.witness = connector.witness(&kube);
    cluster.outcomes = queues.outcomes.take();
    cluster.posts = Some(queues.work.clone());
    if cluster.policy.mode != Mode::Observe {
        cluster.webhook = settings.escalation.webhook.clone().map(Webhook::new).map(Arc::new);
    }
    let cluster = Arc::new(cluster);
    spawn_workers(replica, connector, &cluster, &kube, queues)?;
    spawn_services(replica, connector, &cluster, kube);

    Ok(async move {
        while account.as_ref().is_err_and(|error| error.is::<Fault>()) {
            sleep(ASK_STS_EVERY).await;
            account = connector.check_account().await;
        }
        cluster.identity_check.note_account_id(account?);
        Ok(())
    })
}

fn spawn_workers(
    replica: &mut Replica,
    connector: &Connector,
    cluster: &Arc<Cluster>,
    kube: &Arc<Kube>,
    mut queues: Queues,
) -> anyhow::Result<()> {
    let (settings, gauged) = (&connector.settings.replica, queues.gauged());
    let election = match cluster.policy.mode {
        Mode::Own | Mode::Assist => {
            let lease = Arc::new(connector.fleet_lease(kube.clone()));
            Some(Election::new(lease, cluster.clone(), replica::name(), connector.queue_names()?))
        }
        // Holding a Lease is a write, so each replica leads itself.
        Mode::Observe => {
            let kube = kube.clone();
            queues.keep_off_shared(connector, Arc::new(move || vec![kube.clone()]))?;
            None
        }
    };
    let publisher = Publisher::new(cluster.clone(), queues.work.clone());
    let leader = Leader::new(publisher, settings.resync_interval, settings.sweep_interval, gauged);
    replica.workers.spawn("bridge", leader.run(election, replica.stop.drain.clone()));

    let longest_chain = longest_chain(&cluster.policy, settings.resync_interval, settings.sweep_interval);
    let (outbox, lanes) = (Outbox::new(queues.work), Lanes::new(settings.concurrency));
    let worker = Worker::new(cluster.clone(), outbox, lanes, longest_chain, replica.stop.clone());
    let consumer = Consumer::for_one(worker, settings.concurrency);
    for source in queues.sources {
        replica.workers.spawn("worker", consumer.clone().consume(source));
    }
    Ok(())
}

fn spawn_services(replica: &mut Replica, connector: &Connector, cluster: &Arc<Cluster>, kube: Arc<Kube>) {
    let cache = cluster.cache.clone();
    replica.services.spawn("watches", async move { kube.watch(&cache).await });

    let watched = cluster.clone();
    let lease = connector.settings.karpenter.karpenter_lease.clone();
    let takeover_after = connector.settings.replica.takeover_after;
    replica.services.spawn("karpenter", async move { watched.watch_karpenter(&lease, takeover_after).await });

    replica.services.spawn("probe", cluster.ec2.for_another_cluster().probe_while_down());
}
