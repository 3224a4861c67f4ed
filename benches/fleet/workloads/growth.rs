//! What happens with more replicas, and with more claims.

use crate::{
    floor::warm_up,
    meter::Cpu,
    report::{Report, Target},
    rig::{Broker, PARALLEL, Rig},
    support::{
        cluster::{ADMIN_TOKEN, NODES, kubeconfig},
        objects,
        proxy::Proxy,
    },
};
use futures::{StreamExt, future::join_all, stream};

use std::time::Duration;

pub async fn replicas(rig: &Rig, report: &mut Report) {
    const LATENCY: Duration = Duration::from_millis(20);
    let proxy = Proxy::to(rig.world.cluster.port(), LATENCY).await;
    let kubeconfig =
        rig.world.scratch.write("slow", kubeconfig(&format!("https://127.0.0.1:{}", proxy.port), ADMIN_TOKEN));
    (rig.world.ec2.script().latency, rig.sqs.state().latency) = (LATENCY, LATENCY);
    rig.world.ec2.enforce_buckets(false);
    // The default concurrency has no target: with it, one replica alone keeps the API server busy.
    for (concurrency, claims_each, target) in
        [(4, 150, Target::AtLeast(3.0)), (8, 300, Target::AtLeast(3.0)), (256, 300, Target::None)]
    {
        let mut add =
            |what: &str, value, target| report.add(&format!("Concurrency {concurrency}: {what}"), value, target);
        let mut rates = vec![];
        for count in [1, 2, 4] {
            // The work grows with the fleet, so that a start and a tail weigh the same in each.
            let claims = rig.claims(claims_each * count, || Duration::from_millis(200)).await;
            let queues = rig.queues(Broker::Sqs).await.0;
            let flags = format!("{queues} --concurrency {concurrency} --ec2-share 1000 --kubeconfig {kubeconfig}");
            let fleet = join_all((0..count).map(|_| rig.world.run(&flags))).await;
            let cost = rig.burst(&fleet, &claims).await;
            let rate = claims.len() as f64 / cost.seconds;
            add(&format!("claims a second, fleet of {count}"), rate, Target::None);
            rates.push(rate);
            if count == 4 {
                add("throughput of 4 over 1", rate / rates[0], target);
                let Cpu { fleet, api_server, rest } = cost.cpu;
                for (whose, cpu) in [("the API server", api_server), ("the fleet of 4", fleet), ("the rest", rest)] {
                    add(&format!("share of the machine for {whose}, %"), cost.percent_of_machine(cpu), Target::None);
                }
            }
        }
    }
}

pub async fn scale(rig: &Rig, report: &mut Report) {
    warm_up(rig).await;
    let (mut costs, mut nodes) = (vec![], 0);
    for (count, bursts) in [(1000, 3), (10_000, 1)] {
        // These Nodes only fill the cache, so that both sizes do the same work for each claim.
        let node = async |index| {
            rig.world.cluster.create(NODES, objects::node(&format!("node-{index}"), &format!("i-2{index:016}"))).await;
        };
        stream::iter(std::mem::replace(&mut nodes, count)..count).for_each_concurrent(PARALLEL, node).await;
        let mut each = [0.0; 3];
        for _ in 0..bursts {
            // A long shutdown would make the smaller size look dearer than it is.
            let claims = rig.claims(count, || Duration::from_millis(100)).await;
            let replica = [rig.replica(Broker::RabbitMq, false).await.0];
            // The deletions are timed too: a replica that was paused for 10,000 of them would lose its Lease.
            let cost = rig.measure(&replica, &claims, rig.delete(&claims)).await;
            for (each, seconds) in each.iter_mut().zip([cost.seconds, cost.cpu.fleet, cost.cpu.api_server]) {
                *each += 1000.0 * seconds / (count * bursts) as f64;
            }
            if count == 10_000 {
                let peak = replica[0].process.mebibytes("VmHWM");
                report.add("Peak memory while 10,000 small claims end, MiB", peak, Target::AtMost(100.0));
            }
        }
        for (what, value) in ["time", "our CPU", "the API server's CPU"].iter().zip(each) {
            report.add(&format!("Buckets lifted, {count} claims: {what} a claim, ms"), value, Target::None);
        }
        costs.push(each);
    }
    report.add("Time a claim, 10,000 over 1,000", costs[1][0] / costs[0][0], Target::AtMost(1.2));
    report.add("Our CPU a claim, 10,000 over 1,000", costs[1][1] / costs[0][1], Target::AtMost(1.2));
}
