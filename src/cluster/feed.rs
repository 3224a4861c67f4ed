//! The state of one watch: whether it is wanted, whether it runs, and up to when it is known to have shown every change.

use super::demand::Demand;
use crate::{model::secs, runtime::BELIEVED_FOR};
use parking_lot::Mutex;
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};
use tokio::{sync::Notify, time::Instant};

/// How long proofs go on after one was wanted, so that a burst or the end of a drain need not wait for its own.
const PROOFS_LINGER: Duration = secs(15);

pub struct Feed {
    /// `None` for a watch that the replica cannot work without.
    pub(super) on_demand: Option<Demand>,
    /// Proving that the watch is caught up costs requests.
    pub(super) proofs: Demand,
    is_current: AtomicBool,
    denied_at: Mutex<Option<Instant>>,
    as_of: Mutex<Option<Instant>>,
    advanced: Notify,
}

impl Feed {
    pub fn always() -> Self {
        Self {
            on_demand: None,
            proofs: Demand::lingering(PROOFS_LINGER),
            is_current: false.into(),
            denied_at: Mutex::new(None),
            as_of: Mutex::new(None),
            advanced: Notify::new(),
        }
    }

    pub fn on_demand() -> Self {
        Self { on_demand: Some(Demand::lingering(BELIEVED_FOR)), ..Self::always() }
    }

    pub fn want(&self) {
        self.on_demand.iter().for_each(Demand::want);
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.on_demand.as_ref().is_none_or(Demand::is_wanted)
    }

    /// False from a watch's failure until its next complete list.
    pub fn is_current(&self) -> bool {
        self.is_current.load(Relaxed)
    }

    pub(super) fn set_current(&self, is_current: bool) {
        self.is_current.store(is_current, Relaxed);
    }

    /// Whether RBAC has lately refused a watch of this kind.
    pub fn is_denied(&self) -> bool {
        self.denied_at.lock().is_some_and(|at| at.elapsed() < BELIEVED_FOR)
    }

    /// A fleet that is upgraded with its old RBAC keeps working, and `doctor` says what it lacks.
    pub fn note_denial(&self, kind: &str) {
        if self.denied_at.lock().replace(Instant::now()).is_none() {
            tracing::warn!("cannot watch {kind}, so drains are polled");
        }
    }

    /// Every change made before `time` is in the cache.
    pub(super) fn advance(&self, time: Instant) {
        let mut as_of = self.as_of.lock();
        *as_of = as_of.max(Some(time));
        self.advanced.notify_waiters();
    }

    /// Waits until the cache is caught up to `since` at least, and says to when it is.
    pub(super) async fn reach(&self, since: Instant) -> Instant {
        loop {
            let advanced = self.advanced.notified();
            self.proofs.want();
            if let Some(as_of) = self.as_of.lock().filter(|as_of| *as_of >= since) {
                return as_of.min(Instant::now());
            }
            advanced.await;
        }
    }
}
