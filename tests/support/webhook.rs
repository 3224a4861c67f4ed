//! Admission webhooks that deny or fail, registered with the real API server.

use super::{
    cluster::{PODS, WEBHOOKS},
    objects,
    process::{Process, free_port, output_of, tool},
    repository, until,
    world::World,
};
use aws_smithy_types::base64;
use serde_json::{Value, json};
use tokio::net::TcpListener;

#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    /// Its service is gone, and it fails closed.
    Gone,
    /// It never answers. After the default of 10 s it fails closed, or open.
    HangsClosed,
    HangsOpen,
}

/// It sees only pods whose names start with this.
pub const HOOKED: &str = "hooked";

impl World {
    pub async fn eviction_webhook(&self, failure: Failure) {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "hooked-probe"}});
        self.webhook(failure, "CREATE", "pods/eviction", ("POST", "/eviction", eviction)).await;
    }

    /// A real TLS webhook that denies evictions. Returns the requests that it has been sent since it came into force.
    pub async fn denying_webhook(&self) -> (Process, impl Fn() -> Vec<Value> + use<>) {
        let (key, certificate, log) =
            (self.scratch.path("hook.key"), self.scratch.path("hook.crt"), self.scratch.write("reviews", ""));
        let mut openssl = tool("kubernetes", "openssl");
        openssl.args("req -x509 -newkey rsa:2048 -nodes -subj /CN=hook -addext subjectAltName=IP:127.0.0.1".split(' '));
        openssl.args(["-keyout", &key, "-out", &certificate]);
        output_of(openssl).await;
        let (mut python, port) = (tool("moto", "python"), free_port());
        python.args([&repository("tests/support/denying_webhook.py"), &port.to_string(), &certificate, &key, &log]);
        let server = Process::start(&mut python, &self.scratch.path("hook.log"));
        let webhook = json!({
            "name": "database.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            "clientConfig": {"url": format!("https://127.0.0.1:{port}/"), "caBundle": base64::encode(std::fs::read(certificate).unwrap())},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}],
            "matchConditions": [{"name": "hooked", "expression": format!("request.name.startsWith('{HOOKED}')")}],
        });
        self.cluster.create(WEBHOOKS, json!({"metadata": {"name": "database"}, "webhooks": [webhook]})).await;
        self.cluster.create(PODS, objects::pod("hooked-probe", "elsewhere")).await;
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "hooked-probe"}});
        let probe = format!("{PODS}/hooked-probe/eviction?dryRun=All");
        until("the webhook is in force", async || self.cluster.call("POST", &probe, &eviction).await.0 == 400).await;
        let requests = move || {
            let text = std::fs::read_to_string(&log).unwrap();
            let requests = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            requests.filter(|request| request["name"] != "hooked-probe").collect()
        };
        (server, requests)
    }

    pub async fn deletion_webhook(&self, failure: Failure) {
        self.webhook(failure, "DELETE", "pods", ("DELETE", "", Value::Null)).await;
    }

    /// Waits until the API server calls it for a dry run of `probe`.
    async fn webhook(
        &self,
        failure: Failure,
        operation: &str,
        resource: &str,
        (method, suffix, body): (&str, &str, Value),
    ) {
        let port = free_port();
        let webhook = |policy: &str| {
            let webhook = json!({
                "name": "broken.example.com",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "failurePolicy": policy,
                "clientConfig": {"url": format!("https://127.0.0.1:{port}/")},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}],
                "matchConditions": [{"name": "hooked", "expression": format!("request.name.startsWith('{HOOKED}')")}],
            });
            json!({"metadata": {"name": "broken"}, "webhooks": [webhook]})
        };
        self.cluster.create(PODS, objects::pod("hooked-probe", "elsewhere")).await;
        let probe = format!("{PODS}/hooked-probe{suffix}?dryRun=All");
        let until_status = async |wanted: bool| {
            until("the webhook is in force", async || {
                (self.cluster.call(method, &probe, &body).await.0 == 500) == wanted
            })
            .await
        };
        self.cluster.create(WEBHOOKS, webhook("Fail")).await;
        until_status(true).await;
        if failure == Failure::HangsOpen {
            self.cluster.patch(&format!("{WEBHOOKS}/broken"), webhook("Ignore")).await;
            until_status(false).await;
        }
        if failure != Failure::Gone {
            let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move {
                while let Ok((mut connection, _)) = listener.accept().await {
                    tokio::spawn(async move { tokio::io::copy(&mut connection, &mut tokio::io::sink()).await });
                }
            });
        }
    }
}
