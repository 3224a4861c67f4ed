//! One of many clusters, as the consumer sees it. It is there from start-up, and its worker comes later or never.

use super::Worker;
use crate::{model::ClusterName, telemetry::Telemetry};
use parking_lot::Mutex;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

pub struct Member {
    pub key: ClusterName,
    region: String,
    /// Unset until the settings or STS have told it.
    pub account: OnceLock<String>,
    pub telemetry: Telemetry,
    pub worker: Mutex<Option<Arc<Worker>>>,
    pub has_gone: AtomicBool,
}

impl Member {
    pub fn new(key: ClusterName, region: &str, telemetry: Telemetry) -> Self {
        let (account, worker) = (OnceLock::new(), Mutex::new(None));
        Self { key, region: region.into(), account, telemetry, worker, has_gone: false.into() }
    }

    /// Waits until the cluster's identity is confirmed, and from then on gives the worker its messages.
    pub async fn admit(&self, worker: Arc<Worker>) {
        worker.cluster.until_confirmed().await;
        *self.worker.lock() = Some(worker);
    }

    /// Its worker, unless that could not tell what the cluster has.
    pub fn served_by(&self) -> Option<Arc<Worker>> {
        self.worker.lock().clone().filter(|worker| worker.cluster.cache.is_current())
    }

    pub(super) fn may_be_in(&self, account: &str, region: &str) -> bool {
        self.region == region && self.account.get().is_none_or(|own| own == account)
    }

    pub(super) fn may_come_back(&self) -> bool {
        !self.has_gone.load(Relaxed)
    }
}
