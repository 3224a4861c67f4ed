//! How many messages a worker holds, and when those that do not fit come back.

use crate::model::secs;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

const LONGEST_DEFERRAL: Duration = secs(60);

pub enum Refusal {
    /// A message that is already waiting will do the same work.
    Merged,
    /// Holding it would keep fresh messages from being received.
    Deferred(Duration),
}

/// How many may be held at once, running or waiting. The rest are put off.
pub struct Limit {
    held: Semaphore,
    spacing: Duration,
    deferred_until: Mutex<Instant>,
}

impl Limit {
    pub fn new(held: usize, spacing: Duration) -> Self {
        Self { held: Semaphore::new(held.max(1)), spacing, deferred_until: Mutex::new(Instant::now()) }
    }

    pub fn hold(&self) -> Result<SemaphorePermit<'_>, Refusal> {
        self.held.try_acquire().map_err(|_| {
            let (mut until, now) = (self.deferred_until.lock(), Instant::now());
            *until = (*until + self.spacing).clamp(now + secs(1), now + LONGEST_DEFERRAL);
            Refusal::Deferred(*until - now)
        })
    }
}

/// The messages that one of many clusters may hold. With no limit, its burst would keep the others' in the queue.
pub struct Room {
    pub own: Limit,
    pub common: Arc<Semaphore>,
    /// So that a Spot warning is not put off when both are full.
    pub for_events: Semaphore,
}

impl Room {
    pub fn take(&self, is_event: bool) -> Result<SemaphorePermit<'_>, Refusal> {
        let mut rooms = [&self.own.held, &self.common].into_iter().chain(is_event.then_some(&self.for_events));
        rooms.find_map(|room| room.try_acquire().ok()).map_or_else(|| self.own.hold(), Ok)
    }
}
