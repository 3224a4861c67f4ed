//! One task: its turn, its pass, and the next message of its chain.

use super::{
    Worker,
    follow_up::FollowUp,
    lanes::{Lane, Origin, Turn},
    room::Refusal,
};
use crate::{
    fleet::Pass,
    model::{ClusterName, Fate, Fault, Hint, Task, printable},
    policy::{Facts, Outcome, Wait, is_irreplaceable, is_replaced},
    telemetry::Dropped,
};
use prometheus::IntGauge;
use std::{sync::Arc, time::Duration};
use tracing::{Instrument, debug, error_span, warn};

pub type Handled = (Fate, Option<FollowUp>);

impl Worker {
    pub(super) async fn run(self: &Arc<Self>, task: Task, origin: Origin) -> Result<Handled, Fault> {
        let facts = self.cluster.locate(task);
        let instance = facts.instance_id().map_or("", |id| id.as_str());
        let cluster = self.cluster.policy.entry.as_ref().map(ClusterName::as_str);
        // At the level of errors, so that no log level drops these fields.
        let span = error_span!("pass", cluster, claim = claim_name(&facts), instance);
        Box::pin(self.run_in_turn(facts, origin).instrument(span)).await
    }

    async fn run_in_turn(self: &Arc<Self>, facts: Facts, origin: Origin) -> Result<Handled, Fault> {
        let (cluster, metrics) = (&self.cluster, &self.cluster.telemetry.metrics);
        let turn = match self
            .stop
            .drain
            .run_until_cancelled(self.lanes.enter(&facts, Lane::of(&facts, &cluster.policy), origin))
            .await
        {
            Some(Ok(turn)) => turn,
            Some(Err(Refusal::Merged)) => return Ok((Fate::Merged, None)),
            Some(Err(Refusal::Deferred(delay))) => {
                if !is_replaced(&facts.task, cluster.clock.now()) {
                    self.redeliver(&facts.task, delay, "Backlog").await?;
                }
                return Ok((Fate::Deferred, None));
            }
            None => return Ok((Fate::Returned, None)),
        };
        let pass = self.pass(turn, facts.task).await;
        let (fate, reason) = match &pass.outcome {
            Outcome::Done => return Ok((Fate::Done, None)),
            Outcome::Ignored(_) => return Ok((Fate::Ignored, None)),
            Outcome::Retry { wait, .. } => (Fate::Retry, <&str>::from(wait)),
            Outcome::Blocked { block, .. } => (Fate::Blocked, block.reason.into()),
        };
        let hint = &pass.facts.task.hint;
        let (successor, follow_up) = self.what_follows(&pass, cluster.clock.now());
        if let Some((task, delay)) = successor {
            drop(pass);
            self.redeliver(&task, delay, reason).await?;
        } else if is_irreplaceable(hint) {
            warn!(kind = <&str>::from(hint), reason, "gave up on an event that could not be acted on in time");
            metrics.count_dropped(Dropped::Expired, 1);
        }
        Ok((fate, follow_up))
    }

    pub(super) async fn pass(&self, turn: Turn<'_>, task: Task) -> Pass {
        let _counted = InFlight::new(&self.cluster.telemetry.metrics.in_flight);
        // The cache has moved on during the wait for a turn.
        let pass = turn.run(Box::pin(self.cluster.pass(self.cluster.locate(task)))).await;
        log(&pass);
        pass
    }

    async fn redeliver(&self, task: &Task, delay: Duration, reason: &str) -> Result<(), Fault> {
        self.outbox.send(&self.cluster, task, delay).await?;
        self.cluster.telemetry.metrics.redeliveries.with_label_values(&[reason]).inc();
        Ok(())
    }
}

/// Counts a pass for as long as it runs, however it ends.
struct InFlight<'a>(&'a IntGauge);

impl<'a> InFlight<'a> {
    fn new(gauge: &'a IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn claim_name(facts: &Facts) -> String {
    if let Some(claim) = facts.claim() {
        claim.meta.name.clone()
    } else if let Hint::Claim { name, .. } = &facts.task.hint {
        printable(name)
    } else if let Hint::Follow { record } = &facts.task.hint {
        record.name.as_deref().map(printable).unwrap_or_default()
    } else {
        String::new()
    }
}

fn log(Pass { facts, step, outcome, .. }: &Pass) {
    match outcome {
        Outcome::Done => {}
        Outcome::Ignored(why) => debug!(why, "ignored"),
        Outcome::Retry { wait: Wait::Error, detail, .. } => warn!(%step, detail, "retrying after an error"),
        Outcome::Retry { detail, .. } => debug!(%step, detail, "waiting"),
        Outcome::Blocked { block, .. } if facts.task.memory.blocked == Some(block.reason) => {}
        Outcome::Blocked { block, .. } => warn!(%step, reason = %block.reason, detail = block.message, "blocked"),
    }
}
