//! Up to when a watch is known to have delivered every change. Proving that costs requests, so it is done on demand.

use super::demand::Demand;
use crate::model::secs;
use parking_lot::Mutex;
use std::time::Duration;
use tokio::{sync::Notify, time::Instant};

/// How long proofs go on after one was wanted, so that a burst or the end of a drain need not wait for its own.
const LINGER: Duration = secs(15);

pub struct Freshness {
    as_of: Mutex<Option<Instant>>,
    advanced: Notify,
    pub demand: Demand,
}

impl Default for Freshness {
    fn default() -> Self {
        Self { as_of: Mutex::new(None), advanced: Notify::new(), demand: Demand::lingering(LINGER) }
    }
}

impl Freshness {
    /// Every change made before `time` is in the cache.
    pub fn advance(&self, time: Instant) {
        let mut as_of = self.as_of.lock();
        *as_of = as_of.max(Some(time));
        self.advanced.notify_waiters();
    }

    /// Waits until the cache is caught up to `since` at least, and says to when it is.
    pub async fn reach(&self, since: Instant) -> Instant {
        loop {
            let advanced = self.advanced.notified();
            self.demand.want();
            if let Some(as_of) = self.as_of.lock().filter(|as_of| *as_of >= since) {
                return as_of.min(Instant::now());
            }
            advanced.await;
        }
    }
}
