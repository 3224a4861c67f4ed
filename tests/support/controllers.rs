//! The real controller-manager and scheduler, so that no test writes the status that it expects, and the little that a
//! kubelet and a CSI driver add to them.

use super::{
    ago,
    cluster::{ADMIN_TOKEN, ALL_PODS, ATTACHMENTS, BUDGETS, NODES, PODS, VOLUME_CLAIMS, VOLUMES, kubeconfig, pod_path},
    ec2::FOREVER,
    eventually,
    objects::{self, merged},
    process::{Process, tool},
    until,
    world::World,
};
use serde_json::{Value, json};

const CONTROLLERS: [&str; 8] = [
    "daemonset-controller",
    "job-controller",
    "statefulset-controller",
    "disruption-controller",
    "deployment-controller",
    "replicaset-controller",
    "persistentvolume-binder-controller",
    "persistentvolume-attach-detach-controller",
];
pub const AUTOSCALING: &str = "horizontal-pod-autoscaler-controller";
const DRIVER: &str = "ebs.csi.aws.com";

impl World {
    fn start_component(&self, program: &str, flags: &[&str]) -> Process {
        let config = self.scratch.write(&format!("{program}.kubeconfig"), kubeconfig(&self.cluster.url(), ADMIN_TOKEN));
        let mut command = tool("kubernetes", program);
        command
            .args([
                "--kubeconfig",
                &config,
                "--leader-elect=false",
                "--secure-port=0",
                "--kube-api-qps=500",
                "--kube-api-burst=500",
            ])
            .args(flags);
        Process::start(&mut command, &self.scratch.path(&format!("{program}.log")))
    }

    /// It costs seconds of CPU, so it starts with the first object that needs it.
    pub fn run_controllers(&self) {
        self.run_controllers_and(&[]);
    }

    pub fn run_controllers_and(&self, further: &[&str]) {
        let controllers = format!("--controllers={}", [&CONTROLLERS, further].concat().join(","));
        let flags = [&controllers, "--horizontal-pod-autoscaler-sync-period=1s"];
        self.controller_manager.get_or_init(|| self.start_component("kube-controller-manager", &flags));
    }

    /// Also starts each pod that the scheduler places, as a kubelet would, once `may_start` says so.
    pub async fn run_scheduler(&self, may_start: impl Fn(&Value) -> bool + Clone + Send + Sync + 'static) -> Process {
        let (api, mut placed) = ((*self.cluster).clone(), std::collections::BTreeSet::new());
        let start = move |_: &str, pod: Value| {
            let is_waiting = pod["spec"]["nodeName"].is_string() && pod["status"]["phase"] == "Pending";
            if !is_waiting || !placed.insert(pod["metadata"]["uid"].to_string()) {
                return;
            }
            let (api, may_start, count) = (api.clone(), may_start.clone(), placed.len());
            tokio::spawn(async move {
                while !may_start(&pod) {
                    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
                }
                let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": ago(0)});
                let address = format!("10.1.{}.{}", count / 250, count % 250 + 1);
                let status = json!({"phase": "Running", "startTime": ago(0), "podIP": address, "conditions": [ready]});
                api.call("PATCH", &(pod_path(&pod) + "/status"), &json!({"status": status})).await
            });
        };
        self.cluster.watch(ALL_PODS, start).await;
        self.run_controllers();
        self.start_component("kube-scheduler", &[])
    }

    /// Waits until the controller has worked out what it allows.
    pub async fn budget(&self, budget: Value) {
        self.run_controllers();
        self.cluster.create(BUDGETS, budget.clone()).await;
        self.until_budget_is_current(budget["metadata"]["name"].as_str().unwrap()).await;
    }

    async fn until_budget_is_current(&self, name: &str) {
        until(&format!("budget {name} is current"), async || {
            let budget = self.cluster.get(&format!("{BUDGETS}/{name}")).await.unwrap();
            budget["status"]["observedGeneration"] == budget["metadata"]["generation"]
        })
        .await;
    }

    /// A pod, and a budget of the same name that does not let it go.
    pub async fn pinned_pod(&self, name: &str, node: &str) {
        self.pod(name, node, json!({})).await;
        self.budget(objects::budget(name)).await;
    }

    /// Gives the pod a healthy replica elsewhere.
    pub async fn unpin(&self, name: &str) {
        self.pod(&format!("{name}-replica"), "elsewhere", json!({"metadata": {"labels": {"app": name}}})).await;
    }

    /// A pod with a volume of the same name, which the controller attaches. Returns the attachment's path. The driver
    /// does not finish a detach until `finish_detach`.
    pub async fn pod_with_volume(&self, name: &str, node: &str, patch: Value) -> String {
        self.run_controllers();
        let managed =
            json!({"metadata": {"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}});
        self.cluster.patch(&format!("{NODES}/{node}"), managed).await;
        let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
        let volume = json!({"accessModes": modes, "capacity": size, "csi": {"driver": DRIVER, "volumeHandle": name}});
        let claim = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name});
        self.cluster.create(VOLUMES, json!({"metadata": {"name": name}, "spec": volume})).await;
        self.cluster.create(VOLUME_CLAIMS, json!({"metadata": {"name": name}, "spec": claim})).await;
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        let container =
            json!({"name": "app", "image": "app", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        self.pod(name, node, merged(json!({"spec": {"volumes": volumes, "containers": [container]}}), &patch)).await;

        let attachment = eventually("the volume has an attachment", async || {
            let attachments = self.cluster.list(ATTACHMENTS).await;
            attachments.into_iter().find(|attachment| attachment["spec"]["source"]["persistentVolumeName"] == name)
        });
        let path = format!("{ATTACHMENTS}/{}", attachment.await["metadata"]["name"].as_str().unwrap());
        self.cluster.patch(&path, json!({"metadata": {"finalizers": ["external-attacher/ebs-csi-aws-com"]}})).await;
        self.cluster.patch(&format!("{path}/status"), json!({"status": {"attached": true}})).await;
        path
    }

    /// As `pod_with_volume`, on a Node whose kubelet has mounted it and will neither unmount it nor finish the pod.
    pub async fn pod_with_mounted_volume(&self, name: &str, node: &str) -> String {
        let attachment = self.pod_with_volume(name, node, objects::exits_after(FOREVER)).await;
        let (path, volume) = (format!("{NODES}/{node}"), format!("kubernetes.io/csi/{DRIVER}^{name}"));
        let is_attached = async || self.cluster.get(&path).await.unwrap()["status"]["volumesAttached"].is_array();
        until("the controller has seen it attached", is_attached).await;
        self.cluster.patch(&format!("{path}/status"), json!({"status": {"volumesInUse": [volume]}})).await;
        attachment
    }

    /// What the node controller does once a kubelet has gone silent.
    pub async fn mark_unready(&self, node: &str) {
        let silent = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": ago(0)});
        self.cluster
            .call("PATCH", &format!("{NODES}/{node}/status"), &json!({"status": {"conditions": [silent]}}))
            .await;
    }

    /// A volume whose pod has gone, and whose detach does not finish.
    pub async fn stuck_volume(&self, name: &str, node: &str) {
        self.pod_with_volume(name, node, json!({})).await;
        let path = format!("{PODS}/{name}");
        self.cluster.call("DELETE", &path, &json!({"gracePeriodSeconds": 0})).await;
    }

    /// Waits until the controller has asked for the detach, and lets it finish.
    pub async fn finish_detach(&self, attachment: &str) {
        let is_deleting =
            async || self.cluster.get(attachment).await.unwrap()["metadata"]["deletionTimestamp"].is_string();
        until("the detach is asked for", is_deleting).await;
        self.cluster.patch(attachment, json!({"metadata": {"finalizers": null}})).await;
    }
}
