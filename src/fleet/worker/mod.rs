//! Takes messages off a queue, and acknowledges each only after its effect, successor or dead letter is durable.

mod follow_up;
mod handle;
mod lanes;
mod member;
mod outbox;
mod post;
mod put_back;
mod receive;
mod room;
mod route;
mod task;

pub use lanes::Lanes;
pub use member::Member;
pub use outbox::Outbox;

use super::{Cluster, Stop};
use crate::{
    queue::{Queue, RECEIVE_LIMIT},
    runtime::Clock,
    telemetry::{Dependency, Telemetry},
};
use follow_up::MOST_FOLLOW_UPS;
use route::Clusters;
use std::{sync::Arc, time::Duration};
use tokio::sync::Semaphore;

#[derive(Clone)]
pub struct Source {
    pub queue: Arc<dyn Queue>,
    pub dead_letters: Option<Arc<dyn Queue>>,
    /// `None` for one that is private to the replica, and cannot fail.
    pub dependency: Option<Dependency>,
}

impl Source {
    fn is_private(&self) -> bool {
        self.dependency.is_none()
    }
}

/// Runs the tasks of one cluster.
pub struct Worker {
    pub cluster: Arc<Cluster>,
    outbox: Arc<Outbox>,
    lanes: Lanes,
    follow_ups: Arc<Semaphore>,
    /// How long the settings let a chain last that a resync or a sweep starts.
    longest_chain: Duration,
    stop: Stop,
}

impl Worker {
    pub fn new(
        cluster: Arc<Cluster>,
        outbox: Arc<Outbox>,
        lanes: Lanes,
        longest_chain: Duration,
        stop: Stop,
    ) -> Arc<Self> {
        let follow_ups = Arc::new(Semaphore::new(MOST_FOLLOW_UPS));
        Arc::new(Self { cluster, outbox, lanes, follow_ups, longest_chain, stop })
    }
}

/// Receives messages, and hands each to the worker of its cluster.
pub struct Consumer {
    clusters: Clusters,
    outbox: Arc<Outbox>,
    telemetry: Telemetry,
    clock: Clock,
    /// How many messages of one queue it holds at most.
    room: usize,
    stop: Stop,
}

impl Consumer {
    pub fn for_one(worker: Arc<Worker>, concurrency: usize) -> Arc<Self> {
        Arc::new(Self {
            outbox: worker.outbox.clone(),
            telemetry: worker.cluster.telemetry.clone(),
            clock: worker.cluster.clock,
            room: concurrency * 4 + 4 * RECEIVE_LIMIT,
            stop: worker.stop.clone(),
            clusters: Clusters::One(worker),
        })
    }

    /// It has room for more than the workers will hold, so that it can always receive for a cluster that is not busy.
    pub fn for_many(
        members: Vec<Arc<Member>>,
        outbox: Arc<Outbox>,
        telemetry: Telemetry,
        clock: Clock,
        concurrency: usize,
        stop: Stop,
    ) -> Arc<Self> {
        let room = Lanes::most_held(members.len(), concurrency) + 2 * receive::MAX_POLLS * RECEIVE_LIMIT;
        Arc::new(Self { clusters: Clusters::Many(members), outbox, telemetry, clock, room, stop })
    }
}
