//! Takes messages off a queue, and acknowledges each only after its effect, successor or dead letter is durable.

mod handle;
mod lanes;
mod outbox;
mod post;
mod receive;
mod task;

use super::{Cluster, Stop};
use crate::{
    queue::{Queue, RECEIVE_LIMIT},
    telemetry::Dependency,
};
use lanes::Lanes;
use outbox::Outbox;
use std::{sync::Arc, time::Duration};

#[derive(Clone)]
pub struct Source {
    pub queue: Arc<dyn Queue>,
    pub dead_letters: Option<Arc<dyn Queue>>,
    /// `None` for one that cannot fail.
    pub dependency: Option<Dependency>,
}

pub struct Worker {
    cluster: Arc<Cluster>,
    outbox: Outbox,
    lanes: Lanes,
    /// How many messages of one queue it holds at most.
    room: usize,
    /// How long the settings let a chain last that a resync or a sweep starts.
    longest_chain: Duration,
    stop: Stop,
}

impl Worker {
    pub fn new(
        cluster: Arc<Cluster>,
        work: Arc<dyn Queue>,
        concurrency: usize,
        longest_chain: Duration,
        stop: Stop,
    ) -> Arc<Self> {
        Arc::new(Self {
            outbox: Outbox::new(cluster.clone(), work),
            cluster,
            lanes: Lanes::new(concurrency),
            room: concurrency * 4 + 4 * RECEIVE_LIMIT,
            longest_chain,
            stop,
        })
    }
}
