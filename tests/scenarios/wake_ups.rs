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
