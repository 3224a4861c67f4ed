//! Deployments whose pods a budget holds, under the real controllers, with a watcher that notes every dip in service.

use super::{
    cluster::{ALL_PODS, NODES},
    controllers::AUTOSCALING,
    ec2::Machine,
    objects::merged,
    process::Process,
    real_karpenter::node_with,
    tenants::{pods_in, roomy, template},
    until,
    world::{Claim, World},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

pub const HASH: &str = "pod-template-hash";
pub const MOVING: &str = "nodeclaim-reaper/moving";
const FURTHER_CONTROLLERS: [&str; 4] =
    [AUTOSCALING, "endpointslice-controller", "garbage-collector-controller", "resourcequota-controller"];

/// A Deployment, a budget and a Service, in a namespace and on a Node that all have one name.
#[derive(Clone)]
pub struct App {
    pub name: String,
    pub replicas: usize,
    /// Whether each replica has a Node to itself. The further Nodes' names end in a number.
    pub is_spread: bool,
    pub budget: Value,
    /// A patch for the Deployment's spec.
    pub spec: Value,
    /// A patch for its Nodes' claims.
    pub claim: Value,
}

pub fn app(name: &str) -> App {
    let budget = json!({"minAvailable": 1});
    App { name: name.into(), replicas: 1, is_spread: false, budget, spec: json!({}), claim: json!({}) }
}

pub fn deployment_path(name: &str) -> String {
    format!("/apis/apps/v1/namespaces/{name}/deployments/{name}")
}

/// A patch for a Deployment's spec, whose pods then go only to its own Nodes and to those with that label.
pub fn also_on(name: &str, label: &str) -> Value {
    let tests =
        [json!({"key": "place", "operator": "In", "values": [name]}), json!({"key": label, "operator": "Exists"})];
    let terms = tests.map(|test| json!({"matchExpressions": [test]}));
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    json!({"template": {"spec": {"affinity": affinity}}})
}

/// What the watches have shown of one namespace.
#[derive(Default)]
struct Seen {
    /// Those that are not stopping, by name, with when each became Ready.
    pods: BTreeMap<String, Option<Instant>>,
    placed: BTreeMap<String, Instant>,
    left: Vec<Instant>,
    endpoints: usize,
    /// Fewer Ready pods or endpoints than this are a dip.
    floor: usize,
    down_since: Option<Instant>,
    downtime: Duration,
    most_pods: usize,
    is_held_back: bool,
    takes_to_start: Duration,
}

#[derive(Default)]
struct Log {
    seen: BTreeMap<String, Seen>,
    dips: BTreeSet<String>,
}

pub struct Apps {
    log: Arc<Mutex<Log>>,
    _scheduler: Process,
}

fn text(object: &Value, field: &str) -> String {
    object["metadata"][field].as_str().unwrap_or_default().into()
}

impl Log {
    fn of(&mut self, namespace: &str) -> &mut Seen {
        self.seen.entry(namespace.into()).or_default()
    }

    fn note_pod(&mut self, change: &str, pod: &Value) {
        let (seen, name) = (self.of(&text(pod, "namespace")), text(pod, "name"));
        if change == "DELETED" {
            seen.left.push(Instant::now());
        }
        if change == "DELETED" || pod["metadata"]["deletionTimestamp"].is_string() {
            seen.pods.remove(&name);
        } else {
            let is_ready = super::objects::condition_of(pod, "Ready").is_some_and(|ready| ready["status"] == "True");
            let since = seen.pods.entry(name).or_default();
            *since = since.or(Some(Instant::now())).filter(|_| is_ready);
        }
        seen.most_pods = seen.most_pods.max(seen.pods.len());
        if seen.pods.values().flatten().count() < seen.floor {
            self.dips.insert(format!("the Ready pods of {}", text(pod, "namespace")));
        }
    }

    fn note_endpoints(&mut self, slice: &Value) {
        let seen = self.of(&text(slice, "namespace"));
        let endpoints = slice["endpoints"].as_array().into_iter().flatten();
        seen.endpoints = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true).count();
        seen.downtime += seen.down_since.take().map_or(Duration::ZERO, |since| since.elapsed());
        if seen.endpoints < seen.floor {
            seen.down_since = Some(Instant::now());
            self.dips.insert(format!("the endpoints of {}", text(slice, "namespace")));
        }
    }

    fn may_start(&mut self, pod: &Value) -> bool {
        let seen = self.of(&text(pod, "namespace"));
        let placed = seen.placed.entry(text(pod, "name")).or_insert_with(Instant::now);
        !seen.is_held_back && placed.elapsed() >= seen.takes_to_start
    }
}

impl Apps {
    /// Also starts the control plane, with a spare Node for replacements.
    pub async fn start(world: &World) -> Self {
        let log = Arc::<Mutex<Log>>::default();
        let (pods, slices, starts) = (log.clone(), log.clone(), log.clone());
        world.cluster.watch(ALL_PODS, move |change, pod| pods.lock().note_pod(change, &pod)).await;
        let note = move |_: &str, slice: Value| slices.lock().note_endpoints(&slice);
        world.cluster.watch("/apis/discovery.k8s.io/v1/endpointslices", note).await;
        world.run_controllers_and(&FURTHER_CONTROLLERS);
        world.spare_node().await;
        Self { log, _scheduler: world.run_scheduler(move |pod| starts.lock().may_start(pod)).await }
    }

    /// Returns the claims of all their Nodes, once each serves with all its replicas. From then on a dip is noted.
    pub async fn deploy(&self, world: &World, apps: &[App]) -> Vec<Claim> {
        futures::future::join_all(apps.iter().map(|app| self.deploy_one(world, app))).await.concat()
    }

    async fn deploy_one(&self, world: &World, app: &App) -> Vec<Claim> {
        let (name, api) = (app.name.as_str(), &world.cluster);
        api.create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
        let mut claims = vec![];
        for index in 0..if app.is_spread { app.replicas } else { 1 } {
            let node_name = if index == 0 { name.into() } else { format!("{name}-{index}") };
            claims.push(node_with(world, &node_name, Machine::default(), app.claim.clone()).await);
            let room = if app.is_spread { 1 } else { app.replicas + 1 };
            let patch = merged(roomy(name), &json!({"status": {"allocatable": {"pods": room.to_string()}}}));
            api.patch(&format!("{NODES}/{node_name}/status"), patch).await;
        }
        let (selector, welcome) = (json!({"app": name}), format!("takes-{name}"));
        let spec =
            json!({"replicas": app.replicas, "selector": {"matchLabels": selector}, "template": template(name, name)});
        let spec = merged(merged(spec, &also_on(name, &welcome)), &app.spec);
        let named = |spec| json!({"metadata": {"name": name}, "spec": spec});
        api.create(&format!("/apis/apps/v1/namespaces/{name}/deployments"), named(spec)).await;
        let service = json!({"selector": selector, "ports": [{"port": 80}]});
        api.create(&format!("/api/v1/namespaces/{name}/services"), named(service)).await;
        let serves = async || {
            self.log.lock().of(name).endpoints == app.replicas
                && api.get(&deployment_path(name)).await.unwrap()["status"]["availableReplicas"] == app.replicas
        };
        until(&format!("{name} serves"), serves).await;
        api.patch(&format!("{NODES}/spare"), json!({"metadata": {"labels": {welcome: ""}}})).await;
        world.budget_in(name, name, name, app.budget.clone()).await;
        self.expect_at_least(name, app.replicas);
        claims
    }

    pub fn expect_at_least(&self, name: &str, pods: usize) {
        self.log.lock().of(name).floor = pods;
    }

    /// While it is, none of its new pods starts.
    pub fn hold_back(&self, name: &str, is_held_back: bool) {
        self.log.lock().of(name).is_held_back = is_held_back;
    }

    pub fn start_pods_in(&self, name: &str, span: Duration) {
        self.log.lock().of(name).takes_to_start = span;
    }

    pub fn dips(&self) -> Vec<String> {
        self.log.lock().dips.iter().cloned().collect()
    }

    /// The time that each has had too few endpoints, summed.
    pub fn downtime(&self) -> Duration {
        let so_far = |seen: &Seen| seen.downtime + seen.down_since.map_or(Duration::ZERO, |since| since.elapsed());
        self.log.lock().seen.values().map(so_far).sum()
    }

    pub fn ready_pods(&self, name: &str) -> usize {
        self.log.lock().of(name).pods.values().flatten().count()
    }

    pub fn most_pods(&self, name: &str) -> usize {
        self.log.lock().of(name).most_pods
    }

    /// When the newest of its pods became Ready, and when the last to leave had gone.
    pub fn handover(&self, name: &str) -> (Instant, Instant) {
        let mut log = self.log.lock();
        let seen = log.of(name);
        (*seen.pods.values().flatten().max().unwrap(), *seen.left.last().unwrap())
    }
}

impl World {
    /// A quota, which the namespace's one pod uses up.
    pub async fn allow_one_pod(&self, namespace: &str) {
        let quotas = format!("/api/v1/namespaces/{namespace}/resourcequotas");
        self.cluster.create(&quotas, json!({"metadata": {"name": "one"}, "spec": {"hard": {"pods": "1"}}})).await;
        until("the quota is counted", async || self.cluster.list(&quotas).await[0]["status"]["used"]["pods"] == "1")
            .await;
    }

    /// Those of that namespace that have our label.
    pub async fn detached(&self, namespace: &str) -> Vec<Value> {
        let pods = self.cluster.list(&pods_in(namespace)).await;
        pods.into_iter().filter(|pod| pod["metadata"]["labels"][MOVING].is_string()).collect()
    }

    /// Waits until its replacement exists too.
    pub async fn until_detached(&self, namespace: &str) -> Value {
        let has_replacement = async || {
            let attached = self.cluster.list(&format!("{}?labelSelector={HASH}", pods_in(namespace))).await;
            let is_new = |pod: &Value| pod["status"]["phase"] == "Pending";
            self.detached(namespace).await.pop().filter(|_| attached.iter().any(is_new))
        };
        super::eventually(&format!("a pod of {namespace} is detached"), has_replacement).await
    }

    /// Waits until the namespace has exactly that many pods, each of a ReplicaSet, and returns their names.
    pub async fn until_pods_are(&self, namespace: &str, count: usize) -> Vec<String> {
        let are_so = async || {
            let pods = self.cluster.list(&pods_in(namespace)).await;
            let is_owned = |pod: &Value| {
                pod["metadata"]["ownerReferences"].is_array() && pod["metadata"]["labels"][MOVING].is_null()
            };
            (pods.len() == count && pods.iter().all(is_owned))
                .then(|| pods.iter().map(|pod| text(pod, "name")).collect())
        };
        super::eventually(&format!("{namespace} has {count} pods, each of a ReplicaSet"), are_so).await
    }
}
