//! An endpoint for `--webhook`.

use super::{eventually, serve};
use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use parking_lot::Mutex;
use serde_json::Value;
use std::sync::Arc;

/// The part of the URL that must never be printed.
pub const SECRET: &str = "T0SECRET";

#[derive(Clone, Default)]
pub struct Receiver {
    pub url: String,
    /// The `Authorization` header of the last post.
    pub login: Arc<Mutex<Option<String>>>,
    accepted: Arc<Mutex<Vec<Value>>>,
    /// The status to answer in place of accepting. 0 means never to answer.
    failure: Arc<Mutex<Option<u16>>>,
}

impl Receiver {
    pub async fn start() -> Self {
        let receiver = Self::default();
        let router = Router::new().route(&format!("/{SECRET}"), post(Self::answer)).with_state(receiver.clone());
        Self { url: format!("{}/{SECRET}", serve(router).await), ..receiver }
    }

    async fn answer(State(receiver): State<Self>, headers: HeaderMap, body: String) -> StatusCode {
        *receiver.login.lock() = headers.get("authorization").map(|login| login.to_str().unwrap().into());
        let failure = *receiver.failure.lock();
        match failure {
            Some(0) => std::future::pending().await,
            Some(status) => StatusCode::from_u16(status).unwrap(),
            None => {
                receiver.accepted.lock().push(serde_json::from_str(&body).unwrap());
                StatusCode::OK
            }
        }
    }

    pub fn fail(&self, status: Option<u16>) {
        *self.failure.lock() = status;
    }

    pub fn posts(&self, kind: &str) -> Vec<Value> {
        self.accepted.lock().iter().filter(|post| post["type"] == kind).cloned().collect()
    }

    pub async fn until_posts(&self, kind: &str, count: usize) -> Vec<Value> {
        eventually(&format!("{count} posts of type {kind}"), async || {
            Some(self.posts(kind)).filter(|posts| posts.len() >= count)
        })
        .await
    }
}
