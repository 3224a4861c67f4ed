//! One task: its turn, its pass, and the next message of its chain.

use super::{Worker, lanes::Refusal};
use crate::{
    fleet::Pass,
    model::{Fate, Fault, Hint, Task, printable},
    policy::{Facts, Outcome, Wait, is_irreplaceable, is_replaced},
    telemetry::Dropped,
};
use std::time::Duration;
use tracing::{Instrument, debug, error_span, warn};

impl Worker {
    pub(super) async fn run(&self, task: Task, is_redelivery: bool) -> Result<Fate, Fault> {
        let facts = self.cluster.locate(task);
        let instance = facts.instance_id().map_or("", |id| id.as_str());
        // At the level of errors, so that no log level drops these fields.
        let span = error_span!("pass", claim = claim_name(&facts), instance);
        Box::pin(self.run_in_turn(facts, is_redelivery).instrument(span)).await
    }

    async fn run_in_turn(&self, facts: Facts, is_redelivery: bool) -> Result<Fate, Fault> {
        let (cluster, metrics) = (&self.cluster, &self.cluster.telemetry.metrics);
        let turn = match self.stop.drain.run_until_cancelled(self.lanes.enter(&facts, is_redelivery)).await {
            Some(Ok(turn)) => turn,
            Some(Err(Refusal::Merged)) => return Ok(Fate::Merged),
            Some(Err(Refusal::Deferred(delay))) => {
                if !is_replaced(&facts.task, cluster.clock.now()) {
                    self.redeliver(&facts.task, delay, "Backlog").await?;
                }
                return Ok(Fate::Deferred);
            }
            None => return Ok(Fate::Returned),
        };
        metrics.in_flight.inc();
        // The cache has moved on during the wait for a turn.
        let pass = turn.run(Box::pin(cluster.pass(cluster.locate(facts.task)))).await;
        metrics.in_flight.dec();
        log(&pass);

        let (fate, reason) = match &pass.outcome {
            Outcome::Done => return Ok(Fate::Done),
            Outcome::Ignored(_) => return Ok(Fate::Ignored),
            Outcome::Retry { wait, .. } => (Fate::Retry, <&str>::from(wait)),
            Outcome::Blocked { block, .. } => (Fate::Blocked, block.reason.into()),
        };
        let hint = &pass.facts.task.hint;
        if let Some((task, delay)) = pass.successor(cluster.clock.now()) {
            drop(pass);
            self.redeliver(&task, delay, reason).await?;
        } else if is_irreplaceable(hint) {
            warn!(kind = <&str>::from(hint), reason, "gave up on an event that could not be acted on in time");
            metrics.count_dropped(Dropped::Expired, 1);
        }
        Ok(fate)
    }

    async fn redeliver(&self, task: &Task, delay: Duration, reason: &str) -> Result<(), Fault> {
        self.outbox.send(task, delay).await?;
        self.cluster.telemetry.metrics.redeliveries.with_label_values(&[reason]).inc();
        Ok(())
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

fn log(Pass { facts, step, outcome }: &Pass) {
    match outcome {
        Outcome::Done => {}
        Outcome::Ignored(why) => debug!(why, "ignored"),
        Outcome::Retry { wait: Wait::Error, detail, .. } => warn!(%step, detail, "retrying after an error"),
        Outcome::Retry { detail, .. } => debug!(%step, detail, "waiting"),
        Outcome::Blocked { block, .. } if facts.task.memory.blocked == Some(block.reason) => {}
        Outcome::Blocked { block, .. } => warn!(%step, reason = %block.reason, detail = block.message, "blocked"),
    }
}
