//! What an operator would use it for, one job after another.

use crate::{
    heading,
    support::{
        apps::MOVING,
        drift::DAY,
        ec2::Machine,
        eventually,
        karpenter::Karpenter,
        objects::{self, do_not_disrupt, merged},
        process::Process,
        tenants::{pods_in, roomy},
        until,
        world::{Claim, World},
    },
};
use serde_json::{Value, json};
use std::time::Instant;

/// Returns the scheduler, which runs until it is dropped.
pub async fn show(world: &mut World) -> Process {
    for team in ["payments", "research"] {
        world.namespace(team, json!({"team": team})).await;
    }
    let scheduler = world.with_spare_node().await;
    let ledger = world.node_with("default-x7k2p", Machine::default(), json!({}), roomy("here")).await;
    world.deployment("payments", "ledger", "here", 1, json!({})).await;
    world.budget_in("payments", "ledger", "ledger", json!({"minAvailable": 1})).await;
    let in_pool = json!({"metadata": {"labels": {"karpenter.sh/nodepool": "batch"}}});
    let training = world.node_with("batch-q9m4d", Machine::default(), in_pool, json!({})).await;
    let brief = json!({"spec": {"terminationGracePeriodSeconds": 1}});
    let pod = merged(merged(objects::pod("training", &training.name), &do_not_disrupt()), &brief);
    world.cluster.create(&pods_in("research"), pod).await;

    heading("Before an upgrade: which Nodes could not drain?");
    type_in(world, "check", 1).await;
    blockers(world, &ledger, &training).await;
    forcing(world, &training).await;
    moving(world, &ledger).await;
    dead_instance(world).await;
    stripped_finalizer(world).await;
    scheduler
}

async fn type_in(world: &World, line: &str, status: i32) {
    let ran = world.cli(line).await.expect(status, &[]);
    println!("$ nodeclaim-reaper {line}\n{}{}", ran.stdout, ran.stderr);
}

fn tell(start: Instant, text: impl std::fmt::Display) {
    println!("{:5.1}s  {text}", start.elapsed().as_secs_f64());
}

async fn blockers(world: &World, ledger: &Claim, training: &Claim) {
    heading("Both claims are deleted anyway. Who holds them?");
    world.delete(&[ledger, training]).await;
    world.until_blocked(ledger, "PodDisruptionBudget").await;
    world.until_blocked(training, "DoNotDisrupt").await;
    type_in(world, "status", 0).await;
    type_in(world, "status --by owner", 0).await;
}

async fn forcing(world: &World, training: &Claim) {
    heading("The NodePool batch has a policy: warn the team, and then force");
    let start = Instant::now();
    let warning = world.until_events_in("research", "WillBeForced", 1).await.remove(0);
    tell(start, format!("Event on pod research/training: {}", warning["message"].as_str().unwrap()));
    let is_forced = |claim: &Value| claim["metadata"]["annotations"][objects::DEADLINE].is_string();
    until("it is forced", async || world.cluster.get(&training.path()).await.is_none_or(|claim| is_forced(&claim)))
        .await;
    tell(start, format!("{} is forced", training.name));
    world.until_released(&[training]).await;
    tell(start, "its instance has ended, and it is released. The other NodePool has no such policy, so ledger stays");
}

async fn moving(world: &World, ledger: &Claim) {
    heading("ledger has one replica, and a budget that never opens. A move frees its Node with no downtime");
    let (start, mut shown) = (Instant::now(), std::collections::BTreeMap::new());
    let show = move |change: &str, pod: Value| {
        let (meta, node) = (&pod["metadata"], pod["spec"]["nodeName"].as_str().unwrap_or_default());
        let state = match &pod["status"]["phase"] {
            _ if change == "DELETED" || meta["deletionTimestamp"].is_string() => "evicted",
            _ if meta["labels"][MOVING].is_string() => "detached from its ReplicaSet, and still serving",
            phase if phase == "Running" => "Ready",
            _ => "starting",
        };
        let name = meta["name"].as_str().unwrap();
        if !node.is_empty() && shown.insert(name.to_owned(), state) != Some(state) {
            tell(start, format!("{name} on {node}: {state}"));
        }
    };
    world.cluster.watch("/api/v1/namespaces/payments/pods", show).await;
    let line = format!("terminate {} --move-pods --yes", ledger.name);
    println!("$ nodeclaim-reaper {line}");
    world.cli(&line).await.expect(0, &[]);
    tell(start, format!("{} is released", ledger.name));
}

async fn dead_instance(world: &World) {
    heading("An instance dies under a database. Kubernetes alone would keep its volume for six minutes");
    let claim = world.node("default-b3n8w", Machine::default()).await;
    let attachment = world.pod_with_mounted_volume("postgres", &claim.name).await;
    let start = Instant::now();
    world.ec2.set_state(&claim.instance, "terminated");
    tell(start, format!("EC2 says that {} is terminated", claim.instance));
    world.finish_detach(&attachment).await;
    tell(start, "its Node is out of service, and the volume is detaching");
    world.until_released(&[&claim]).await;
    tell(start, format!("{} is released", claim.name));
}

async fn stripped_finalizer(world: &World) {
    heading("Somebody strips a claim's finalizer, which would leave its instance billing");
    let claim = world.node("default-t5r1z", Machine::default()).await;
    world.pod("web", &claim.name, json!({})).await;
    let start = Instant::now();
    world.delete(&[&claim]).await;
    world.cluster.patch(&claim.path(), json!({"metadata": {"finalizers": null}})).await;
    eventually("it has gone", async || world.history(&claim).released_at).await;
    tell(start, format!("{} has gone, and {} is {}", claim.name, claim.instance, world.ec2.state(&claim.instance)));
    world.until_state(&claim.instance, "terminated").await;
    tell(start, format!("its Node has been drained, and {} is terminated", claim.instance));
}

/// A claim that is blocked, a healthy one, an orphan, and two that have drifted.
pub async fn leave_things_to_try(world: &World) {
    let held = world.node_with("default-w8f3k", Machine::default(), json!({}), roomy("there")).await;
    world.deployment("research", "notebook", "there", 1, json!({})).await;
    world.budget_in("research", "notebook", "notebook", json!({"minAvailable": 1})).await;
    world.delete(&[&held]).await;
    world.until_blocked(&held, "PodDisruptionBudget").await;
    world.node("default-h2c6j", Machine::default()).await;
    world.ec2.launch(Machine::default());

    world.cluster.create("/api/v1/namespaces", json!({"metadata": {"name": "shop", "labels": {"team": "shop"}}})).await;
    for (name, team, app, days) in [("default-m4q7d", "shop", "cart", 19), ("default-r9z2v", "research", "wiki", 2)] {
        let claim = world.node_with(name, Machine::default(), json!({}), roomy(name)).await;
        world.deployment(team, app, name, 1, json!({})).await;
        world.budget_in(team, app, app, json!({"minAvailable": 1})).await;
        world.set_drifted(&claim, Some(days * DAY)).await;
    }
    Karpenter::start(&world.cluster, &world.ec2, true).await;
}
