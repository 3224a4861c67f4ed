//! Admission webhooks that are gone or hang.

use crate::{prelude::*, support::webhook::Failure};
use futures::future::join_all;

#[tokio::test]
async fn a_webhook_that_refuses_deletion_is_named_and_only_an_operators_deadline_goes_past_it() {
    let world = World::start().await;
    let by_fleet =
        world.node_with("by-fleet", plain(), json!({"spec": {"terminationGracePeriod": "1s"}}), json!({})).await;
    world.pinned_pod("hooked-web", "by-fleet").await;
    world.deletion_webhook(Failure::Gone).await;
    let mut reaper = world.run("--mode own").await;
    world.delete(&[&by_fleet]).await;
    assert!(world.until_blocked(&by_fleet, "EvictionRefused").await.contains("broken.example.com"));
    reaper.until_metric(r#"messages_total outcome="blocked""#, 3).await;
    assert_eq!(reaper.stop().await, 0);
    world.cli("terminate by-fleet --yes --timeout 4s").await.expect(1, &["broken.example.com"]);
    assert_eq!(world.ec2.state(&by_fleet.instance), "running");

    let orphan = world.ec2.launch(plain());
    world.cluster.create(NODES, objects::node("stray", &orphan)).await;
    world.pinned_pod("hooked-stray", "stray").await;
    let left = |pod| format!("terminated with pods that admission would not delete: default/{pod}");
    world
        .cli("teardown --yes --deadline 5s")
        .await
        .expect(0, &["broken.example.com", &left("hooked-web"), &left("hooked-stray")]);
    world.until_released(&[&by_fleet]).await;
    world.until_event("by-fleet", "PodsLeft").await;
    assert_eq!(world.ec2.state(&orphan), "terminated");
}

#[tokio::test]
async fn teardown_ends_an_orphan_with_more_hanging_deletions_than_go_at_once() {
    let world = World::start().await;
    let orphan = world.ec2.launch(plain());
    world.cluster.create(NODES, objects::node("stray", &orphan)).await;
    for index in 0..26 {
        world.pinned_pod(&format!("hooked-{index}"), "stray").await;
    }
    world.deletion_webhook(Failure::HangsClosed).await;
    world.cli("teardown --yes --deadline 1s").await.expect(0, &["pods that admission would not delete"]);
    assert_eq!(world.ec2.state(&orphan), "terminated");
}

#[tokio::test]
async fn an_eviction_outlasts_a_webhook_that_hangs_and_fails_open() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pod("hooked-web", "a", json!({})).await;
    world.eviction_webhook(Failure::HangsOpen).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;
    let evictions: Vec<_> =
        world.gateway.writes().into_iter().filter(|write| write.path.ends_with("/eviction")).collect();
    assert!(evictions.len() == 1 && evictions[0].status < 300, "{evictions:?}");
}

#[tokio::test]
async fn pods_that_hang_for_a_whole_pass_do_not_keep_a_later_one_from_being_evicted() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    // Eight at a time and 10 s each, these use up the time that a pass has for evictions.
    join_all((0..16).map(async |index| world.pod(&format!("hooked-{index}"), "a", json!({})).await)).await;
    world.pod("web", "a", json!({})).await;
    world.eviction_webhook(Failure::HangsClosed).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    until("web has left", async || world.cluster.get(&format!("{PODS}/web")).await.is_none()).await;
}

#[tokio::test]
async fn a_webhook_that_hangs_for_300_pods_is_named_holds_up_no_other_node_and_is_no_outage() {
    let world = World::start().await;
    let hooked = join_all((0..10).map(async |index| world.node(&format!("node-{index}"), plain()).await)).await;
    for index in 0..30 {
        join_all(
            hooked
                .iter()
                .map(async |claim| world.pod(&format!("hooked-{}-{index}", claim.name), &claim.name, json!({})).await),
        )
        .await;
    }
    let unrelated = world.node("unrelated", plain()).await;
    world.pod("web", "unrelated", json!({})).await;
    world.eviction_webhook(Failure::HangsClosed).await;
    let reaper = world.run("--mode own").await;
    world.delete(&refs(&hooked)).await;
    for claim in &hooked {
        world.until_event(&claim.name, "Cordoned").await;
    }
    world.delete(&[&unrelated]).await;
    world.until_released(&[&unrelated]).await;

    for claim in &hooked {
        assert!(world.until_blocked(claim, "EvictionRefused").await.contains("broken.example.com"));
    }
    assert!(!reaper.process.log().contains("dependency is failing"));
}
