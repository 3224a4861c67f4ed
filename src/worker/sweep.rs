//! The periodic comparison of EC2 with the cluster, which finds what no message reported.

use super::Engine;
use crate::{
    cluster::bridge::Publisher,
    telemetry::METRICS,
    termination::{Fault, Hint, Instance, Survey, Task, TimeExt, mins, secs},
};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tracing::{error, warn};

const AFTER_FAILURE: Duration = secs(30);
const FAILURES_COUNT_FOR: Duration = mins(5);

/// How many sweeps in a row have failed, and when the last did.
#[derive(Default)]
pub struct Failures(Mutex<Option<(u32, Instant)>>);

impl Failures {
    pub fn are_lasting(&self) -> bool {
        self.0.lock().is_some_and(|(count, at)| count >= 2 && at.elapsed() < FAILURES_COUNT_FOR)
    }

    fn note<T>(&self, result: &Result<T, Fault>) {
        let mut failures = self.0.lock();
        *failures = result.is_err().then(|| (failures.map_or(1, |(count, _)| count.saturating_add(1)), Instant::now()));
    }
}

impl Engine {
    /// All of the cluster's Karpenter instances, and what they are to its claims.
    pub async fn survey(&self) -> Result<(Vec<Instance>, Survey), Fault> {
        let instances = self.cloud.instances_of(&self.policy.cluster).await?;
        let survey = Survey::take(&instances, &self.fresh_claims().await?, &self.policy, self.clock.now());
        Ok((instances, survey))
    }
}

/// Never returns.
pub async fn sweep_regularly(publisher: &Publisher, interval: Duration, failures: &Failures) {
    loop {
        let swept = sweep(publisher, interval).await;
        failures.note(&swept);
        let (result, pause) = match swept {
            Ok(None) => ("ok", interval),
            Ok(Some(why)) => {
                error!(why, "the sweep stopped");
                ("refused", interval)
            }
            Err(fault) => {
                warn!(%fault, "the sweep failed");
                ("failed", interval.min(AFTER_FAILURE))
            }
        };
        METRICS.sweeps.with_label_values(&[result]).inc();
        sleep(pause).await;
    }
}

/// Answers why it refused to go on, if it did.
async fn sweep(publisher: &Publisher, interval: Duration) -> Result<Option<String>, Fault> {
    let engine = &publisher.engine;
    let (_, survey) = engine.survey().await?;
    let now = engine.clock.now();
    let age = |orphan: &Instance| now.after(orphan.launched.unwrap_or(now)).as_secs();
    METRICS.orphans.set(survey.orphans.len() as i64);
    METRICS.oldest_orphan.set(survey.orphans.first().map_or(0, age) as i64);
    if survey.orphans.is_empty() && survey.ghosts.is_empty() {
        return Ok(None);
    }

    let identity = engine.identity().await?;
    let refusal = if identity.is_confirmed() { survey.implausible() } else { Some(identity.doubt(&engine.policy)) };
    let mut hints = if identity.mismatch().is_none() { survey.ghosts } else { vec![] };
    for orphan in survey.orphans.iter().take(if refusal.is_some() { 20 } else { usize::MAX }) {
        warn!(instance = %orphan.id, nodepool = orphan.nodepool, age_seconds = age(orphan), "orphan: this instance has no claim");
        if refusal.is_none() && engine.policy.terminate_orphans {
            hints.push(Hint::Orphan { instance: orphan.id.clone() });
        }
    }
    // A ghost's chain must outlast Karpenter's head start however short the interval is.
    let expires = now.plus(interval.max(secs(20)));
    publisher
        .publish(hints.into_iter().map(|hint| Task { repeat: true, ..Task::until(hint, now, expires) }).collect())
        .await;
    Ok(refusal)
}
