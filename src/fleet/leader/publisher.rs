//! Gets the leader's tasks into the work queue, and knows when that is failing.

use crate::{
    fleet::{cluster::Cluster, outbox::STUCK_AFTER},
    message,
    model::{Task, TimeExt, secs},
    queue::{Queue, send_patiently},
    telemetry::{Dropped, Metrics},
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout};
use tracing::error;

const PARALLEL_SENDS: usize = 160;
/// A send that is stuck counts as failing, and goes on counting for this long after it has ended.
const FAILING_FOR: Duration = secs(15);

#[derive(Clone)]
pub struct Publisher {
    pub cluster: Arc<Cluster>,
    queue: Arc<dyn Queue>,
    failed_at: Arc<Mutex<Option<Instant>>>,
}

/// Counts the tasks that are left when a publish ends, however it ends.
struct Unsent<'a> {
    count: usize,
    metrics: &'a Metrics,
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        self.metrics.count_dropped(Dropped::Unsent, self.count);
    }
}

impl Publisher {
    pub fn new(cluster: Arc<Cluster>, queue: Arc<dyn Queue>) -> Self {
        Self { cluster, queue, failed_at: Arc::default() }
    }

    pub fn is_failing(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < FAILING_FOR)
    }

    pub async fn publish(&self, tasks: Vec<Task>) {
        let mut unsent = Unsent { count: tasks.len(), metrics: &self.cluster.telemetry.metrics };
        let mut sends = stream::iter(tasks).map(|task| self.send(task)).buffer_unordered(PARALLEL_SENDS);
        while let Some(sent) = sends.next().await {
            unsent.count -= usize::from(sent);
        }
    }

    /// Waits out an outage of the queue, but not beyond the task's expiry.
    async fn send(&self, task: Task) -> bool {
        let message = message::encode(&task, self.cluster.policy.key()).into();
        let patience = task.expires.after(self.cluster.clock.now()).max(STUCK_AFTER);
        let note_failure = || *self.failed_at.lock() = Some(Instant::now());
        let while_slow = async {
            loop {
                sleep(STUCK_AFTER).await;
                note_failure();
            }
        };
        let send = send_patiently(&*self.queue, &message, Duration::ZERO, &self.cluster.telemetry.health);
        let result = tokio::select! {
            biased;
            result = timeout(patience, send) => result,
            never = while_slow => never,
        };
        match result {
            Ok(Ok(())) => return true,
            Ok(Err(fault)) => error!(%fault, "the queue refused a message"),
            Err(_) => {}
        }
        note_failure();
        false
    }
}
