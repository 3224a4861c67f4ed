//! The leader's watch over drift: it exports what is held, and sends a task for each claim to roll or to tell of.

use super::Publisher;
use crate::{
    fleet::drift::{Depth, DriftSurvey},
    model::{Claim, Hint, Task, TimeExt, Uid, secs},
    policy::{Mode, is_owed_word},
    runtime::RECHECK,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::{Instant, sleep};
use tracing::warn;

const BETWEEN_ROUNDS: Duration = secs(1);
/// A claim that has not begun this long after its task was sent gives its place to the next.
const BEGINS_WITHIN: Duration = secs(15);
const AFTER_FAILURE: Duration = secs(30);

/// Never returns.
pub async fn watch_drift(publisher: &Publisher) {
    let cluster = &publisher.cluster;
    loop {
        cluster.cache.until_current().await;
        match cluster.survey_drift(cluster.cache.claims.all(), Depth::Fixes).await {
            Ok(survey) => {
                cluster.telemetry.metrics.show_drift(&survey.drifts, cluster.clock.now());
                if let Err(fault) = &survey.nodepools {
                    warn!(%fault, "cannot list NodePools, so their budgets are not shown and no roll begins");
                }
                if cluster.policy.rolling.is_ever_on() {
                    roll(publisher, &survey).await;
                } else {
                    sleep(cluster.policy.resync_interval).await;
                }
            }
            Err(fault) => {
                warn!(%fault, "the survey of drifted claims failed");
                sleep(cluster.policy.resync_interval.min(AFTER_FAILURE)).await;
            }
        }
    }
}

/// Returns once the survey is out of date.
async fn roll(publisher: &Publisher, survey: &DriftSurvey) {
    let (cluster, mut sent) = (&publisher.cluster, BTreeMap::<Uid, Instant>::new());
    let mut has_told = false;
    let surveyed: BTreeSet<_> = survey.drifts.iter().map(|drift| standing(&drift.claim)).collect();
    while survey.age() < cluster.policy.resync_interval {
        let starting: BTreeSet<_> =
            sent.iter().filter(|(_, at)| at.elapsed() < BEGINS_WITHIN).map(|(claim, _)| claim.clone()).collect();
        let drifted = cluster.cache.claims.all().into_iter().filter(|claim| claim.drifted_at().is_some());
        // Moved pods may have landed on other drifted Nodes.
        if survey.may_be_repeated() && drifted.map(|claim| standing(&claim)).collect::<BTreeSet<_>>() != surveyed {
            return;
        }
        let line = cluster.line_up(survey, cluster.gate(None)).into_iter();
        let line = line.filter(|(drift, bar)| bar.is_none() && !sent.contains_key(&drift.claim.meta.uid));
        let line = line.map(|(drift, _)| drift.claim.clone());
        // In `observe` no roll ends, so none would make way for the next.
        let is_dry = cluster.policy.mode == Mode::Observe;
        let next = if is_dry { line.collect() } else { cluster.within_roll_limit(line, &starting) };
        sent.extend(next.iter().map(|claim| (claim.meta.uid.clone(), Instant::now())));
        // Only once no place is free, or a pass that is to tell would take it ahead of those that clear.
        let may_tell = next.is_empty() && starting.is_empty() && !std::mem::replace(&mut has_told, true);
        send(publisher, if may_tell { owed_word(publisher, survey) } else { next }).await;
        sleep(if survey.drifts.is_empty() { RECHECK } else { BETWEEN_ROUNDS }).await;
    }
}

fn standing(claim: &Claim) -> (Uid, bool) {
    (claim.meta.uid.clone(), claim.is_rolling())
}

fn owed_word(publisher: &Publisher, survey: &DriftSurvey) -> Vec<Arc<Claim>> {
    let (cluster, gate) = (&publisher.cluster, publisher.cluster.gate(None));
    let owed = cluster.line_up(survey, gate).into_iter().map(|(drift, _)| drift).filter(|drift| {
        gate.is_due(&drift.claim) && is_owed_word(&drift.claim, &drift.lasting_blockers(), &cluster.policy, gate.now)
    });
    owed.map(|drift| drift.claim.clone()).collect()
}

async fn send(publisher: &Publisher, claims: Vec<Arc<Claim>>) {
    let (now, lasts) = (publisher.cluster.clock.now(), publisher.cluster.policy.resync_interval);
    let tasks = claims.iter().map(|claim| Task::of_resync(Hint::claim(claim), now, now.plus(lasts)));
    publisher.publish(tasks.collect()).await;
}
