//! The operator's webhook. Its URL is a secret, so no error or log line here repeats any of it.

mod body;

pub use body::Gone;

use crate::model::{ClusterName, Fault, Post, secs};
use serde_json::Value;
use std::{str::FromStr, time::Duration};
use tokio::sync::Semaphore;
use ureq::{
    Agent,
    tls::{RootCerts, TlsConfig},
};
use url::Url;

const TIMEOUT: Duration = secs(10);
const IN_FLIGHT: usize = 4;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct WebhookUrl(Url);

impl FromStr for WebhookUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.map(Self).ok_or("not a URL that starts with https:// or http://")
    }
}

pub struct Webhook {
    url: WebhookUrl,
    agent: Agent,
    in_flight: Semaphore,
}

impl Webhook {
    pub fn new(url: WebhookUrl) -> Self {
        let config = Agent::config_builder()
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build());
        Self { url, agent: config.build().into(), in_flight: Semaphore::new(IN_FLIGHT) }
    }

    /// `None` where too many are under way. Waiting for them would let a hanging endpoint fill the replica with posts.
    pub async fn try_post(&self, post: &Post, cluster: &ClusterName) -> Option<Result<(), Fault>> {
        self.try_send(&body::of(post, cluster)).await
    }

    /// As `try_post`.
    pub async fn try_post_gone(&self, gone: &Gone<'_>) -> Option<Result<(), Fault>> {
        self.try_send(&body::of_gone(gone)).await
    }

    async fn try_send(&self, body: &Value) -> Option<Result<(), Fault>> {
        let _turn = self.in_flight.try_acquire().ok()?;
        let request = self.agent.post(self.url.0.as_str()).content_type("application/json");
        let body = body.to_string();
        let sent = tokio::task::spawn_blocking(move || request.send(body)).await;
        Some(match sent {
            Ok(Ok(response)) => read_answer(&response),
            Ok(Err(error)) => {
                Err(Fault::unavailable(format!("the webhook cannot be reached: {}", without_url(&error))))
            }
            Err(_) => Err(Fault::unavailable("the call to the webhook was abandoned")),
        })
    }
}

fn read_answer<T>(response: &http::Response<T>) -> Result<(), Fault> {
    let status = response.status().as_u16();
    let message = format!("the webhook answered HTTP {status}");
    let retry_after = response.headers().get(http::header::RETRY_AFTER).and_then(|value| value.to_str().ok());
    match status {
        200..300 => Ok(()),
        408 | 429 | 500.. => Err(Fault::unavailable(message).retrying_after(retry_after)),
        _ => Err(Fault::permanent(message)),
    }
}

fn without_url(error: &ureq::Error) -> String {
    match error {
        // How a failed TLS handshake arrives.
        ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData => "TLS failed".into(),
        ureq::Error::Io(error) => error.kind().to_string(),
        ureq::Error::Timeout(_) => "it did not answer in time".into(),
        ureq::Error::HostNotFound => "its host was not found".into(),
        _ => "the connection failed".into(),
    }
}
