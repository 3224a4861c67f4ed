//! `/metrics`, `/healthz` and `/readyz`.

use super::entry::Entry;
use crate::{fleet::worker::Member, runtime::Clock, telemetry::Telemetry};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder, proto::MetricFamily};
use std::{collections::BTreeMap, sync::Arc};

/// What the routes answer from.
struct Shown {
    /// What the clusters share. The only cluster has the same.
    telemetry: Telemetry,
    members: Vec<Arc<Member>>,
    registries: Vec<Registry>,
}

pub fn routes(fleet: &Telemetry, entries: &[Arc<Entry>]) -> prometheus::Result<Router> {
    let members: Vec<_> = entries.iter().map(|entry| entry.member.clone()).collect();
    let of_the_fleet = members.iter().any(|member| member.is_listed).then(|| fleet.metrics.registry_of_the_fleet());
    let registries = entries.iter().map(|entry| entry.member.telemetry.metrics.registry(&entry.policy));
    let registries = registries.chain(of_the_fleet).collect::<Result<_, _>>()?;
    let metrics = async |State(shown): State<Arc<Shown>>| {
        let text = TextEncoder::new().encode_to_string(&shown.gather());
        text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Ok(Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async |State(shown): State<Arc<Shown>>| answer(shown.telemetry.health.liveness())))
        .route("/readyz", get(async |State(shown): State<Arc<Shown>>| shown.readiness()))
        .with_state(Arc::new(Shown { telemetry: fleet.clone(), members, registries })))
}

impl Shown {
    fn gather(&self) -> Vec<MetricFamily> {
        self.members.iter().for_each(|member| take_readings(member));
        // The text format allows each name once.
        let mut families = BTreeMap::<String, MetricFamily>::new();
        for mut family in self.registries.iter().flat_map(Registry::gather) {
            let series = family.take_metric();
            families.entry(family.name().into()).or_insert(family).mut_metric().extend(series);
        }
        families.into_values().collect()
    }

    /// A replica that serves any cluster is of use, and a rollout must not hang on one that is away.
    fn readiness(&self) -> (StatusCode, String) {
        let own = self.telemetry.health.readiness();
        let (mut served, mut lines) = (0, own.clone().err().unwrap_or_default());
        for member in &self.members {
            match member.telemetry.health.readiness() {
                Ok(()) => served += 1,
                Err(why) => {
                    let is_its_own = |line: &&str| own.as_ref().err().is_none_or(|shared| !shared.contains(line));
                    lines
                        .extend(why.lines().filter(is_its_own).map(|line| format!("cluster {}: {line}\n", member.key)));
                }
            }
        }
        if served == 0 || own.is_err() { answer(Err(lines)) } else { (StatusCode::OK, format!("ok\n{lines}")) }
    }
}

fn take_readings(member: &Member) {
    let Telemetry { metrics, health } = &member.telemetry;
    metrics.show_health(health);
    let cache = member.worker.lock().as_ref().map(|worker| worker.cluster.cache.clone());
    let (terminating, moves) = cache.map(|cache| (cache.terminating(), cache.moves())).unwrap_or_default();
    metrics.count_claims(&terminating, Clock::System.now());
    metrics.moves_in_flight.set(moves.iter().filter(|(_, listed)| listed.is_open()).count() as i64);
}

fn answer(check: Result<(), String>) -> (StatusCode, String) {
    match check {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fleet::replica::tasks::Tasks, telemetry::Health};

    #[tokio::test]
    async fn a_background_task_that_ends_fails_healthz() {
        let (mut tasks, health) = (Tasks::default(), Health::default());
        tasks.spawn("bridge", async {});
        tasks.supervise(&health).await;
        assert_eq!(answer(health.liveness()), (StatusCode::SERVICE_UNAVAILABLE, "task died: bridge\n".into()));
    }
}
