//! What 200 claims in one kind of trouble cost another, at the chart's share of EC2's buckets.

use crate::{
    report::{Report, Target},
    rig::{Broker, PARALLEL, Rig},
    support::{
        ec2::Machine,
        secs,
        webhook::Failure,
        world::{Claim, World},
    },
};
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use std::time::{Duration, Instant};
use tokio::time::sleep;

const TROUBLED: usize = 200;
/// When unrelated drains start, after the troubled claims have been deleted.
const STARTS: [u64; 3] = [5, 20, 35];

/// Only a call of its own shows that an id is denied. That share gives 20 calls, and then one a second.
const A_CALL_EACH: Duration = secs(TROUBLED as u64 - 20);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Webhook,
    Protected,
    Denied,
    Zone,
}

pub async fn trouble(report: &mut Report) {
    for kind in [Kind::Webhook, Kind::Protected, Kind::Denied, Kind::Zone] {
        beside(&Rig::start().await, kind, report).await;
    }
}

async fn node_with_pod(world: &World, name: String, machine: Machine) -> Claim {
    let claim = world.node(&name, machine).await;
    world.pod(&name, &name, json!({})).await;
    claim
}

/// From the deletion to the terminate.
async fn drain_takes(world: &World, claim: &Claim) -> Duration {
    let start = Instant::now();
    world.delete(&[claim]).await;
    world.until_released(&[claim]).await;
    world.ec2.terminates_of(&claim.instance).pop().unwrap().at - start
}

async fn beside(rig: &Rig, kind: Kind, report: &mut Report) {
    let world = &rig.world;
    world.run_kubelet().await;
    let machine = match kind {
        Kind::Webhook => Machine::default(),
        Kind::Protected => Machine { protected: true, ..Machine::default() },
        Kind::Denied => Machine { denied: true, ..Machine::default() },
        Kind::Zone => Machine { zone: "us-west-2b", ..Machine::default() },
    };
    let create = async |index| node_with_pod(world, format!("hooked-{index}"), machine.clone()).await;
    let troubled: Vec<_> = stream::iter(0..TROUBLED).map(create).buffered(PARALLEL).collect().await;
    let well =
        join_all((0..=STARTS.len()).map(|index| node_with_pod(world, format!("well-{index}"), Machine::default())))
            .await;
    world.ec2.enforce_buckets(true);
    let replica = world.run(&format!("{} --ec2-share 0.2", rig.queues(Broker::Sqs).await.0)).await;
    replica.until_metric("sweeps_total", 1).await;
    let alone = drain_takes(world, &well[0]).await;
    match kind {
        Kind::Webhook => world.eviction_webhook(Failure::HangsClosed).await,
        Kind::Protected | Kind::Denied => {}
        Kind::Zone => {
            let mut script = world.ec2.script();
            (script.disrupted_zone, script.disruption_fails_filters) = (Some("us-west-2b"), true);
        }
    }

    let start = Instant::now();
    rig.delete(&troubled).await;
    let drains = well[1..].iter().zip(STARTS).map(async |(claim, after)| {
        sleep(secs(after)).await;
        drain_takes(world, claim).await
    });
    let naming = async {
        while replica.metric("claims_blocked").await < TROUBLED as f64 {
            assert!(start.elapsed() < secs(400), "{kind:?}: they are never all named");
            sleep(secs(1) / 2).await;
        }
        Instant::now()
    };
    let (drains, named_at) = tokio::join!(join_all(drains), naming);

    let delay = drains.into_iter().max().unwrap().saturating_sub(alone);
    report.add(
        &format!("200 claims, {kind:?}: an unrelated drain's longest delay, s"),
        delay.as_secs_f64(),
        Target::AtMost(3.0),
    );
    let first_refusal = world.ec2.calls("TerminateInstances").into_iter().find(|call| call.error.is_some());
    let knowable_at = match kind {
        Kind::Webhook | Kind::Zone => start,
        Kind::Protected => first_refusal.unwrap().at,
        Kind::Denied => first_refusal.unwrap().at + A_CALL_EACH,
    };
    report.add(
        &format!("200 claims, {kind:?}: from their deletion until all are named, s"),
        (named_at - start).as_secs_f64(),
        Target::AtMost((knowable_at - start).as_secs_f64().round() + 60.0),
    );
}
