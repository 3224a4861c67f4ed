//! A real Karpenter that neither launches nor consolidates, and claims as it would have made them.

use super::{
    CLUSTER, REGION,
    account::seed::{NODE_CLASSES, NODE_POOLS},
    cluster::{ADMIN_TOKEN, Cluster, KARPENTER_LEASES, kubeconfig},
    ec2::{
        Machine,
        catalogue::{self, IMAGE, SECURITY_GROUP, SUBNET},
    },
    objects::merged,
    process::{Process, free_port, isolate, tool},
    until,
    world::{Claim, World},
};
use serde_json::{Value, json};

/// Set in the copy of a program that has a network of its own.
const ISOLATED: &str = "NODECLAIM_REAPER_ISOLATED";

/// Karpenter listens on every interface, so this program runs again where there is only loopback, and exits as that does.
/// Installing needs the network, so those `groups` of tools come first.
pub fn go_on_in_isolation(groups: &[&'static str]) {
    if std::env::var_os(ISOLATED).is_some() {
        return;
    }
    for group in groups {
        tool(group, "");
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let status = isolate(again.args(std::env::args().skip(1)).env(ISOLATED, "1")).status();
    std::process::exit(status.expect("cannot make a network namespace").code().unwrap_or(1));
}

#[derive(Clone)]
pub struct Release {
    binary: String,
    crds: Vec<String>,
}

pub struct Karpenter(pub Process);

impl Release {
    pub fn from_environment() -> Result<Self, String> {
        let path = |name: &str, what: &str| {
            let value = std::env::var(name).map_err(|_| format!("set {name} to {what}"))?;
            std::fs::canonicalize(&value).map_err(|error| format!("{name}: {value}: {error}"))
        };
        let binary = path("KARPENTER_BINARY", "the AWS provider's controller")?.display().to_string();
        let folder = path("KARPENTER_CRDS", "the folder of that release's CRDs")?;
        let files = std::fs::read_dir(folder).map_err(|error| format!("KARPENTER_CRDS: {error}"))?;
        let crds: Vec<_> = files
            .flatten()
            .map(|file| file.path().display().to_string())
            .filter(|path| path.ends_with(".yaml"))
            .collect();
        if crds.is_empty() { Err("KARPENTER_CRDS has no .yaml file".into()) } else { Ok(Self { binary, crds }) }
    }

    /// With a NodePool and an EC2NodeClass. Claims must be made before `start`, or Karpenter would launch them.
    pub async fn world(&self, keep_versions: bool) -> World {
        let cluster = Cluster::with_crds(&self.crds).await;
        let world = World::around(cluster, keep_versions).await;
        world.run_kubelet().await;
        world.ec2.script().catalogue = Some(catalogue::answer);
        world.ec2.script().details = format!(
            "<subnetId>{SUBNET}</subnetId><groupSet><item><groupId>{SECURITY_GROUP}</groupId></item></groupSet>"
        );
        let class = json!({
            "amiFamily": "Custom",
            "amiSelectorTerms": [{"id": IMAGE}],
            "instanceProfile": "nodes",
            "subnetSelectorTerms": [{"id": SUBNET}],
            "securityGroupSelectorTerms": [{"id": SECURITY_GROUP}],
        });
        let class_ref = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"});
        let pool = json!({
            "template": {"spec": {"nodeClassRef": class_ref, "requirements": []}},
            "limits": {"cpu": 0},
            "disruption": {"consolidateAfter": "Never", "budgets": [{"nodes": "0"}]},
        });
        for (collection, kind, spec) in [(NODE_CLASSES, "EC2NodeClass", class), (NODE_POOLS, "NodePool", pool)] {
            until("the definition is served", async || world.cluster.get(collection).await.is_some()).await;
            let version = collection.trim_start_matches("/apis/").rsplit_once('/').unwrap().0;
            world
                .cluster
                .create(
                    collection,
                    json!({"apiVersion": version, "kind": kind, "metadata": {"name": "default"}, "spec": spec}),
                )
                .await;
        }
        world
    }

    /// Returns once it leads and its EC2NodeClass has been resolved.
    pub async fn start(&self, world: &World) -> Karpenter {
        let holder = async || {
            let lease = world.cluster.get(&format!("{KARPENTER_LEASES}/karpenter-leader-election")).await;
            lease.unwrap_or_default()["spec"]["holderIdentity"].take()
        };
        let (before, mut command) = (holder().await, std::process::Command::new(&self.binary));
        command.env_clear().envs([
            ("KUBECONFIG", world.scratch.write("karpenter.kubeconfig", kubeconfig(&world.cluster.url(), ADMIN_TOKEN))),
            ("CLUSTER_ENDPOINT", world.cluster.url()),
            ("AWS_ENDPOINT_URL", world.ec2.url.clone()),
            ("METRICS_PORT", free_port().to_string()),
            ("HEALTH_PROBE_PORT", free_port().to_string()),
        ]);
        command.envs([
            ("CLUSTER_NAME", CLUSTER),
            ("ISOLATED_VPC", "true"),
            ("DISABLE_DRY_RUN", "true"),
            ("SYSTEM_NAMESPACE", "kube-public"),
            ("LEADER_ELECTION_NAMESPACE", "kube-public"),
            ("AWS_REGION", REGION),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]);
        let mut karpenter = Karpenter(Process::start(&mut command, &world.scratch.path("karpenter.log")));
        let is_at_work = async || {
            let class = world.cluster.get(&format!("{NODE_CLASSES}/default")).await.unwrap();
            ![&before, &Value::Null].contains(&&holder().await) && class["status"]["subnets"].is_array()
        };
        karpenter.0.until_ready(is_at_work).await;
        karpenter
    }
}

impl Drop for Karpenter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("--- the end of Karpenter's log\n{}", self.0.end_of_log());
        }
    }
}

/// A claim and its Node, with the labels that Karpenter gives them.
pub async fn node(world: &World, name: &str, machine: Machine) -> Claim {
    node_with(world, name, machine, json!({})).await
}

/// `patch` is for the claim.
pub async fn node_with(world: &World, name: &str, machine: Machine, patch: Value) -> Claim {
    let labels = json!({
        "karpenter.sh/nodepool": "default",
        "karpenter.k8s.aws/ec2nodeclass": "default",
        "karpenter.sh/capacity-type": "on-demand",
        "karpenter.sh/registered": "true",
        "karpenter.sh/initialized": "true",
        "node.kubernetes.io/instance-type": "m5.large",
        "topology.kubernetes.io/zone": machine.zone,
    });
    let labelled = json!({"metadata": {"labels": labels}});
    let tagged =
        json!({"karpenter.k8s.aws/tagged": "true", "compatibility.karpenter.k8s.aws/cluster-name-tagged": "true"});
    let claim = json!({"metadata": {"labels": labels, "annotations": tagged}});
    world.node_with(name, machine, merged(claim, &patch), labelled).await
}

/// Karpenter marks it `Drifted` unless `is_current`.
pub async fn set_image(world: &World, claim: &Claim, is_current: bool) {
    let image = if is_current { IMAGE } else { "ami-00000000000000001" };
    // 1.6.2 asks EC2, and 1.14 goes by the claim.
    world.ec2.edit(&claim.instance, |machine| machine.image = image);
    world.cluster.patch(&(claim.path() + "/status"), json!({"status": {"imageID": image}})).await;
}

/// Puts the claim and its Node in a new NodePool that is like the first, but for its budget.
pub async fn give_own_nodepool(world: &World, claim: &Claim, budget: Value) {
    let mut pool = world.cluster.get(&format!("{NODE_POOLS}/default")).await.unwrap();
    (pool["metadata"], pool["status"]) = (json!({"name": claim.name}), Value::Null);
    pool["spec"]["disruption"]["budgets"] = json!([budget]);
    world.cluster.create(NODE_POOLS, pool).await;
    for path in [claim.path(), claim.node_path()] {
        world.cluster.patch(&path, super::drift::in_pool(&claim.name)).await;
    }
}
