//! What makes a test's small claim, Node and instance as large as those of a running EKS cluster.

use crate::support::objects::condition;
use serde_json::{Map, Value, json};

const RESOURCES: [&str; 7] =
    ["cpu", "memory", "pods", "ephemeral-storage", "hugepages-1Gi", "hugepages-2Mi", "vpc.amazonaws.com/pod-eni"];

fn metadata(labels: usize) -> Value {
    let numbered = |count, value: &str| -> Map<_, _> {
        (0..count).map(|index| (format!("example.com/instance-property-{index}"), value.into())).collect()
    };
    json!({"labels": numbered(labels, "m6i.2xlarge"), "annotations": numbered(6, "11350300940085964065")})
}

fn resources() -> Value {
    RESOURCES.iter().map(|name| (*name, "1930")).collect()
}

/// A patch for a claim whose Node has the same name.
pub fn claim(name: &str) -> Value {
    let types: Vec<_> = (0..60).map(|index| format!("m{index}i.2xlarge")).collect();
    let requirement = |key, values: &[String]| json!({"key": key, "operator": "In", "values": values});
    let mut requirements = vec![requirement("node.kubernetes.io/instance-type".into(), &types)];
    requirements.extend((0..6).map(|index| requirement(format!("example.com/requirement-{index}"), &types[..2])));
    let conditions = ["Launched", "Registered", "Initialized", "ConsistentStateFound", "Consolidatable", "Ready"]
        .map(|kind| condition(kind, "True", 3600));
    json!({
        "metadata": metadata(25),
        "spec": {"requirements": requirements},
        "status": {"nodeName": name, "capacity": resources(), "allocatable": resources(), "conditions": conditions},
    })
}

/// A patch for a Node. A kubelet reports at most 50 images.
pub fn node() -> Value {
    let image = |index| {
        let name = format!("images.example.com/platform-team/service-{index}");
        json!({"names": [format!("{name}@sha256:{index:064}"), format!("{name}:v1.2.3")], "sizeBytes": 123_456_789})
    };
    let condition = |(kind, status): (&str, &str)| {
        let (at, message) = ("2026-01-01T00:00:00Z", "the kubelet has looked, and all is well");
        json!({"type": kind, "status": status, "reason": kind, "message": message, "lastHeartbeatTime": at, "lastTransitionTime": at})
    };
    let conditions =
        [("MemoryPressure", "False"), ("DiskPressure", "False"), ("PIDPressure", "False"), ("Ready", "True")];
    json!({
        "metadata": metadata(35),
        "status": {
            "capacity": resources(),
            "allocatable": resources(),
            "conditions": conditions.map(condition),
            "images": (0..50).map(image).collect::<Vec<_>>(),
        },
    })
}

fn xml(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| format!("<{name}>{}</{name}>", xml(value))).collect()
        }
        Value::Array(items) => items.iter().map(|item| format!("<item>{}</item>", xml(item))).collect(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// The rest of an instance's description. Most of it is the addresses that the VPC CNI keeps for pods.
pub fn instance() -> String {
    let (host, at) = ("ip-10-20-130-140.us-west-2.compute.internal", "2026-01-01T00:00:00.000Z");
    let id = |kind: &str| format!("{kind}-0123456789abcdef0");
    let groups = json!([{"groupId": id("sg"), "groupName": "eks-cluster-sg-blue-1234567890"}]);
    let address = json!({"privateIpAddress": "10.20.130.140", "privateDnsName": host, "primary": false});
    let interface = json!({
        "networkInterfaceId": id("eni"), "subnetId": id("subnet"), "vpcId": id("vpc"), "ownerId": "123456789012",
        "status": "in-use", "macAddress": "02:00:00:00:00:01", "privateIpAddress": "10.20.130.140",
        "privateDnsName": host, "sourceDestCheck": true, "groupSet": groups, "interfaceType": "interface",
        "attachment": {"attachmentId": id("eni-attach"), "deviceIndex": 0, "status": "attached", "attachTime": at},
        "privateIpAddressesSet": vec![address; 15],
    });
    let volume = json!({"volumeId": id("vol"), "status": "attached", "attachTime": at, "deleteOnTermination": true});
    xml(&json!({
        "imageId": id("ami"), "subnetId": id("subnet"), "vpcId": id("vpc"), "architecture": "x86_64",
        "privateDnsName": host, "privateIpAddress": "10.20.130.140", "groupSet": groups, "hypervisor": "xen",
        "rootDeviceType": "ebs", "rootDeviceName": "/dev/xvda", "virtualizationType": "hvm", "ebsOptimized": true,
        "placement": {"availabilityZone": "us-west-2a", "tenancy": "default"},
        "monitoring": {"state": "disabled"},
        "cpuOptions": {"coreCount": 4, "threadsPerCore": 2},
        "iamInstanceProfile": {"arn": "arn:aws:iam::123456789012:instance-profile/blue_1234567890", "id": id("AIPA")},
        "metadataOptions": {"state": "applied", "httpTokens": "required", "httpPutResponseHopLimit": 1},
        "blockDeviceMapping": [{"deviceName": "/dev/xvda", "ebs": volume}],
        "networkInterfaceSet": vec![interface; 2],
    }))
}

/// A running pod of a Deployment.
pub fn pod(app: &str, index: usize, node: &str) -> Value {
    let variables: Vec<_> =
        (0..8).map(|index| json!({"name": format!("SETTING_{index}"), "value": "a-plain-value"})).collect();
    let resources = json!({"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "256Mi"}});
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}});
    let container = json!({"name": app, "image": "images.example.com/team/service:v1.2.3", "env": variables, "resources": resources, "readinessProbe": probe});
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-7d9f8b6c5"), "uid": app, "controller": true});
    json!({
        "metadata": {"name": format!("{app}-7d9f8b6c5-{index}"), "labels": {"app": app, "pod-template-hash": "7d9f8b6c5"}, "ownerReferences": [owner]},
        "spec": {"nodeName": node, "containers": [container]},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    })
}
