//! Resident memory: idle, in a large cluster, and over time.

use crate::{
    meter::{cpu_seconds, mebibytes},
    real_size,
    report::{Report, Target},
    rig::{Broker, PARALLEL, Rig},
    support::ec2::Machine,
};
use futures::{StreamExt, stream};

pub async fn bursts(rig: &Rig, report: &mut Report) {
    let replica = [rig.replica(Broker::Sqs, false).await.0];
    report.add("Memory idle, MiB", mebibytes(&replica[0], "VmRSS"), Target::AtMost(35.0));
    let mut resident = vec![];
    for _ in 0..10 {
        rig.burst(&replica, &rig.plain_claims(1000).await).await;
        resident.push(mebibytes(&replica[0], "VmRSS"));
    }
    for burst in [1, 5, 10] {
        report.add(&format!("Memory after burst {burst} of 1,000 claims, MiB"), resident[burst - 1], Target::None);
    }
    // By the fifth, the bounded memories of finished claims are full.
    report.add("Memory after burst 10 over burst 5", resident[9] / resident[4], Target::AtMost(1.1));
}

/// Filling the cluster takes minutes, so each run starts a new replica in the same one.
pub async fn loaded(rig: &Rig, report: &mut Report, runs: usize) {
    const SWEEPS: usize = 3;
    let create = async |index| {
        let name = format!("ip-10-20-{}-{}.us-west-2.compute.internal", index / 100, index % 100);
        rig.world.node_with(&name, Machine::default(), real_size::claim(&name), real_size::node()).await
    };
    let claims: Vec<_> = stream::iter(0..10_000).map(create).buffered(PARALLEL).collect().await;
    for (what, path) in [("claim", claims[0].path()), ("Node", claims[0].node_path())] {
        let size = rig.world.cluster.get(&path).await.unwrap().to_string().len();
        report.add(&format!("Size of a real {what}, kB"), size as f64 / 1000.0, Target::None);
    }
    report.add("Size of a real instance, kB", real_size::instance().len() as f64 / 1000.0, Target::None);
    for _ in 0..runs {
        let replica = rig.world.run(&format!("{} --sweep-interval 1s", rig.queues(Broker::Sqs).await.0)).await;
        let started = cpu_seconds(replica.process.id());
        for sweeps in 1..=SWEEPS {
            replica.until_metric(r#"sweeps_total result="ok""#, sweeps).await;
        }
        let sweep = (cpu_seconds(replica.process.id()) - started) / SWEEPS as f64;
        let mut add = |what, value, target| report.add(&format!("10,000 claims and Nodes: {what}"), value, target);
        add("peak memory, MiB", mebibytes(&replica, "VmHWM"), Target::AtMost(100.0));
        add("our CPU to start, s", started, Target::None);
        add("our CPU for a sweep, s", sweep, Target::None);
    }
}
