//! What the fleet costs where it has little to do: beside a healthy Karpenter, and with thousands of claims held.

use crate::{
    arena::{Contender, Field, fleet, nodes, times_to_terminate},
    report::{Report, Target},
    rig::{PARALLEL, Rig},
    support::{
        cluster::BUDGETS,
        ec2::Machine,
        karpenter::Karpenter,
        objects::{budget, exits_after, merged},
        real_karpenter::node,
        reaper::Replica,
        secs,
        world::{Claim, World},
    },
};
use futures::{StreamExt, future::join_all, stream};
use nodeclaim_reaper::policy::Mode;
use serde_json::json;
use std::time::{Duration, Instant};
use tokio::time::sleep;

const HELD_BY_A_BUDGET: usize = 100;

/// The claims go a second apart, so that no call is shared.
pub async fn healthy(field: &Field, report: &mut Report) {
    const COUNT: usize = 10;
    let rig = field.rig().await;
    let world = &rig.world;
    let machine = || Machine { shutdown: secs(fastrand::u64(15..=25)), ..Machine::default() };
    let claims = nodes(world, COUNT, 1, machine).await;
    let _karpenter = match &field.karpenter {
        Some(_) => (Some(field.start(Contender::Karpenter, &rig).await), None),
        None => (None, Some(Karpenter::start(&world.cluster, &world.ec2, true).await)),
    };
    let fleet = fleet(&rig, 2, "--mode assist").await;
    sleep(secs(3)).await;
    let before = world.ec2.calls("DescribeInstances").len();
    for claim in &claims {
        world.delete(&[claim]).await;
        sleep(secs(1)).await;
    }
    rig.last_release(&claims).await;
    // The `terminated` event comes round again after Karpenter's 30 s.
    sleep(secs(35)).await;
    assert!(total(&fleet, "terminations_total").await >= COUNT as f64, "not every claim has its record");
    let describes: usize = world.ec2.calls("DescribeInstances")[before..].iter().map(|call| call.ids.len()).sum();
    report.add("assist: describes for a healthy claim", describes as f64 / COUNT as f64, Target::NeverOver(1.0));
}

async fn total(fleet: &[Replica], metric: &str) -> f64 {
    join_all(fleet.iter().map(|replica| replica.metric(metric))).await.into_iter().sum()
}

/// No controller runs, so the budgets' status is written here.
async fn held_claims(world: &World, count: usize) -> Vec<Claim> {
    for app in 0..count / HELD_BY_A_BUDGET {
        let all = HELD_BY_A_BUDGET;
        let status = json!({"observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": all, "desiredHealthy": all, "expectedPods": all});
        let closed = json!({"spec": {"minAvailable": all}, "status": status});
        world.cluster.create(BUDGETS, merged(budget(&format!("app-{app}")), &closed)).await;
    }
    let create = async |index: usize| {
        let name = format!("held-{index}");
        let labels = json!({"metadata": {"labels": {"app": format!("app-{}", index / HELD_BY_A_BUDGET)}}});
        let claim = node(world, &name, Machine::default()).await;
        world.pod(&name, &name, labels).await;
        claim
    };
    stream::iter(0..count).map(create).buffered(PARALLEL).collect().await
}

/// The longest time to the terminate, over claims that are deleted evenly during `span` and whose pods take 8 s.
async fn slowest_drain(rig: &Rig, claims: &[Claim], span: Duration) -> f64 {
    let drains = claims.iter().zip(0..).map(async |(claim, index)| {
        sleep(span * index / claims.len() as u32).await;
        times_to_terminate(rig, std::slice::from_ref(claim)).await[0]
    });
    join_all(drains).await.into_iter().fold(0.0, f64::max)
}

pub async fn crowd(field: &Field, report: &mut Report) {
    among_held_claims(Mode::Own, field, report).await;
}

pub async fn crowd_assist(field: &Field, report: &mut Report) {
    if field.karpenter.is_some() {
        among_held_claims(Mode::Assist, field, report).await;
    }
}

async fn among_held_claims(mode: Mode, field: &Field, report: &mut Report) {
    let (count, resync) = if field.is_quick { (300, secs(30)) } else { (2000, secs(300)) };
    let rig = field.rig().await;
    let world = &rig.world;
    let (held, fresh) = (held_claims(world, count).await, nodes(world, 8, 0, Machine::default).await);
    for claim in &fresh {
        world.pod(&claim.name, &claim.name, exits_after(secs(8))).await;
    }
    let karpenter = if mode == Mode::Assist { Some(field.start(Contender::Karpenter, &rig).await) } else { None };
    world.ec2.enforce_buckets(true);
    rig.delete(&held).await;
    let name = format!("{count} claims held, {mode}: slowest 8 s drain, s");
    if karpenter.is_some() {
        sleep(secs(60)).await;
        report.add_karpenters(&name, slowest_drain(&rig, &fresh[4..], secs(20)).await);
    }

    let started = Instant::now();
    // Owners are told once for each block, which is no part of what it costs while it lasts.
    let flags = format!("--mode {mode} --resync-interval {}s --notify-after 1h", resync.as_secs());
    let fleet = fleet(&rig, 2, &flags).await;
    while fleet[0].metric("claims_blocked").await < count as f64 {
        assert!(started.elapsed() < secs(600), "they are never all named");
        sleep(secs(1)).await;
    }
    // The chains from before the crowd had formed have one pass left.
    let mut messages = 0.0;
    while std::mem::replace(&mut messages, total(&fleet, "messages_total").await) < messages
        && started.elapsed() < resync
    {
        sleep(secs(15)).await;
    }
    let (calls, start) = (total(&fleet, "api_calls_total").await, Instant::now());
    sleep(resync).await;
    let rate = (total(&fleet, "api_calls_total").await - calls) / start.elapsed().as_secs_f64();
    // The watches of held Nodes are as many in the quick form, and are renewed far more often.
    let target = if field.is_quick { Target::None } else { Target::AtMost(10.0) };
    report.add(&format!("{count} claims held, {mode}: API calls a second"), rate, target);

    // A resync is when they cost most.
    let into_resync = started.elapsed().as_secs() % resync.as_secs();
    sleep(secs((resync.as_secs() - into_resync).saturating_sub(3))).await;
    let target = if karpenter.is_some() { Target::TimesKarpenter(1.25) } else { Target::AtMost(10.0) };
    report.add(&name, slowest_drain(&rig, &fresh[..4], secs(20)).await, target);
}
