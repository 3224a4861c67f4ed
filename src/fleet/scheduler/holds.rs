//! Wakes a held claim when what holds it changes. Every replica does this, so none has to survive for it.

use super::Scheduler;
use crate::{
    model::{mins, secs},
    policy::{Holds, Sight},
};
use futures::future::select_all;
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::{sleep, timeout};

/// Time for an eviction to close its budget again. It also bounds the passes that a flapping pod brings.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
/// The other replicas wake a claim only if the leader has not moved it by then.
const LEADERS_HEAD_START: Duration = secs(2);

impl Scheduler {
    /// Never returns.
    pub async fn wake_held_claims(self: &Arc<Self>) {
        let (cache, mut holds) = (&self.cluster.cache, Holds::default());
        loop {
            let changes = [&cache.claims.changed, &cache.budgets.changed, &cache.pods.changed];
            let any_change = select_all(changes.map(|changed| Box::pin(changed.notified())));
            self.wake_those_let_go(&mut holds);
            sleep(BETWEEN_ROUNDS).await;
            if !holds.is_any_due() {
                // The watches end unless they are asked for now and then.
                let _ = timeout(mins(1), any_change).await;
            }
        }
    }

    fn wake_those_let_go(self: &Arc<Self>, holds: &mut Holds) {
        let (cluster, cache, now) = (&self.cluster, &self.cluster.cache, self.cluster.clock.now());
        let claims = cache.terminating();
        cluster.held_claims.store(claims.iter().filter(|claim| claim.is_held()).count(), Relaxed);
        holds.update(claims, cluster.policy.resync_interval, now);
        if holds.is_empty() {
            return;
        }
        cache.pods.feed.want();
        if holds.has_budgets() {
            cache.budgets.feed.want();
        }
        let budget = |namespace: &str, name: &str| cache.budgets.named(&format!("{namespace}/{name}"));
        let sight = Sight {
            changed_pods: cache.pods.all().into_iter().map(|(pod, at)| (pod, cluster.clock.time_of(at))).collect(),
            budget: cache.budgets.feed.is_current().then_some(&budget),
            now: cluster.clock.now(),
        };
        let patience = if cluster.is_led_here.load(Relaxed) { Duration::ZERO } else { LEADERS_HEAD_START };
        for (claim, next) in holds.take_due(&sight, patience) {
            self.keep_in_mind(claim, next);
        }
    }
}
