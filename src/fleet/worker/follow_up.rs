//! Carries a claim on in this replica, pass by pass as it is woken, until its chain's next message is due.
//!
//! That message is already in the queue, or is the resync's. So nothing here needs to last, and the claim keeps its
//! one chain.

use super::{
    Worker,
    lanes::{Lane, Origin},
};
use crate::{
    fleet::{Pass, WakeUp},
    model::{Task, TimeExt, secs},
    policy::{Outcome, rung_above},
};
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout_at},
};
use tracing::{Instrument, Span, debug};

/// How many a replica runs at most. Further claims go by their messages alone.
pub const MOST_FOLLOW_UPS: usize = 4096;
/// The delay of a message that only stands by for a follow-up.
const FALLBACK: Duration = secs(15);
/// The message may go to another replica, and two passes at once would make each call twice.
const LAST_START: Duration = Duration::from_millis(250);
/// A message that is further off than this is no fallback for a claim that has begun to move.
const NEAR: Duration = secs(60);

pub struct FollowUp {
    worker: Arc<Worker>,
    wake_up: WakeUp,
    /// When the chain's next message arrives, or the resync's.
    due: Instant,
    span: Span,
    _place: OwnedSemaphorePermit,
}

impl FollowUp {
    pub(super) async fn run(self) {
        let Self { worker, wake_up, due, span, _place } = self;
        let mut next = Some(wake_up);
        let run = async {
            while let Some(wake_up) = next.take() {
                next = worker.once_woken(wake_up, due).await;
            }
        };
        worker.stop.abandon.run_until_cancelled(run.instrument(span)).await;
    }
}

impl Worker {
    /// The chain's next message with its delay, and what this replica does until then.
    pub(super) fn what_follows(
        self: &Arc<Self>,
        pass: &Pass,
        now: Timestamp,
    ) -> (Option<(Task, Duration)>, Option<FollowUp>) {
        // Without a claim, what a pass learns is kept only in its message.
        let wake_up = (pass.can_be_woken() && pass.facts.claim().is_some()).then(|| pass.wake_up(now)).flatten();
        let Some((wake_up, place)) =
            wake_up.and_then(|next| Some((next, self.follow_ups.clone().try_acquire_owned().ok()?)))
        else {
            return (pass.successor(now), None);
        };
        let delay = if matches!(pass.outcome, Outcome::Retry { .. }) { FALLBACK } else { as_delivered(wake_up.poll) };
        let successor = pass.successor_after(delay, now);
        let due = match successor {
            Some(_) => Instant::now() + delay,
            None => self.cluster.clock.instant_of(pass.facts.task.expires),
        };
        (successor, Some(FollowUp { worker: self.clone(), wake_up, due, span: Span::current(), _place: place }))
    }

    async fn once_woken(&self, wake_up: WakeUp, due: Instant) -> Option<WakeUp> {
        let (last_start, clock) = (due.checked_sub(LAST_START)?, self.cluster.clock);
        let is_far = || due > Instant::now() + NEAR;
        if Instant::now() >= last_start {
            return None;
        }
        let (unwoken, has_timer) =
            (wake_up.task.clone(), wake_up.at.is_some_and(|at| clock.instant_of(at) < last_start));
        let woken = timeout_at(last_start, self.cluster.until_woken(wake_up));
        let task = match self.stop.drain.run_until_cancelled(woken).await {
            Some(woken) => woken.ok()?,
            None if has_timer || is_far() => return self.hand_over(unwoken, due).await,
            None => return None,
        };
        self.cluster.telemetry.metrics.wake_ups.inc();
        if is_far() {
            return self.hand_over(task, due).await;
        }
        let facts = self.cluster.locate(task);
        let turn =
            timeout_at(last_start, self.lanes.enter(&facts, Lane::of(&facts, &self.cluster.policy), Origin::FollowUp));
        let turn = self.stop.drain.run_until_cancelled(turn).await?.ok()?.ok()?;
        Box::pin(self.pass(turn, facts.task)).await.wake_up(clock.now())
    }

    /// Starts a chain that covers the time until `due`, which ends this follow-up.
    async fn hand_over(&self, task: Task, due: Instant) -> Option<WakeUp> {
        let expires = self.cluster.clock.now().plus(due - Instant::now()).min(task.expires);
        if let Err(fault) = self.outbox.send(&self.cluster, &Task { expires, ..task }, Duration::ZERO).await {
            debug!(%fault, "cannot send a wake-up, so the claim waits for its next message");
        }
        None
    }
}

/// RabbitMQ rounds a delay up, and the watch must last until the message comes.
fn as_delivered(delay: Duration) -> Duration {
    secs(rung_above(delay.as_secs()))
}
