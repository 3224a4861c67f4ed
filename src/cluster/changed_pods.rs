//! Which pods have just changed, anywhere in the cluster. No pod is kept, so memory does not grow with their number.

use super::feed::Feed;
use crate::{model::Uid, policy::POD_CHANGES_KEPT};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use tokio::{sync::Notify, time::Instant};

const MOST_KEPT: usize = 20_000;

/// All that the watch of every pod reads.
#[derive(Clone)]
pub struct PodChange {
    pub uid: Uid,
    pub version: String,
}

pub struct ChangedPods {
    changes: Mutex<VecDeque<(Uid, Instant)>>,
    pub changed: Notify,
    pub feed: Feed,
}

impl Default for ChangedPods {
    fn default() -> Self {
        Self { changes: Mutex::default(), changed: Notify::new(), feed: Feed::on_demand() }
    }
}

impl ChangedPods {
    pub(super) fn note(&self, pod: Uid) {
        let mut changes = self.changes.lock();
        while changes.len() >= MOST_KEPT || changes.front().is_some_and(|(_, at)| at.elapsed() > POD_CHANGES_KEPT) {
            changes.pop_front();
        }
        changes.push_back((pod, Instant::now()));
        self.changed.notify_waiters();
    }

    /// When each last changed.
    pub fn all(&self) -> BTreeMap<Uid, Instant> {
        self.changes.lock().iter().cloned().collect()
    }
}
