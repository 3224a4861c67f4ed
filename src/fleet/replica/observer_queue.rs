//! Lets `observe` read a queue only while no acting fleet does, since each message goes to one reader.

use crate::{
    cluster::{
        Kube,
        lease::{Lease, QueueNames},
    },
    model::{Fault, TimeExt, mins},
    queue::{Delivery, Message, Queue},
    runtime::{
        Clock, RECHECK,
        batch::{Batcher, Call, Caller, Shape, reply_each},
    },
};
use async_trait::async_trait;
use futures::future::join_all;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::sleep;
use tracing::warn;

/// A fleet that has led this recently may only be restarting.
const RESTART: Duration = mins(10);
/// Receives that end at about the same time share one look at the Leases.
const LOOK: Shape = Shape { size: 100, linger: Duration::ZERO, spacing: Duration::from_millis(200), in_flight: 1 };

/// The clusters whose Leases can be read now.
pub type Reachable = Arc<dyn Fn() -> Vec<Arc<Kube>> + Send + Sync>;

pub struct ObserverQueue {
    queue: Arc<dyn Queue>,
    is_shared: Batcher<Looks>,
    reading: AtomicBool,
}

struct Looks {
    clusters: Reachable,
    ours: QueueNames,
    announced: AtomicBool,
}

impl ObserverQueue {
    pub fn new(queue: Arc<dyn Queue>, clusters: Reachable, ours: QueueNames) -> Self {
        let looks = Looks { clusters, ours, announced: false.into() };
        Self { queue, is_shared: Batcher::new(looks, LOOK), reading: false.into() }
    }
}

#[async_trait]
impl Queue for ObserverQueue {
    async fn send(&self, message: Message, delay: Duration) -> Result<(), Fault> {
        self.queue.send(message, delay).await
    }

    async fn receive(&self, wait: Duration) -> Result<Vec<Delivery>, Fault> {
        if !self.reading.load(Relaxed) && self.is_shared.submit(()).await? {
            self.queue.give_back_prefetched().await;
            sleep(RECHECK.min(wait)).await;
            return Ok(vec![]);
        }
        self.reading.store(true, Relaxed);
        let deliveries = self.queue.receive(wait).await?;
        // A fleet may have started during the wait.
        let is_shared = if deliveries.is_empty() { Ok(false) } else { self.is_shared.submit(()).await };
        if is_shared == Ok(false) {
            return Ok(deliveries);
        }
        self.reading.store(false, Relaxed);
        self.queue.give_back_prefetched().await;
        join_all(deliveries.iter().map(|delivery| delivery.receipt.release())).await;
        is_shared.map(|_| vec![])
    }

    async fn depth(&self) -> Result<u64, Fault> {
        self.queue.depth().await
    }
}

#[async_trait]
impl Call for Looks {
    type Item = ();
    type Reply = bool;

    async fn call(&self, _: Vec<()>, callers: Vec<Caller<bool>>) {
        let reads_ours = |lease: &Lease| {
            lease.renewal.is_some_and(|renewal| Clock::System.now().after(renewal.at) < RESTART)
                && lease.leader.as_ref().is_some_and(|leader| leader.queues.overlap(&self.ours))
        };
        let look = async |kube: Arc<Kube>| Ok(kube.fleet_leases().await?.iter().any(reads_ours));
        let looks: Result<Vec<bool>, Fault> =
            join_all((self.clusters)().into_iter().map(look)).await.into_iter().collect();
        let is_shared = looks.map(|looks| looks.is_empty() || looks.contains(&true));
        if let Ok(is_shared) = is_shared
            && !self.announced.swap(is_shared, Relaxed)
            && is_shared
        {
            warn!("an acting fleet reads the same queue, so observe leaves it alone and sees no event from it");
        }
        reply_each(callers, std::iter::repeat(is_shared));
    }
}
