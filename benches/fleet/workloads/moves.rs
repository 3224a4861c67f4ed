//! Nodes that a budget holds for good, freed by moves under the real controller-manager and scheduler.

use crate::{
    arena::{Contender, Field, fleet, requests},
    real_size,
    report::{Report, Target, quantile},
    rig::{PARALLEL, Rig},
    support::{
        apps::{Apps, HASH, MOVING, app},
        cluster::{PODS, pod_path},
        secs,
        tenants::pods_in,
        until,
        world::Claim,
    },
};
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use std::time::{Duration, Instant};

const NODES: usize = 100;
const POD_START: Duration = secs(2);
const BYSTANDERS: usize = 5000;

/// How the claims are deleted, and who drives.
struct Case {
    name: &'static str,
    between_deletions: Duration,
    evicts: Contender,
    /// Further pods, which have nothing to do with the moves.
    bystanders: usize,
}

pub async fn moves(field: &Field, report: &mut Report) {
    let at_once = Case { name: "at once", between_deletions: Duration::ZERO, evicts: Contender::Own, bystanders: 0 };
    let paced = Case { name: "two a second", between_deletions: Duration::from_millis(500), ..at_once };
    let crowded = Case { name: "at once, beside 5,000 pods", bystanders: BYSTANDERS, ..at_once };
    let assist = Case { name: "two a second, in assist", evicts: Contender::Karpenter, ..paced };
    for case in [at_once, paced, crowded, assist] {
        if field.contenders().contains(&case.evicts) {
            measure(field, &case, report).await;
        }
    }
    floor(field, report).await;
}

/// What the machine allows: a bare client makes only the taint, the patch and the eviction, for all Nodes at once.
async fn floor(field: &Field, report: &mut Report) {
    let (rig, apps, claims) = stage(field).await;
    let (api, start) = (&rig.world.cluster, Instant::now());
    let move_pod = async |claim: &Claim| {
        let taint = json!({"key": "karpenter.sh/disrupted", "effect": "NoSchedule"});
        api.patch(&claim.node_path(), json!({"spec": {"taints": [taint]}})).await;
        let pod = api.list(&pods_in(&claim.name)).await.remove(0);
        let labels = json!({HASH: null, MOVING: pod["metadata"]["labels"][HASH]});
        api.patch(&pod_path(&pod), json!({"metadata": {"labels": labels}})).await;
        until("its replacement is Ready", async || apps.ready_pods(&claim.name) == 2).await;
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}});
        let path = pod_path(&pod) + "/eviction";
        until("it is evicted", async || api.call("POST", &path, &eviction).await.0 == 201).await;
    };
    join_all(claims.iter().map(move_pod)).await;
    for claim in &claims {
        rig.world.until_pods_are(&claim.name, 1).await;
    }
    let added: Vec<_> = claims.iter().map(|claim| time_added(&apps, claim, start)).collect();
    report.add(
        &format!("{NODES} moves at once by a bare client: time added, median, s"),
        quantile(&added, 0.5),
        Target::None,
    );
}

fn time_added(apps: &Apps, claim: &Claim, start: Instant) -> f64 {
    (apps.handover(&claim.name).1 - start - POD_START).as_secs_f64()
}

async fn stage(field: &Field) -> (Rig, Apps, Vec<Claim>) {
    let rig = field.rig().await;
    let apps = Apps::start(&rig.world).await;
    let (all, mut claims) = ((0..NODES).map(|index| app(&format!("app-{index}"))).collect::<Vec<_>>(), vec![]);
    for some in all.chunks(10) {
        claims.extend(apps.deploy(&rig.world, some).await);
    }
    all.iter().for_each(|app| apps.start_pods_in(&app.name, POD_START));
    (rig, apps, claims)
}

async fn measure(field: &Field, case: &Case, report: &mut Report) {
    let (rig, apps, claims) = stage(field).await;
    let world = &rig.world;
    let add_bystander = async |index| {
        let mut pod = real_size::pod("bystander", index, "elsewhere");
        pod["metadata"]["ownerReferences"].take();
        world.cluster.create(PODS, pod).await;
    };
    stream::iter(0..case.bystanders).for_each_concurrent(PARALLEL, add_bystander).await;
    let (_karpenter, mode) = match case.evicts {
        Contender::Own => (None, "own"),
        Contender::Karpenter => (Some(field.start(Contender::Karpenter, &rig).await), "assist"),
    };
    let replica = fleet(&rig, 1, &format!("--move-pods --mode {mode}")).await.remove(0);
    replica.until_metric("sweeps_total", 1).await;

    let (requests_before, ours_before) = (requests(world).await, replica.metric("api_calls_total").await);
    let deleted = join_all(claims.iter().zip(0..).map(async |(claim, nth)| {
        tokio::time::sleep(case.between_deletions * nth).await;
        let start = Instant::now();
        world.cluster.delete(&claim.path()).await;
        start
    }));
    let deleted = deleted.await;
    rig.last_release(&claims).await;

    let added: Vec<_> = claims.iter().zip(deleted).map(|(claim, start)| time_added(&apps, claim, start)).collect();
    let ours = replica.metric("api_calls_total").await - ours_before;
    let all_requests = requests(world).await - requests_before;
    let mut add = |what, value, target| report.add(&format!("{NODES} moves, {}: {what}", case.name), value, target);
    add("dips in Ready pods or endpoints", apps.dips().len() as f64, Target::NeverOver(0.0));
    add("time added to a pod's start and stop, median, s", quantile(&added, 0.5), Target::AtMost(3.0));
    add("time added, longest, s", quantile(&added, 1.0), Target::None);
    add("our API requests for a Node", ours / NODES as f64, Target::None);
    add("the controllers' API requests for a Node", (all_requests - ours) / NODES as f64, Target::None);
    add("peak memory, MiB", replica.process.mebibytes("VmHWM"), Target::None);
}
