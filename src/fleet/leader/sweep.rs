//! The periodic comparison of EC2 with the cluster, which finds what no message reported.

use super::{Publisher, announce};
use crate::{
    model::{Fault, Instance, Task, TimeExt, secs},
    runtime::BELIEVED_FOR,
};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tracing::{error, warn};

const AFTER_FAILURE: Duration = secs(30);
/// How many orphans are logged where there are too many to believe.
const EXAMPLES: usize = 20;

/// How many sweeps in a row have failed, and when the last did.
#[derive(Default)]
pub struct Failures(Mutex<Option<(u32, Instant)>>);

impl Failures {
    pub fn are_lasting(&self) -> bool {
        self.0.lock().is_some_and(|(count, at)| count >= 2 && at.elapsed() < BELIEVED_FOR)
    }

    fn note<T>(&self, result: &Result<T, Fault>) {
        let mut failures = self.0.lock();
        let before = failures.map_or(0, |(count, _)| count);
        *failures = result.is_err().then(|| (before.saturating_add(1), Instant::now()));
    }
}

enum Swept {
    Through,
    /// Why no orphan was ended.
    Refused(String),
}

/// Never returns.
pub async fn sweep_regularly(publisher: &Publisher, failures: &Failures) {
    let interval = publisher.cluster.policy.sweep_interval;
    loop {
        let swept = sweep(publisher, interval).await;
        failures.note(&swept);
        let (result, pause) = match swept {
            Ok(Swept::Through) => ("ok", interval),
            Ok(Swept::Refused(why)) => {
                error!(why, "the sweep stopped");
                ("refused", interval)
            }
            Err(fault) => {
                warn!(%fault, "the sweep failed");
                ("failed", interval.min(AFTER_FAILURE))
            }
        };
        publisher.cluster.telemetry.metrics.sweeps.with_label_values(&[result]).inc();
        sleep(pause).await;
    }
}

async fn sweep(publisher: &Publisher, interval: Duration) -> Result<Swept, Fault> {
    let cluster = &publisher.cluster;
    let survey = cluster.survey().await?;
    let now = cluster.clock.now();
    let age = |orphan: &Instance| now.after(orphan.launched.unwrap_or(now)).as_secs();
    cluster.telemetry.metrics.orphans.set(survey.orphans.len() as i64);
    cluster.telemetry.metrics.oldest_orphan.set(survey.orphans.first().map_or(0, age) as i64);
    if survey.orphans.is_empty() && survey.dead_claims.is_empty() {
        return Ok(Swept::Through);
    }

    let identity = cluster.identity().await?;
    let refusal = survey.refusal(&identity, &cluster.policy);
    let logged = if refusal.is_some() { EXAMPLES } else { survey.orphans.len() };
    for orphan in survey.orphans.iter().take(logged) {
        warn!(instance = %orphan.id, nodepool = orphan.nodepool, age_seconds = age(orphan), "orphan: this instance has no claim");
    }
    let hints = survey.hints(&identity, &cluster.policy);
    publisher.publish(hints.into_iter().map(|hint| Task::of_sweep(hint, now, interval)).collect()).await;
    if refusal.is_none() {
        announce::orphans(cluster, &survey).await;
    }
    Ok(refusal.map_or(Swept::Through, Swept::Refused))
}
