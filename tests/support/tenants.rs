//! Teams' namespaces and workloads, under the real controllers.

use super::{
    cluster::{NODES, pod_path},
    eventually,
    objects::{self, merged},
    process::{Process, tool},
    reaper::Ran,
    until,
    world::World,
};
use serde_json::{Value, json};
use std::path::Path;

pub fn budgets_in(namespace: &str) -> String {
    format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets")
}

pub fn pods_in(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}

/// A patch for a Node that the scheduler can use. `place` is what a pod's affinity goes by.
pub fn roomy(place: &str) -> Value {
    json!({"metadata": {"labels": {"place": place}}, "status": {"allocatable": {"pods": "2000"}}})
}

/// A pod template that goes to a Node of that place while one will take it.
pub fn template(name: &str, place: &str) -> Value {
    let preference = json!({"matchExpressions": [{"key": "place", "operator": "In", "values": [place]}]});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]}});
    json!({"metadata": {"labels": {"app": name}}, "spec": {"affinity": affinity, "containers": [{"name": "app", "image": "app"}]}})
}

impl World {
    pub async fn namespace(&self, name: &str, labels: Value) {
        self.cluster.create("/api/v1/namespaces", json!({"metadata": {"name": name, "labels": labels}})).await;
    }

    /// Starts the scheduler, with a Node that has no claim for replacement pods to go to.
    pub async fn with_spare_node(&self) -> Process {
        self.spare_node().await;
        self.run_scheduler(|_| true).await
    }

    pub async fn spare_node(&self) {
        let spare = json!({"metadata": {"name": "spare"}, "status": objects::node("", "")["status"]});
        self.cluster
            .create(NODES, merged(merged(spare, &roomy("spare")), &json!({"spec": {"providerID": "aws:///fargate"}})))
            .await;
    }

    /// Waits until its pods are ready. They prefer the Nodes of `place`.
    pub async fn deployment(&self, namespace: &str, name: &str, place: &str, replicas: usize, patch: Value) {
        let collection = format!("/apis/apps/v1/namespaces/{namespace}/deployments");
        self.replicated(&collection, name, replicas, merged(template(name, place), &patch)).await;
    }

    pub async fn stateful_set(&self, namespace: &str, name: &str, place: &str, replicas: usize, patch: Value) {
        let collection = format!("/apis/apps/v1/namespaces/{namespace}/statefulsets");
        self.replicated(&collection, name, replicas, merged(template(name, place), &patch)).await;
    }

    /// One that keeps the workload at exactly that many replicas.
    pub async fn autoscaler(&self, namespace: &str, kind: &str, name: &str, replicas: usize) {
        let target = json!({"apiVersion": "apps/v1", "kind": kind, "name": name});
        let spec = json!({"scaleTargetRef": target, "minReplicas": replicas, "maxReplicas": replicas});
        let collection = format!("/apis/autoscaling/v2/namespaces/{namespace}/horizontalpodautoscalers");
        self.cluster.create(&collection, json!({"metadata": {"name": name}, "spec": spec})).await;
    }

    /// Whether the Eviction API would let it go now.
    pub async fn may_evict(&self, pod: &Value) -> bool {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}});
        let (status, answer) = self.cluster.call("POST", &(pod_path(pod) + "/eviction?dryRun=All"), &eviction).await;
        assert!([201, 429, 500].contains(&status), "{answer}");
        status == 201
    }

    async fn replicated(&self, collection: &str, name: &str, replicas: usize, template: Value) {
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template});
        self.cluster.create(collection, json!({"metadata": {"name": name}, "spec": spec})).await;
        let is_ready = async || {
            self.cluster.get(&format!("{collection}/{name}")).await.unwrap()["status"]["readyReplicas"] == replicas
        };
        until(&format!("{name} is ready"), is_ready).await;
    }

    /// For the pods with that `app` label. Waits until the controller has worked out what it allows.
    pub async fn budget_in(&self, namespace: &str, name: &str, app: &str, spec: Value) {
        self.run_controllers();
        let spec = merged(json!({"selector": {"matchLabels": {"app": app}}}), &spec);
        self.cluster.create(&budgets_in(namespace), json!({"metadata": {"name": name}, "spec": spec})).await;
        let is_current =
            |budget: &Value| budget["metadata"]["name"] == name && budget["status"]["observedGeneration"] == 1;
        until("the budget is current", async || self.cluster.list(&budgets_in(namespace)).await.iter().any(is_current))
            .await;
    }

    pub async fn events_in(&self, namespace: &str, reason: &str) -> Vec<Value> {
        self.cluster.list(&format!("/api/v1/namespaces/{namespace}/events?fieldSelector=reason%3D{reason}")).await
    }

    pub async fn until_events_in(&self, namespace: &str, reason: &str, count: usize) -> Vec<Value> {
        let enough = async || Some(self.events_in(namespace, reason).await).filter(|events| events.len() >= count);
        eventually(&format!("{namespace} has {count} Events {reason}"), enough).await
    }

    /// The flags with which a printed command names this cluster.
    pub fn aim(&self) -> String {
        format!("--kubeconfig {} --context test", self.env["KUBECONFIG"])
    }

    /// Runs a line in a shell that has the real kubectl, the AWS CLI and the product, on a terminal on which the
    /// cluster's name is typed.
    pub async fn paste(&self, line: &str) -> Ran {
        let (product, admin) =
            (self.command(""), super::cluster::kubeconfig(&self.cluster.url(), super::cluster::ADMIN_TOKEN));
        let programs = [tool("kubernetes", "kubectl"), tool("awscli", "aws"), self.command("")];
        let folders = programs.iter().map(|program| Path::new(program.get_program()).parent().unwrap());
        let mut shell = std::process::Command::new("/bin/sh");
        shell.env_clear().envs(product.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.env("PATH", std::env::join_paths(folders).unwrap()).env("HOME", self.scratch.path(""));
        shell.env("KUBECONFIG", self.scratch.write(&format!("admin-{}", fastrand::u64(..)), admin)).args(["-c", line]);
        Ran::typing(shell, super::CLUSTER).await
    }
}
