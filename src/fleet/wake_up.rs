//! Waits for whatever makes another pass worth its calls: a pod leaving, a budget opening, an attachment going or a
//! moment coming.

use super::Cluster;
use crate::{
    cluster::{ASK_AGAIN_AFTER, Seen},
    model::{Budget, Code, Fault, Task, mins, secs},
    policy::{Awaited, PodWait},
};
use futures::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{future::pending, time::Duration};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{debug, warn};

/// Each watch is a connection. Nodes that are held have their own, so that they cannot crowd out those that move.
const MOVING_NODES: usize = 256;
const HELD_NODES: usize = 100;
/// In place of a watch that cannot be had.
const BRISK_POLL: Duration = secs(1);
const BRISK_POLL_WHILE_HELD: Duration = secs(5);
/// A block that has lasted this long is not about to lift.
const SETTLED_BLOCK: Duration = mins(5);
/// A pod or a budget that flaps brings no more passes than this allows.
const LEAST_WAIT_WHILE_HELD: Duration = Duration::from_millis(500);
/// The first eviction may close a budget again, so the claims that wait for budgets wake one after another.
const BUDGET_SPACING: Duration = Duration::from_millis(10);

/// The next pass of a chain, for the process that ran the last one to start by itself.
pub struct WakeUp {
    pub task: Task,
    pub(super) awaited: Option<Awaited>,
    pub(super) at: Option<Timestamp>,
    /// When the schedule of retries would look again.
    pub(super) poll: Duration,
    /// How long it has made no progress.
    pub(super) lasted: Duration,
}

#[derive(PartialEq)]
enum Woken {
    /// As urgent as a new deletion.
    ByNews,
    ToPoll,
}

impl Woken {
    async fn to_poll_after(wait: Duration) -> Self {
        sleep(wait).await;
        Self::ToPoll
    }
}

pub struct Watches {
    moving: Semaphore,
    held: Semaphore,
    denied_at: Mutex<Option<Instant>>,
    budget_turn: tokio::sync::Mutex<()>,
}

impl Default for Watches {
    fn default() -> Self {
        Self {
            moving: Semaphore::new(MOVING_NODES),
            held: Semaphore::new(HELD_NODES),
            denied_at: Mutex::new(None),
            budget_turn: tokio::sync::Mutex::new(()),
        }
    }
}

impl Cluster {
    /// It may never come, so the caller needs a limit of its own.
    pub async fn until_woken(&self, wake_up: WakeUp) -> Task {
        let WakeUp { task, awaited, at, poll, lasted } = wake_up;
        let on_time = if matches!(awaited, Some(Awaited::Time)) { Woken::ByNews } else { Woken::ToPoll };
        let time = async {
            match at {
                Some(at) => sleep_until(self.clock.instant_of(at)).await,
                None => pending().await,
            }
        };
        let change = async {
            match awaited {
                None | Some(Awaited::Time) => pending().await,
                Some(Awaited::Attachments(wait)) => {
                    self.cache.attachments.until(|attachments| wait.is_over(|name| attachments.named(name))).await;
                    Woken::ByNews
                }
                Some(Awaited::Pods(wait)) if wait.is_held() => self.until_let_go(*wait, lasted).await,
                Some(Awaited::Pods(wait)) => self.until_tier_has_left(*wait, poll).await,
            }
        };
        let woken = tokio::select! {
            biased;
            () = time => on_time,
            woken = change => woken,
        };
        Task { repeat: woken == Woken::ToPoll, ..task }
    }

    async fn until_tier_has_left(&self, wait: PodWait, poll: Duration) -> Woken {
        let Ok(_slot) = self.watches.moving.try_acquire() else { return Woken::to_poll_after(poll).await };
        match self.watch_pods(wait).await {
            Ok(()) => Woken::ByNews,
            Err(_) => Woken::to_poll_after(BRISK_POLL).await,
        }
    }

    async fn until_let_go(&self, wait: PodWait, lasted: Duration) -> Woken {
        let (earliest, slot) = (Instant::now() + LEAST_WAIT_WHILE_HELD, self.watches.held.try_acquire());
        let may_poll = slot.is_ok() && lasted < SETTLED_BLOCK;
        let pods = async {
            match self.watch_pods(wait.clone()).await {
                Ok(()) => Woken::ByNews,
                Err(_) if may_poll => Woken::to_poll_after(BRISK_POLL_WHILE_HELD).await,
                Err(_) => pending().await,
            }
        };
        let woken = tokio::select! {
            biased;
            woken = pods, if slot.is_ok() => woken,
            woken = self.until_a_budget_opens(&wait, may_poll), if wait.has_budgets() => woken,
            else => pending().await,
        };
        sleep_until(earliest).await;
        woken
    }

    async fn until_a_budget_opens(&self, wait: &PodWait, may_poll: bool) -> Woken {
        let budgets = &self.cache.budgets;
        let current = |seen: &Budget| budgets.named(&seen.namespace, &seen.name);
        let has_opened = || budgets.is_current() && wait.a_budget_has_opened(current);
        budgets.demand.want();
        loop {
            let changed = budgets.changed();
            if has_opened() {
                let _turn = self.watches.budget_turn.lock().await;
                if has_opened() {
                    sleep(BUDGET_SPACING).await;
                    return Woken::ByNews;
                }
            }
            if budgets.is_current() || !may_poll {
                changed.await;
            } else if timeout(BRISK_POLL_WHILE_HELD, changed).await.is_err() {
                return Woken::ToPoll;
            }
        }
    }

    /// Returns once the wait is over, or the watch is.
    async fn watch_pods(&self, mut wait: PodWait) -> Result<(), Fault> {
        if self.watches.denied_at.lock().is_some_and(|at| at.elapsed() < ASK_AGAIN_AFTER) {
            return Err(Fault::permanent("RBAC does not allow watching pods"));
        }
        let opened = self.api.watch_pods(&wait.node, &wait.version).await;
        let mut changes = opened.inspect_err(|fault| self.note_failed_watch(fault))?;
        while let Some(seen) = changes.next().await {
            let (pod, still_exists) = match seen? {
                Seen::Applied(pod) => (pod, true),
                Seen::Deleted(pod) => (pod, false),
                Seen::Bookmark(_) => continue,
            };
            if !wait.is_held() {
                // A terminate may follow soon, and should not have to wait for its proof.
                self.cache.want_proofs();
            }
            if wait.is_ended_by(&pod, still_exists, self.clock.now()) {
                return Ok(());
            }
        }
        Err(Fault::unavailable("the watch has ended"))
    }

    fn note_failed_watch(&self, fault: &Fault) {
        // A fleet that is upgraded with its old RBAC keeps working, and `doctor` says what it lacks.
        if fault.code == Code::Denied && self.watches.denied_at.lock().replace(Instant::now()).is_none() {
            warn!(%fault, "cannot watch pods, so drains are polled");
        } else {
            debug!(%fault, "cannot watch a Node's pods");
        }
    }
}
