//! Polls Karpenter's Lease, and announces a takeover or a hand-back.

use super::Cluster;
use crate::{
    model::{Fault, secs},
    policy::{Karpenter, LeaseWatch, Mode},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use std::time::Duration;
use tokio::{sync::Notify, time::sleep};
use tracing::{info, warn};

/// Keeps an idle cluster under one request a second.
const POLL_EVERY: Duration = secs(8);

#[derive(Default)]
pub struct KarpenterWatch {
    state: Mutex<Karpenter>,
    last_renewal: Mutex<Option<Timestamp>>,
    /// Tells the bridge to resync, so that no claim waits out a delay that was meant for Karpenter.
    pub takeover: Notify,
}

impl KarpenterWatch {
    pub fn state(&self) -> Karpenter {
        *self.state.lock()
    }

    /// While it is down, when it last renewed its Lease. That is the same for every replica.
    pub fn down_since(&self) -> Option<Timestamp> {
        self.last_renewal.lock().filter(|_| self.state() == Karpenter::Down)
    }
}

impl Cluster {
    /// One read, for a command that must know before it begins.
    pub async fn read_karpenter(&self) -> Result<(), Fault> {
        let renewal = self.api.freshest_lease(&self.policy.karpenter_lease).await?;
        *self.karpenter.state.lock() = LeaseWatch::default().read(renewal, self.clock.now(), Duration::MAX);
        Ok(())
    }

    /// Never returns.
    pub async fn watch_karpenter(&self) {
        let (lease, takeover_after) = (&self.policy.karpenter_lease, self.policy.takeover_after);
        let mut watch = LeaseWatch::default();
        let mut was_failing = false;
        self.telemetry.metrics.show_karpenter(Karpenter::Unread);
        loop {
            let read = self.api.freshest_lease(lease).await;
            match &read {
                Ok(renewal) => self.set_karpenter(watch.read(*renewal, self.clock.now(), takeover_after), lease),
                Err(fault) => {
                    watch.failed();
                    if !was_failing {
                        warn!(%fault, "cannot read Karpenter's Lease, so no time counts toward a takeover");
                    }
                }
            }
            if let Ok(Some(renewal)) = read {
                *self.karpenter.last_renewal.lock() = Some(renewal.at);
            }
            was_failing = read.is_err();
            sleep(POLL_EVERY).await;
        }
    }

    fn set_karpenter(&self, new: Karpenter, lease: &str) {
        let metrics = &self.telemetry.metrics;
        let old = std::mem::replace(&mut *self.karpenter.state.lock(), new);
        metrics.show_karpenter(new);
        if old == new || self.policy.mode != Mode::Assist {
            return;
        }
        match new {
            Karpenter::Unseen => warn!(
                lease,
                "no Lease of Karpenter's was found, so there can be no takeover of all claims. If Karpenter is gone, use --mode own"
            ),
            Karpenter::Down => {
                warn!(lease, "takeover: Karpenter's Lease has expired, so we drive every claim");
                metrics.takeovers.with_label_values(&["all"]).inc();
                metrics.takeover_active.set(1);
                self.karpenter.takeover.notify_one();
            }
            Karpenter::Alive if old == Karpenter::Down => {
                info!(lease, "hand-back: Karpenter is renewing its Lease again");
                metrics.handbacks.inc();
                metrics.takeover_active.set(0);
            }
            Karpenter::Alive | Karpenter::Expired | Karpenter::Unread => {}
        }
    }
}
