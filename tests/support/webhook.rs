//! Admission webhooks that fail, registered with the real API server.

use super::{
    cluster::{PODS, WEBHOOKS},
    objects,
    process::free_port,
    until,
    world::World,
};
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
