//! Telling a block's owners: Events, the metric and the webhook.

use crate::{
    prelude::*,
    support::{
        karpenter::Karpenter,
        receiver::{Receiver, SECRET},
        tenants::pods_in,
    },
};
use futures::future::join_all;

#[tokio::test]
async fn a_lasting_block_is_told_once_by_three_replicas_that_all_look_at_it() {
    let mut world = World::start().await;
    world.use_sqs().await;
    world.namespace("shop", json!({"team": "payments"})).await;
    let receiver = Receiver::start().await;
    world.env.insert("REAPER_WEBHOOK", receiver.url.clone());
    let claim = world.node("a", plain()).await;
    world.cluster.create(&pods_in("shop"), objects::pod("web", "a")).await;
    world.budget_in("shop", "web", "web", json!({"minAvailable": 1})).await;
    let flags = "--mode own --notify-after 3s --resync-interval 1s --owner-label team";
    let fleet = join_all([(); 3].map(|()| world.run(flags))).await;
    world.delete(&[&claim]).await;

    let events = world.until_events_in("shop", "BlocksNodeTermination", 2).await;
    let mut kinds: Vec<_> = events.iter().map(|event| event["involvedObject"]["kind"].as_str().unwrap()).collect();
    kinds.sort();
    assert_eq!(kinds, ["Pod", "PodDisruptionBudget"]);
    let post = receiver.until_posts("blocked", 1).await.remove(0);
    assert_eq!([&post["cluster"], &post["claim"], &post["blockers"][0]["owner"]], ["blue", "a", "payments"]);
    assert!(post["text"].as_str().unwrap().contains("pod shop/web, owner payments"), "{post}");
    for replica in &fleet {
        replica.until_metric(r#"claims_blocked_by_namespace pod_namespace="shop""#, 1).await;
    }

    world.cluster.create(&pods_in("shop"), merged(objects::pod("late", "a"), &do_not_disrupt())).await;
    let second = receiver.until_posts("blocked", 2).await.remove(1);
    assert!(second["id"] != post["id"] && second["blockers"].as_array().unwrap().len() == 2);
    let passes = async || {
        join_all(fleet.iter().map(|replica| replica.metric(r#"messages_total outcome="blocked""#)))
            .await
            .iter()
            .sum::<f64>()
    };
    let before = passes().await;
    until("it has been looked at five more times", async || passes().await >= before + 5.0).await;
    assert_eq!((receiver.posts("blocked").len(), world.events_in("shop", "BlocksNodeTermination").await.len()), (2, 3));
    assert!(world.read(&claim).await["metadata"]["annotations"]["nodeclaim-reaper/unposted"].is_null());
}

#[tokio::test]
async fn a_dead_endpoint_holds_no_termination_gets_its_post_later_and_is_never_named() {
    let mut world = World::start().await;
    let receiver = Receiver::start().await;
    receiver.fail(Some(0));
    world.env.insert("REAPER_WEBHOOK", receiver.url.replace("://", "://ops:p%40ss@"));
    let claim = world.node("a", plain()).await;
    world.pod("job", "a", do_not_disrupt()).await;
    let reaper = world.run("--mode own --notify-after 0s --concurrency 1 --log-level debug").await;
    world.delete(&[&claim]).await;
    reaper.until_metric(r#"actions_total action="post""#, 1).await;
    world.cluster.delete(&format!("{PODS}/job")).await;
    world.until_released(&[&claim]).await;

    receiver.fail(Some(503));
    reaper.until_logged("the webhook answered HTTP 503").await;
    receiver.fail(None);
    assert_eq!(receiver.until_posts("blocked", 1).await.len(), 1);
    assert_eq!(receiver.login.lock().as_deref(), Some("Basic b3BzOnBAc3M="));
    assert!(!reaper.process.log().contains(SECRET) && !reaper.get("/metrics").await.1.contains(SECRET));
    let refused =
        world.cli(&format!("run --webhook hooks.example.com/{SECRET}")).await.expect(2, &["--webhook: not a URL"]);
    assert!(!refused.stderr.contains(SECRET) && !world.cli("run --help").await.stdout.contains(SECRET));
}

#[tokio::test]
async fn an_orphan_and_a_takeover_are_posted_once_across_a_change_of_leader() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let receiver = Receiver::start().await;
    world.env.insert("REAPER_WEBHOOK", receiver.url.clone());
    Karpenter::start(&world.cluster, &world.ec2, false).await.set(false, false);
    let (_anchor, orphan) = (world.claim("a", plain()).await, world.ec2.launch(plain()));
    let flags = "--takeover-after 1s --sweep-interval 1s";
    let mut first = world.run(flags).await;
    first.until_metric("leader", 1).await;
    let second = world.run(flags).await;
    assert_eq!(receiver.until_posts("orphan", 1).await[0]["instanceId"], orphan);
    receiver.until_posts("takeover", 1).await;
    world.until_events_in("default", "PostedToWebhook", 2).await;
    assert!(!json!(world.cluster.list(LEASES).await).to_string().contains("blue/takeover/"));

    assert_eq!(first.stop().await, 0);
    second.until_metric("takeover_active", 1).await;
    second.until_metric("orphans", 1).await;
    // For as long as this claim has no instance, the orphan may be its own.
    let launching = world.claim_with("launching", plain(), json!({"status": {"providerID": null}})).await;
    until("no orphan is listed", async || second.metric("orphans").await == 0.0).await;
    let sweeps = r#"sweeps_total result="ok""#;
    second.until_metric(sweeps, second.metric(sweeps).await as usize + 2).await;
    let launched = json!({"status": {"providerID": format!("aws:///us-west-2a/{}", launching.instance)}});
    world.cluster.patch(&(launching.path() + "/status"), launched).await;
    second.until_metric(sweeps, second.metric(sweeps).await as usize + 5).await;
    assert_eq!((receiver.posts("orphan").len(), receiver.posts("takeover").len()), (1, 1));
}

#[tokio::test]
async fn the_events_of_a_block_and_of_a_coming_force_are_there_two_hours_later() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pinned_pod("web", "a").await;
    let flags = "--mode own --notify-after 1s --force-after 1s --warn-before 6h --resync-interval 3s";
    let until_told = async || {
        let mut reaper = world.run(flags).await;
        world.until_events_in("default", "BlocksNodeTermination", 2).await;
        world.until_events_in("default", "WillBeForced", 1).await;
        reaper.until_metric(r#"messages_total outcome="blocked""#, 3).await;
        assert_eq!(reaper.stop().await, 0);
    };
    world.delete(&[&claim]).await;
    until_told().await;

    // Two hours pass, in which the API server drops every Event.
    world.cluster.backdate("a", "deletionTimestamp", 7200).await;
    let of_then = json!({"nodeclaim-reaper/reminded-at": ago(7100)});
    world.cluster.patch(&claim.path(), json!({"metadata": {"annotations": of_then}})).await;
    world.cluster.delete(EVENTS).await;
    until_told().await;
    assert_eq!(world.events_in("default", "BlocksNodeTermination").await.len(), 2, "once in a round");
    assert_eq!(world.events_in("default", "WillBeForced").await.len(), 1);
}
