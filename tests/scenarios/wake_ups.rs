//! A drain goes on when something changes, and not only by the clock. The simulation says how soon.

use crate::{prelude::*, support::reaper::Replica};

fn pod_watches(world: &World) -> Vec<String> {
    let paths = world.gateway.requests().into_iter().map(|asked| asked.path);
    paths.filter(|path| path.starts_with(ALL_PODS) && path.contains("watch=true")).collect()
}

/// Makes the change just after a pass, when the next message is furthest off.
async fn is_woken_by(reaper: &Replica, change: impl Future) {
    let sent = reaper.metric("redeliveries_total").await as usize;
    reaper.until_metric("redeliveries_total", sent + 1).await;
    let woken = reaper.metric("wake_ups_total").await as usize;
    change.await;
    reaper.until_metric("wake_ups_total", woken + 1).await;
}

#[tokio::test]
async fn a_pod_leaving_wakes_its_claim_and_only_that_node_is_watched() {
    let world = World::start().await;
    let (claim, simple) = (world.node("tiers", plain()).await, world.node("simple", plain()).await);
    world.pod("app", "tiers", exits_after(FOREVER)).await;
    world.pod("agent", "tiers", of_a_daemon_set()).await;
    world.pod("lone", "simple", json!({})).await;
    let reaper = world.run("--mode own").await;
    world.delete(&[&claim, &simple]).await;
    world.until_released(&[&simple]).await;
    is_woken_by(&reaper, world.cluster.call("DELETE", &format!("{PODS}/app"), &json!({"gracePeriodSeconds": 0}))).await;
    world.until_released(&[&claim]).await;

    let watches = pod_watches(&world);
    assert!(!watches.is_empty() && watches.iter().all(|path| path.ends_with("spec.nodeName%3Dtiers")), "{watches:?}");
    assert!(world.gateway.requests().iter().all(|asked| !asked.path.contains("poddisruptionbudgets?watch")));
    assert_eq!(world.ec2.terminates_of(&claim.instance).len(), 1);
}

#[tokio::test]
async fn a_budget_opening_an_annotation_going_and_a_detach_each_wake_their_claim() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pinned_pod("web", "a").await;
    let attachment = world.pod_with_volume("db", "a", do_not_disrupt()).await;
    let reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "DoNotDisrupt").await;
    let unprotect = json!({"metadata": {"annotations": null}});
    is_woken_by(&reaper, world.cluster.patch(&format!("{PODS}/db"), unprotect)).await;
    world.until_blocked(&claim, "PodDisruptionBudget").await;
    is_woken_by(&reaper, world.unpin("web")).await;
    world.until_condition(&claim, "VolumesDetached", "Unknown").await;
    is_woken_by(&reaper, world.finish_detach(&attachment)).await;
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn a_replica_that_has_never_looked_at_a_held_claim_wakes_it_after_the_other_is_killed() {
    let world = World::start().await;
    let (web, job) = (world.node("web", plain()).await, world.node("job", plain()).await);
    world.pinned_pod("web", "web").await;
    world.pod("job", "job", do_not_disrupt()).await;
    // Its messages are in its memory, and die with it.
    let mut first = world.run("--mode own").await;
    world.delete(&[&web, &job]).await;
    world.until_blocked(&web, "PodDisruptionBudget").await;
    world.until_blocked(&job, "DoNotDisrupt").await;
    first.process.kill();
    // With no Lease to be had, no resync brings a message either.
    world.gateway.intercept(|_, path| path.contains("/leases/").then_some(503));
    let before = pod_watches(&world).len();
    let _second = world.spawn("--mode own");
    until("it watches the pods", async || pod_watches(&world).len() > before).await;

    world.unpin("web").await;
    world.cluster.patch(&format!("{PODS}/job"), json!({"metadata": {"annotations": null}})).await;
    for claim in [&web, &job] {
        until("it is terminated", async || world.ec2.state(&claim.instance) != "running").await;
    }
}

#[tokio::test]
async fn in_assist_a_budget_that_opens_wakes_its_claim_too() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pinned_pod("web", "a").await;
    let reaper = world.run("--mode assist").await;
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "PodDisruptionBudget").await;
    is_woken_by(&reaper, world.unpin("web")).await;
    until("the block is cleared", async || reaper.metric("claims_blocked").await == 0.0).await;
}

#[tokio::test]
async fn without_the_right_to_watch_a_drain_is_polled_and_the_log_says_so() {
    let world = World::start().await;
    world.gateway.intercept(|_, path| (path.contains("/pod") && path.contains("watch=true")).then_some(403));
    let claim = world.node("a", plain()).await;
    world.pinned_pod("web", "a").await;
    world.pod("agent", "a", merged(of_a_daemon_set(), &exits_after(secs(3)))).await;
    let reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "PodDisruptionBudget").await;
    reaper.until_logged("cannot watch pods, so drains are polled").await;
    world.unpin("web").await;
    world.until_released(&[&claim]).await;
    assert_eq!((pod_watches(&world).len(), reaper.get("/readyz").await.0), (1, 200));
}
