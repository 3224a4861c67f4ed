//! How fast one replica works, and how many calls that takes.

use crate::{
    floor::{floor, warm_up},
    meter::{Cost, Served},
    report::{Report, Target, quantile},
    rig::{Broker, PARALLEL, Rig},
    support::{
        ec2::Machine, objects::state_change, process::output_of, rabbitmq::queue_name, repository, secs, world::Claim,
    },
};
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use std::time::{Duration, Instant};

const OBJECTS: [&str; 4] = ["nodeclaims", "nodes", "pods", "events"];

pub async fn lag(rig: &Rig, report: &mut Report) {
    // Spread over one polling interval, so that the baseline is not favoured or punished by its phase.
    let shutdown = || Duration::from_millis(fastrand::u64(200..5200));
    let mut medians = vec![];
    for (index, broker) in [Broker::Sqs, Broker::Polling].into_iter().enumerate() {
        let claims = rig.claims(1200, shutdown).await;
        let (_replica, _) = rig.replica(broker, true).await;
        let (start, requests) = (tokio::time::Instant::now(), rig.sqs_requests());
        join_all(claims.iter().zip(0..).map(async |(claim, number)| {
            tokio::time::sleep_until(start + Duration::from_millis(50) * number).await;
            rig.world.cluster.delete(&claim.path()).await;
        }))
        .await;
        rig.last_release(&claims).await;
        let lag = |claim| {
            rig.world.history(claim).released_at.unwrap()
                - rig.world.ec2.script().machines[&claim.instance].terminated_at.unwrap()
        };
        let lags: Vec<_> = claims.iter().map(|claim| lag(claim).as_secs_f64() * 1000.0).collect();
        medians.push(quantile(&lags, 0.5));
        if broker == Broker::Sqs {
            report.add("20 claims/s: lag p50, ms", medians[0], Target::AtMost(250.0));
            report.add("20 claims/s: lag p99, ms", quantile(&lags, 0.99), Target::AtMost(1000.0));
            report.add("20 claims/s: SQS requests a claim", (rig.sqs_requests() - requests) / 1200.0, Target::None);
        }
        report.lags[index].extend(lags);
    }
    report.add("20 claims/s: polling baseline's p50, ms", medians[1], Target::None);
    report.add("20 claims/s: p50 over the baseline's", medians[0] / medians[1], Target::AtMost(0.1));
}

/// The fleet and the floor take turns, since a shared machine's speed drifts by more than they differ.
pub async fn burst(rig: &Rig, report: &mut Report) {
    const TURNS: usize = 6;
    warm_up(rig).await;
    let (mut ours, mut floors) = (vec![], vec![]);
    for turn in 0..2 * TURNS {
        let claims = rig.plain_claims(1000).await;
        match turn % 4 {
            0 | 3 => ours.push(counted_burst(rig, report, &claims).await),
            _ => floors.push(floor(rig, &claims).await),
        }
    }
    let mean = |costs: &[Cost], part: fn(&Cost) -> f64| costs.iter().map(part).sum::<f64>() / TURNS as f64;
    let [time, floor] = [&ours, &floors].map(|costs| mean(costs, |cost| cost.seconds));
    let mut add = |what, value, target| report.add(&format!("1,000 claims: {what}"), value, target);
    add("time, s", time, Target::None);
    add("the floor's time, s", floor, Target::None);
    add("time over the floor's", time / floor, Target::AtMost(1.25));
    add("our CPU, s", mean(&ours, |cost| cost.cpu.fleet), Target::None);
    add("the API server's CPU, s", mean(&ours, |cost| cost.cpu.api_server), Target::None);
    add("the API server's CPU for the floor, s", mean(&floors, |cost| cost.cpu.api_server), Target::None);
}

/// The retries that the events overtook are part of the cost.
async fn with_stragglers(rig: &Rig, mut cost: Cost) -> Cost {
    tokio::time::sleep(secs(6)).await;
    cost.served[1] = Served::now(&rig.world.cluster).await;
    assert!(cost.writes(&["nodeclaims"]) > 0.0, "the API server's metrics show no write, so they are misread");
    cost
}

async fn counted_burst(rig: &Rig, report: &mut Report, claims: &[Claim]) -> Cost {
    let replica = [rig.replica(Broker::Sqs, true).await.0];
    let (calls, requests) = (rig.world.ec2.script().calls.len(), rig.sqs_requests());
    let cost = with_stragglers(rig, rig.burst(&replica, claims).await).await;
    let (calls, requests) = (rig.world.ec2.script().calls.split_off(calls), rig.sqs_requests() - requests);

    let mut add = |what, value, target| report.add(&format!("1,000 claims: {what}"), value, target);
    add("writes a claim", cost.writes(&OBJECTS) / 1000.0, Target::NeverOver(2.0));
    add("live reads a claim", cost.reads() / 1000.0, Target::None);
    add("EC2 calls", calls.len() as f64, Target::NeverOver(150.0));
    add("EC2 calls throttled", calls.iter().filter(|call| call.error.is_some()).count() as f64, Target::NeverOver(0.0));
    add("SQS requests a claim", requests / 1000.0, Target::NeverOver(3.0));
    cost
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
    let before = Served::now(&rig.world.cluster).await;
    let replica = [rig.replica(Broker::RabbitMq, true).await.0];
    let cost = with_stragglers(rig, rig.burst(&replica, &claims).await).await;
    let grown = |name| cost.served[1].sum(name, &["pods"], &[]) - before.sum(name, &["pods"], &[]);
    let listed = grown("storage_list_returned_objects_total") + grown("cache_list_returned_objects_total");

    let mut add = |what, value, target| report.add(&format!("500 Nodes of 20 pods: {what}"), value, target);
    add("time, s", cost.seconds, Target::None);
    add("writes a claim", cost.writes(&["nodeclaims", "nodes"]) / 500.0, Target::NeverOver(6.0));
    add("evictions a claim", cost.writes(&["pods"]) / 500.0, Target::None);
    add("Events a claim", cost.writes(&["events"]) / 500.0, Target::None);
    add("reads a claim", cost.reads() / 500.0, Target::None);
    // Lists of the whole cluster would be fewer than the Nodes, or return each pod again.
    add("pod lists a claim", cost.requests(&["pods"], &["LIST"]) / 500.0, Target::AtLeast(1.0));
    add("pods listed a claim", listed / 500.0, Target::NeverOver(20.0));
    add("pod watches left open", grown("longrunning_requests"), Target::NeverOver(0.0));
}

pub async fn foreign(rig: &Rig, report: &mut Report) {
    const COUNT: usize = 50_000;
    let (replica, queue) = rig.replica(Broker::Sqs, true).await;
    let calls = async || {
        let verbs = ["GET", "LIST", "POST", "PATCH", "DELETE"];
        Served::now(&rig.world.cluster).await.sum("request_total", &OBJECTS, &verbs)
            + rig.world.ec2.script().calls.len() as f64
    };
    let before = calls().await;
    for latency in [0, 20] {
        rig.sqs.state().latency = Duration::from_millis(latency);
        let events: Vec<_> =
            (0..COUNT).map(|index| state_change(&format!("i-1{index:016x}"), "terminated").to_string()).collect();
        let start = Instant::now();
        events.into_iter().for_each(|event| rig.sqs.inject(&queue, event));
        while rig.sqs.size(&queue) > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let rate = COUNT as f64 / start.elapsed().as_secs_f64();
        report.add(&format!("Other clusters' events a second, SQS {latency} ms away"), rate, Target::AtLeast(5000.0));
    }
    assert_eq!(replica.metric(r#"messages_total outcome="not_ours""#).await, 2.0 * COUNT as f64);
    report.add("Other clusters' events: EC2 and API calls", calls().await - before, Target::NeverOver(0.0));
}

/// In virtual time, so the simulation measures it.
pub async fn shutdown(report: &mut Report) {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo.current_dir(repository("")).args([
        "test",
        "--quiet",
        "--test",
        "simulation",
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
    let output = output_of(cargo).await;
    let lines: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("calls ")).collect();
    assert!(!lines.is_empty(), "the simulation printed no figures:\n{output}");
    for line in lines {
        let [terminates, describes, baseline]: [f64; 3] = serde_json::from_str(line).unwrap();
        report.add("10-minute shutdown: terminates", terminates, Target::NeverOver(1.0));
        report.add("10-minute shutdown: describes", describes, Target::None);
        report.add("10-minute shutdown: baseline's describes over ours", baseline / describes, Target::AtLeast(6.0));
    }
}
