//! A replica of the production code, its line to the world, and its crashes.

use super::{
    queue::Outcomes,
    world::{Delta, Shared, World, chance, up_to},
};
use crate::{
    cloud::Cloud,
    cluster::{
        Cache,
        bridge::{Bridge, Publisher},
    },
    telemetry::Dependency,
    termination::{Class, Code, Fault, Mode, mins, secs},
    worker::{Engine, Source, Stop, Worker, sweep::sweep_regularly},
};
use std::{future::pending, sync::Arc, time::Duration};
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
    time::sleep,
};
use tokio_util::sync::CancellationToken;

pub const RESYNC: Duration = mins(5);

/// One life of one replica. It implements each trait through which the production code reaches outside.
#[derive(Clone)]
pub struct Line {
    pub world: Shared,
    pub crashed: CancellationToken,
}

impl Line {
    async fn travel(&self) {
        let slow = chance(self.world.lock().faults.slow);
        sleep(if slow { up_to(8) } else { Duration::from_millis(fastrand::u64(1..20)) }).await;
        if self.crashed.is_cancelled() {
            pending::<()>().await;
        }
    }

    /// A call that the server itself never refuses.
    pub async fn carry_out(&self, effect: impl FnOnce(&mut World)) -> Result<(), Fault> {
        self.call(|world| {
            effect(world);
            Ok(())
        })
        .await
    }

    /// A call that may be slow or refused, may lose its reply, and may be the last thing that the replica does.
    pub async fn call<T>(&self, effect: impl FnOnce(&mut World) -> Result<T, Fault>) -> Result<T, Fault> {
        self.travel().await;
        let faults = self.world.lock().faults;
        if chance(faults.refused) {
            let throttle = Fault {
                retry_after: chance(0.3).then_some(secs(3)),
                ..Fault::new(Class::Retryable, Code::Throttled, "throttled")
            };
            return Err(if chance(0.5) { throttle } else { Fault::unavailable("refused") });
        }
        let result = effect(&mut self.world.lock());
        if chance(faults.crash) {
            self.world.lock().note(format_args!("a replica crashes"));
            self.crashed.cancel();
        }
        self.travel().await;
        if chance(faults.reply_lost) { Err(Fault::unavailable("no reply")) } else { result }
    }
}

/// Runs a replica for good, restarting it after each crash. `lease` admits one leader, or two that overlap.
pub async fn run(world: Shared, lease: Arc<Semaphore>) {
    loop {
        let line = Line { world: world.clone(), crashed: CancellationToken::new() };
        let mut tasks = start(&line, lease.clone());
        tokio::select! {
            biased;
            () = line.crashed.cancelled() => {}
            ended = tasks.join_next() => world.lock().require(false, format_args!("a task ended: {ended:?}")),
        }
        drop(tasks);
        sleep(up_to(20)).await;
    }
}

pub fn engine(line: &Line) -> Engine {
    let (shared, world) = (Arc::new(line.clone()), line.world.lock());
    let mut engine =
        Engine::new(world.policy.clone(), world.clock, shared.clone(), Arc::default(), Cloud::new(shared, 0.2));
    engine.outcomes = Some(Arc::new(Outcomes(line.clone())));
    engine
}

fn start(line: &Line, lease: Arc<Semaphore>) -> JoinSet<()> {
    let (engine, shared, mut tasks) = (Arc::new(engine(line)), Arc::new(line.clone()), JoinSet::new());
    let (world, cache) = (&mut *line.world.lock(), engine.cache.clone());
    let publisher = Publisher { engine: engine.clone(), queue: shared.clone() };
    let mut bridge = Bridge::new(publisher.clone(), RESYNC);

    cache.load(world.claims.values().cloned().collect());
    cache.load(world.nodes.values().cloned().collect());
    cache.load(world.attachments.values().cloned().collect());
    let (watcher, deltas) = mpsc::unbounded_channel();
    world.watchers.push(watcher);
    tasks.spawn(watch(line.world.clone(), cache, deltas));

    let source = Source { queue: shared.clone(), dead_letters: None, dependency: Dependency::Queue };
    tasks.spawn(
        Worker::new(engine.clone(), shared, *fastrand::choice(&[2, 16]).unwrap(), Stop::default()).consume(source),
    );
    if world.policy.mode == Mode::Assist {
        tasks.spawn(async move { engine.watch_karpenter("karpenter", secs(60)).await });
    }
    let failover = if world.idyll { Duration::ZERO } else { up_to(15) };
    tasks.spawn(async move {
        let _lease = tokio::select! {
            biased;
            lease = async { (lease.acquire().await, sleep(failover).await) } => lease,
            () = bridge.stand_by() => return,
        };
        futures::future::join(bridge.lead(true), sweep_regularly(&publisher, RESYNC)).await;
    });
    tasks
}

/// In order, as a watch is, and sometimes far behind.
async fn watch(world: Shared, cache: Arc<Cache>, mut deltas: mpsc::UnboundedReceiver<Delta>) {
    while let Some(delta) = deltas.recv().await {
        if chance(world.lock().faults.stale_cache) {
            sleep(up_to(20)).await;
        }
        match delta {
            Delta::Claim(claim, true) => cache.apply(claim),
            Delta::Claim(claim, false) => cache.remove(Arc::new(claim)),
            Delta::Node(node, true) => cache.apply(node),
            Delta::Node(node, false) => cache.remove(Arc::new(node)),
            Delta::Attachment(attachment, true) => cache.apply(attachment),
            Delta::Attachment(attachment, false) => cache.remove(Arc::new(attachment)),
        }
    }
}
