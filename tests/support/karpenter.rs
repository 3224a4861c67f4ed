//! A stand-in for Karpenter. It renews its Lease, deletes drifted claims and terminates claims the way that Karpenter does.

use super::{
    account::seed::NODE_POOLS,
    cluster::{ALL_PODS, Api, CLAIMS, KARPENTER_LEASES, NODES, pod_path},
    ec2::{Ec2, Machine},
    objects::{DEADLINE, condition_of},
    secs,
};
use serde_json::{Value, json};
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

const LEASE: &str = "karpenter-leader-election";

pub struct Karpenter {
    renews: AtomicBool,
    works: AtomicBool,
}

impl Karpenter {
    pub async fn start(api: &Api, ec2: &Ec2, works: bool) -> Arc<Self> {
        let lease = || json!({"metadata": {"name": LEASE}, "spec": {"holderIdentity": "karpenter", "leaseDurationSeconds": 5, "renewTime": format!("{:.6}", jiff::Timestamp::now())}});
        api.create(KARPENTER_LEASES, lease()).await;
        let karpenter = Arc::new(Self { renews: true.into(), works: works.into() });
        let (this, api, ec2) = (karpenter.clone(), api.clone(), ec2.clone());
        tokio::spawn(async move {
            loop {
                if this.renews.load(Relaxed) {
                    api.call("PATCH", &format!("{KARPENTER_LEASES}/{LEASE}"), &lease()).await;
                }
                for claim in if this.works.load(Relaxed) { api.list(CLAIMS).await } else { vec![] } {
                    if claim["metadata"]["deletionTimestamp"].is_string() {
                        finalize(&api, &ec2, &claim).await;
                    } else if condition_of(&claim, "Drifted").is_some() && !is_held(&api, &claim).await {
                        api.call("DELETE", &format!("{CLAIMS}/{}", name_of(&claim)), &Value::Null).await;
                    }
                }
                tokio::time::sleep(secs(1)).await;
            }
        });
        karpenter
    }

    /// A Karpenter that renews and does not work is wedged; one that does neither is down.
    pub fn set(&self, renews: bool, works: bool) {
        self.renews.store(renews, Relaxed);
        self.works.store(works, Relaxed);
    }
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn is_annotated(object: &Value) -> bool {
    object["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
}

/// Those that have not finished.
async fn pods_on(api: &Api, node: &str) -> Vec<Value> {
    api.list(&format!("{ALL_PODS}?fieldSelector=spec.nodeName%3D{node},status.phase!%3DSucceeded")).await
}

/// Of a NodePool's budgets it knows only a plain 0, and of a pod's only those that select by `app`.
async fn is_held(api: &Api, claim: &Value) -> bool {
    let (node, pool) = (name_of(claim), claim["metadata"]["labels"]["karpenter.sh/nodepool"].as_str().unwrap());
    let budgets = api.list("/apis/policy/v1/poddisruptionbudgets").await;
    let is_pinned = |pod: &Value| {
        budgets.iter().any(|budget| {
            budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
                && budget["spec"]["selector"]["matchLabels"]["app"] == pod["metadata"]["labels"]["app"]
                && budget["status"]["disruptionsAllowed"] == 0
        })
    };
    let pool = api.get(&format!("{NODE_POOLS}/{pool}")).await;
    pool.is_none_or(|pool| pool["spec"]["disruption"]["budgets"] == json!([{"nodes": "0"}]))
        || api.get(&format!("{NODES}/{node}")).await.is_none_or(|node| is_annotated(&node))
        || pods_on(api, node).await.iter().any(|pod| is_annotated(pod) || is_pinned(pod))
}

/// A deadline has a pod deleted one grace period ahead of it.
fn is_forced(claim: &Value, pod: &Value) -> bool {
    let grace = secs(pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap());
    let deadline = claim["metadata"]["annotations"][DEADLINE].as_str().and_then(|text| text.parse().ok());
    deadline.is_some_and(|deadline: jiff::Timestamp| jiff::Timestamp::now() + grace >= deadline)
}

async fn finalize(api: &Api, ec2: &Ec2, claim: &Value) {
    let id = claim["status"]["providerID"].as_str().unwrap().rsplit('/').next().unwrap();
    let node = claim["status"]["nodeName"].as_str();
    let strip = json!({"metadata": {"finalizers": null}});
    let machine = ec2.script().machines.get(id).cloned();
    if machine.as_ref().is_some_and(|machine| ec2.script().is_dark(machine)) {
        return;
    }
    // It believes the first "not found", and an answer that leaves the instance out.
    let is_there =
        |machine: &Machine| machine.state != "terminated" && !machine.aged_out && !machine.stale_for_karpenter;
    let Some(machine) = machine.filter(is_there) else {
        if let Some(node) = node {
            api.call("PATCH", &format!("{NODES}/{node}"), &strip).await;
        }
        api.call("PATCH", &format!("{CLAIMS}/{}", name_of(claim)), &strip).await;
        return;
    };
    if let Some(node) = node {
        let (_, deleted) = api.call("DELETE", &format!("{NODES}/{node}"), &Value::Null).await;
        if deleted["spec"]["taints"].is_null() {
            let taint = json!({"key": "karpenter.sh/disrupted", "effect": "NoSchedule"});
            api.call("PATCH", &format!("{NODES}/{node}"), &json!({"spec": {"taints": [taint]}})).await;
        }
        let pods = pods_on(api, node).await;
        for pod in &pods {
            let name = &pod["metadata"]["name"];
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
            if is_forced(claim, pod) {
                api.call("DELETE", &pod_path(pod), &Value::Null).await;
            } else if !is_annotated(pod) {
                api.call("POST", &(pod_path(pod) + "/eviction"), &eviction).await;
            }
        }
        if !pods.is_empty() {
            return set_condition(api, claim, "Drained", "Unknown").await;
        }
    }
    if machine.protection().is_none() && !machine.denied {
        ec2.shut_down(&mut ec2.script(), id);
        set_condition(api, claim, "InstanceTerminating", "True").await;
    }
}

/// Writes whenever status, reason or message differ from its own, and restamps the rest.
async fn set_condition(api: &Api, claim: &Value, kind: &str, status: &str) {
    if condition_of(claim, kind)
        .is_some_and(|old| old["status"] == status && old["reason"] == kind && old["message"] == "")
    {
        return;
    }
    let mut conditions = claim["status"]["conditions"].as_array().unwrap().clone();
    conditions.retain(|condition| condition["type"] != kind);
    conditions.push(super::objects::condition(kind, status, 0));
    conditions
        .iter_mut()
        .for_each(|condition| condition["observedGeneration"] = claim["metadata"]["generation"].clone());
    let patch = json!({"metadata": {"resourceVersion": claim["metadata"]["resourceVersion"]}, "status": {"conditions": conditions}});
    api.call("PATCH", &format!("{CLAIMS}/{}/status", name_of(claim)), &patch).await;
}
