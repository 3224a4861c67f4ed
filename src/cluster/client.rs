//! The real API server behind the `Api` trait. Every call is bounded, timed out, classified and counted.

use super::{Api, Write, Written};
use crate::{
    classify,
    telemetry::{Dependency, HEALTH, METRICS, metrics::count_call},
    termination::{Budget, Claim, Code, Fault, Node, Pod, Renewal, secs},
    text::{chain, printable},
};
use anyhow::anyhow;
use async_trait::async_trait;
use http::{Method, Request, header};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::PersistentVolumeClaim, policy::v1::PodDisruptionBudget};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    core::{Selector, SelectorExt},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use std::{fmt::Display, path::Path, time::Duration};
use tokio::{sync::Semaphore, time::timeout};

pub const CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";
pub const NODES: &str = "/api/v1/nodes";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
pub const PAGE_SIZE: u32 = 250;
const TIMEOUT: Duration = secs(10);
/// Each call in flight takes a connection.
const IN_FLIGHT: usize = 32;

pub struct Kube {
    pub(super) client: Client,
    pub server: String,
    /// For `teardown`, where the CRD may have been removed with Karpenter.
    pub crd_is_optional: bool,
    slots: Semaphore,
}

/// Names come from messages too, so one must stay a single path segment or query value.
pub fn escaped(text: &str) -> impl Display {
    const KEPT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    utf8_percent_encode(text, KEPT)
}

impl Kube {
    pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> anyhow::Result<Self> {
        let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
        // A kubeconfig that was asked for and does not load must not fall back to the cluster we run in.
        let asked = context.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty());
        let config = match kubeconfig.map(Kubeconfig::read_from) {
            Some(Ok(file)) => Config::from_custom_kubeconfig(file, &options).await,
            Some(Err(error)) => Err(error),
            None => match Config::from_kubeconfig(&options).await {
                Err(error) if !asked => Config::incluster().map_err(|_| error),
                result => result,
            },
        };
        let mut config = config.map_err(|error| match error {
            // The parser's own message quotes the file, which holds tokens.
            KubeconfigError::Parse(_) => anyhow!("the kubeconfig is not valid; `kubectl config view` shows where"),
            error => anyhow!("cannot load the kubeconfig: {}", chain(&error)),
        })?;
        config.default_retry = false;
        config.connect_timeout = Some(secs(5));
        let url = &config.cluster_url;
        let server = format!(
            "{}{}",
            url.host().unwrap_or_default(),
            url.port().map_or(String::new(), |port| format!(":{port}"))
        );
        let client =
            Client::try_from(config).map_err(|error| anyhow!("cannot use the kubeconfig: {}", chain(&error)))?;
        Ok(Self { client, server, crd_is_optional: false, slots: Semaphore::new(IN_FLIGHT) })
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// `operation` labels the call in metrics.
    pub async fn call(
        &self,
        operation: &str,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Vec<u8>, Fault> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = (Request::builder().method(method).uri(path))
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
            .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default().into())
            .map_err(|error| Fault::permanent(chain(&error)))?;
        let exchange = async {
            let (head, body) =
                self.client.send(request).await.map_err(|error| classify::kubernetes(&error))?.into_parts();
            let body = body.collect_bytes().await.map_err(|error| classify::kubernetes(&error))?;
            if head.status.is_success() {
                return Ok(body.into());
            }
            let retry_after = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
            Err(classify::kubernetes_answer(head.status.as_u16(), retry_after, &body, operation == "evict"))
        };
        // A Lease must be renewed on time however busy the workers are.
        let _slot = if operation == "lease" { None } else { self.slots.acquire().await.ok() };
        let result = timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(Fault::unavailable("the API server did not answer in time")));
        count_call(&METRICS.api_calls, operation, &result);
        HEALTH.report(Dependency::Kubernetes, result.as_ref().err().filter(|fault| fault.is_outage()));
        result
    }

    pub async fn get<T: DeserializeOwned>(&self, operation: &str, path: &str) -> Result<Option<T>, Fault> {
        match self.call(operation, Method::GET, path, None).await {
            Err(fault) if fault.code == Code::NotFound => Ok(None),
            result => decode(&result?).map(Some),
        }
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, Fault> {
        self.list("list", NODES, None).await
    }

    /// All pages are of one moment, no older than the first call.
    pub async fn list<T: DeserializeOwned>(
        &self,
        operation: &str,
        path: &str,
        field: Option<(&str, &str)>,
    ) -> Result<Vec<T>, Fault> {
        #[derive(Deserialize)]
        struct Page<T> {
            items: Option<Vec<T>>,
            metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta,
        }
        let query = match field {
            Some((name, value)) => format!("{path}?fieldSelector={name}%3D{}", escaped(value)),
            None => format!("{path}?limit={PAGE_SIZE}"),
        };
        let (mut items, mut url) = (vec![], query.clone());
        loop {
            let page: Page<T> = decode(&self.call(operation, Method::GET, &url, None).await?)?;
            items.extend(page.items.into_iter().flatten());
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => url = format!("{query}&continue={}", escaped(&token)),
                None => return Ok(items),
            }
        }
    }
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(body)
        .map_err(|error| Fault::unavailable(printable(&format!("the API server's answer is unreadable: {error}"))))
}

fn pod_path(pod: &Pod) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", escaped(&pod.namespace), escaped(&pod.name))
}

#[async_trait]
impl Api for Kube {
    async fn claim(&self, name: &str) -> Result<Option<Claim>, Fault> {
        self.get("get", &format!("{CLAIMS}/{}", escaped(name))).await
    }

    async fn claims(&self) -> Result<Vec<Claim>, Fault> {
        match self.list("list", CLAIMS, None).await {
            Err(fault) if self.crd_is_optional && fault.message == classify::NOT_SERVED => Ok(vec![]),
            result => result,
        }
    }

    async fn node(&self, name: &str) -> Result<Option<Node>, Fault> {
        self.get("get", &format!("{NODES}/{}", escaped(name))).await
    }

    async fn pods(&self, node: &str) -> Result<Vec<Pod>, Fault> {
        self.list("list", "/api/v1/pods", Some(("spec.nodeName", node))).await
    }

    async fn budgets(&self, namespace: &str, pods: &[Pod]) -> Result<Vec<Budget>, Fault> {
        let path = format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets", escaped(namespace));
        let convert = |budget: PodDisruptionBudget| {
            let (spec, status) = (budget.spec?, budget.status.unwrap_or_default());
            let selector = Selector::try_from(spec.selector?).ok()?;
            let covered = pods.iter().filter(|pod| pod.namespace == namespace && selector.matches(&pod.labels));
            Some(Budget {
                name: budget.metadata.name?,
                covers: covered.map(|pod| pod.uid.clone()).collect(),
                allows_healthy: status.disruptions_allowed > 0
                    && status.observed_generation >= budget.metadata.generation,
                allows_unhealthy: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow")
                    || status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy,
            })
        };
        Ok(self.list("list", &path, None).await?.into_iter().filter_map(convert).collect())
    }

    async fn volume(&self, namespace: &str, claim: &str) -> Result<Option<String>, Fault> {
        let path = format!("/api/v1/namespaces/{}/persistentvolumeclaims/{}", escaped(namespace), escaped(claim));
        Ok(self.get::<PersistentVolumeClaim>("get", &path).await?.and_then(|claim| claim.spec?.volume_name))
    }

    async fn freshest_lease(&self, name: &str) -> Result<Option<Renewal>, Fault> {
        let leases: Vec<Lease> =
            self.list("lease", "/apis/coordination.k8s.io/v1/leases", Some(("metadata.name", name))).await?;
        let renewal = |lease: Lease| {
            let spec = lease.spec?;
            let lasts = secs(spec.lease_duration_seconds.unwrap_or(15).unsigned_abs().into());
            Some(Renewal { at: spec.renew_time.or(spec.acquire_time)?.0, lasts })
        };
        Ok(leases.into_iter().filter_map(renewal).max())
    }

    async fn write(&self, write: Write<'_>, body: Value) -> Result<Written, Fault> {
        let (operation, method, path) = match write {
            Write::PatchClaim(name) => ("patch", Method::PATCH, format!("{CLAIMS}/{}", escaped(name))),
            Write::PatchClaimStatus(name) => ("patch", Method::PATCH, format!("{CLAIMS}/{}/status", escaped(name))),
            Write::DeleteClaim(name) => ("delete", Method::DELETE, format!("{CLAIMS}/{}", escaped(name))),
            Write::PatchNode(name) => ("patch", Method::PATCH, format!("{NODES}/{}", escaped(name))),
            Write::DeleteNode(name) => ("delete", Method::DELETE, format!("{NODES}/{}", escaped(name))),
            Write::Evict(pod) => ("evict", Method::POST, format!("{}/eviction", pod_path(pod))),
            Write::DeletePod(pod) => ("delete", Method::DELETE, pod_path(pod)),
            Write::CreateEvent => ("event", Method::POST, "/api/v1/namespaces/default/events".into()),
        };
        let answer = self.call(operation, method, &path, Some(&body)).await?;
        // A deletion that is complete answers with a Status in place of the object.
        Ok(match write {
            Write::PatchClaim(_) | Write::PatchClaimStatus(_) => Written::Claim(decode(&answer)?),
            Write::PatchNode(_) => Written::Node(decode(&answer)?),
            Write::DeleteClaim(_) => decode(&answer).map_or(Written::Nothing, Written::Claim),
            Write::DeleteNode(_) => decode(&answer).map_or(Written::Nothing, Written::Node),
            Write::Evict(_) | Write::DeletePod(_) | Write::CreateEvent => Written::Nothing,
        })
    }
}
