//! Spreads the Leases of many clusters over the replicas.
//!
//! A leader writes on each Lease how many it holds, and a replica that holds at least two fewer takes one.

use crate::runtime::RECHECK;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::time::Instant;

#[derive(Default)]
pub struct Spread {
    /// Each Lease that this replica holds has a clone.
    held: Arc<()>,
    last_taken: Mutex<Option<Instant>>,
}

/// Counts until it is dropped.
pub struct Held {
    _count: Arc<()>,
}

impl Spread {
    pub(super) fn count(&self) -> usize {
        Arc::strong_count(&self.held) - 1
    }

    pub(super) fn hold(&self) -> Held {
        Held { _count: self.held.clone() }
    }

    /// Whether to take a Lease from a replica that holds that many.
    pub(super) fn takes_from(&self, theirs: usize) -> bool {
        let mut last_taken = self.last_taken.lock();
        // The loser needs time to notice, and to write its new count on its other Leases.
        let takes = self.count() + 2 <= theirs && last_taken.is_none_or(|at| at.elapsed() >= RECHECK);
        if takes {
            *last_taken = Some(Instant::now());
        }
        takes
    }
}
