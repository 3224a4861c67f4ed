//! `run`: one replica of the fleet.

use super::{
    queues::Queues,
    session::{check_account, connect, region},
    tasks::{Tasks, interruption},
};
use crate::{
    clock::Clock,
    cloud::{self, Cloud, Sdk},
    cluster::{
        Cache,
        bridge::{Bridge, Publisher},
        election::Election,
    },
    queue::{Memory, Queue, schedule::Outage},
    settings::Settings,
    telemetry::{Dependency, HEALTH, METRICS, http},
    termination::{Fault, Mode, secs},
    worker::{Engine, Source, Stop, Worker, sweep::sweep_regularly},
};
use anyhow::Context;
use std::{
    future::pending,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

pub const EXAMPLES: &str = "Examples:
  # Beside Karpenter, on the queue that EventBridge fills
  nodeclaim-reaper run --cluster-name prod --queue nodeclaim-reaper-prod

  # See what it would do, changing nothing
  nodeclaim-reaper run --cluster-name prod --mode observe";

/// Together, well inside the 20 s that a shutdown may take.
const FINISH_WITHIN: Duration = secs(12);
const RETURN_WITHIN: Duration = secs(4);
const PROBE_EVERY: Duration = secs(5);
const DEPTH_EVERY: Duration = secs(30);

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
    stop.drain.cancel();
    if timeout(FINISH_WITHIN, workers.finish()).await.is_err() {
        stop.abandon.cancel();
        let _ = timeout(RETURN_WITHIN, workers.finish()).await;
    }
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
    let listener =
        TcpListener::bind(settings.listen).await.with_context(|| format!("cannot listen on {}", settings.listen))?;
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
    let (work, sources, outcomes) = open_queues(&Queues { settings: &settings, aws: &aws }).await?;
    let mut engine = Engine::new(
        policy,
        Clock::System,
        kube.clone(),
        cache,
        Cloud::new(Arc::new(Sdk::new(&aws)), settings.ec2_share),
    );
    (engine.outcomes, engine.account_confirmed) = (outcomes, confirmed.into());
    let engine = Arc::new(engine);

    let publisher = Publisher { engine: engine.clone(), queue: work.clone() };
    let leader = Leader {
        bridge: Bridge::new(publisher.clone(), settings.resync_interval),
        publisher,
        sweep_interval: settings.sweep_interval,
        dead_letters: sources.iter().find_map(|source| source.dead_letters.clone()),
    };
    // Holding a Lease is a write, so in `observe` every replica is its own bridge.
    let election = (settings.mode != Mode::Observe)
        .then(|| Election::new(kube.clone(), settings.lease_namespace.as_deref(), &settings.lease_name));
    workers.spawn("bridge", leader.run(election, stop.drain.clone()));
    let worker = Worker::new(engine.clone(), work, settings.concurrency, stop.clone());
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

type Shared = Arc<dyn Queue>;

/// Waits out an outage. A queue that does not exist or refuses us is a configuration error.
async fn open_queues(queues: &Queues<'_>) -> anyhow::Result<(Shared, Vec<Source>, Option<Shared>)> {
    let attempt = || async {
        let (work, events) = (queues.work().await?, queues.events().await?);
        let dead_letters = queues.dead_letters(&[&work, &events]).await?.map(|opened| opened.queue);
        let work: Shared = work.map_or_else(|| Arc::new(Memory::default()) as Shared, |opened| opened.queue);
        let events = events.map(|opened| (opened.queue, Dependency::Events));
        let sources = [(work.clone(), Dependency::Queue)].into_iter().chain(events);
        let sources =
            sources.map(|(queue, dependency)| Source { queue, dead_letters: dead_letters.clone(), dependency });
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

/// What one replica does for the whole fleet.
struct Leader {
    bridge: Bridge,
    publisher: Publisher,
    sweep_interval: Duration,
    dead_letters: Option<Shared>,
}

impl Leader {
    async fn run(mut self, mut election: Option<Election>, stop: CancellationToken) {
        stop.run_until_cancelled(self.campaign(election.as_mut())).await;
        if let Some(election) = election
            && let Ok(Err(fault)) = timeout(RETURN_WITHIN, election.resign()).await
        {
            warn!(%fault, "cannot hand the Lease over; it will expire");
        }
    }

    async fn campaign(&mut self, election: Option<&mut Election>) {
        let cache = self.publisher.engine.cache.clone();
        let Some(election) = election else {
            cache.until_current().await;
            return self.lead(false).await;
        };
        loop {
            let after_crash = tokio::select! {
                after_crash = async { cache.until_current().await; election.win().await } => after_crash,
                () = self.bridge.stand_by() => return,
            };
            tokio::select! {
                () = self.lead(after_crash) => return,
                () = election.hold() => warn!("no longer leading the bridge"),
            }
            // The next leader exports these, and a sum over replicas must not count them twice.
            [&METRICS.leader, &METRICS.orphans, &METRICS.oldest_orphan].iter().for_each(|gauge| gauge.set(0));
            ["work", "dead_letter"].iter().for_each(|queue| METRICS.depth.with_label_values(&[queue]).set(0));
        }
    }

    async fn lead(&mut self, after_crash: bool) {
        info!("leading the bridge");
        METRICS.leader.set(1);
        let export_depths = async {
            loop {
                for (name, queue) in
                    [("work", Some(&self.publisher.queue)), ("dead_letter", self.dead_letters.as_ref())]
                {
                    if let Some(queue) = queue
                        && let Ok(depth) = queue.depth().await
                    {
                        METRICS.depth.with_label_values(&[name]).set(depth as i64);
                    }
                }
                sleep(DEPTH_EVERY).await;
            }
        };
        tokio::select! {
            () = self.bridge.lead(after_crash) => {}
            () = sweep_regularly(&self.publisher, self.sweep_interval) => {}
            never = export_depths => never,
        }
    }
}
