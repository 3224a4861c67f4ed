//! A replica of the production code, with its watch, its crashes and its stops.

use super::{
    STORM,
    line::{Line, Plight, Service},
    queue::Outcomes,
    world::{Delta, Shared, chance, up_to},
};
use nodeclaim_reaper::{
    aws::{Ec2, OsShutdown},
    cluster::{Cache, lease::QueueNames},
    fleet::{Cluster, Election, Leader, Publisher, Source, Worker},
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

/// Runs a replica for good, restarting it after each crash or stop.
pub async fn run(world: Shared, mut plight: Plight) {
    loop {
        let stops_after = plight.stops_after.take();
        let line = Line::new(world.clone(), plight.clone());
        let (mut workers, services) = start(&line);
        let sigterm = async { if let Some(span) = stops_after { sleep(span).await } else { pending().await } };
        tokio::select! {
            biased;
            () = line.crashed.cancelled() => {}
            () = sigterm => stop(&line, &mut workers).await,
            ended = workers.join_next() => world.lock().require(false, format_args!("a task ended: {ended:?}")),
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

pub fn cluster(line: &Line) -> Cluster {
    let (shared, world) = (Arc::new(line.clone()), line.world.lock());
    let telemetry = Telemetry { metrics: METRICS.with(Arc::clone), health: Arc::default() };
    let cache = Arc::new(Cache::new(telemetry.metrics.clone()));
    let ec2 = Ec2::new(shared.clone(), world.share, OsShutdown::Graceful, telemetry.clone());
    let mut cluster = Cluster::new(world.policy.clone(), world.clock, telemetry, shared, cache, ec2);
    cluster.outcomes = Some(Arc::new(Outcomes(line.clone())));
    cluster
}

/// Returns the tasks that a stop waits for, and the others.
fn start(line: &Line) -> (JoinSet<()>, JoinSet<()>) {
    let (cluster, shared) = (Arc::new(cluster(line)), Arc::new(line.clone()));
    let (world, mut workers, mut services) = (&mut *line.world.lock(), JoinSet::new(), JoinSet::new());

    let queues = QueueNames { queue: Some("work".into()), events: None };
    let election = (world.policy.mode != Mode::Observe)
        .then(|| Election::new(shared.clone(), cluster.clone(), format!("replica-{}", world.next_serial()), queues));
    let leader = Leader::new(Publisher::new(cluster.clone(), shared.clone()), RESYNC, RESYNC, vec![]);
    workers.spawn(leader.run(election, line.stop.drain.clone()));
    let concurrency = if world.punctual { 256 } else { *fastrand::choice(&[2, 16]).unwrap() };
    let source = Source { queue: shared.clone(), dead_letters: None, dependency: None };
    workers.spawn(Worker::new(cluster.clone(), shared, concurrency, RESYNC, line.stop.clone()).consume(source));

    services.spawn(watch(line.clone(), cluster.cache.clone()));
    // Where there is no Karpenter, later reads of its Lease would tell nothing new.
    let watch_for = if world.has_karpenter { Duration::MAX } else { STORM + secs(10) };
    services.spawn(async move { _ = timeout(watch_for, cluster.watch_karpenter("karpenter", secs(60))).await });
    (workers, services)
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
                cache.claims.freshness.until_wanted().await;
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
