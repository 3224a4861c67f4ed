//! A real kube-apiserver, on `etcd.rs`. `controllers.rs` adds the rest of the control plane.

use super::{
    etcd::{Contents, Etcd},
    exchange, http_client, http_get,
    process::{Process, Scratch, free_port, output_of, tool},
    repository, until,
};
use futures::StreamExt;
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
const CRD_KEYS: &str = "/registry/apiextensions.k8s.io/customresourcedefinitions/";

/// How many this process has made, for the benchmark to tell them from the product's.
pub static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Starting a server costs seconds of CPU, so a finished test hands its own on.
static IDLE: Mutex<Vec<Servers>> = Mutex::new(vec![]);

struct Servers {
    api: Process,
    etcd: Etcd,
    port: u16,
    scratch: Scratch,
    /// What etcd held before any test. Only servers that have it are handed on.
    at_first: Option<Contents>,
}

pub struct Cluster {
    servers: Option<Servers>,
    api: Api,
}

/// Calls as the administrator.
#[derive(Clone)]
pub struct Api(pub kube::Client);

fn start_api_server(scratch: &Scratch, port: u16, etcd: &Etcd) -> Process {
    let (key, tokens) = (scratch.path("accounts.key"), scratch.path("tokens.csv"));
    let mut server = tool("kubernetes", "kube-apiserver");
    server.args([
        &format!("--etcd-servers={}", etcd.url),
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
    /// One that holds what a fresh one does, and is handed on in its turn.
    pub async fn start() -> Self {
        let idle = IDLE.lock().pop();
        if let Some(servers) = idle {
            return Self::around(servers).rewound().await;
        }
        let mut cluster = Self::fresh().await;
        cluster.servers_mut().at_first = Some(cluster.servers().etcd.contents().await);
        cluster
    }

    async fn rewound(self) -> Self {
        let servers = self.servers();
        let removed = servers.etcd.rewind(servers.at_first.as_ref().unwrap()).await;
        for definition in removed.iter().filter_map(|key| key.strip_prefix(CRD_KEYS)) {
            let (plural, group) = definition.split_once('.').unwrap();
            let is_gone = async || http_get(&self.0, &format!("/apis/{group}/v1/{plural}")).await.0 == 404;
            until(&format!("{definition} is no longer served"), is_gone).await;
        }
        self
    }

    pub async fn fresh() -> Self {
        Self::with_crds(&[std::env::var("NODECLAIM_CRD").unwrap_or(repository("tests/support/nodeclaim-crd.yaml"))])
            .await
    }

    /// A fresh one with the definitions in these files.
    pub async fn with_crds(files: &[String]) -> Self {
        let (scratch, port) = (Scratch::new(), free_port());
        scratch.write("tokens.csv", format!("{ADMIN_TOKEN},admin,1,system:masters\n{NOBODY_TOKEN},nobody,2\n"));
        let mut openssl = tool("kubernetes", "openssl");
        openssl.args(["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", &scratch.path("accounts.key")]);
        output_of(openssl).await;
        let etcd = Etcd::start(&scratch);
        let api = start_api_server(&scratch, port, &etcd);
        let mut cluster = Self::around(Servers { api, etcd, port, scratch, at_first: None });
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
        let api = Api(http_client(&format!("https://127.0.0.1:{}", servers.port), Some(ADMIN_TOKEN)));
        Self { servers: Some(servers), api }
    }

    fn servers(&self) -> &Servers {
        self.servers.as_ref().unwrap()
    }

    fn servers_mut(&mut self) -> &mut Servers {
        self.servers.as_mut().unwrap()
    }

    async fn until_ready(&mut self) {
        let client = self.0.clone();
        let namespaces = ["default", "kube-public", "kube-node-lease"].map(|name| format!("/api/v1/namespaces/{name}"));
        for path in namespaces.iter().map(String::as_str).chain(["/readyz"]) {
            self.servers_mut().api.until_ready(async || http_get(&client, path).await.0 == 200).await;
        }
    }

    pub fn port(&self) -> u16 {
        self.servers().port
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port())
    }

    pub fn process_ids(&self) -> [u32; 2] {
        [self.servers().api.id(), self.servers().etcd.process.id()]
    }

    pub fn kill_api_server(&mut self) {
        self.servers_mut().api.kill();
    }

    pub async fn restart_api_server(&mut self) {
        let servers = self.servers_mut();
        servers.api = start_api_server(&servers.scratch, servers.port, &servers.etcd);
        self.until_ready().await;
    }

    /// Has tokens that it does not know reviewed there, as EKS does.
    pub async fn authenticate_by(&mut self, url: &str) {
        self.servers_mut().at_first = None;
        self.servers().scratch.write(AUTHENTICATOR, kubeconfig(url, "unused"));
        self.kill_api_server();
        self.restart_api_server().await;
    }

    /// Moves `creationTimestamp` or `deletionTimestamp` of a claim back, which only etcd lets anyone do.
    pub async fn backdate(&self, claim: &str, field: &str, seconds: i64) {
        let (etcd, key) = (&self.servers().etcd, format!("/registry/karpenter.sh/nodeclaims/{claim}"));
        let mut stored: Value = serde_json::from_slice(&etcd.get(&key).await).unwrap();
        stored["metadata"][field] = super::ago(seconds).into();
        etcd.put(&key, stored.to_string().as_bytes()).await;
    }

    /// In PEM.
    pub fn certificates(&self) -> Vec<u8> {
        std::fs::read(self.servers().scratch.path("certs/apiserver.crt")).unwrap()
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
        let servers = self.servers_mut();
        if servers.at_first.is_some() && servers.api.exit_status().is_none() && !std::thread::panicking() {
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
