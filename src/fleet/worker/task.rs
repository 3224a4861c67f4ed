//! One task: its pass, and the next message of its chain.

use crate::{
    fleet::{
        cluster::Cluster,
        outbox::Outbox,
        pass::{Pass, log},
        scheduler::{Origin, Refusal, Scheduler},
    },
    model::{Fate, Fault, Task, TimeExt},
    policy::{Outcome, Pace, is_irreplaceable, is_replaced},
    telemetry::Dropped,
};
use std::{sync::Arc, time::Duration};
use tracing::warn;

/// Handles the messages of one cluster.
pub struct Worker {
    pub cluster: Arc<Cluster>,
    pub(super) outbox: Arc<Outbox>,
    scheduler: Arc<Scheduler>,
    /// Each task that it is working on holds a clone.
    tasks: Arc<()>,
}

impl Worker {
    pub fn new(scheduler: Arc<Scheduler>, outbox: Arc<Outbox>) -> Self {
        Self { cluster: scheduler.cluster.clone(), outbox, scheduler, tasks: Arc::default() }
    }

    pub(super) fn tasks_held(&self) -> usize {
        Arc::strong_count(&self.tasks) - 1
    }

    pub(super) async fn run(&self, task: Task, origin: Origin) -> Result<Fate, Fault> {
        let _held = self.tasks.clone();
        let Pass { facts, outcome, next, .. } = match self.scheduler.run(task.clone(), origin).await {
            Ok(pass) => pass,
            Err(Refusal::Merged) => return Ok(Fate::Merged),
            Err(Refusal::Full) => return self.defer(&task).await,
            Err(Refusal::Stopping) => return Ok(Fate::Returned),
        };
        let (fate, reason) = match &outcome {
            Outcome::Done => return Ok(Fate::Done),
            Outcome::Ignored(_) => return Ok(Fate::Ignored),
            Outcome::Paused(pause) => match &pause.block {
                Some(block) => (Fate::Blocked, block.reason.into()),
                None => (Fate::Retry, <&str>::from(pause.wait)),
            },
        };
        let Some(next) = next else { return Ok(fate) };
        if let Some(claim) = facts.claim().filter(|_| next.awaited.is_some()) {
            self.scheduler.keep_in_mind(claim.meta.uid.clone(), next.clone());
        }
        if let Some(delay) = next.delay {
            drop((facts, outcome));
            self.redeliver(&next.task, delay, reason).await?;
        } else if is_irreplaceable(&task.hint) {
            let _entered = log::span(&facts, &self.cluster.policy).entered();
            warn!(kind = <&str>::from(&task.hint), reason, "gave up on an event that could not be acted on in time");
            self.cluster.telemetry.metrics.count_dropped(Dropped::Expired, 1);
        }
        Ok(fate)
    }

    /// Sends a task back to the queue that there is no room for.
    pub(super) async fn defer(&self, task: &Task) -> Result<Fate, Fault> {
        let now = self.cluster.clock.now();
        if !is_replaced(task, now) {
            self.redeliver(task, Pace::QUICK.after(now.after(task.since), fastrand::f64()), "Backlog").await?;
        }
        Ok(Fate::Deferred)
    }

    async fn redeliver(&self, task: &Task, delay: Duration, reason: &str) -> Result<(), Fault> {
        self.outbox.send(&self.cluster, task, delay).await?;
        self.cluster.telemetry.metrics.redeliveries.with_label_values(&[reason]).inc();
        Ok(())
    }
}
