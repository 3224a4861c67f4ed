//! `check` and `drift` in a large cluster and in a tenth of it, beside listing the pods with kubectl.

use crate::{
    real_size,
    report::{Report, Target},
    support::{
        cluster::{ADMIN_TOKEN, Cluster},
        ec2::Machine,
        process::tool,
        tenants::{budgets_in, pods_in},
        world::World,
    },
};
use futures::{StreamExt, stream};
use serde_json::json;
use std::{
    process::{Command, Stdio},
    time::Instant,
};

const PODS_A_NODE: usize = 20;
/// Each workload has this many pods and a budget, and each namespace this many workloads.
const GROUP: usize = 20;

pub async fn check(report: &mut Report, runs: usize) {
    let largest: usize =
        std::env::var("CHECK_NODES").map_or(5000, |nodes| nodes.parse().expect("CHECK_NODES is a number"));
    let mut world = World::around(Cluster::fresh().await, false).await;
    world.aim_at(&world.cluster.url(), ADMIN_TOKEN);
    world.add_nodepools().await;
    let mut filled = 0;
    for nodes in [largest / 10, largest] {
        fill(&world, filled..nodes).await;
        filled = nodes;
        for _ in 0..runs {
            let mut kubectl = tool("kubernetes", "kubectl");
            kubectl.env("KUBECONFIG", &world.env["KUBECONFIG"]).args([
                "get",
                "pods",
                "-A",
                "--cache-dir",
                &world.scratch.path("cache"),
            ]);
            let (listing, _) = timed(kubectl, 0).await;
            for (command, status, times_kubectls) in [("check", 1, 1.5), ("drift", 0, 1.0)] {
                let (time, peak) = timed(world.command(command), status).await;
                let mut add =
                    |what, value, target| report.add(&format!("{command}, {nodes} Nodes: {what}"), value, target);
                add("time, s", time, Target::None);
                add("time over kubectl's", time / listing, Target::AtMost(times_kubectls));
                add("peak memory, MiB", peak, Target::AtMost(150.0));
            }
        }
    }
}

/// Every claim has drifted, and every twentieth budget is closed. No controller runs, so their status is written here.
async fn fill(world: &World, nodes: std::ops::Range<usize>) {
    let node_name = |index: usize| format!("ip-10-20-{}-{}.us-west-2.compute.internal", index / 100, index % 100);
    let namespace = |index: usize| format!("team-{}", index / GROUP);
    for index in nodes.clone().filter(|index| index % GROUP == 0) {
        world.cluster.create("/api/v1/namespaces", json!({"metadata": {"name": namespace(index)}})).await;
    }
    let (first, count) = (nodes.start, nodes.len());
    let create = async |index: usize| {
        let (name, app, namespace) = (node_name(index), format!("service-{index}"), namespace(index));
        let claim = world.node_with(&name, Machine::default(), real_size::claim(&name), real_size::node()).await;
        world.set_drifted(&claim, Some(3600)).await;
        for replica in 0..PODS_A_NODE {
            let node = node_name(first + (index + replica) % count);
            world.cluster.create(&pods_in(&namespace), real_size::pod(&app, replica, &node)).await;
        }
        let spare = usize::from(!index.is_multiple_of(20));
        let spec = json!({"maxUnavailable": spare, "selector": {"matchLabels": {"app": app}}});
        let status = json!({"observedGeneration": 1, "disruptionsAllowed": spare, "currentHealthy": GROUP, "desiredHealthy": GROUP - spare, "expectedPods": GROUP});
        world
            .cluster
            .create(&budgets_in(&namespace), json!({"metadata": {"name": app}, "spec": spec, "status": status}))
            .await;
    };
    stream::iter(nodes).for_each_concurrent(16, create).await;
}

/// The seconds that it takes, and its peak memory in MiB.
pub async fn timed(mut command: Command, expected_status: i32) -> (f64, f64) {
    let start = Instant::now();
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let (status_file, mut peak) = (format!("/proc/{}/status", child.id()), 0.0);
    loop {
        let status = std::fs::read_to_string(&status_file).unwrap_or_default();
        let kibibytes = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
        peak = kibibytes.map_or(peak, |kibibytes| kibibytes / 1024.0);
        if let Some(status) = child.try_wait().unwrap() {
            assert_eq!(status.code(), Some(expected_status));
            return (start.elapsed().as_secs_f64(), peak);
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
}
