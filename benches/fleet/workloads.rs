//! One function for each kind of work.

use crate::{
    floor::floor,
    report::{Report, Target, quantile},
    rig::{Broker, PARALLEL, Rig, cpu_seconds, mebibytes},
    support::{
        cluster::{ADMIN_TOKEN, NODES, kubeconfig},
        ec2::Machine,
        objects::{self, merged, state_change},
        process::output_of,
        proxy::Proxy,
        rabbitmq::queue_name,
        reaper::Replica,
        repository, secs,
    },
};
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use std::time::{Duration, Instant};

async fn api_calls(replica: &Replica, operations: &[&str]) -> f64 {
    join_all(operations.iter().map(async |name| replica.metric(&format!("api_calls_total operation=\"{name}\"")).await))
        .await
        .iter()
        .sum()
}

pub async fn lag(rig: &Rig, report: &mut Report) {
    // Spread over one polling interval, so that the baseline is not favoured or punished by its phase.
    let shutdown = || Duration::from_millis(fastrand::u64(200..5200));
    let mut medians = vec![];
    for (index, broker) in [Broker::Sqs, Broker::Polling].into_iter().enumerate() {
        let claims = rig.claims(1200, shutdown, &json!({})).await;
        let (_replica, _) = rig.replica(broker, true).await;
        let (start, requests) = (tokio::time::Instant::now(), rig.sqs.state().requests.values().sum::<usize>());
        join_all(claims.iter().zip(0..).map(async |(claim, number)| {
            tokio::time::sleep_until(start + Duration::from_millis(50) * number).await;
            rig.world.cluster.delete(&claim.path()).await;
        }))
        .await;
        rig.finished(&claims, start.into()).await;
        let lag = |claim| {
            rig.world.history(claim).released_at.unwrap()
                - rig.world.ec2.script().machines[&claim.instance].terminated_at.unwrap()
        };
        let lags: Vec<_> = claims.iter().map(|claim| lag(claim).as_secs_f64() * 1000.0).collect();
        medians.push(quantile(&lags, 0.5));
        if broker == Broker::Sqs {
            report.add("20 claims/s: lag p50, ms", medians[0], Target::AtMost(250.0));
            report.add("20 claims/s: lag p99, ms", quantile(&lags, 0.99), Target::AtMost(1000.0));
            let requests = rig.sqs.state().requests.values().sum::<usize>() - requests;
            report.add("20 claims/s: SQS requests a claim", requests as f64 / 1200.0, Target::None);
        }
        report.lags[index].extend(lags);
    }
    report.add("20 claims/s: polling baseline's p50, ms", medians[1], Target::None);
    report.add("20 claims/s: p50 over the baseline's", medians[0] / medians[1], Target::AtMost(0.1));
}

pub async fn burst(rig: &Rig, report: &mut Report) {
    let claims = rig.plain_claims(1000).await;
    let (replica, _) = rig.replica(Broker::Sqs, true).await;
    let sqs_requests = || rig.sqs.state().requests.values().sum::<usize>() as f64;
    let (calls, requests) = (rig.world.ec2.script().calls.len(), sqs_requests());
    let started = cpu_seconds(replica.process.id());
    let time = rig.burst(&[&replica], &claims).await;
    let cpu = cpu_seconds(replica.process.id()) - started;
    // The retries that the events overtook are part of the cost.
    tokio::time::sleep(secs(6)).await;
    let (calls, requests) = (rig.world.ec2.script().calls.split_off(calls), sqs_requests() - requests);
    let (writes, reads) =
        (api_calls(&replica, &["patch", "delete", "event"]).await, api_calls(&replica, &["get"]).await);
    drop(replica);
    let floor = floor(rig, &rig.plain_claims(1000).await).await;
    report.add("1,000 claims: time, s", time, Target::None);
    report.add("1,000 claims: the floor's time, s", floor, Target::None);
    report.add("1,000 claims: time over the floor's", time / floor, Target::AtMost(1.25));
    report.add("1,000 claims: our CPU, s", cpu, Target::None);
    report.add("1,000 claims: writes a claim", writes / 1000.0, Target::AtMost(2.0));
    report.add("1,000 claims: live reads a claim", reads / 1000.0, Target::None);
    report.add("1,000 claims: EC2 calls", calls.len() as f64, Target::AtMost(150.0));
    report.add(
        "1,000 claims: EC2 calls throttled",
        calls.iter().filter(|call| call.error.is_some()).count() as f64,
        Target::AtMost(0.0),
    );
    report.add("1,000 claims: SQS requests a claim", requests / 1000.0, Target::AtMost(3.0));
}

pub async fn drain(rig: &Rig, report: &mut Report) {
    let prefix = &queue_name();
    let create = async |index| {
        let claim = rig.world.node(&format!("{prefix}-{index}"), Machine::default()).await;
        for pod in 0..20 {
            // With no grace period, an eviction needs no kubelet to finish it.
            rig.world
                .pod(
                    &format!("{}-{pod}", claim.name),
                    &claim.name,
                    json!({"spec": {"terminationGracePeriodSeconds": 0}, "status": null}),
                )
                .await;
        }
        claim
    };
    let claims: Vec<_> = stream::iter(0..500).map(create).buffered(PARALLEL).collect().await;
    let (replica, _) = rig.replica(Broker::RabbitMq, true).await;
    report.add("500 Nodes of 20 pods: time, s", rig.burst(&[&replica], &claims).await, Target::None);
    report.add(
        "500 Nodes of 20 pods: writes a claim",
        api_calls(&replica, &["patch", "delete"]).await / 500.0,
        Target::AtMost(6.0),
    );
    report.add("500 Nodes of 20 pods: evictions a claim", api_calls(&replica, &["evict"]).await / 500.0, Target::None);
    report.add(
        "500 Nodes of 20 pods: reads a claim",
        api_calls(&replica, &["get", "list"]).await / 500.0,
        Target::None,
    );
}

pub async fn foreign(rig: &Rig, report: &mut Report) {
    const COUNT: usize = 50_000;
    let (replica, queue) = rig.replica(Broker::Sqs, true).await;
    let calls = async || {
        replica.metric("ec2_calls_total").await
            + api_calls(&replica, &["get", "list", "patch", "delete", "event"]).await
    };
    let events: Vec<_> =
        (0..COUNT).map(|index| state_change(&format!("i-1{index:016x}"), "terminated").to_string()).collect();
    let (before, start) = (calls().await, Instant::now());
    events.into_iter().for_each(|event| rig.sqs.inject(&queue, event));
    while rig.sqs.size(&queue) > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    report.add(
        "Other clusters' events a second",
        COUNT as f64 / start.elapsed().as_secs_f64(),
        Target::AtLeast(5000.0),
    );
    report.add("Other clusters' events: EC2 and API calls", calls().await - before, Target::AtMost(0.0));
}

pub async fn replicas(rig: &Rig, report: &mut Report) {
    const COUNT: usize = 300;
    let set_latency = |latency| (rig.world.ec2.script().latency, rig.sqs.state().latency) = (latency, latency);
    let proxy = Proxy::to(rig.world.cluster.port(), Duration::from_millis(20)).await;
    let kubeconfig =
        rig.world.scratch.write("slow", kubeconfig(&format!("https://127.0.0.1:{}", proxy.port), ADMIN_TOKEN));
    set_latency(Duration::from_millis(20));
    rig.world.ec2.enforce_buckets(false);
    let mut rates = vec![];
    for count in [1, 2, 4] {
        let claims = rig.claims(COUNT, || Duration::from_millis(200), &json!({})).await;
        let flags =
            format!("{} --concurrency 8 --ec2-share 1000 --kubeconfig {kubeconfig}", rig.queues(Broker::Sqs).await.0);
        let fleet = join_all((0..count).map(|_| rig.world.run(&flags))).await;
        rates.push(COUNT as f64 / rig.burst(&fleet.iter().collect::<Vec<_>>(), &claims).await);
        report.add(
            &format!("Claims a second at 20 ms a call, replicas: {count}"),
            rates[rates.len() - 1],
            Target::None,
        );
    }
    set_latency(Duration::ZERO);
    report.add("Throughput of 4 replicas over 1", rates[2] / rates[0], Target::AtLeast(3.0));
}

pub async fn bursts(rig: &Rig, report: &mut Report) {
    let (replica, _) = rig.replica(Broker::Sqs, false).await;
    let mut resident = vec![];
    for _ in 0..10 {
        rig.burst(&[&replica], &rig.claims(200, || Duration::from_millis(100), &json!({})).await).await;
        resident.push(mebibytes(&replica, "VmRSS"));
    }
    for burst in [1, 5, 10] {
        report.add(&format!("Memory after burst {burst} of 200 claims, MiB"), resident[burst - 1], Target::None);
    }
    report.add("Memory after burst 10 over burst 5", resident[9] / resident[4], Target::AtMost(1.1));
}

pub async fn scale(rig: &Rig, report: &mut Report) {
    // The size of real objects, in one field: many small ones would make the API server the only thing measured.
    let realistic = json!({"metadata": {"annotations": {"example.com/padding": "x".repeat(2000)}}});
    let images: Vec<_> = (0..15)
        .map(|index| json!({"names": [format!("example.com/team/image-{index}@sha256:{index:064}")], "sizeBytes": 1}))
        .collect();

    let (idle, _) = rig.replica(Broker::Sqs, false).await;
    report.add("Memory idle, MiB", mebibytes(&idle, "VmRSS"), Target::AtMost(35.0));
    drop(idle);

    let mut costs = vec![];
    for count in [1000, 10_000] {
        let claims = rig.claims(count, || secs(1), &realistic).await;
        // These Nodes only fill the cache, so that both sizes do the same work for each claim.
        let node = async |index| {
            let node = merged(
                objects::node(&format!("node-{count}-{index}"), &format!("i-2{count:08}{index:08}")),
                &realistic,
            );
            rig.world.cluster.create(NODES, merged(node, &json!({"status": {"images": images}}))).await;
        };
        stream::iter(0..if count == 1000 { 0 } else { count }).for_each_concurrent(PARALLEL, node).await;
        let (replica, _) = rig.replica(Broker::RabbitMq, false).await;
        let loaded = mebibytes(&replica, "VmHWM");
        let [api_server, _] = rig.world.cluster.process_ids();
        let (start, cpu, api_cpu) = (Instant::now(), cpu_seconds(replica.process.id()), cpu_seconds(api_server));
        rig.delete(&claims).await;
        let time = rig.finished(&claims, start).await;
        let cost = [time, cpu_seconds(replica.process.id()) - cpu, cpu_seconds(api_server) - api_cpu]
            .map(|total| 1000.0 * total / count as f64);
        for (what, value) in ["time", "our CPU", "the API server's CPU"].iter().zip(cost) {
            report.add(&format!("Buckets lifted, {count} claims: {what} a claim, ms"), value, Target::None);
        }
        if count == 10_000 {
            report.add("Peak memory with 10,000 claims and Nodes, MiB", loaded, Target::AtMost(100.0));
            report.add(
                "Peak memory while all of those claims end, MiB",
                mebibytes(&replica, "VmHWM"),
                Target::AtMost(100.0),
            );
        }
        costs.push(cost);
    }
    report.add("Time a claim, 10,000 over 1,000", costs[1][0] / costs[0][0], Target::AtMost(1.2));
    report.add("Our CPU a claim, 10,000 over 1,000", costs[1][1] / costs[0][1], Target::AtMost(1.2));
}

/// In virtual time, so the simulation measures it.
pub async fn shutdown(report: &mut Report) {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo.current_dir(repository("")).args([
        "test",
        "--quiet",
        "--bin",
        "nodeclaim-reaper",
        "a_ten_minute_shutdown",
        "--",
        "--nocapture",
    ]);
    // Build scripts watch these, and would run again.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    for line in output_of(cargo).await.lines().filter_map(|line| line.strip_prefix("calls ")) {
        let [terminates, describes, baseline]: [f64; 3] = serde_json::from_str(line).unwrap();
        report.add("10-minute shutdown: terminates", terminates, Target::AtMost(1.0));
        report.add("10-minute shutdown: describes", describes, Target::None);
        report.add("10-minute shutdown: baseline's describes over ours", baseline / describes, Target::AtLeast(6.0));
    }
}
