//! `/metrics`, `/healthz` and `/readyz`.

use crate::{cluster::Cache, runtime::Clock, telemetry::Telemetry};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use std::sync::Arc;

pub fn routes(telemetry: Telemetry, registry: Registry, cache: Arc<Cache>) -> Router {
    let metrics = move |State(Telemetry { metrics, health })| async move {
        metrics.show_health(&health);
        metrics.count_claims(&cache.terminating(), Clock::System.now());
        let text = TextEncoder::new().encode_to_string(&registry.gather());
        text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(|State(Telemetry { health, .. })| async move { answer(health.liveness()) }))
        .route("/readyz", get(|State(Telemetry { health, .. })| async move { answer(health.readiness()) }))
        .with_state(telemetry)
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
