//! Real servers on loopback, and the scripted ones that no real server can stand in for.
//! The scenarios, the tests of the clients, the demo and the benchmark share this; each uses a part.
#![allow(dead_code, unused_imports)]

pub mod account;
pub mod apps;
pub mod aws;
pub mod cloud;
pub mod cluster;
pub mod controllers;
pub mod drift;
pub mod ec2;
pub mod estate;
pub mod etcd;
pub mod fast_sqs;
pub mod gateway;
pub mod karpenter;
pub mod objects;
pub mod process;
pub mod proxy;
pub mod rabbitmq;
pub mod real_karpenter;
pub mod reaper;
pub mod receiver;
pub mod tenants;
pub mod terminal;
pub mod webhook;
pub mod world;

use std::time::Duration;
use tokio::time::{Instant, sleep};

pub const ACCOUNT: &str = "123456789012";
pub const REGION: &str = "us-west-2";
pub const CLUSTER: &str = "blue";

/// Only ends a test that would hang. No test measures speed.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn ago(seconds: i64) -> String {
    jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() - seconds).unwrap().to_string()
}

pub async fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    within(PATIENCE, what, probe).await
}

pub async fn within<T>(patience: Duration, what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let end = Instant::now() + patience;
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(Instant::now() < end, "gave up waiting until {what}");
        sleep(Duration::from_millis(100)).await;
    }
}

pub async fn until(what: &str, mut probe: impl AsyncFnMut() -> bool) {
    eventually(what, async || probe().await.then_some(())).await;
}

/// Serves on a free loopback port for as long as the runtime lasts, and returns the URL.
pub async fn serve(router: axum::Router) -> String {
    use axum::serve::ListenerExt;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), router).into_future());
    url
}

/// kube's client does for any HTTP server, which saves a dependency.
pub fn http_client(url: &str, token: Option<&str>) -> kube::Client {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let mut config = kube::Config::new(url.parse().unwrap());
    (config.accept_invalid_certs, config.default_retry, config.proxy_url) = (true, false, None);
    config.auth_info.token = token.map(|token| token.to_owned().into());
    config.try_into().unwrap()
}

/// Status 0 means no answer.
pub async fn exchange(
    client: &kube::Client,
    method: &str,
    path: &str,
    content_type: &str,
    body: Vec<u8>,
) -> (u16, String) {
    let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
    let answer = async {
        let (head, body) = client.send(request.body(body.into()).unwrap()).await.ok()?.into_parts();
        Some((head.status.as_u16(), String::from_utf8_lossy(&body.collect_bytes().await.ok()?).into()))
    };
    tokio::time::timeout(secs(60), answer).await.ok().flatten().unwrap_or_default()
}

pub async fn http_get(client: &kube::Client, path: &str) -> (u16, String) {
    exchange(client, "GET", path, "text/plain", vec![]).await
}
