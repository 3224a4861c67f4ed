//! A cluster as the consumer sees it. It is there from start-up, and its worker comes later or never.

use super::Worker;
use crate::{model::ClusterName, policy::Policy, telemetry::Telemetry};
use parking_lot::Mutex;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

pub struct Member {
    pub key: ClusterName,
    /// Whether it is an entry of `[clusters]`. Otherwise it is the only one, and the whole queue is its own.
    pub is_listed: bool,
    region: String,
    /// Unset until the settings or STS have told it.
    pub account: OnceLock<String>,
    pub telemetry: Telemetry,
    pub worker: Mutex<Option<Arc<Worker>>>,
    pub has_gone: AtomicBool,
}

impl Member {
    pub fn new(policy: &Policy, telemetry: Telemetry) -> Self {
        let (account, worker) = (OnceLock::new(), Mutex::new(None));
        let (key, is_listed, region) = (policy.key().clone(), policy.entry.is_some(), policy.region.clone());
        Self { key, is_listed, region, account, telemetry, worker, has_gone: false.into() }
    }

    /// Its worker, unless that could not tell what the cluster has.
    pub fn served_by(&self) -> Option<Arc<Worker>> {
        self.worker.lock().clone().filter(|worker| worker.cluster.cache.is_current())
    }

    /// Whether an event from that account and region, if it names them, may be about one of its instances.
    pub(super) fn may_be_in(&self, place: Option<(&str, &str)>) -> bool {
        let is_there = |(account, region)| self.region == region && self.account.get().is_none_or(|own| own == account);
        !self.is_listed || place.is_some_and(is_there)
    }

    pub(super) fn may_come_back(&self) -> bool {
        !self.has_gone.load(Relaxed)
    }
}
