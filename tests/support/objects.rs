//! Kubernetes objects and AWS events as the tests make them.

use super::{ACCOUNT, REGION, ago};
use serde_json::{Value, json};

pub const FINALIZER: &str = "karpenter.sh/termination";
pub const DEADLINE: &str = "karpenter.sh/nodeclaim-termination-timestamp";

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
    format!("aws:///{REGION}a/{instance}")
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

/// Covers the pod of the same name.
pub fn budget(name: &str, allowed: u32) -> Value {
    json!({
        "metadata": {"name": name},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}},
        "status": {"observedGeneration": 1, "disruptionsAllowed": allowed, "currentHealthy": 1 + allowed, "desiredHealthy": 1, "expectedPods": 1 + allowed},
    })
}

pub fn attachment(volume: &str, node: &str) -> Value {
    json!({"metadata": {"name": volume}, "spec": {"attacher": "ebs.csi.aws.com", "nodeName": node, "source": {"persistentVolumeName": volume}}})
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
