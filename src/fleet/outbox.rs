//! What a replica sends: the next message of a chain, and bodies that it passes on.

use super::cluster::Cluster;
use crate::{
    message,
    model::{Fault, Post, Task, secs},
    queue::{Message, Queue, send_patiently},
};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::{sync::Semaphore, time::timeout};

/// A replica whose send has taken this long leaves the queue to the others, since it could not continue a chain.
pub const STUCK_AFTER: Duration = secs(5);
/// Ten real messages are far smaller than this. What is larger is received and sent on one call at a time.
pub const LARGE: usize = 128 * 1024;

pub struct Outbox {
    pub work: Arc<dyn Queue>,
    large_sends: Semaphore,
    /// Each send that is stuck holds a clone.
    stuck_sends: Arc<()>,
}

impl Outbox {
    pub fn new(work: Arc<dyn Queue>) -> Arc<Self> {
        Arc::new(Self { work, large_sends: Semaphore::new(1), stuck_sends: Arc::default() })
    }

    pub fn is_stuck(&self) -> bool {
        Arc::strong_count(&self.stuck_sends) > 1
    }

    /// Waits out an outage of the work queue.
    pub async fn send(&self, cluster: &Cluster, task: &Task, delay: Duration) -> Result<(), Fault> {
        self.send_own(cluster, message::encode(task, cluster.policy.key()).into(), delay).await
    }

    pub async fn send_post(&self, cluster: &Cluster, post: &Post, delay: Duration) -> Result<(), Fault> {
        self.send_own(cluster, message::encode_post(post, cluster.policy.key()).into(), delay).await
    }

    async fn send_own(&self, cluster: &Cluster, message: Message, delay: Duration) -> Result<(), Fault> {
        let mut send = pin!(send_patiently(&*self.work, &message, delay, &cluster.telemetry.health));
        if let Ok(result) = timeout(STUCK_AFTER, &mut send).await {
            return result;
        }
        let _stuck = self.stuck_sends.clone();
        send.await
    }

    /// For a body from outside, which a send copies several times. It does not wait out an outage, since the bodies
    /// that it holds keep others from being received.
    pub async fn pass_on(&self, queue: &dyn Queue, message: &Message, delay: Duration) -> Result<(), Fault> {
        let _turn = if message.body.len() > LARGE { self.large_sends.acquire().await.ok() } else { None };
        queue.send(message.clone(), delay).await
    }
}
