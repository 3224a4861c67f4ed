//! `/metrics`, `/healthz` and `/readyz`.

use super::{HEALTH, METRICS};
use crate::{clock::Clock, cluster::Cache};
use axum::{Router, http::StatusCode, http::header::CONTENT_TYPE, routing::get};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use std::sync::Arc;

pub fn routes(registry: Registry, cache: Arc<Cache>) -> Router {
    let metrics = move || async move {
        HEALTH.export();
        METRICS.count_claims(&cache.terminating(), Clock::System.now());
        let text = TextEncoder::new().encode_to_string(&registry.gather());
        text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(|| async { answer(HEALTH.liveness()) }))
        .route("/readyz", get(|| async { answer(HEALTH.readiness()) }))
}

fn answer(check: Result<(), String>) -> (StatusCode, String) {
    check.map_or_else(|why| (StatusCode::SERVICE_UNAVAILABLE, why), |()| (StatusCode::OK, "ok\n".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_background_task_that_ends_fails_healthz() {
        let mut tasks = crate::cli::Tasks::default();
        tasks.spawn("bridge", async {});
        tasks.supervise().await;
        assert_eq!(answer(HEALTH.liveness()), (StatusCode::SERVICE_UNAVAILABLE, "task died: bridge\n".into()));
    }
}
