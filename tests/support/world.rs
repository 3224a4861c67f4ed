//! A cluster, a scripted EC2 and the product's view of both, with a record of what happened to each claim.

use super::{
    CLUSTER, PATIENCE,
    aws::{Moto, SqsQueue},
    cluster::{ADMIN_TOKEN, ALL_PODS, CLAIMS, Cluster, EVENTS, NODES, PODS, kubeconfig, pod_path},
    ec2::{Ec2, Machine},
    eventually,
    gateway::Gateway,
    objects::{self, condition_of, merged},
    process::{Process, Scratch},
    proxy::Proxy,
    reaper::{Ran, Replica, command_line},
    secs, until, within,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    process::Command,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

pub struct World {
    /// First, so that it has ended before the cluster is handed on.
    pub(super) controller_manager: OnceLock<Process>,
    pub cluster: Cluster,
    pub ec2: Ec2,
    /// The product's requests go through this, unless `aim_at` says otherwise.
    pub gateway: Gateway,
    pub scratch: Scratch,
    pub env: BTreeMap<&'static str, String>,
    history: Arc<Mutex<BTreeMap<String, History>>>,
}

#[derive(Clone, Default)]
pub struct History {
    pub versions: Vec<Value>,
    pub released_at: Option<Instant>,
}

/// A claim and its instance. Its Node, if it has one, has the same name.
#[derive(Clone)]
pub struct Claim {
    pub name: String,
    pub instance: String,
}

impl Claim {
    pub fn path(&self) -> String {
        format!("{CLAIMS}/{}", self.name)
    }

    pub fn node_path(&self) -> String {
        format!("{NODES}/{}", self.name)
    }
}

impl World {
    pub async fn start() -> Self {
        let world = Self::around(Cluster::start().await, true).await;
        world.run_kubelet().await;
        world
    }

    pub async fn around(cluster: Cluster, keep_versions: bool) -> Self {
        let (ec2, gateway, history) =
            (Ec2::start().await, Gateway::to(&cluster).await, Arc::<Mutex<BTreeMap<String, History>>>::default());
        let log = history.clone();
        let note = move |change: &str, claim: Value| {
            let mut log = log.lock();
            let history = log.entry(claim["metadata"]["name"].as_str().unwrap_or_default().into()).or_default();
            history.released_at = (change == "DELETED").then(Instant::now);
            history.versions.extend(keep_versions.then_some(claim));
        };
        cluster.watch(CLAIMS, note).await;
        let env = [("AWS_ENDPOINT_URL", ec2.url.clone()), ("REAPER_CLUSTER_NAME", CLUSTER.into())].into();
        let mut world =
            Self { controller_manager: OnceLock::new(), cluster, ec2, gateway, scratch: Scratch::new(), env, history };
        world.aim_at(&world.gateway.url.clone(), ADMIN_TOKEN);
        world
    }

    pub fn aim_at(&mut self, server: &str, token: &str) {
        self.env.insert("KUBECONFIG", self.scratch.write("kubeconfig", kubeconfig(server, token)));
    }

    /// Finishes pods that are being deleted: at once, or as `objects::exits_after` says.
    pub async fn run_kubelet(&self) {
        let api = (*self.cluster).clone();
        let finish = move |change: &str, pod: Value| {
            let meta = &pod["metadata"];
            if change == "MODIFIED" && meta["deletionGracePeriodSeconds"].as_u64() > Some(0) {
                let (api, path) = (api.clone(), pod_path(&pod));
                let exit = meta["annotations"][objects::EXITS_AFTER].as_str().map_or(0, |text| text.parse().unwrap());
                tokio::spawn(async move {
                    tokio::time::sleep(secs(exit)).await;
                    api.call("DELETE", &path, &json!({"gracePeriodSeconds": 0})).await
                });
            }
        };
        self.cluster.watch(ALL_PODS, finish).await;
    }

    /// Makes a queue on moto the work queue, and has EC2's state changes arrive in it. Returns it and its redrive target.
    pub async fn use_sqs(&mut self) -> (SqsQueue, SqsQueue) {
        let moto = Moto::shared().await;
        let (queue, dead) = SqsQueue::with_redrive(&moto.url, 10).await;
        self.env.extend([("AWS_ENDPOINT_URL_SQS", moto.url.clone()), ("REAPER_QUEUE", queue.name.clone())]);
        self.ec2.script().events = Some(queue.feed());
        (queue, dead)
    }

    /// As `use_sqs`, with the product's calls going through the proxy.
    pub async fn use_sqs_behind_proxy(&mut self) -> Proxy {
        self.use_sqs().await;
        let proxy = Proxy::to_url(&self.env["AWS_ENDPOINT_URL_SQS"]).await;
        self.env.insert("AWS_ENDPOINT_URL_SQS", proxy.url());
        proxy
    }

    pub fn command(&self, line: &str) -> Command {
        command_line(&self.env, line)
    }

    pub async fn cli(&self, line: &str) -> Ran {
        Ran::of(self.command(line)).await
    }

    pub fn spawn(&self, flags: &str) -> Replica {
        Replica::spawn(&self.env, flags, &self.scratch)
    }

    pub async fn run(&self, flags: &str) -> Replica {
        self.spawn(flags).ready().await
    }

    /// A claim with no Node.
    pub async fn claim(&self, name: &str, machine: Machine) -> Claim {
        self.claim_with(name, machine, json!({})).await
    }

    pub async fn claim_with(&self, name: &str, machine: Machine, patch: Value) -> Claim {
        let (zone, instance) = (machine.zone, self.ec2.launch(machine));
        let claim = merged(
            objects::claim(name, &instance),
            &json!({"status": {"providerID": objects::provider_id_in(zone, &instance)}}),
        );
        self.cluster.create(CLAIMS, merged(claim, &patch)).await;
        Claim { name: name.into(), instance }
    }

    /// A claim with a Node.
    pub async fn node(&self, name: &str, machine: Machine) -> Claim {
        self.node_with(name, machine, json!({}), json!({})).await
    }

    pub async fn node_with(&self, name: &str, machine: Machine, claim_patch: Value, node_patch: Value) -> Claim {
        let (zone, mut machine) = (machine.zone, machine);
        machine.tag("karpenter.sh/nodeclaim", name);
        let claim = self.claim_with(name, machine, merged(json!({"status": {"nodeName": name}}), &claim_patch)).await;
        let node = merged(
            objects::node(name, &claim.instance),
            &json!({"spec": {"providerID": objects::provider_id_in(zone, &claim.instance)}}),
        );
        self.cluster.create(NODES, merged(node, &node_patch)).await;
        claim
    }

    pub async fn pod(&self, name: &str, node: &str, patch: Value) {
        self.cluster.create(PODS, merged(objects::pod(name, node), &patch)).await;
    }

    pub async fn delete(&self, claims: &[&Claim]) {
        futures::future::join_all(claims.iter().map(async |claim| self.cluster.delete(&claim.path()).await)).await;
    }

    pub async fn read(&self, claim: &Claim) -> Value {
        self.cluster.get(&claim.path()).await.unwrap_or_else(|| panic!("claim {} is gone", claim.name))
    }

    pub async fn is_deleting(&self, claim: &Claim) -> bool {
        self.cluster.get(&claim.path()).await.is_none_or(|claim| claim["metadata"]["deletionTimestamp"].is_string())
    }

    pub fn history(&self, claim: &Claim) -> History {
        self.history.lock().get(&claim.name).cloned().unwrap_or_default()
    }

    pub fn released_count(&self) -> usize {
        self.history.lock().values().filter(|history| history.released_at.is_some()).count()
    }

    /// Waits for the condition to have that status, and returns the claim.
    pub async fn until_condition(&self, claim: &Claim, kind: &str, status: &str) -> Value {
        let has = |claim: &Value| condition_of(claim, kind).is_some_and(|condition| condition["status"] == status);
        eventually(&format!("{} has {kind}={status}", claim.name), async || Some(self.read(claim).await).filter(has))
            .await
    }

    /// Waits for a block with that reason, and returns its message.
    pub async fn until_blocked(&self, claim: &Claim, reason: &str) -> String {
        eventually(&format!("{} is blocked by {reason}", claim.name), async || {
            let claim = self.read(claim).await;
            let block = condition_of(&claim, "TerminationBlocked")
                .filter(|block| block["reason"] == reason && block["status"] == "True");
            block.map(|block| block["message"].as_str().unwrap().to_owned())
        })
        .await
    }

    /// Waits for each to go, and checks that none went before its instance.
    pub async fn until_released(&self, claims: &[&Claim]) {
        self.released_within(PATIENCE, claims).await;
    }

    pub async fn released_within(&self, patience: Duration, claims: &[&Claim]) {
        for claim in claims {
            let released_at =
                within(patience, &format!("{} is released", claim.name), async || self.history(claim).released_at)
                    .await;
            if let Some(machine) = self.ec2.script().machines.get(&claim.instance) {
                assert!(machine.terminated_at.is_some_and(|at| at <= released_at), "{} was released early", claim.name);
            }
        }
    }

    pub async fn until_state(&self, instance: &str, state: &str) {
        until(&format!("{instance} is {state}"), async || self.ec2.state(instance) == state).await;
    }

    pub async fn until_event(&self, object: &str, reason: &str) {
        let is_it = |event: &Value| event["involvedObject"]["name"] == object && event["reason"] == reason;
        until(&format!("{object} has an Event {reason}"), async || self.cluster.list(EVENTS).await.iter().any(is_it))
            .await;
    }
}
