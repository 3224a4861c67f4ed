//! A real etcd and kube-apiserver. `controllers.rs` adds the rest of the control plane.

use super::{
    exchange, http_client, http_get,
    process::{Process, Scratch, free_port, output_of, tool},
    repository, until,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    ops::Deref,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

pub const CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";
pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const ALL_PODS: &str = "/api/v1/pods";
pub const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
pub const VOLUME_CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
pub const VOLUMES: &str = "/api/v1/persistentvolumes";
pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
pub const REPLICA_SETS: &str = "/apis/apps/v1/namespaces/default/replicasets";
pub const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
pub const KARPENTER_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-public/leases";
pub const EVENTS: &str = "/api/v1/namespaces/default/events";
pub const ADMIN_TOKEN: &str = "admin-token";
/// A user with no permissions.
pub const NOBODY_TOKEN: &str = "nobody-token";

const AUTHENTICATOR: &str = "authenticator.kubeconfig";

/// How many this process has made, for the benchmark to tell them from the product's.
pub static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Starting a server costs seconds of CPU, so a finished test hands its own on.
static IDLE: Mutex<Vec<Servers>> = Mutex::new(vec![]);

struct Servers {
    api: Process,
    etcd: Process,
    ports: (u16, u16),
    scratch: Scratch,
}

pub struct Cluster {
    servers: Option<Servers>,
    api: Api,
    /// Cleared by a test that changes more than `clear` undoes.
    pub reusable: bool,
}

/// Calls as the administrator.
#[derive(Clone)]
pub struct Api(pub kube::Client);

fn start_api_server(scratch: &Scratch, (port, etcd): (u16, u16)) -> Process {
    let (key, tokens) = (scratch.path("accounts.key"), scratch.path("tokens.csv"));
    let mut server = tool("kubernetes", "kube-apiserver");
    server.args([
        &format!("--etcd-servers=http://127.0.0.1:{etcd}"),
        &format!("--secure-port={port}"),
        &format!("--cert-dir={}", scratch.path("certs")),
        &format!("--token-auth-file={tokens}"),
        &format!("--service-account-key-file={key}"),
        &format!("--service-account-signing-key-file={key}"),
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
    ]);
    if std::fs::exists(scratch.path(AUTHENTICATOR)).unwrap() {
        server.arg(format!("--authentication-token-webhook-config-file={}", scratch.path(AUTHENTICATOR)));
        server.args(["--authentication-token-webhook-version=v1", "--authentication-token-webhook-cache-ttl=1s"]);
    }
    Process::start(server.args(API_SERVER_FLAGS), &scratch.path("api.log"))
}

/// docker-compose.yml has these too.
pub const API_SERVER_FLAGS: [&str; 5] = [
    "--authorization-mode=RBAC",
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    "--endpoint-reconciler-type=none",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-cluster-ip-range=10.96.0.0/24",
];

impl Cluster {
    pub async fn start() -> Self {
        let Some(servers) = IDLE.lock().pop() else { return Self::fresh().await };
        let cluster = Self::around(servers);
        cluster.clear().await;
        cluster
    }

    pub async fn fresh() -> Self {
        Self::with_crds(&[std::env::var("NODECLAIM_CRD").unwrap_or(repository("tests/support/nodeclaim-crd.yaml"))])
            .await
    }

    /// A fresh one with the definitions in these files.
    pub async fn with_crds(files: &[String]) -> Self {
        let (scratch, ports) = (Scratch::new(), (free_port(), free_port()));
        scratch.write("tokens.csv", format!("{ADMIN_TOKEN},admin,1,system:masters\n{NOBODY_TOKEN},nobody,2\n"));
        let mut openssl = tool("kubernetes", "openssl");
        openssl.args(["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", &scratch.path("accounts.key")]);
        output_of(openssl).await;
        let (clients, peers) = (format!("http://127.0.0.1:{}", ports.1), format!("http://127.0.0.1:{}", free_port()));
        let mut etcd = tool("kubernetes", "etcd");
        etcd.args(["--data-dir", &scratch.path("etcd"), "--unsafe-no-fsync", "--log-level=error"])
            .args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients, "--listen-peer-urls", &peers])
            .args(["--initial-advertise-peer-urls", &peers, "--initial-cluster", &format!("default={peers}")]);
        let etcd = Process::start(&mut etcd, &scratch.path("etcd.log"));
        let mut cluster = Self::around(Servers { api: start_api_server(&scratch, ports), etcd, ports, scratch });
        cluster.until_ready().await;
        for file in files {
            let crd = std::fs::read(file).unwrap_or_else(|error| panic!("cannot read {file}: {error}"));
            let (status, answer) = exchange(&cluster.0, "POST", CRDS, "application/yaml", crd).await;
            assert_eq!(status, 201, "{answer}");
        }
        until("claims are served", async || cluster.get(CLAIMS).await.is_some()).await;
        cluster
    }

    fn around(servers: Servers) -> Self {
        let api = Api(http_client(&format!("https://127.0.0.1:{}", servers.ports.0), Some(ADMIN_TOKEN)));
        Self { servers: Some(servers), api, reusable: true }
    }

    async fn until_ready(&mut self) {
        let client = &self.api.0;
        let ready = async || {
            http_get(client, "/readyz").await.0 == 200 && http_get(client, "/api/v1/namespaces/default").await.0 == 200
        };
        self.servers.as_mut().unwrap().api.until_ready(ready).await;
    }

    pub fn port(&self) -> u16 {
        self.servers.as_ref().unwrap().ports.0
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port())
    }

    pub fn process_ids(&self) -> [u32; 2] {
        self.servers.as_ref().map(|servers| [servers.api.id(), servers.etcd.id()]).unwrap()
    }

    pub fn kill_api_server(&mut self) {
        self.servers.as_mut().unwrap().api.kill();
    }

    pub async fn restart_api_server(&mut self) {
        let servers = self.servers.as_mut().unwrap();
        servers.api = start_api_server(&servers.scratch, servers.ports);
        self.until_ready().await;
    }

    /// Has tokens that it does not know reviewed there, as EKS does.
    pub async fn authenticate_by(&mut self, url: &str) {
        self.reusable = false;
        self.servers.as_ref().unwrap().scratch.write(AUTHENTICATOR, kubeconfig(url, "unused"));
        self.kill_api_server();
        self.restart_api_server().await;
    }

    /// Moves `creationTimestamp` or `deletionTimestamp` of a claim back, which only etcd lets anyone do.
    pub async fn backdate(&self, claim: &str, field: &str, seconds: i64) {
        let etcd = async |arguments: &[&str]| {
            let mut etcdctl = tool("kubernetes", "etcdctl");
            etcdctl.arg(format!("--endpoints=127.0.0.1:{}", self.servers.as_ref().unwrap().ports.1)).args(arguments);
            output_of(etcdctl).await
        };
        let key = format!("/registry/karpenter.sh/nodeclaims/{claim}");
        let mut stored: Value = serde_json::from_str(&etcd(&["get", "--print-value-only", &key]).await).unwrap();
        stored["metadata"][field] = super::ago(seconds).into();
        etcd(&["put", &key, &stored.to_string()]).await;
    }

    /// In PEM.
    pub fn certificates(&self) -> Vec<u8> {
        std::fs::read(self.servers.as_ref().unwrap().scratch.path("certs/apiserver.crt")).unwrap()
    }

    async fn clear(&self) {
        let makers = [WEBHOOKS, DEPLOYMENTS, REPLICA_SETS];
        let others =
            [CLAIMS, NODES, BUDGETS, ATTACHMENTS, VOLUME_CLAIMS, VOLUMES, LEASES, KARPENTER_LEASES, EVENTS, PODS];
        for collection in makers.into_iter().chain(others) {
            let remove = async |object: Value| {
                let path = format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap());
                if object["metadata"]["finalizers"].is_array() {
                    self.call("PATCH", &path, &json!({"metadata": {"finalizers": null}})).await;
                }
                self.call("DELETE", &path, &json!({"gracePeriodSeconds": 0})).await;
            };
            stream::iter(self.list(collection).await).for_each_concurrent(8, remove).await;
        }
    }
}

impl Deref for Cluster {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.reusable && !std::thread::panicking() {
            IDLE.lock().extend(self.servers.take());
        }
    }
}

impl Api {
    pub async fn call(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        CALLS.fetch_add(1, Relaxed);
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { vec![] } else { body.to_string().into_bytes() };
        let (status, text) = exchange(&self.0, method, path, content_type, body).await;
        (status, serde_json::from_str(&text).unwrap_or(Value::String(text)))
    }

    async fn must(&self, method: &str, path: &str, body: &Value) -> Value {
        let (status, answer) = self.call(method, path, body).await;
        assert!((200..300).contains(&status), "{method} {path} answered {status}: {answer}");
        answer
    }

    pub async fn get(&self, path: &str) -> Option<Value> {
        let (status, object) = self.call("GET", path, &Value::Null).await;
        assert!([200, 404].contains(&status), "GET {path} answered {status}: {object}");
        (status == 200).then_some(object)
    }

    pub async fn list(&self, collection: &str) -> Vec<Value> {
        let (_, mut list) = self.call("GET", collection, &Value::Null).await;
        serde_json::from_value(list["items"].take()).unwrap_or_default()
    }

    /// Sets the status too, which the API server drops on creation.
    pub async fn create(&self, collection: &str, object: Value) -> Value {
        let created = self.must("POST", collection, &object).await;
        if object["status"].is_null() || collection == NODES {
            return created;
        }
        self.patch(
            &format!("{collection}/{}/status", object["metadata"]["name"].as_str().unwrap()),
            json!({"status": object["status"]}),
        )
        .await
    }

    pub async fn patch(&self, path: &str, patch: Value) -> Value {
        self.must("PATCH", path, &patch).await
    }

    pub async fn delete(&self, path: &str) {
        self.must("DELETE", path, &Value::Null).await;
    }

    /// Calls `seen` with the type and object of each change from now on, across restarts of the server.
    pub async fn watch(&self, collection: &'static str, mut seen: impl FnMut(&str, Value) + Send + 'static) {
        use futures::AsyncBufReadExt;
        let list = self.must("GET", &format!("{collection}?limit=1"), &Value::Null).await;
        let (client, mut version) = (self.0.clone(), list["metadata"]["resourceVersion"].as_str().unwrap().to_owned());
        tokio::spawn(async move {
            loop {
                let request =
                    http::Request::get(format!("{collection}?watch=true&resourceVersion={version}")).body(vec![]);
                if let Ok(events) = client.request_stream(request.unwrap()).await {
                    let mut lines = Box::pin(events.lines());
                    while let Some(Ok(line)) = lines.next().await {
                        let Ok(mut event) = serde_json::from_str::<Value>(&line) else { break };
                        let object = event["object"].take();
                        version = object["metadata"]["resourceVersion"].as_str().unwrap_or_default().into();
                        seen(event["type"].as_str().unwrap(), object);
                    }
                }
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
        });
    }
}

pub fn pod_path(pod: &Value) -> String {
    let text = |key: &str| pod["metadata"][key].as_str().unwrap();
    format!("/api/v1/namespaces/{}/pods/{}", text("namespace"), text("name"))
}

pub fn kubeconfig(server: &str, token: &str) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    });
    config.to_string()
}
