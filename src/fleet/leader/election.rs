//! Picks one replica to lead. That saves work and guards nothing: two leaders are harmless.
//!
//! A leader in trouble says so on the Lease and goes on trying, and a replica in less trouble takes the Lease from
//! it. So trouble that all replicas share causes no change of leader.

use super::spread::{Held, Spread};
use crate::{
    cluster::lease::{LASTS, Leader, Lease, LeaseStore, QueueNames, Trouble},
    fleet::cluster::Cluster,
    model::{Code, Fault, secs},
    telemetry::Dependency,
};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::warn;

/// The others read the Lease as often.
const RENEW_EVERY: Duration = secs(2);
const GIVE_UP_AFTER: Duration = LASTS.saturating_sub(RENEW_EVERY);

pub struct Election {
    store: Arc<dyn LeaseStore>,
    cluster: Arc<Cluster>,
    me: String,
    queues: QueueNames,
    /// The version last read and when it first was. Expiry goes by our clock alone.
    seen: Option<(Option<String>, Instant)>,
    /// As our last renewal left it, which saves the next one a read.
    written: Option<Lease>,
    /// When another replica was last seen leading.
    last_led: Instant,
    /// Whether the holder was last seen to fill another queue than ours.
    conflict: bool,
    spread: Arc<Spread>,
    held: Option<Held>,
}

impl Election {
    pub fn new(
        store: Arc<dyn LeaseStore>,
        cluster: Arc<Cluster>,
        me: String,
        queues: QueueNames,
        spread: Arc<Spread>,
    ) -> Self {
        Self {
            store,
            cluster,
            me,
            queues,
            seen: None,
            written: None,
            last_led: Instant::now(),
            conflict: false,
            spread,
            held: None,
        }
    }

    /// Returns once we lead, with how far back changes may have gone unpublished.
    pub async fn win(&mut self, trouble: impl Fn() -> Option<Trouble>) -> Duration {
        self.held = None;
        loop {
            self.cluster.cache.until_current().await;
            match self.attempt(trouble()).await {
                Ok(Some(gap)) => return gap,
                Ok(None) => sleep_until(self.next_poll()).await,
                Err(fault) => sleep(fault.retry_after.unwrap_or_default().max(RENEW_EVERY)).await,
            }
        }
    }

    /// Returns once we no longer lead.
    pub async fn hold(&mut self, mut trouble: impl FnMut() -> Option<Trouble>) {
        let mut deadline = Instant::now() + GIVE_UP_AFTER;
        loop {
            sleep(RENEW_EVERY).await;
            match timeout_at(deadline, self.attempt(trouble())).await {
                Ok(Ok(Some(_))) => deadline = Instant::now() + GIVE_UP_AFTER,
                Ok(Err(_)) if Instant::now() < deadline => {}
                Ok(Ok(None) | Err(_)) => return,
                Err(_) => {
                    let late = Fault::unavailable("the Lease could not be renewed in time");
                    return self.cluster.telemetry.health.report(Dependency::Lease, Some(&late));
                }
            }
        }
    }

    /// Lets another replica lead at once, if the Lease is ours.
    pub async fn resign(&self) -> Result<(), Fault> {
        // A renewal that was cut short may still land between the read and the write.
        for _ in 0..3 {
            let Some(lease) = self.store.read().await?.filter(|lease| self.holds(lease)) else { break };
            match self.store.write(Lease { holder: None, ..lease }).await {
                Err(fault) if fault.code == Code::Conflict => {}
                result => return result.map(drop),
            }
        }
        Ok(())
    }

    /// No later than the Lease expires.
    fn next_poll(&self) -> Instant {
        let now = Instant::now();
        let expiry = self.seen.as_ref().map(|(_, first_seen)| *first_seen + LASTS).filter(|expiry| *expiry > now);
        expiry.into_iter().fold(now + RENEW_EVERY, Ord::min)
    }

    fn holds(&self, lease: &Lease) -> bool {
        lease.holder.as_ref() == Some(&self.me)
    }

    /// `None` means that another replica leads.
    async fn attempt(&mut self, trouble: Option<Trouble>) -> Result<Option<Duration>, Fault> {
        let skips_read = self.written.is_some();
        let mut result = self.claim(trouble).await;
        if skips_read && result.as_ref().is_err_and(|fault| matches!(fault.code, Code::Conflict | Code::NotFound)) {
            result = self.claim(trouble).await;
        }
        let result = match result {
            Err(fault) if fault.code == Code::Conflict => Ok(None),
            result => result,
        };
        self.cluster.telemetry.health.report(Dependency::Lease, result.as_ref().err());
        result
    }

    async fn claim(&mut self, trouble: Option<Trouble>) -> Result<Option<Duration>, Fault> {
        let mut lease = match self.written.take() {
            Some(written) => written,
            None => self.store.read().await?.unwrap_or_default(),
        };
        self.seen.take_if(|(version, _)| *version != lease.version);
        let (_, first_seen) = self.seen.get_or_insert_with(|| (lease.version.clone(), Instant::now()));
        let has_expired = first_seen.elapsed() >= LASTS;
        let zonal_shifts =
            self.cluster.known_shifts.merge(std::mem::take(&mut lease.zonal_shifts), self.cluster.clock.now());

        self.cluster.posted.lock().append(&mut lease.posted);

        let their_trouble = lease.leader.as_ref().and_then(|leader| leader.trouble);
        let is_anothers = lease.holder.is_some() && !self.holds(&lease) && !has_expired;
        let we_are_healthier = trouble < their_trouble;
        let is_taken = is_anothers && !we_are_healthier && !(trouble.is_none() && self.relieves(lease.leader.as_ref()));
        self.note_conflict(lease.leader.as_ref().filter(|_| is_taken));
        if is_taken {
            self.last_led = Instant::now();
            return Ok(None);
        }
        // One that died or was in trouble may have stopped publishing long before that showed.
        let resigned = lease.holder.is_none() && their_trouble.is_none();
        let gap = if resigned { self.last_led.elapsed() + RENEW_EVERY } else { Duration::MAX };
        let leases = Some(self.spread.count() + usize::from(self.held.is_none()));
        let leader = Leader { holder: self.me.clone(), queues: self.queues.clone(), trouble, leases };
        let lease = Lease { holder: Some(self.me.clone()), leader: Some(leader), zonal_shifts, ..lease };
        self.written = Some(self.store.write(lease).await?);
        self.held = Some(self.spread.hold());
        Ok(Some(gap))
    }

    /// Whether we take the Lease from a replica of our fleet that has more than its share.
    fn relieves(&self, leader: Option<&Leader>) -> bool {
        let Some(leader) = leader else { return false };
        let is_our_fleet = leader.queues.queue.is_some() && leader.queues.queue == self.queues.queue;
        is_our_fleet
            && self.cluster.telemetry.health.readiness().is_ok()
            && leader.leases.is_some_and(|theirs| self.spread.takes_from(theirs))
    }

    /// It does not fail `/readyz`, since that would hang a rolling update that changes the queue.
    fn note_conflict(&mut self, leader: Option<&Leader>) {
        let other = leader.filter(|leader| leader.queues.queue.is_none() || leader.queues.queue != self.queues.queue);
        if self.conflict == other.is_some() {
            return;
        }
        self.conflict = other.is_some();
        self.cluster.telemetry.metrics.lease_conflict.set(self.conflict.into());
        if let Some(other) = other {
            warn!(
                theirs = other.queues.work_queue(),
                ours = self.queues.work_queue(),
                "the Lease is held by a fleet with another queue, so no deletion reaches this replica. \
                 Give both the same --queue, or remove one"
            );
        }
    }
}
