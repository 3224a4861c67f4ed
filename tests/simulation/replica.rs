//! A replica of the production code, with its watch, its crashes and its stops.

use super::{
    STORM,
    line::{Line, Plight, Service},
    queue::Outcomes,
    watches,
    world::{Delta, Shared, chance, up_to},
};
use nodeclaim_reaper::{
    aws::{Buckets, Ec2, Ec2Api, OsShutdown, Share},
    cluster::{Cache, lease::QueueNames},
    fleet::{Cluster, Consumer, Election, Lanes, Leader, Outbox, Publisher, Source, Worker},
    model::{mins, secs},
    policy::Mode,
    telemetry::{Metrics, Telemetry},
};
use std::{future::pending, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

pub const RESYNC: Duration = mins(5);

thread_local! {
    /// Nothing reads them, and a set for each replica would slow every seed.
    static METRICS: Arc<Metrics> = Arc::default();
}

/// One life of a replica.
pub struct Started {
    pub line: Line,
    /// A stop waits for these.
    pub workers: JoinSet<()>,
    pub services: JoinSet<()>,
}

/// A replica that serves that one cluster.
pub fn spawn(world: &Shared, plight: Plight) {
    let world = world.clone();
    tokio::spawn(run(plight, move |plight| start(Line::new(world.clone(), plight))));
}

/// Runs a replica for good, restarting it after each crash or stop.
pub async fn run(mut plight: Plight, start: impl Fn(Plight) -> Started) {
    loop {
        let stops_after = plight.stops_after.take();
        let Started { line, mut workers, services } = start(plight.clone());
        let sigterm = async { if let Some(span) = stops_after { sleep(span).await } else { pending().await } };
        tokio::select! {
            biased;
            () = line.crashed.cancelled() => {}
            () = sigterm => stop(&line, &mut workers).await,
            ended = workers.join_next() => line.world.lock().require(false, format_args!("a task ended: {ended:?}")),
        }
        line.crashed.cancel();
        drop((workers, services));
        sleep(up_to(20)).await;
    }
}

async fn stop(line: &Line, workers: &mut JoinSet<()>) {
    line.world.lock().note(format_args!("a replica stops"));
    let note_abandoning = async {
        line.stop.abandon.cancelled().await;
        line.life.lock().abandoned_at = Some(line.world.lock().now());
        pending().await
    };
    tokio::select! {
        biased;
        () = line.stop.carry_out(async { while workers.join_next().await.is_some() {} }) => {}
        never = note_abandoning => never,
    }
}

pub fn telemetry() -> Telemetry {
    Telemetry { metrics: METRICS.with(Arc::clone), health: Arc::default() }
}

pub fn ec2(api: Arc<dyn Ec2Api>, world: &Shared, telemetry: Telemetry) -> Ec2 {
    let share = world.lock().share.map_or(Share::Unset, Share::AtMost);
    Ec2::new(api, Buckets::new(share), OsShutdown::Graceful, telemetry)
}

pub fn cluster(line: &Line) -> Cluster {
    let telemetry = telemetry();
    cluster_with(line, ec2(Arc::new(line.clone()), &line.world, telemetry.clone()), telemetry)
}

pub fn cluster_with(line: &Line, ec2: Ec2, telemetry: Telemetry) -> Cluster {
    let (cache, world) = (Arc::new(Cache::new(telemetry.metrics.clone())), line.world.lock());
    let mut cluster = Cluster::new(world.policy.clone(), world.clock, telemetry, Arc::new(line.clone()), cache, ec2);
    cluster.outcomes = Some(Arc::new(Outcomes(line.clone())));
    if world.any_block_is_a_crowd {
        cluster.crowd.most_polled = 0;
    }
    cluster
}

pub fn name(line: &Line) -> String {
    format!("replica-{}", line.world.lock().next_serial())
}

pub fn concurrency(line: &Line) -> usize {
    if line.world.lock().punctual { 256 } else { *fastrand::choice(&[2, 16]).unwrap() }
}

pub fn election(line: &Line, cluster: &Arc<Cluster>, name: String) -> Option<Election> {
    let queues = QueueNames { queue: Some("work".into()), events: None };
    (cluster.policy.mode != Mode::Observe).then(|| Election::new(Arc::new(line.clone()), cluster.clone(), name, queues))
}

pub fn source(line: &Line) -> Source {
    Source { queue: Arc::new(line.clone()), dead_letters: None, dependency: None }
}

fn start(line: Line) -> Started {
    let (cluster, shared) = (Arc::new(cluster(&line)), Arc::new(line.clone()));
    let (mut workers, mut services) = (JoinSet::new(), JoinSet::new());
    let leader = Leader::new(Publisher::new(cluster.clone(), shared.clone()), RESYNC, RESYNC, vec![]);
    workers.spawn(leader.run(election(&line, &cluster, name(&line)), line.stop.drain.clone()));
    let concurrency = concurrency(&line);
    let worker = Worker::new(cluster.clone(), Outbox::new(shared), Lanes::new(concurrency), RESYNC, line.stop.clone());
    workers.spawn(Consumer::for_one(worker, concurrency).consume(source(&line)));
    spawn_watches(&mut services, &line, cluster);
    Started { line, workers, services }
}

pub fn spawn_watches(services: &mut JoinSet<()>, line: &Line, cluster: Arc<Cluster>) {
    services.spawn(watch(line.clone(), cluster.cache.clone()));
    services.spawn(watches::budgets(line.clone(), cluster.cache.clone()));
    // Where there is no Karpenter, later reads of its Lease would tell nothing new.
    let watch_for = if line.world.lock().has_karpenter { Duration::MAX } else { STORM + secs(10) };
    services.spawn(async move { _ = timeout(watch_for, cluster.watch_karpenter("karpenter", secs(60))).await });
}

/// Lists, then follows the changes until the watch breaks.
async fn watch(line: Line, cache: Arc<Cache>) {
    loop {
        while line.has_lost(Service::Watch) {
            sleep(secs(5)).await;
        }
        let (watcher, deltas) = mpsc::unbounded_channel();
        {
            let world = &mut *line.world.lock();
            cache.load(world.claims.values().cloned().collect());
            cache.load(world.nodes.values().cloned().collect());
            cache.load(world.attachments.values().cloned().collect());
            world.watchers.push(watcher.clone());
        }
        let prove = async {
            loop {
                cache.claims.freshness.demand.until_wanted().await;
                let _ = watcher.send(Delta::CaughtUp(Instant::now()));
                sleep(secs(1)).await;
            }
        };
        tokio::select! {
            biased;
            () = follow(&line, &cache, deltas) => {}
            never = prove => never,
        }
        // A watch that has died in silence takes this long to be noticed.
        sleep(up_to(15)).await;
        cache.claims.set_current(false);
        sleep(up_to(5)).await;
        line.thaw().await;
    }
}

/// In order, as a watch is, and sometimes far behind.
async fn follow(line: &Line, cache: &Cache, mut deltas: mpsc::UnboundedReceiver<Delta>) {
    while let Some(delta) = deltas.recv().await {
        let faults = line.world.lock().faults;
        let is_change = !matches!(delta, Delta::CaughtUp(_));
        if line.has_lost(Service::Watch) || is_change && chance(faults.relist) {
            return line.world.lock().note(format_args!("a watch breaks"));
        }
        if is_change && chance(faults.stale_cache) {
            sleep(up_to(20)).await;
        }
        line.thaw().await;
        match delta {
            Delta::Claim(claim, true) => cache.apply(claim),
            Delta::Claim(claim, false) => cache.remove(Arc::new(claim)),
            Delta::Node(node, true) => cache.apply(node),
            Delta::Node(node, false) => cache.remove(Arc::new(node)),
            Delta::Attachment(attachment, true) => cache.apply(attachment),
            Delta::Attachment(attachment, false) => cache.remove(Arc::new(attachment)),
            Delta::CaughtUp(at) => {
                [&cache.claims.freshness, &cache.nodes.freshness].iter().for_each(|watch| watch.advance(at))
            }
        }
    }
}
