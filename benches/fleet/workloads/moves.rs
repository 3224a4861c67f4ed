//! Nodes that a budget holds for good, freed by moves under the real controller-manager and scheduler.

use crate::{
    arena::{Contender, Field, fleet, requests},
    real_size,
    report::{Report, Target, quantile},
    rig::PARALLEL,
    support::{
        apps::{Apps, app},
        cluster::PODS,
        secs,
        world::Claim,
    },
};
use futures::{StreamExt, future::join_all, stream};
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
}

async fn measure(field: &Field, case: &Case, report: &mut Report) {
    let mut rig = field.rig().await;
    let apps = Apps::start(&mut rig.world).await;
    let (world, all) = (&rig.world, (0..NODES).map(|index| app(&format!("app-{index}"))).collect::<Vec<_>>());
    let mut claims = vec![];
    for some in all.chunks(10) {
        claims.extend(apps.deploy(world, some).await);
    }
    let add_bystander = async |index| {
        let mut pod = real_size::pod("bystander", index, "elsewhere");
        pod["metadata"]["ownerReferences"].take();
        world.cluster.create(PODS, pod).await;
    };
    stream::iter(0..case.bystanders).for_each_concurrent(PARALLEL, add_bystander).await;
    all.iter().for_each(|app| apps.start_pods_in(&app.name, POD_START));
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

    let added =
        |(claim, deleted): (&Claim, Instant)| (apps.handover(&claim.name).1 - deleted - POD_START).as_secs_f64();
    let added: Vec<_> = claims.iter().zip(deleted).map(added).collect();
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
