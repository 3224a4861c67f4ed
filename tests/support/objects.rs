//! Kubernetes objects and AWS events as the tests make them.

use super::{ACCOUNT, REGION, ago};
use serde_json::{Value, json};

pub const FINALIZER: &str = "karpenter.sh/termination";
pub const DEADLINE: &str = "karpenter.sh/nodeclaim-termination-timestamp";
pub const EXITS_AFTER: &str = "example.com/exits-after-seconds";
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// A JSON merge patch, applied to `base`.
pub fn merged(mut base: Value, patch: &Value) -> Value {
    let Some(fields) = patch.as_object() else { return patch.clone() };
    for (key, value) in fields {
        base[key] = merged(base[key].take(), value);
    }
    base.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    base
}

pub fn provider_id(instance: &str) -> String {
    provider_id_in(&format!("{REGION}a"), instance)
}

pub fn provider_id_in(zone: &str, instance: &str) -> String {
    format!("aws:///{zone}/{instance}")
}

/// The JSON pointer of every value in it that has no fields or items.
pub fn leaves(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.replace('/', "~1"), child)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, child)| (index.to_string(), child)).collect(),
        _ => vec![],
    };
    if children.is_empty() {
        return vec![String::new()];
    }
    children
        .into_iter()
        .flat_map(|(key, child)| leaves(child).into_iter().map(move |rest| format!("/{key}{rest}")))
        .collect()
}

pub fn condition(kind: &str, status: &str, age: i64) -> Value {
    json!({"type": kind, "status": status, "reason": kind, "message": "", "lastTransitionTime": ago(age), "observedGeneration": 1})
}

pub fn condition_of<'a>(claim: &'a Value, kind: &str) -> Option<&'a Value> {
    claim["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind)
}

pub fn claim(name: &str, instance: &str) -> Value {
    let conditions = ["Launched", "Registered", "Initialized", "Ready"].map(|kind| condition(kind, "True", 3600));
    json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": name, "finalizers": [FINALIZER], "labels": {"karpenter.sh/nodepool": "default"}},
        "spec": {"nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}, "requirements": []},
        "status": {"providerID": provider_id(instance), "conditions": conditions},
    })
}

pub fn node(name: &str, instance: &str) -> Value {
    json!({
        "metadata": {"name": name, "finalizers": [FINALIZER]},
        "spec": {"providerID": provider_id(instance)},
        "status": {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": ago(3600)}]},
    })
}

pub fn pod(name: &str, node: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]},
        "status": {"phase": "Running", "startTime": ago(0), "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// A patch for a pod that takes that long to stop.
pub fn exits_after(span: std::time::Duration) -> Value {
    json!({"metadata": {"annotations": {EXITS_AFTER: span.as_secs().to_string()}}})
}

pub fn do_not_disrupt() -> Value {
    json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
}

/// A patch for a pod of the second tier.
pub fn of_a_daemon_set() -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": "agent"});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// Keeps one pod with that `app` label available.
pub fn budget(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}}})
}

/// One of our own messages.
pub fn task(hint: Value, expires: &str) -> Value {
    let task = json!({"hint": hint, "since": ago(0), "expires": expires});
    event("nodeclaim-reaper", "Termination Task", json!({"formatVersion": 1, "cluster": super::CLUSTER, "task": task}))
}

pub fn event(source: &str, kind: &str, detail: Value) -> Value {
    json!({
        "version": "0",
        "id": format!("{:032x}", fastrand::u128(..)),
        "detail-type": kind,
        "source": source,
        "account": ACCOUNT,
        "time": ago(0),
        "region": REGION,
        "resources": [],
        "detail": detail,
    })
}

pub fn state_change(instance: &str, state: &str) -> Value {
    event("aws.ec2", "EC2 Instance State-change Notification", json!({"instance-id": instance, "state": state}))
}

pub fn spot_warning(instance: &str) -> Value {
    event(
        "aws.ec2",
        "EC2 Spot Instance Interruption Warning",
        json!({"instance-id": instance, "instance-action": "terminate"}),
    )
}

pub fn reservation_warning(instance: &str, seconds_left: i64) -> Value {
    let detail = json!({"instance-id": instance, "instance-action": "terminate", "instance-termination-time": ago(-seconds_left)});
    event("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning", detail)
}

pub fn rebalance(instance: &str) -> Value {
    event("aws.ec2", "EC2 Instance Rebalance Recommendation", json!({"instance-id": instance}))
}

pub fn maintenance(instances: &[&str], starts_in: i64, status: &str) -> Value {
    let start = ago(-starts_in).parse::<jiff::Timestamp>().unwrap().strftime("%a, %-d %b %Y %H:%M:%S GMT").to_string();
    let detail = json!({
        "eventArn": "arn:aws:health:us-west-2::event/EC2/RETIREMENT/1",
        "service": "EC2",
        "eventTypeCode": "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED",
        "eventTypeCategory": "scheduledChange",
        "statusCode": status,
        "startTime": start,
        "affectedEntities": instances.iter().map(|id| json!({"entityValue": id})).collect::<Vec<_>>(),
    });
    event("aws.health", "AWS Health Event", detail)
}

pub fn lifecycle(instance: &str) -> Value {
    event("aws.autoscaling", "EC2 Instance-terminate Lifecycle Action", json!({"EC2InstanceId": instance}))
}

pub fn in_sns(event: &Value) -> Value {
    json!({"Type": "Notification", "MessageId": "1", "Message": event.to_string()})
}
