//! What the fleet costs where it has little to do: beside a healthy Karpenter, and with thousands of claims held.

use crate::{
    arena::{Contender, Field, fleet, nodes, times_to_terminate},
    report::{Report, Target},
    rig::{PARALLEL, Rig},
    support::{
        cluster::{BUDGETS, PODS},
        ec2::Machine,
        karpenter::Karpenter,
        objects::{budget, do_not_disrupt, exits_after, merged},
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

/// No controller runs, so its status is written here.
async fn closed_budget(world: &World, name: &str, pods: usize) {
    let status = json!({"observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": pods, "desiredHealthy": pods, "expectedPods": pods});
    world
        .cluster
        .create(BUDGETS, merged(budget(name), &json!({"spec": {"minAvailable": pods}, "status": status})))
        .await;
}

async fn held_claims(world: &World, count: usize) -> Vec<Claim> {
    for app in 0..count / HELD_BY_A_BUDGET {
        closed_budget(world, &format!("app-{app}"), HELD_BY_A_BUDGET).await;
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

pub async fn held(field: &Field, report: &mut Report) {
    among_held_claims(Mode::Own, field, report).await;
}

pub async fn held_assist(field: &Field, report: &mut Report) {
    if field.karpenter.is_some() {
        among_held_claims(Mode::Assist, field, report).await;
    }
}

async fn among_held_claims(mode: Mode, field: &Field, report: &mut Report) {
    let (count, resync) = if field.is_quick { (300, secs(30)) } else { (2000, secs(300)) };
    let rig = field.rig().await;
    let world = &rig.world;
    let (held, fresh) = (held_claims(world, count).await, nodes(world, 8, 0, Machine::default).await);
    let to_let_go = held_alone(world, 14).await;
    for claim in &fresh {
        world.pod(&claim.name, &claim.name, exits_after(secs(8))).await;
    }
    let karpenter = if mode == Mode::Assist { Some(field.start(Contender::Karpenter, &rig).await) } else { None };
    world.ec2.enforce_buckets(true);
    rig.delete(&held).await;
    rig.delete(&to_let_go).await;
    let name = format!("{count} claims held, {mode}: slowest 8 s drain, s");
    if karpenter.is_some() {
        sleep(secs(60)).await;
        report.add_karpenters(&name, slowest_drain(&rig, &fresh[4..], secs(20)).await);
    }

    let started = Instant::now();
    // Owners are told once for each block, which is no part of what it costs while it lasts.
    let flags = format!("--mode {mode} --resync-interval {}s --notify-after 1h", resync.as_secs());
    let mut fleet = fleet(&rig, 2, &flags).await;
    while fleet[0].metric("claims_blocked").await < (count + to_let_go.len()) as f64 {
        assert!(started.elapsed() < secs(1800), "they are never all named");
        sleep(secs(1)).await;
    }
    let naming = started.elapsed().as_secs_f64();
    report.add(&format!("{count} claims held, {mode}: until all are named, s"), naming, Target::None);
    // Naming them is a cost that comes once. From the next resync on, each minute is like any other.
    sleep(resync - secs(started.elapsed().as_secs() % resync.as_secs()) + secs(5)).await;
    let (calls, start) = (total(&fleet, "api_calls_total").await, Instant::now());
    sleep(resync / 5).await;
    let rate = (total(&fleet, "api_calls_total").await - calls) / start.elapsed().as_secs_f64();
    let target = if field.is_quick { Target::None } else { Target::AtMost(10.0) };
    report.add(&format!("{count} claims held, {mode}: API calls a second"), rate, target);

    let target = if karpenter.is_some() { Target::TimesKarpenter(1.25) } else { Target::AtMost(10.0) };
    report.add(&name, slowest_drain(&rig, &fresh[..4], secs(20)).await, target);

    let mut add =
        |what, value| report.add(&format!("{count} claims held, {mode}: {what}, s"), value, Target::AtMost(5.0));
    add("slowest to move once let go", slowest_to_move(world, &to_let_go[..4]).await);
    let leader = usize::from(fleet[1].metric("leader").await == 1.0);
    fleet[leader].process.kill();
    add("the same in the 30 s after kill -9 of the leader", slowest_to_move(world, &to_let_go[4..]).await);
}

/// Each has one pod. Every other one has a budget of its own, and the rest `do-not-disrupt`.
async fn held_alone(world: &World, count: usize) -> Vec<Claim> {
    let create = async |index: usize| {
        let name = format!("alone-{index}");
        let claim = node(world, &name, Machine::default()).await;
        world.pod(&name, &name, if index.is_multiple_of(2) { json!({}) } else { do_not_disrupt() }).await;
        if index.is_multiple_of(2) {
            closed_budget(world, &name, 1).await;
        }
        claim
    };
    join_all((0..count).map(create)).await
}

/// Lets one go every 3 s, and gives the longest time until the claim no longer shows its block.
async fn slowest_to_move(world: &World, claims: &[Claim]) -> f64 {
    let time = async |(claim, index): (&Claim, u32)| {
        sleep(secs(3) * index).await;
        let start = Instant::now();
        if index.is_multiple_of(2) {
            let open = json!({"status": {"disruptionsAllowed": 1, "currentHealthy": 2, "expectedPods": 2}});
            world.cluster.patch(&format!("{BUDGETS}/{}/status", claim.name), open).await;
        } else {
            world.cluster.patch(&format!("{PODS}/{}", claim.name), json!({"metadata": {"annotations": null}})).await;
        }
        while world
            .cluster
            .get(&claim.path())
            .await
            .is_some_and(|claim| claim["status"].to_string().contains("TerminationBlocked"))
        {
            sleep(Duration::from_millis(100)).await;
        }
        start.elapsed().as_secs_f64()
    };
    join_all(claims.iter().zip(0..).map(time)).await.into_iter().fold(0.0, f64::max)
}
