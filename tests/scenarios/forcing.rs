//! `force_after`.

use crate::{
    prelude::*,
    support::{karpenter::Karpenter, receiver::Receiver},
};
use futures::future::join_all;
use jiff::Timestamp;

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn claims_are_warned_and_then_forced_one_at_a_time_across_replicas_and_a_restart() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let receiver = Receiver::start().await;
    let config = world.scratch.write("reaper.toml", "[force.nodepools.spared]\nforce_after = \"off\"");
    world.env.extend([("REAPER_WEBHOOK", receiver.url.clone()), ("REAPER_CONFIG", config)]);
    let claims = join_all(["a", "b", "c"].map(|name| world.node(name, plain()))).await;
    let in_pool = json!({"metadata": {"labels": {"karpenter.sh/nodepool": "spared"}}});
    let spared = world.node_with("spared", plain(), in_pool, json!({})).await;
    for name in ["a", "b", "c", "spared"] {
        world.pod(name, name, merged(do_not_disrupt(), &json!({"spec": {"terminationGracePeriodSeconds": 1}}))).await;
    }
    world.delete(&[refs(&claims), vec![&spared]].concat()).await;
    let flags = "--mode own --force-after 1s --warn-before 12s --force-grace 4s --resync-interval 3s";
    let mut first = world.run(flags).await;
    let warnings = world.until_events_in("default", "WillBeForced", 3).await;
    receiver.until_posts("warning", 3).await;
    assert_eq!(first.stop().await, 0);
    let fleet = join_all([(); 2].map(|()| world.run(flags))).await;
    world.until_released(&refs(&claims)).await;

    let mut spans = vec![];
    for claim in &claims {
        let annotations = world.history(claim).versions.pop().unwrap()["metadata"]["annotations"].take();
        let forced_at = time(&annotations["nodeclaim-reaper/forced-at"]);
        let warning = warnings.iter().find(|event| event["involvedObject"]["name"] == claim.name).unwrap();
        assert!(forced_at >= time(&warning["metadata"]["creationTimestamp"]) + secs(12));
        let terminated_at = time(
            &condition_of(world.history(claim).versions.last().unwrap(), "InstanceTerminating").unwrap()["lastTransitionTime"],
        );
        spans.push((forced_at, time(&annotations[DEADLINE]).min(terminated_at)));
    }
    spans.sort();
    assert!(spans.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{spans:?}");
    assert_eq!((receiver.until_posts("forced", 3).await.len(), receiver.posts("warning").len()), (3, 3));
    assert_eq!(world.ec2.state(&spared.instance), "running");

    let line =
        fleet.iter().flat_map(|replica| replica.lines()).find(|line| line["termination"]["name"] == "a").unwrap();
    let record = &line["termination"];
    assert_eq!((&record["deadlineSetBy"], &record["forcedPods"]), (&json!("force_after"), &json!(["default/a"])));
    assert_eq!(serde_json::from_str::<Value>(line["record"].as_str().unwrap()).unwrap(), *record);
}

#[tokio::test]
async fn a_webhook_behind_a_budget_is_not_overridden() {
    let world = World::start().await;
    let _wedged = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let claim = world.node("a", plain()).await;
    world.pinned_pod("hooked-db", "a").await;
    let _webhook = world.denying_webhook().await;
    let reaper = world.run("--force-after 1s --warn-before 1s --resync-interval 2s").await;
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "EvictionRefused").await;
    let versions = world.history(&claim).versions.len();
    reaper.until_metric(r#"messages_total outcome="blocked""#, 5).await;
    assert!(world.read(&claim).await["metadata"]["annotations"][DEADLINE].is_null());
    assert!(world.events_in("default", "WillBeForced").await.is_empty());
    assert!(world.history(&claim).versions.len() <= versions + 1, "the block changes back and forth");
}

#[tokio::test]
async fn observe_says_what_it_would_force() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pinned_pod("web", "a").await;
    world.delete(&[&claim]).await;
    let reaper = world.run("--mode observe --force-after 2s").await;
    let says =
        |action: &str| reaper.lines().iter().any(|line| line["action"] == action && line["message"] == "would act");
    until("it would warn and force", async || says("warn_tenants") && says("force")).await;
    assert!(!world.gateway.wrote_anything());
}
