//! What must hold beside the real Karpenter.

use crate::support::{
    apps::{App, Apps, app},
    cluster::{NODES, PODS},
    ec2::Machine,
    objects::condition_of,
    real_karpenter::{Release, node},
    secs, until,
    world::{Claim, World},
};
use serde_json::{Value, json};

async fn node_with_pod(world: &World, name: &str, machine: Machine) -> Claim {
    let claim = node(world, name, machine).await;
    world.pod(name, name, json!({})).await;
    claim
}

/// The budget has the claim's name.
async fn node_under_a_budget(world: &World, name: &str) -> Claim {
    let claim = node(world, name, Machine::default()).await;
    world.pinned_pod(name, name).await;
    claim
}

/// How often the condition has come, gone or changed.
fn changes_of(world: &World, claim: &Claim, kind: &str) -> usize {
    let shown = |version: &Value| {
        condition_of(version, kind).map(|found| [&found["status"], &found["reason"]].map(Value::clone))
    };
    let mut states: Vec<_> = world.history(claim).versions.iter().map(shown).collect();
    states.dedup();
    states.len() - 1
}

pub async fn healthy_claims_cost_no_write_and_no_terminate(release: Release) {
    let world = release.world(true).await;
    let quick = node_with_pod(&world, "quick", Machine::default()).await;
    // It outlasts the head start, so that passes look at it.
    let slow = node_with_pod(&world, "slow", Machine { shutdown: secs(20), ..Machine::default() }).await;
    let bystander = node_with_pod(&world, "bystander", Machine::default()).await;
    let (_karpenter, reaper) = (release.start(&world).await, world.run("").await);
    reaper.until_metric(r#"karpenter_state state="alive""#, 1).await;
    world.delete(&[&quick, &slow]).await;
    world.until_released(&[&quick, &slow]).await;

    for claim in [&quick, &slow] {
        assert_eq!(reaper.record_of(claim).await["finishedBy"], "karpenter");
    }
    assert!(reaper.metric(r#"redeliveries_total reason="Shutdown""#).await >= 1.0);
    assert_eq!((world.gateway.writes().len(), world.ec2.calls("TerminateInstances").len()), (0, 0));
    assert!(!world.is_deleting(&bystander).await);
}

pub async fn a_block_is_named_with_no_fight(release: Release) {
    let world = release.world(true).await;
    let claim = node_under_a_budget(&world, "web").await;
    let (_karpenter, reaper) = (release.start(&world).await, world.run("--resync-interval 3s").await);
    world.delete(&[&claim]).await;
    assert!(world.until_blocked(&claim, "PodDisruptionBudget").await.contains("default/web"));
    reaper.until_metric(r#"messages_total outcome="blocked""#, 3).await;
    let versions = world.history(&claim).versions.len();
    reaper.until_metric(r#"messages_total outcome="blocked""#, 10).await;
    assert_eq!((world.history(&claim).versions.len(), changes_of(&world, &claim, "TerminationBlocked")), (versions, 1));
    assert_eq!(condition_of(&world.read(&claim).await, "Ready").unwrap()["status"], "True");

    world.unpin("web").await;
    world.until_released(&[&claim]).await;
    let record = reaper.record_of(&claim).await;
    assert_eq!((&record["blockedBy"], &record["finishedBy"]), (&json!(["PodDisruptionBudget"]), &json!("karpenter")));
    assert!(world.ec2.calls("TerminateInstances").is_empty());
}

pub async fn it_evicts_the_pods_that_check_calls_unprotected(release: Release) {
    let world = release.world(true).await;
    let mut claims = vec![];
    for (name, value) in [("held", "true"), ("capital", "True"), ("days", "7d"), ("hours", "1H")] {
        claims.push(node(&world, name, Machine::default()).await);
        world.pod(name, name, json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}})).await;
    }
    world.cli("check").await.expect(1, &["1 never", "3 unprotected"]);
    let (_karpenter, _reaper) = (release.start(&world).await, world.run("--resync-interval 3s").await);
    let claims: Vec<_> = claims.iter().collect();
    world.delete(&claims).await;
    world.until_released(&claims[1..]).await;
    world.until_blocked(claims[0], "DoNotDisrupt").await;
    assert_eq!(world.cluster.names(PODS).await, ["held"]);
}

pub async fn a_kill_in_mid_drain_is_taken_over_and_handed_back(release: Release) {
    let world = release.world(true).await;
    let (during, after) =
        (node_under_a_budget(&world, "during").await, node_with_pod(&world, "after", Machine::default()).await);
    let (karpenter, reaper) = (release.start(&world).await, world.run("--takeover-after 3s").await);
    world.delete(&[&during]).await;
    world.until_condition(&during, "Drained", "Unknown").await;
    drop(karpenter);
    world.unpin("during").await;
    world.until_released(&[&during]).await;
    assert_eq!((reaper.metric("takeover_active").await, world.ec2.terminates_of(&during.instance).len()), (1.0, 1));
    assert_eq!(world.cluster.get(&during.node_path()).await, None);

    let _karpenter = release.start(&world).await;
    reaper.until_metric("handbacks_total", 1).await;
    world.delete(&[&after]).await;
    world.until_released(&[&after]).await;
    assert!(world.ec2.terminates_of(&after.instance).is_empty());
    assert!(world.gateway.writes().iter().all(|write| !write.path.contains("after")));
}

pub async fn an_instance_that_is_released_on_a_stale_not_found_is_ended(release: Release) {
    let world = release.world(true).await;
    let claim = node_with_pod(&world, "leaked", Machine::default()).await;
    let _anchor = node(&world, "anchor", Machine::default()).await;
    let (_karpenter, reaper) = (release.start(&world).await, world.run("").await);
    world.ec2.edit(&claim.instance, |machine| machine.stale_for_karpenter = true);
    world.delete(&[&claim]).await;
    until("Karpenter lets the claim go", async || world.released_count() == 1).await;
    assert_eq!(world.ec2.state(&claim.instance), "running");

    let record = reaper.record_of(&claim).await;
    assert_eq!([&record["finishedBy"], &record["ending"]], ["reaper", "terminated"]);
    assert_eq!((world.ec2.state(&claim.instance), world.ec2.terminates_of(&claim.instance).len()), ("terminated", 1));
}

/// Its Node is still Ready, so Karpenter goes on waiting for the budget.
pub async fn a_dead_instance_under_a_budget_is_released(release: Release) {
    let world = release.world(true).await;
    let claim = node_under_a_budget(&world, "web").await;
    let (_karpenter, reaper) = (release.start(&world).await, world.run("").await);
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "PodDisruptionBudget").await;
    world.ec2.set_state(&claim.instance, "terminated");
    world.until_released(&[&claim]).await;
    assert_eq!(reaper.record_of(&claim).await["finishedBy"], "reaper");
    assert!(world.cluster.list(NODES).await.is_empty() && world.ec2.calls("TerminateInstances").is_empty());
}

pub async fn own_finishes_claims_beside_it(release: Release) {
    let world = release.world(true).await;
    let held = node_under_a_budget(&world, "held").await;
    let slow = node_with_pod(&world, "slow", Machine { shutdown: secs(12), ..Machine::default() }).await;
    let quick = node_with_pod(&world, "quick", Machine::default()).await;
    let (_karpenter, _reaper) = (release.start(&world).await, world.run("--mode own").await);
    world.delete(&[&held, &slow, &quick]).await;
    world.until_blocked(&held, "PodDisruptionBudget").await;
    world.until_released(&[&slow, &quick]).await;
    assert_eq!(world.ec2.state(&held.instance), "running");
    world.unpin("held").await;
    world.until_released(&[&held]).await;

    for claim in [&held, &slow, &quick] {
        assert_eq!(world.cluster.get(&format!("{PODS}/{}", claim.name)).await, None, "{} was not drained", claim.name);
        for kind in ["Drained", "VolumesDetached", "InstanceTerminating", "TerminationBlocked"] {
            assert!(changes_of(&world, claim, kind) <= 2, "there was a fight over {kind} of {}", claim.name);
        }
    }
    until("the Nodes are gone", async || world.cluster.list(NODES).await.is_empty()).await;
}

pub async fn a_force_is_enforced_by_it(release: Release) {
    let world = release.world(true).await;
    let claim = node_under_a_budget(&world, "web").await;
    let flags = "--force-after 1s --warn-before 5s --force-grace 40s";
    let (_karpenter, reaper) = (release.start(&world).await, world.run(flags).await);
    world.delete(&[&claim]).await;
    world.until_event("web", "WillBeForced").await;
    assert!(world.cluster.get(&format!("{PODS}/web")).await.unwrap()["metadata"]["deletionTimestamp"].is_null());
    world.until_released(&[&claim]).await;

    let record = reaper.record_of(&claim).await;
    assert_eq!([&record["finishedBy"], &record["deadlineSetBy"]], ["karpenter", "force_after"]);
    assert_eq!(record["forcedPods"], json!(["default/web"]));
    assert!(world.gateway.writes().iter().all(|write| write.method != "DELETE"));
    assert!(world.ec2.calls("TerminateInstances").is_empty());
}

pub async fn it_evicts_a_moved_pod_with_no_dip(release: Release) {
    let world = release.world(true).await;
    let apps = Apps::start(&world).await;
    let three = App { replicas: 3, is_spread: true, budget: json!({"maxUnavailable": 0}), ..app("three") };
    let all = [app("one"), App { replicas: 2, budget: json!({"minAvailable": "100%"}), ..app("pair") }, three];
    let claims = apps.deploy(&world, &all).await;
    all.iter().for_each(|app| apps.start_pods_in(&app.name, secs(2)));
    let (_karpenter, reaper) = (release.start(&world).await, world.run("--move-pods").await);
    let claims: Vec<_> = claims.iter().collect();
    world.delete(&claims).await;
    world.until_released(&claims).await;

    assert_eq!(apps.dips(), [""; 0]);
    for app in &all {
        world.until_pods_are(&app.name, app.replicas).await;
    }
    let record = reaper.record_of(claims[0]).await;
    assert_eq!((&record["finishedBy"], record["movedPods"].as_array().unwrap().len()), (&json!("karpenter"), 1));
    assert!(claims.iter().all(|claim| changes_of(&world, claim, "TerminationBlocked") == 0));
    assert!(world.gateway.writes().iter().all(|write| !write.path.ends_with("/eviction") && write.method != "DELETE"));
}
