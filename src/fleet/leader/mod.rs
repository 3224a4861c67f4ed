//! What one replica does for the whole fleet: the bridge, the sweep, and watching drift, depths and zonal shifts.

mod announce;
mod bridge;
mod drift;
mod election;
mod publisher;
mod spread;
mod sweep;

pub use election::Election;
pub use spread::Spread;

use super::{cluster::Cluster, stop::RETURN_WITHIN};
use crate::{
    cluster::lease::Trouble, model::secs, policy::Mode, queue::Queue, runtime::BELIEVED_FOR, telemetry::Metrics,
};
use bridge::Bridge;
use publisher::Publisher;
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use sweep::{Failures, sweep_regularly};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

const DEPTH_EVERY: Duration = secs(30);
/// A routine new list is over sooner.
const OUT_OF_DATE_FOR: Duration = secs(3);

/// Queues, with the label under which the depth of each is exported.
pub type Gauged = Vec<(&'static str, Arc<dyn Queue>)>;

pub struct Leader {
    bridge: Bridge,
    duties: Duties,
}

struct Duties {
    publisher: Publisher,
    sweep_failures: Failures,
    gauged: Gauged,
}

impl Leader {
    pub fn new(cluster: Arc<Cluster>, work: Arc<dyn Queue>, gauged: Gauged) -> Self {
        let publisher = Publisher::new(cluster, work);
        let bridge = Bridge::new(publisher.clone());
        Self { bridge, duties: Duties { publisher, sweep_failures: Failures::default(), gauged } }
    }

    /// With no election it leads by itself.
    pub async fn run(mut self, election: Option<Election>, stop: CancellationToken) {
        let Some(mut election) = election else {
            let lead = async {
                self.duties.publisher.cluster.cache.until_current().await;
                tokio::join!(self.duties.lead(), self.bridge.lead(Duration::MAX))
            };
            stop.run_until_cancelled(lead).await;
            return;
        };
        stop.run_until_cancelled(self.campaign(&mut election)).await;
        if let Ok(Err(fault)) = timeout(RETURN_WITHIN, election.resign()).await {
            warn!(%fault, "cannot hand the Lease over; it will expire");
        }
    }

    async fn campaign(&mut self, election: &mut Election) {
        let duties = &self.duties;
        loop {
            let gap = tokio::select! {
                biased;
                gap = election.win(|| duties.recent_trouble()) => gap,
                () = self.bridge.stand_by() => return,
            };
            tokio::select! {
                biased;
                () = duties.serve(election) => {}
                () = self.bridge.lead(gap) => return,
            }
        }
    }
}

impl Duties {
    fn metrics(&self) -> &Metrics {
        &self.publisher.cluster.telemetry.metrics
    }

    /// Returns once the bridge may stop. That is not while its sends fail, even if the Lease has gone: what it holds
    /// would be lost, and it would take the Lease back as soon as it had forgotten its trouble.
    async fn serve(&self, election: &mut Election) {
        loop {
            tokio::select! {
                biased;
                () = election.hold(self.trouble_while_leading()) => warn!("no longer leading the bridge"),
                () = self.lead() => {}
            }
            // The next leader exports these, and a sum over replicas must not count them twice.
            self.publisher.cluster.is_led_here.store(false, Relaxed);
            let metrics = self.metrics();
            for gauge in [&metrics.leader, &metrics.orphans, &metrics.oldest_orphan] {
                gauge.set(0);
            }
            metrics.show_drift(&[], self.publisher.cluster.clock.now());
            for (label, _) in &self.gauged {
                metrics.depth.with_label_values(&[label]).set(0);
            }
            let until_sends_work = async {
                while self.publisher.is_failing() {
                    sleep(secs(1)).await;
                }
            };
            tokio::select! {
                biased;
                () = until_sends_work => return,
                _ = election.win(|| self.recent_trouble()) => {}
            }
        }
    }

    /// It outlasts the term in which it showed, so that the Lease does not come straight back.
    fn recent_trouble(&self) -> Option<Trouble> {
        let queue = self.publisher.is_failing().then_some(Trouble::Queue);
        queue.or(self.sweep_failures.are_lasting().then_some(Trouble::Sweep))
    }

    /// Asked at each renewal.
    fn trouble_while_leading(&self) -> impl FnMut() -> Option<Trouble> {
        let (mut last_current, mut before) = (Instant::now(), None);
        move || {
            let cache = &self.publisher.cluster.cache;
            if cache.is_current() {
                last_current = Instant::now();
            }
            let trouble =
                (last_current.elapsed() > OUT_OF_DATE_FOR).then_some(Trouble::Cache).or(self.recent_trouble());
            let can_publish = matches!(trouble, None | Some(Trouble::Sweep));
            self.metrics().leader.set(can_publish.into());
            if let Some(trouble) = trouble.filter(|trouble| before != Some(*trouble)) {
                warn!(%trouble, "cannot lead properly, so any replica that can may take the Lease");
            }
            before = trouble;
            trouble
        }
    }

    /// The duties beside the bridge. Never returns.
    async fn lead(&self) {
        info!("leading the bridge");
        self.metrics().leader.set((!self.publisher.is_failing()).into());
        let cluster = &self.publisher.cluster;
        cluster.is_led_here.store(true, Relaxed);
        let assists = cluster.policy.mode == Mode::Assist;
        tokio::select! {
            biased;
            () = sweep_regularly(&self.publisher, &self.sweep_failures) => {}
            () = drift::watch_drift(&self.publisher) => {}
            () = export_depths(&self.gauged, self.metrics()), if !self.gauged.is_empty() => {}
            () = announce::takeovers(cluster), if assists && cluster.webhook.is_some() => {}
            () = self.follow_zonal_shifts(), if assists => {}
        }
    }

    /// What it learns goes on the Lease with the next renewal.
    async fn follow_zonal_shifts(&self) {
        loop {
            if let Err(fault) = self.publisher.cluster.zonal_shifts().await {
                debug!(%fault, "cannot look for zonal shifts");
            }
            sleep(BELIEVED_FOR).await;
        }
    }
}

/// Never returns.
pub async fn export_depths(gauged: &Gauged, metrics: &Metrics) {
    loop {
        for (label, queue) in gauged {
            if let Ok(depth) = queue.depth().await {
                metrics.depth.with_label_values(&[label]).set(depth as i64);
            }
        }
        sleep(DEPTH_EVERY).await;
    }
}
