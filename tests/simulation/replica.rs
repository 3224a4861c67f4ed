//! A replica of the production code, with its crashes and its stops.

use super::{
    line::{Line, Plight},
    queue::Outcomes,
    world::{Shared, up_to},
};
use nodeclaim_reaper::{
    aws::{Buckets, Ec2, Ec2Api, OsShutdown, Share},
    cluster::{Cache, lease::QueueNames},
    fleet::{self, Cluster, Member, Outbox, Source, serve},
    model::mins,
    queue::Queue,
    telemetry::{Metrics, Telemetry},
};
use std::{future::pending, sync::Arc, time::Duration};
use tokio::{task::JoinSet, time::sleep};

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
        let (stops_after, killed_after) = (plight.stops_after.take(), plight.killed_after.take());
        let Started { line, mut workers, mut services } = start(plight.clone());
        let sigkill = async { if let Some(span) = killed_after { sleep(span).await } else { pending().await } };
        let sigterm = async { if let Some(span) = stops_after { sleep(span).await } else { pending().await } };
        tokio::select! {
            biased;
            () = line.crashed.cancelled() => {}
            () = sigkill => {}
            () = sigterm => stop(&line, &mut workers).await,
            ended = services.join_next() => line.world.lock().require(false, format_args!("a task ended: {ended:?}")),
            ended = workers.join_next() => line.world.lock().require(false, format_args!("a task ended: {ended:?}")),
        }
        line.crashed.cancel();
        line.stop.abandon.cancel();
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
    cluster.lease = Some(Arc::new(line.clone()));
    cluster
}

pub fn source(queue: Arc<dyn Queue>) -> Source {
    Source { queue, dead_letters: None, dependency: None }
}

fn start(line: Line) -> Started {
    let (account, queue) = (line.world.lock().account, Arc::new(line.clone()));
    serve_all(line.clone(), vec![(account, cluster(&line))], queue.clone(), vec![source(queue)])
}

/// Each cluster comes with its account.
pub fn serve_all(line: Line, clusters: Vec<(&str, Cluster)>, work: Arc<dyn Queue>, sources: Vec<Source>) -> Started {
    let member = |(account, cluster): &(&str, Cluster)| {
        let member = Member::new(&cluster.policy, cluster.telemetry.clone());
        member.account.get_or_init(|| account.to_string());
        Arc::new(member)
    };
    let (serial, clock, concurrency) = {
        let mut world = line.world.lock();
        let concurrency = if world.punctual { world.policy.concurrency } else { *fastrand::choice(&[2, 16]).unwrap() };
        (world.next_serial(), world.clock, concurrency)
    };
    let outbox = Outbox::new(work);
    let shared = Arc::new(fleet::Shared {
        members: clusters.iter().map(member).collect(),
        name: format!("replica-{serial}"),
        queue_names: QueueNames { queue: Some("work".into()), events: None },
        private_outbox: outbox.clone(),
        outbox,
        gauged: vec![],
        spread: Arc::default(),
        stop: line.stop.clone(),
    });
    let (mut workers, mut services) = (JoinSet::new(), JoinSet::new());
    let consumer = shared.consumer(telemetry(), clock, concurrency);
    for source in sources {
        workers.spawn(consumer.clone().consume(source));
    }
    for (_, mut cluster) in clusters {
        let shared = shared.clone();
        cluster.policy.concurrency = concurrency;
        services.spawn(async move { serve(cluster, &shared).await });
    }
    Started { line, workers, services }
}
