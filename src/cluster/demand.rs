//! Whether work that costs requests has been wanted lately.

use parking_lot::Mutex;
use std::time::Duration;
use tokio::{sync::Notify, time::Instant};

pub struct Demand {
    /// How long the work goes on after it was wanted.
    linger: Duration,
    wanted_at: Mutex<Option<Instant>>,
    wanted: Notify,
}

impl Demand {
    pub fn lingering(linger: Duration) -> Self {
        Self { linger, wanted_at: Mutex::new(None), wanted: Notify::new() }
    }

    pub fn want(&self) {
        *self.wanted_at.lock() = Some(Instant::now());
        self.wanted.notify_one();
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted_at.lock().is_some_and(|at| at.elapsed() < self.linger)
    }

    /// For the one task that does the work.
    pub async fn until_wanted(&self) {
        while !self.is_wanted() {
            self.wanted.notified().await;
        }
    }
}
