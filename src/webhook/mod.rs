//! The operator's webhook. Its URL is a secret, so no error or log line here repeats any of it.

mod body;

pub use body::Gone;

use crate::model::{ClusterName, Fault, Post, secs};
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::client::{
    http::HttpConnector,
    orchestrator::{HttpRequest, HttpResponse},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use std::{error::Error, io, str::FromStr, time::Duration};
use tokio::{sync::Semaphore, time::timeout};
use url::{Position, Url};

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
    client: Connector,
    in_flight: Semaphore,
}

impl Webhook {
    pub fn new(url: WebhookUrl) -> Self {
        let client = Connector::builder().tls_provider(Provider::Rustls(CryptoMode::AwsLc));
        Self { url, client: client.proxy_config(ProxyConfig::from_env()).build(), in_flight: Semaphore::new(IN_FLIGHT) }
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
        Some(self.send(body).await)
    }

    async fn send(&self, body: &Value) -> Result<(), Fault> {
        let request = self.request(body).ok_or(Fault::permanent("the webhook's URL cannot be requested"))?;
        let why = match timeout(TIMEOUT, self.client.call(request)).await {
            Ok(Ok(response)) => return read_answer(&response),
            Ok(Err(error)) => without_url(&error),
            Err(_) => "it did not answer in time".into(),
        };
        Err(Fault::unavailable(format!("the webhook cannot be reached: {why}")))
    }

    fn request(&self, body: &Value) -> Option<HttpRequest> {
        let url = &self.url.0;
        // HTTP/2 would send a login as part of the host.
        let without_login = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..]);
        let mut request = http::Request::post(without_login)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")));
        if !url.username().is_empty() {
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let login: Vec<u8> = percent_decode_str(&login).collect();
            request = request.header(AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(login)));
        }
        request.body(body.to_string().into()).ok()?.try_into().ok()
    }
}

fn read_answer(response: &HttpResponse) -> Result<(), Fault> {
    let status = response.status().as_u16();
    let message = format!("the webhook answered HTTP {status}");
    match status {
        200..300 => Ok(()),
        408 | 429 | 500.. => {
            Err(Fault::unavailable(message).retrying_after(response.headers().get(RETRY_AFTER.as_str())))
        }
        _ => Err(Fault::permanent(message)),
    }
}

/// Only the kind of the error, since its text may hold the host.
fn without_url(error: &(dyn Error + 'static)) -> String {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, HostUnreachable, InvalidData, NetworkUnreachable, Other};
    let mut causes = std::iter::successors(Some(error), |error| (*error).source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind) {
        // How a failed handshake arrives.
        Some(InvalidData | Other) => "TLS failed".into(),
        Some(kind @ (ConnectionRefused | ConnectionReset | HostUnreachable | NetworkUnreachable)) => kind.to_string(),
        // A failed lookup has no kind of its own.
        _ => "its host was not found, or the connection failed".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_sent_in_its_header_and_not_in_the_address() {
        let webhook = Webhook::new("https://ops:p%40ss@hooks.example.com:8443/a?b=c".parse().unwrap());
        let request = webhook.request(&Value::Null).unwrap();
        assert_eq!(request.uri(), "https://hooks.example.com:8443/a?b=c");
        assert_eq!(request.headers().get("authorization"), Some("Basic b3BzOnBAc3M="));
    }
}
