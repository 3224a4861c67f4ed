//! Takes messages off a queue, and acknowledges each only after its effect, successor or dead letter is durable.

mod handle;
mod member;
mod post;
mod put_back;
mod receive;
mod route;
mod task;

pub use member::Member;
pub use task::Worker;

use super::{outbox::Outbox, stop::Stop};
use crate::{
    queue::{Queue, RECEIVE_LIMIT},
    runtime::Clock,
    telemetry::{Dependency, Telemetry},
};
use std::sync::Arc;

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

/// Receives messages, and hands each to the worker of its cluster.
pub struct Consumer {
    pub members: Vec<Arc<Member>>,
    pub outbox: Arc<Outbox>,
    pub telemetry: Telemetry,
    pub clock: Clock,
    pub concurrency: usize,
    pub stop: Stop,
}

/// How many messages of one queue a replica holds. One cluster may fill all the room but a share for each other.
impl Consumer {
    fn room(&self) -> usize {
        self.room_for_one() + self.kept_for_others()
    }

    fn room_for_one(&self) -> usize {
        4 * (self.concurrency + RECEIVE_LIMIT)
    }

    fn share(&self) -> usize {
        (self.room_for_one() / self.members.len().max(1)).max(2 * RECEIVE_LIMIT)
    }

    fn kept_for_others(&self) -> usize {
        self.members.len().saturating_sub(1) * self.share()
    }
}
