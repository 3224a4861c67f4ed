//! Runs every pass on one cluster: for a message, for a watch or a timer, and for a command.
//!
//! `policy/schedule/next` says when a claim is next looked at, and this keeps to it.

mod awaited;
mod holds;
mod turns;

pub use turns::{Origin, Refusal};

use super::{
    cluster::Cluster,
    outbox::Outbox,
    pass::{Pass, log},
    stop::Stop,
};
use crate::{
    model::{Task, Uid},
    policy::{Facts, Next, Order},
};
use awaited::MOST_WATCHED_NODES;
use parking_lot::Mutex;
use std::{collections::BTreeMap, future::pending, sync::Arc, time::Duration};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, debug};
use turns::Turns;

/// No pass is begun this close to a message. That may go to another replica, and both would make each call.
const LEFT_TO_THE_MESSAGE: Duration = Duration::from_millis(250);

pub struct Scheduler {
    pub cluster: Arc<Cluster>,
    /// A command has none.
    outbox: Option<Arc<Outbox>>,
    order: Option<Order>,
    stop: Stop,
    turns: Turns,
    /// Ends the wait for each claim that is kept in mind.
    in_mind: Mutex<BTreeMap<Uid, CancellationToken>>,
    watched_nodes: Semaphore,
}

impl Scheduler {
    pub fn of_fleet(cluster: Arc<Cluster>, outbox: Arc<Outbox>, stop: Stop) -> Self {
        Self { outbox: Some(outbox), stop, ..Self::new(cluster) }
    }

    pub fn of_command(cluster: Arc<Cluster>, order: Order) -> Self {
        Self { order: Some(order), ..Self::new(cluster) }
    }

    fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            turns: Turns::new(cluster.policy.concurrency),
            cluster,
            outbox: None,
            order: None,
            stop: Stop::default(),
            in_mind: Mutex::default(),
            watched_nodes: Semaphore::new(MOST_WATCHED_NODES),
        }
    }

    /// Runs a pass when its turn comes.
    pub(super) async fn run(&self, task: Task, origin: Origin) -> Result<Pass, Refusal> {
        self.run_unless(&self.stop.drain, task, origin).await
    }

    /// `called_off` ends the wait for a turn, but not a pass that has begun.
    async fn run_unless(&self, called_off: &CancellationToken, task: Task, origin: Origin) -> Result<Pass, Refusal> {
        let (mut turn, span) = {
            let facts = self.cluster.locate(task.clone());
            (self.turns.join(key(&facts), &task, origin)?, log::span(&facts, &self.cluster.policy))
        };
        called_off.run_until_cancelled(turn.until_it_comes()).await.ok_or(Refusal::Stopping)?;
        let _counted = self.cluster.telemetry.metrics.count_pass();
        // The cache has moved on during the wait.
        let facts = Facts { order: self.order.clone(), ..self.cluster.locate(task) };
        Ok(turn.run(Box::pin(self.cluster.pass(facts)).instrument(span)).await)
    }

    /// For a command. `None` once it is stopping.
    pub async fn run_now(&self, task: Task) -> Option<Pass> {
        self.run(task, Origin::WakeUp).await.ok()
    }

    /// The task, once its time has come or what it awaits has.
    pub async fn until_due(&self, Next { task, at, awaited, .. }: Next) -> Task {
        let time = async {
            match at {
                Some(at) => sleep_until(self.cluster.clock.instant_of(at)).await,
                None => pending().await,
            }
        };
        // What has been waited for is as urgent as a new deletion.
        let repeat = task.repeat && awaited.is_none();
        tokio::select! {
            biased;
            () = time => {}
            () = self.until_it_comes(awaited) => {}
        }
        Task { repeat, ..task }
    }

    /// Runs the claim's passes as they fall due, until its message is. A later call for the same claim takes over.
    pub(super) fn keep_in_mind(self: &Arc<Self>, claim: Uid, next: Next) {
        let (scheduler, replaced) = (self.clone(), self.stop.drain.child_token());
        if let Some(earlier) = self.in_mind.lock().insert(claim.clone(), replaced.clone()) {
            earlier.cancel();
        }
        self.stop.tasks.spawn(async move {
            scheduler.stop.abandon.run_until_cancelled(scheduler.carry_on(next, &replaced)).await;
            let mut in_mind = scheduler.in_mind.lock();
            if !replaced.is_cancelled() {
                in_mind.remove(&claim);
            }
        });
    }

    async fn carry_on(&self, mut next: Next, replaced: &CancellationToken) -> Option<()> {
        let (cluster, mut due) = (&self.cluster, next.message_due);
        loop {
            let last_start = cluster.clock.instant_of(due).checked_sub(LEFT_TO_THE_MESSAGE);
            let last_start = last_start.filter(|last_start| Instant::now() < *last_start)?;
            let task = replaced.run_until_cancelled(timeout_at(last_start, self.until_due(next))).await?.ok()?;
            cluster.telemetry.metrics.wake_ups.inc();
            next = self.run_unless(replaced, task, Origin::WakeUp).await.ok()?.next.filter(|next| next.at.is_some())?;
            if let (Some(outbox), Some(delay), true) = (&self.outbox, next.delay, next.needs_a_message_before(due)) {
                match outbox.send(cluster, &next.task, delay).await {
                    Ok(()) => due = next.message_due,
                    Err(fault) => debug!(%fault, "cannot send a message, so the claim has only the later one"),
                }
            }
        }
    }
}

/// Messages name a claim, a Node or an instance, and all three are one subject.
fn key(facts: &Facts) -> String {
    match (facts.instance_id(), facts.claim()) {
        (Some(id), _) => id.to_string(),
        (None, claim) => claim.map(|claim| claim.meta.uid.to_string()).unwrap_or_default(),
    }
}
