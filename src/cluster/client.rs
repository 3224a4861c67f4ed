//! The real API server behind the `Api` trait. Every call is bounded, timed out, classified and counted.

use super::{
    Api, Changes, PodList, Write, Written,
    errors::{Asked, classify, classify_answer, is_not_served, no_answer},
    stream::Detail,
    wire::{BudgetObject, KarpenterEvent, Namespace, VolumeClaim},
};
use crate::{
    aws::EksTokens,
    model::{
        Autoscaler, Budget, Claim, Coverage, Deployment, Fault, Node, NodePool, Pod, Renewal, Restraints, Say, Shift,
        Uid, Workload, WorkloadSpec, error_chain, if_found, is_object_name, printable, secs,
    },
    runtime::step_aside_when_slow,
    telemetry::{ApiCall, Dependency, Telemetry},
};
use async_trait::async_trait;
use http::{Method, Request, header};
use jiff::Timestamp;
use kube::Client;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use std::{fmt::Display, time::Duration};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

pub const CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";
pub const NODE_POOLS: &str = "/apis/karpenter.sh/v1/nodepools";
pub const NODE_CLASSES: &str = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses";
pub const NODES: &str = "/api/v1/nodes";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
pub const LEASES: &str = "/apis/coordination.k8s.io/v1/leases";
pub const NAMESPACES: &str = "/api/v1/namespaces";
pub const PODS: &str = "/api/v1/pods";
pub const BUDGETS: &str = "/apis/policy/v1/poddisruptionbudgets";
pub const EVENTS: &str = "/api/v1/namespaces/default/events";
const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
const PAGE_SIZE: u32 = 250;
const TIMEOUT: Duration = secs(10);
/// The API server waits for webhooks, and gives up on a write after 34 s.
const WRITE_TIMEOUT: Duration = secs(40);
/// Longer than the wait for the next message.
const POD_WATCH: Duration = secs(70);
/// Each call in flight takes a connection. Reads and writes have this many each.
const IN_FLIGHT: usize = 32;
/// A write that takes longer may be waiting for a webhook. 200 of those then hold up the others for about 2 s.
const SLOW_WRITE: Duration = Duration::from_millis(400);
const SLOW_WRITES: usize = 256;

/// How a request is made, and under which name it is counted.
#[derive(Clone, Copy)]
pub struct Call {
    counted_as: ApiCall,
    waits_its_turn: bool,
    timeout: Duration,
}

impl Call {
    pub const GET: Self = Self { counted_as: ApiCall::Get, waits_its_turn: true, timeout: TIMEOUT };
    pub const LIST: Self = Self { counted_as: ApiCall::List, ..Self::GET };
    pub const REVIEW: Self = Self { counted_as: ApiCall::Review, ..Self::GET };
    /// A Lease must be renewed on time however busy the workers are.
    pub const LEASE: Self = Self { counted_as: ApiCall::Lease, waits_its_turn: false, timeout: TIMEOUT };
    /// The cache must not wait behind the passes that are waiting for it.
    pub const CHECK_CACHE: Self = Self { counted_as: ApiCall::Watch, waits_its_turn: false, timeout: TIMEOUT };
    pub const FILL_CACHE: Self = Self { timeout: secs(20), ..Self::CHECK_CACHE };
}

/// Which objects of a collection to list.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    All,
    Field(&'a str, &'a str),
    /// Those that a label selector matches.
    Label(&'a str),
}

impl Selection<'_> {
    pub(super) fn query(self) -> Option<String> {
        match self {
            Self::All => None,
            Self::Field(name, value) => Some(format!("fieldSelector={name}%3D{}", escaped(value))),
            Self::Label(key) => Some(format!("labelSelector={}", escaped(key))),
        }
    }
}

pub struct Kube {
    pub(super) client: Client,
    tokens: Option<EksTokens>,
    pub(super) telemetry: Telemetry,
    pub server: String,
    /// The context that was read, or the one that the AWS CLI would make for it. `None` in a pod.
    pub context: Option<String>,
    /// The certificates that it is trusted by, in DER.
    pub(super) authorities: Vec<Vec<u8>>,
    /// For `teardown`, where the CRD may have been removed with Karpenter.
    pub crd_is_optional: bool,
    reads: Semaphore,
    writes: Semaphore,
    slow_writes: Semaphore,
}

/// Names come from messages too, so one must stay a single path segment or query value.
pub fn escaped(text: &str) -> impl Display {
    const KEPT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    utf8_percent_encode(text, KEPT)
}

impl Kube {
    pub(super) fn new(client: Client, server: String, tokens: Option<EksTokens>, telemetry: Telemetry) -> Self {
        Self {
            client,
            tokens,
            telemetry,
            server,
            context: None,
            authorities: vec![],
            crd_is_optional: false,
            reads: Semaphore::new(IN_FLIGHT),
            writes: Semaphore::new(IN_FLIGHT),
            slow_writes: Semaphore::new(SLOW_WRITES),
        }
    }

    /// A kubeconfig's credentials are the client's to add.
    pub(super) async fn request(&self, method: Method, path: &str) -> Result<http::request::Builder, Fault> {
        let request = Request::builder().method(method).uri(path).header(header::USER_AGENT, USER_AGENT);
        match &self.tokens {
            Some(tokens) => Ok(request.header(header::AUTHORIZATION, tokens.current().await?)),
            None => Ok(request),
        }
    }

    /// Whether anything is there. A refusal shows that too, and a load balancer's own error does not.
    pub async fn answers(&self) -> bool {
        let answer = self.call(Call::CHECK_CACHE, Method::GET, "/version", None).await;
        answer.err().is_none_or(|fault| fault.http_status.is_some_and(|status| status < 500))
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub async fn call(&self, call: Call, method: Method, path: &str, body: Option<&Value>) -> Result<Vec<u8>, Fault> {
        let _turn = if call.waits_its_turn { self.reads.acquire().await.ok() } else { None };
        self.exchange(call.counted_as, method, path, body, Asked::Other, call.timeout).await
    }

    async fn exchange(
        &self,
        counted_as: ApiCall,
        method: Method,
        path: &str,
        body: Option<&Value>,
        asked: Asked,
        patience: Duration,
    ) -> Result<Vec<u8>, Fault> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let exchange = async {
            let request = (self.request(method, path).await?.header(header::CONTENT_TYPE, content_type))
                .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default().into())
                .map_err(|error| Fault::permanent(error_chain(&error)))?;
            let (head, body) = self.client.send(request).await.map_err(|error| classify(&error))?.into_parts();
            let body = body.collect_bytes().await.map_err(|error| classify(&error))?;
            if head.status.is_success() {
                return Ok(body.into());
            }
            let retry_after = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
            Err(classify_answer(head.status.as_u16(), retry_after, &body, asked))
        };
        let result = timeout(patience, exchange).await.unwrap_or_else(|_| Err(no_answer()));
        self.telemetry.metrics.count_api_call(counted_as, &result);
        self.telemetry.health.report(Dependency::Kubernetes, result.as_ref().err().filter(|fault| fault.is_outage()));
        result
    }

    pub async fn get<T: DeserializeOwned>(&self, call: Call, path: &str) -> Result<Option<T>, Fault> {
        if_found(self.call(call, Method::GET, path, None).await)?.map(|body| decode(&body)).transpose()
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, Fault> {
        self.list(Call::LIST, NODES, Selection::All).await
    }

    /// It holds one page at a time.
    pub async fn pods_in(&self, namespace: &str, take: impl FnMut(Pod)) -> Result<(), Fault> {
        let path = format!("{NAMESPACES}/{}/pods", escaped(namespace));
        self.for_each(Call::LIST, &path, Selection::All, take).await.map(drop)
    }

    async fn budgets_at(&self, path: &str) -> Result<Vec<Budget>, Fault> {
        let mut budgets = vec![];
        self.for_each(Call::LIST, path, Selection::All, |budget: BudgetObject| budgets.extend(budget.read())).await?;
        Ok(budgets)
    }

    /// A name that no object can have is not asked for, since the API server would call it a bad request for ever.
    pub(super) async fn get_named<T: DeserializeOwned>(
        &self,
        collection: &str,
        name: &str,
    ) -> Result<Option<T>, Fault> {
        if is_object_name(name) {
            self.get(Call::GET, &format!("{collection}/{}", escaped(name))).await
        } else {
            Ok(None)
        }
    }

    pub(super) fn is_absent_crd(&self, fault: &Fault) -> bool {
        self.crd_is_optional && is_not_served(fault)
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        call: Call,
        path: &str,
        selection: Selection<'_>,
    ) -> Result<Vec<T>, Fault> {
        let mut items = vec![];
        self.for_each(call, path, selection, |item| items.push(item)).await?;
        Ok(items)
    }

    /// All pages are of one moment, no older than the first call. Returns that moment's version.
    pub(super) async fn for_each<T: DeserializeOwned>(
        &self,
        call: Call,
        path: &str,
        selection: Selection<'_>,
        mut take: impl FnMut(T),
    ) -> Result<String, Fault> {
        #[derive(Deserialize)]
        struct Page<T> {
            items: Option<Vec<T>>,
            metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta,
        }
        let query = format!("{path}?{}", selection.query().unwrap_or(format!("limit={PAGE_SIZE}")));
        let mut url = query.clone();
        loop {
            let page: Page<T> = decode(&self.call(call, Method::GET, &url, None).await?)?;
            page.items.into_iter().flatten().for_each(&mut take);
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => url = format!("{query}&continue={}", escaped(&token)),
                None => return Ok(page.metadata.resource_version.unwrap_or_default()),
            }
        }
    }
}

pub fn decode<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Fault> {
    serde_json::from_slice(body)
        .map_err(|error| Fault::unavailable(printable(&format!("the API server's answer is unreadable: {error}"))))
}

fn on_node(node: &str) -> Selection<'_> {
    Selection::Field("spec.nodeName", node)
}

#[async_trait]
impl Api for Kube {
    async fn claim(&self, name: &str) -> Result<Option<Claim>, Fault> {
        self.get_named(CLAIMS, name).await
    }

    async fn claims(&self) -> Result<Vec<Claim>, Fault> {
        match self.list(Call::LIST, CLAIMS, Selection::All).await {
            Err(fault) if self.is_absent_crd(&fault) => Ok(vec![]),
            result => result,
        }
    }

    async fn node(&self, name: &str) -> Result<Option<Node>, Fault> {
        self.get_named(NODES, name).await
    }

    async fn pods(&self, node: &str) -> Result<PodList, Fault> {
        let mut pods = vec![];
        let version = self.for_each(Call::LIST, PODS, on_node(node), |pod| pods.push(pod)).await?;
        Ok(PodList { pods, version })
    }

    async fn all_pods(&self, take: &mut (dyn FnMut(Pod) + Send)) -> Result<(), Fault> {
        self.for_each(Call::LIST, PODS, Selection::All, take).await.map(drop)
    }

    async fn watch_pods(&self, node: &str, version: &str) -> Result<Changes<Pod>, Fault> {
        self.open_watch(PODS, on_node(node), version, POD_WATCH, Detail::Whole).await
    }

    async fn budgets(&self, namespace: &str) -> Result<Vec<Budget>, Fault> {
        self.budgets_at(&format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets", escaped(namespace))).await
    }

    async fn all_budgets(&self) -> Result<Vec<Budget>, Fault> {
        self.budgets_at(BUDGETS).await
    }

    async fn covered_by(&self, budget: &Budget) -> Result<Coverage, Fault> {
        let (path, selector) =
            (format!("/api/v1/namespaces/{}/pods", escaped(&budget.namespace)), budget.selector.to_string());
        let selection = if selector.is_empty() { Selection::All } else { Selection::Label(&selector) };
        let mut coverage = Coverage::default();
        self.for_each(Call::LIST, &path, selection, |pod| coverage.add(&pod)).await?;
        Ok(coverage)
    }

    async fn workload(&self, namespace: &str, workload: &Workload) -> Result<Option<WorkloadSpec>, Fault> {
        if !workload.has_replicas() && workload.kind != "DaemonSet" {
            return Ok(None);
        }
        let collection = format!("/apis/apps/v1/namespaces/{}/{}s", escaped(namespace), workload.kind.to_lowercase());
        self.get_named(&collection, &workload.name).await
    }

    async fn deployment(&self, namespace: &str, name: &str) -> Result<Option<Deployment>, Fault> {
        self.whole_deployment(namespace, name).await
    }

    async fn restraints(&self) -> Result<Restraints, Fault> {
        self.restraints_in(None).await
    }

    async fn autoscalers(&self, namespace: &str) -> Result<Vec<Autoscaler>, Fault> {
        let path = format!("/apis/autoscaling/v1/namespaces/{}/horizontalpodautoscalers", escaped(namespace));
        self.list(Call::LIST, &path, Selection::All).await
    }

    async fn namespace_label(&self, namespace: &str, key: &str) -> Result<Option<String>, Fault> {
        Ok(self.get_named::<Namespace>(NAMESPACES, namespace).await?.and_then(|namespace| namespace.label(key)))
    }

    async fn namespace_say(&self, namespace: &str) -> Result<Say, Fault> {
        Ok(self.get_named(NAMESPACES, namespace).await?.as_ref().map(Namespace::say).unwrap_or_default())
    }

    async fn volume(&self, namespace: &str, claim: &str) -> Result<Option<String>, Fault> {
        let collection = format!("/api/v1/namespaces/{}/persistentvolumeclaims", escaped(namespace));
        Ok(self.get_named(&collection, claim).await?.and_then(VolumeClaim::volume))
    }

    async fn freshest_lease(&self, name: &str) -> Result<Option<Renewal>, Fault> {
        Ok(self.leases_named(name).await?.into_iter().filter_map(|lease| lease.renewal).max())
    }

    async fn zonal_shifts(&self) -> Result<Vec<(String, Shift)>, Fault> {
        let events = self.list(Call::LIST, EVENTS, Selection::Field("involvedObject.kind", "NodePool")).await?;
        Ok(events.into_iter().filter_map(KarpenterEvent::shift).collect())
    }

    async fn nodepools(&self) -> Result<Vec<NodePool>, Fault> {
        match self.list(Call::LIST, NODE_POOLS, Selection::All).await {
            Err(fault) if is_not_served(&fault) => Ok(vec![]),
            result => result,
        }
    }

    async fn lacks_of_room(&self) -> Result<Vec<(Uid, Timestamp, String)>, Fault> {
        let (selection, mut found) = (Selection::Field("reason", "DisruptionBlocked"), vec![]);
        self.for_each(Call::LIST, EVENTS, selection, |event: KarpenterEvent| found.extend(event.lack_of_room()))
            .await?;
        Ok(found)
    }

    async fn event_messages(&self, reason: &str) -> Result<Vec<String>, Fault> {
        let events: Vec<Value> = self.list(Call::LIST, EVENTS, Selection::Field("reason", reason)).await?;
        Ok(events.iter().filter_map(|event| event["message"].as_str().map(Into::into)).collect())
    }

    async fn write(&self, write: Write<'_>, body: Value, send_by: Option<Instant>) -> Result<Written, Fault> {
        let (counted_as, method, path) = write.route();
        let asked = if matches!(write, Write::Evict(_) | Write::TryEvict(_) | Write::DeletePod(_)) {
            Asked::RemovePod
        } else {
            Asked::Other
        };
        let patience = if matches!(write, Write::CreateEvent(_)) { TIMEOUT } else { WRITE_TIMEOUT };
        let slot = self.writes.acquire().await;
        // Renewing a token takes time, which must not come between the check and the call.
        if let Some(tokens) = &self.tokens {
            tokens.current().await?;
        }
        if send_by.is_some_and(|send_by| Instant::now() > send_by) {
            return Err(Fault::stale());
        }
        let exchange = self.exchange(counted_as, method, &path, Some(&body), asked, patience);
        let answer = step_aside_when_slow(slot, SLOW_WRITE, &self.slow_writes, exchange).await?;
        write.written(&answer)
    }
}
