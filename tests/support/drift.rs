//! Drifted claims, their NodePools, and what a roll leaves on their Nodes.

use super::{
    account::seed::NODE_POOLS,
    cluster::NODES,
    objects::{condition, merged},
    until,
    world::{Claim, World},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub const ROLL: &str = "nodeclaim-reaper/roll";
pub const DAY: i64 = 86_400;

/// Of each Node that was ever cordoned, from then until it was uncordoned or gone.
#[derive(Default)]
pub struct Cordons {
    now: BTreeSet<String>,
    /// In order. A Node that was cordoned twice is there twice.
    pub ever: Vec<String>,
    pub most_at_once: usize,
}

/// A patch for a claim.
pub fn in_pool(name: &str) -> Value {
    json!({"metadata": {"labels": {"karpenter.sh/nodepool": name}}})
}

/// A patch for a pod that a Job has made.
pub fn of_a_job() -> Value {
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "job", "controller": true});
    let patch = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"restartPolicy": "Never"}});
    merged(patch, &super::objects::do_not_disrupt())
}

/// Each claim's state in the output of `drift -o json`, with the reasons of its blockers.
pub fn states(drifts: &Value) -> BTreeMap<String, String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let state = |drift: &Value| {
        let reasons = drift["blockers"].as_array().unwrap().iter().map(|blocker| text(&blocker["reason"]));
        [text(&drift["state"])].into_iter().chain(reasons).collect::<Vec<_>>().join(" ")
    };
    drifts.as_array().unwrap().iter().map(|drift| (text(&drift["name"]), state(drift))).collect()
}

impl World {
    /// With the NodePool `default`, whose budget lets every Node go.
    pub async fn with_nodepools() -> Self {
        let world = Self::start().await;
        world.add_nodepools().await;
        world
    }

    pub async fn add_nodepools(&self) {
        self.cluster.install_nodepools_and_classes().await;
        self.nodepool("default", json!([{"nodes": "100%"}])).await;
    }

    pub async fn nodepool(&self, name: &str, budgets: Value) {
        self.cluster.nodepool(name, "karpenter.k8s.aws", "EC2NodeClass").await;
        self.set_budgets(name, budgets).await;
    }

    pub async fn set_budgets(&self, nodepool: &str, budgets: Value) {
        let patch = json!({"spec": {"disruption": {"budgets": budgets}}});
        self.cluster.patch(&format!("{NODE_POOLS}/{nodepool}"), patch).await;
    }

    /// As Karpenter would have marked it that many seconds ago. `None` withdraws the mark.
    pub async fn set_drifted(&self, claim: &Claim, age: Option<i64>) {
        let mut conditions = self.read(claim).await["status"]["conditions"].as_array().unwrap().clone();
        conditions.retain(|condition| condition["type"] != "Drifted");
        conditions.extend(age.map(|age| merged(condition("Drifted", "True", age), &json!({"reason": "AMIDrift"}))));
        self.cluster.patch(&(claim.path() + "/status"), json!({"status": {"conditions": conditions}})).await;
    }

    /// A Node that drifted an hour ago, with one pod of its own name.
    pub async fn drifted_node(&self, name: &str, pod: Value) -> Claim {
        let claim = self.node(name, Default::default()).await;
        self.pod(name, name, pod).await;
        self.set_drifted(&claim, Some(3600)).await;
        claim
    }

    pub async fn finish_pod(&self, name: &str) {
        let path = format!("{}/{name}/status", super::cluster::PODS);
        self.cluster.patch(&path, json!({"status": {"phase": "Succeeded"}})).await;
    }

    pub async fn is_cordoned(&self, claim: &Claim) -> bool {
        self.cluster.get(&claim.node_path()).await.is_some_and(|node| node["spec"]["unschedulable"] == true)
    }

    pub async fn until_cordoned(&self, claim: &Claim) {
        until(&format!("{} is cordoned", claim.name), async || self.is_cordoned(claim).await).await;
    }

    /// Waits until neither the cordon nor the claim's mark is left, and returns why the roll was undone.
    pub async fn until_roll_is_undone(&self, claim: &Claim) -> String {
        let is_undone = async || {
            let node = self.cluster.get(&claim.node_path()).await.unwrap();
            let roll: Value = serde_json::from_str(node["metadata"]["annotations"][ROLL].as_str()?).unwrap();
            let has_mark = self.read(claim).await["metadata"]["annotations"][ROLL].is_string();
            roll["calledOff"]["why"]
                .as_str()
                .filter(|_| !has_mark && node["spec"]["unschedulable"] != true)
                .map(Into::into)
        };
        super::eventually(&format!("the roll of {} is undone", claim.name), is_undone).await
    }

    pub async fn watch_cordons(&self) -> Arc<Mutex<Cordons>> {
        let cordons = Arc::<Mutex<Cordons>>::default();
        let log = cordons.clone();
        let note = move |change: &str, node: Value| {
            let (mut log, name) = (log.lock(), node["metadata"]["name"].as_str().unwrap_or_default().to_owned());
            if change == "DELETED" || node["spec"]["unschedulable"] != true {
                log.now.remove(&name);
            } else if log.now.insert(name.clone()) {
                log.ever.push(name);
                log.most_at_once = log.most_at_once.max(log.now.len());
            }
        };
        self.cluster.watch(NODES, note).await;
        cordons
    }
}
