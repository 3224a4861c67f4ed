//! Resident memory: idle, in a large cluster, and over time.

use crate::{
    meter::cpu_seconds,
    real_size,
    report::{Report, Target},
    rig::{Broker, PARALLEL, Rig},
    support::ec2::Machine,
};
use futures::{StreamExt, stream};
use std::time::Instant;

pub async fn bursts(rig: &Rig, report: &mut Report) {
    let replica = [rig.replica(Broker::Sqs, false).await.0];
    report.add("Memory idle, MiB", replica[0].process.mebibytes("VmRSS"), Target::AtMost(35.0));
    let mut resident = vec![];
    for burst in 1..=10 {
        rig.burst(&replica, &rig.plain_claims(1000).await).await;
        resident.push(replica[0].process.mebibytes("VmRSS"));
        report.add(&format!("Memory after burst {burst} of 1,000 claims, MiB"), resident[burst - 1], Target::None);
    }
    // By the fifth, the bounded memories of finished claims are full.
    report.add("Memory after burst 10 over burst 5", resident[9] / resident[4], Target::AtMost(1.05));
}

/// Filling the cluster takes minutes, so each run starts a new replica in the same one.
pub async fn loaded(rig: &Rig, report: &mut Report, runs: usize) {
    /// Enough to fill every slot that deletions may use.
    const ENDING: usize = 200;
    let create = async |index| {
        let name = format!("ip-10-20-{}-{}.us-west-2.compute.internal", index / 100, index % 100);
        rig.world.node_with(&name, Machine::default(), real_size::claim(&name), real_size::node()).await
    };
    let claims: Vec<_> = stream::iter(0..10_000 + ENDING * (runs - 1)).map(create).buffered(PARALLEL).collect().await;
    for (what, path) in [("claim", claims[0].path()), ("Node", claims[0].node_path())] {
        let size = rig.world.cluster.get(&path).await.unwrap().to_string().len();
        report.add(&format!("Size of a real {what}, kB"), size as f64 / 1000.0, Target::None);
    }
    report.add("Size of a real instance, kB", real_size::instance().len() as f64 / 1000.0, Target::None);
    for ending in claims.chunks(ENDING).take(runs) {
        let replica = [rig.world.run(&format!("{} --sweep-interval 1s", rig.queues(Broker::Sqs).await.0)).await];
        let sweeps = async |count| {
            replica[0].until_metric(r#"sweeps_total result="ok""#, count).await;
            (Instant::now(), cpu_seconds(replica[0].process.id()))
        };
        let ((start, cpu_before), (end, cpu)) = (sweeps(1).await, sweeps(2).await);
        let mut add = |what, value, target| report.add(&format!("10,000 claims and Nodes: {what}"), value, target);
        add("time from sweep to sweep, s", (end - start).as_secs_f64(), Target::None);
        add("our CPU for a sweep, s", cpu - cpu_before, Target::None);
        rig.delete(ending).await;
        rig.last_release(ending).await;
        add("peak memory, MiB", replica[0].process.mebibytes("VmHWM"), Target::AtMost(100.0));
    }
}
