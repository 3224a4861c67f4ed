//! `/metrics`, `/healthz` and `/readyz`.

use super::Member;
use crate::{cluster::Cache, runtime::Clock, telemetry::Telemetry};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder, proto::MetricFamily};
use std::{collections::BTreeMap, sync::Arc};

/// What the routes answer from. With many clusters, `telemetry` and `registry` hold what those share.
pub struct Shown {
    pub telemetry: Telemetry,
    pub registry: Registry,
    pub clusters: Clusters,
}

pub enum Clusters {
    One(Arc<Cache>),
    Many(Vec<(Arc<Member>, Registry)>),
}

pub fn routes(shown: Shown) -> Router {
    let metrics = async |State(shown): State<Arc<Shown>>| {
        let text = TextEncoder::new().encode_to_string(&shown.gather());
        text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async |State(shown): State<Arc<Shown>>| answer(shown.telemetry.health.liveness())))
        .route("/readyz", get(async |State(shown): State<Arc<Shown>>| shown.readiness()))
        .with_state(Arc::new(shown))
}

impl Shown {
    fn gather(&self) -> Vec<MetricFamily> {
        let members = match &self.clusters {
            Clusters::One(cache) => {
                take_readings(&self.telemetry, Some(cache));
                return self.registry.gather();
            }
            Clusters::Many(members) => members,
        };
        for (member, _) in members {
            take_readings(&member.telemetry, member.worker.lock().as_ref().map(|worker| &worker.cluster.cache));
        }
        // The text format allows each name once.
        let mut families = BTreeMap::<String, MetricFamily>::new();
        let registries = members.iter().map(|(_, registry)| registry).chain([&self.registry]);
        for mut family in registries.flat_map(Registry::gather) {
            let series = family.take_metric();
            families.entry(family.name().into()).or_insert(family).mut_metric().extend(series);
        }
        families.into_values().collect()
    }

    /// A replica that serves any cluster is of use, and a rollout must not hang on one that is away.
    fn readiness(&self) -> (StatusCode, String) {
        let own = self.telemetry.health.readiness();
        let Clusters::Many(members) = &self.clusters else { return answer(own) };
        let (mut served, mut lines) = (0, own.clone().err().unwrap_or_default());
        for (member, _) in members {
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

fn take_readings(Telemetry { metrics, health }: &Telemetry, cache: Option<&Arc<Cache>>) {
    metrics.show_health(health);
    metrics.count_claims(&cache.map(|cache| cache.terminating()).unwrap_or_default(), Clock::System.now());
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
    use crate::{fleet::tasks::Tasks, telemetry::Health};

    #[tokio::test]
    async fn a_background_task_that_ends_fails_healthz() {
        let (mut tasks, health) = (Tasks::default(), Health::default());
        tasks.spawn("bridge", async {});
        tasks.supervise(&health).await;
        assert_eq!(answer(health.liveness()), (StatusCode::SERVICE_UNAVAILABLE, "task died: bridge\n".into()));
    }
}
