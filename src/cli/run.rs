//! `run`: one replica of the fleet.

use super::{
    queues::Queues,
    session::{check_account, connect, region},
    tasks::{Tasks, interruption},
};
use crate::{
    clock::Clock,
    cloud::{self, Cloud, Sdk},
    cluster::{Cache, Kube, bridge::Publisher, lease::KubeLease},
    queue::{Memory, Queue, schedule::Outage},
    settings::Settings,
    telemetry::{Dependency, HEALTH, METRICS, http},
    termination::{Fault, Mode, secs},
    worker::{Bystander, Election, Engine, Leader, Source, Stop, Worker},
};
use anyhow::Context;
use std::{
    future::pending,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::{net::TcpListener, time::sleep};
use tracing::{info, warn};

pub const EXAMPLES: &str = "Examples:
  # Beside Karpenter, on the queue that EventBridge fills
  nodeclaim-reaper run --cluster-name prod --queue nodeclaim-reaper-prod

  # See what it would do, changing nothing
  nodeclaim-reaper run --cluster-name prod --mode observe";

const PROBE_EVERY: Duration = secs(5);

pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let mut interrupted = pin!(interruption()?);
    std::panic::set_hook(Box::new(|panic| HEALTH.task_died(panic.to_string())));
    let (stop, mut services, mut workers) = (Stop::default(), Tasks::default(), Tasks::default());
    let account_check = tokio::select! {
        started = start(settings, &stop, &mut services, &mut workers) => started?,
        () = &mut interrupted => return Ok(()),
    };
    let result = tokio::select! {
        () = interrupted => Ok(()),
        Err(mismatch) = account_check => Err(mismatch),
        never = async { tokio::join!(services.supervise(), workers.supervise(), pending()).2 } => never,
    };
    info!("stopping");
    stop.carry_out(workers.finish()).await;
    result
}

/// Returns the check of `--account-id`, which goes on for as long as STS is away.
async fn start(
    settings: Settings,
    stop: &Stop,
    services: &mut Tasks,
    workers: &mut Tasks,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
    settings.cluster()?;
    let aws = cloud::load_config().await;
    let policy = settings.policy(region(&aws)?)?;
    let (kube, cache) = (Arc::new(connect(&settings).await?), Arc::new(Cache::default()));
    let listener = TcpListener::bind(&settings.listen[..])
        .await
        .with_context(|| format!("cannot listen on {:?}", settings.listen))?;
    info!(version = env!("CARGO_PKG_VERSION"), cluster = %policy.cluster, mode = %policy.mode, region = policy.region, listen = %listener.local_addr()?, "starting");
    [Dependency::Cache, Dependency::Ec2, Dependency::Queue]
        .into_iter()
        .for_each(|dependency| HEALTH.starting(dependency));
    services
        .spawn("http", axum::serve(listener, http::routes(METRICS.registry(&policy)?, cache.clone())).into_future());

    let account = settings.account_id.clone();
    let confirmed = match check_account(&aws, account.as_deref()).await {
        Err(error) if error.is::<Fault>() => {
            warn!(%error, "cannot check --account-id yet");
            false
        }
        checked => checked?,
    };
    let queues = Queues { settings: &settings, aws: &aws };
    let (mut work, mut sources, outcomes) = open_queues(&queues).await?;
    let mut engine = Engine::new(
        policy,
        Clock::System,
        kube.clone(),
        cache,
        Cloud::new(Arc::new(Sdk::new(&aws)), settings.ec2_share),
    );
    (engine.outcomes, engine.account_confirmed) = (outcomes, confirmed.into());
    let engine = Arc::new(engine);

    let dead_letters = sources.iter().find_map(|source| Some(("dead_letter", source.dead_letters.clone()?)));
    let gauged = [("work", work.clone())].into_iter().chain(dead_letters).collect();
    // Holding a Lease is a write, so in `observe` every replica is its own bridge.
    let election = if settings.mode == Mode::Observe {
        keep_off_shared_queues(&mut work, &mut sources, &queues, &kube)?;
        None
    } else {
        let lease = KubeLease::new(kube.clone(), settings.lease_namespace.as_deref(), &settings.lease_name);
        Some(Election::new(Arc::new(lease), engine.clone(), replica_name(), queues.names()?))
    };
    let publisher = Publisher::new(engine.clone(), work.clone());
    let leader = Leader::new(publisher, settings.resync_interval, settings.sweep_interval, gauged);
    workers.spawn("bridge", leader.run(election, stop.drain.clone()));
    let longest_chain = settings.resync_interval.max(settings.sweep_interval).max(engine.policy.orphan_min_age);
    let worker = Worker::new(engine.clone(), work, settings.concurrency, longest_chain, stop.clone());
    for source in sources {
        workers.spawn("worker", worker.clone().consume(source));
    }
    let shared = engine.clone();
    services.spawn("watches", async move { kube.watch(&shared.cache).await });
    let shared = engine.clone();
    services.spawn("karpenter", async move {
        shared.watch_karpenter(&settings.karpenter_lease, settings.takeover_after).await
    });
    services.spawn("probe", probe_ec2(engine.clone()));

    Ok(async move {
        while account.is_some() && !engine.account_confirmed.load(Relaxed) {
            sleep(PROBE_EVERY).await;
            match check_account(&aws, account.as_deref()).await {
                Err(error) if error.is::<Fault>() => {}
                checked => engine.account_confirmed.store(checked?, Relaxed),
            }
        }
        Ok(())
    })
}

fn replica_name() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "replica".into());
    format!("{host}_{}_{:08x}", std::process::id(), fastrand::u32(..))
}

type Shared = Arc<dyn Queue>;

/// `observe` keeps its own messages in memory, and reads the other queues only while no acting fleet does.
fn keep_off_shared_queues(
    work: &mut Shared,
    sources: &mut Vec<Source>,
    queues: &Queues,
    kube: &Arc<Kube>,
) -> anyhow::Result<()> {
    let (names, lease_name) = (queues.names()?, &queues.settings.lease_name);
    let work_is_shared = queues.settings.queue.is_some();
    for source in sources.iter_mut().filter(|source| work_is_shared || !Arc::ptr_eq(&source.queue, work)) {
        source.queue = Arc::new(Bystander::new(source.queue.clone(), kube.clone(), lease_name.clone(), names.clone()));
    }
    if work_is_shared {
        *work = Arc::new(Memory::default());
        let dead_letters = sources.iter().find_map(|source| source.dead_letters.clone());
        sources.push(Source { queue: work.clone(), dead_letters, dependency: None });
    }
    Ok(())
}

/// Waits out an outage. A queue that does not exist or refuses us is a configuration error.
async fn open_queues(queues: &Queues<'_>) -> anyhow::Result<(Shared, Vec<Source>, Option<Shared>)> {
    let attempt = || async {
        let (work, events) = (queues.work().await?, queues.events().await?);
        let dead_letters = queues.dead_letters(&[&work, &events]).await?.map(|opened| opened.queue);
        let work: Shared = work.map_or_else(|| Arc::new(Memory::default()) as Shared, |opened| opened.queue);
        let events = events.map(|opened| (opened.queue, Dependency::Events));
        let sources = [(work.clone(), Dependency::Queue)].into_iter().chain(events);
        let sources = sources.map(|(queue, dependency)| Source {
            queue,
            dead_letters: dead_letters.clone(),
            dependency: Some(dependency),
        });
        anyhow::Ok((work.clone(), sources.collect(), queues.outcomes().await?.map(|opened| opened.queue)))
    };
    let mut outage = Outage::default();
    loop {
        let fault = match attempt().await {
            Ok(opened) => return Ok(opened),
            Err(error) => error.downcast::<Fault>()?,
        };
        HEALTH.report(Dependency::Queue, Some(&fault));
        outage.pause(&fault).await;
    }
}

async fn probe_ec2(engine: Arc<Engine>) {
    loop {
        if !HEALTH.is_up(Dependency::Ec2) {
            let _ = engine.cloud.probe().await;
        }
        sleep(PROBE_EVERY).await;
    }
}
