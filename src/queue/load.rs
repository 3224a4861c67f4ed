//! The bytes of received messages that a replica holds. Senders choose their size, so a count is no bound.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::{Instant, sleep};

/// Above this no receive starts.
const BUSY: usize = 4 << 20;
/// Above this the answer to one that is under way is left unread.
const FULL: usize = 8 << 20;
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default)]
pub struct Load(Arc<AtomicUsize>);

/// Counts until it is dropped.
#[derive(Debug)]
pub struct Weight(Load, usize);

impl Load {
    pub fn add(&self, bytes: usize) -> Weight {
        self.0.fetch_add(bytes, Relaxed);
        Weight(self.clone(), bytes)
    }

    pub fn is_full(&self) -> bool {
        self.0.load(Relaxed) > FULL
    }

    /// Waits up to `wait` until a receive may start, and says whether it may.
    pub async fn has_room(&self, wait: Duration) -> bool {
        let end = Instant::now() + wait;
        while self.0.load(Relaxed) > BUSY {
            sleep(POLL).await;
            if Instant::now() >= end {
                return false;
            }
        }
        true
    }
}

impl Drop for Weight {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}
