//! One scenario for each promise. The fourth has a file of its own, `guards.rs`.

use crate::prelude::*;

#[tokio::test]
async fn never_early_a_claim_is_held_while_its_instance_is_shutting_down() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let claim = world.node("a", slow()).await;
    let reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;

    world.until_condition(&claim, "InstanceTerminating", "True").await;
    reaper.until_metric(r#"redeliveries_total reason="Shutdown""#, 2).await;
    assert_eq!(world.ec2.state(&claim.instance), "shutting-down");
    assert_eq!(world.read(&claim).await["metadata"]["finalizers"], json!([FINALIZER]));
    assert_eq!(world.cluster.get(&claim.node_path()).await.unwrap()["metadata"]["finalizers"], json!([FINALIZER]));

    world.ec2.set_state(&claim.instance, "terminated");
    world.until_released(&[&claim]).await;
    assert_eq!(world.cluster.get(&claim.node_path()).await, None);
    assert_eq!(world.ec2.terminates_of(&claim.instance).len(), 1);
}

#[tokio::test]
async fn never_fooled_a_terminate_without_effect_removes_the_condition_and_is_repeated() {
    let world = World::start().await;
    let claim = world.claim("a", Machine { lost_terminates: 2, ..plain() }).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    assert!(world.until_blocked(&claim, "TerminateIneffective").await.contains(&claim.instance));
    world.until_released(&[&claim]).await;

    let mut shown: Vec<_> = world
        .history(&claim)
        .versions
        .iter()
        .map(|claim| condition_of(claim, "InstanceTerminating").is_some())
        .collect();
    shown.dedup();
    assert_eq!(shown, [false, true, false, true, false, true]);
    let calls = world.ec2.terminates_of(&claim.instance);
    assert_eq!(calls.len(), 3);
    assert!(calls.windows(2).all(|pair| pair[1].at - pair[0].at >= secs(5)), "each call gets 5 s to take effect");
}

#[tokio::test]
async fn ready_stays_true_and_every_condition_current_after_deletion_raises_the_generation() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    let before = world.read(&claim).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;

    let versions = world.history(&claim).versions;
    let written: Vec<_> = versions.iter().filter(|claim| condition_of(claim, "Drained").is_some()).collect();
    assert!(written.len() >= 2);
    for version in written {
        assert_eq!(version["metadata"]["generation"], 2);
        assert!(
            version["status"]["conditions"]
                .as_array()
                .unwrap()
                .iter()
                .all(|condition| condition["observedGeneration"] == 2)
        );
        for kind in ["Ready", "Launched", "Registered", "Initialized"] {
            let unchanged = merged(condition_of(&before, kind).unwrap().clone(), &json!({"observedGeneration": 2}));
            assert_eq!(condition_of(version, kind), Some(&unchanged));
        }
    }
}

#[tokio::test]
async fn nothing_lost_a_resync_finishes_a_claim_whose_messages_are_all_gone() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    world.ec2.script().events = None;
    let claim = world.claim("a", slow()).await;
    let mut first = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_condition(&claim, "InstanceTerminating", "True").await;
    assert_eq!(first.stop().await, 0);
    queue.client.purge_queue().queue_url(&queue.url).send().await.unwrap();
    assert_eq!(queue.size().await, 0);

    world.ec2.set_state(&claim.instance, "terminated");
    let _second = world.run("--mode own").await;
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn never_silent_a_block_is_on_the_claim_and_in_a_metric_and_is_written_once() {
    let world = World::start().await;
    let claim = world.claim("a", Machine { denied: true, shutdown: FOREVER, ..plain() }).await;
    let reaper = world.run("--mode own --resync-interval 2s").await;
    world.delete(&[&claim]).await;

    assert!(world.until_blocked(&claim, "Unauthorized").await.contains("ec2:TerminateInstances"));
    world.until_event("a", "Unauthorized").await;
    reaper.until_metric(r#"claims_blocked reason="Unauthorized""#, 1).await;
    let writes = world.gateway.writes().len();
    reaper.until_metric(r#"messages_total outcome="blocked""#, 4).await;
    assert_eq!(world.gateway.writes().len(), writes);
    assert_eq!(reaper.metric("claims_terminating").await, 1.0);
    assert!(reaper.metric("oldest_termination_seconds").await >= 2.0);

    world.ec2.edit(&claim.instance, |machine| machine.denied = false);
    assert_eq!(
        condition_of(&world.until_condition(&claim, "InstanceTerminating", "True").await, "TerminationBlocked"),
        None
    );
}

#[tokio::test]
async fn never_silent_an_error_that_lasts_five_minutes_is_a_stall() {
    let world = World::start().await;
    let conditions = [condition("Launched", "True", 3600), condition("Drained", "Unknown", 600)];
    let claim = world.node_with("a", plain(), json!({"status": {"conditions": conditions}}), json!({})).await;
    world.pod("web", "a", json!({})).await;
    world.gateway.intercept(|_, path| path.ends_with("/eviction").then_some(503));
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    assert!(world.until_blocked(&claim, "Stalled").await.contains("the API server answered 503"));
    world.gateway.stop_intercepting();
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn no_footprint_patches_are_minimal_and_versioned_and_spare_what_others_own() {
    let world = World::start().await;
    let finalizers = json!({"metadata": {"finalizers": ["example.com/audit", FINALIZER]}});
    let taint = json!({"key": "dedicated", "value": "batch", "effect": "NoSchedule"});
    let claim = world
        .node_with("a", plain(), finalizers.clone(), merged(finalizers, &json!({"spec": {"taints": [taint]}})))
        .await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_event("a", "Released").await;

    let node = world.cluster.get(&claim.node_path()).await.unwrap();
    assert_eq!(node["spec"]["taints"], json!([taint, {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]));
    assert_eq!(node["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"], "karpenter");
    assert_eq!(node["metadata"]["finalizers"], json!(["example.com/audit"]));
    assert_eq!(world.read(&claim).await["metadata"]["finalizers"], json!(["example.com/audit"]));

    let writes: Vec<_> = world
        .gateway
        .writes()
        .into_iter()
        .filter(|write| !write.path.contains("/events") && write.status < 300)
        .collect();
    let shape = |write: &crate::support::gateway::Asked| {
        format!("{} {}", write.method, write.path.rsplit("/v1/").next().unwrap())
    };
    let expected = [
        "PATCH nodes/a",
        "DELETE nodes/a",
        "PATCH nodeclaims/a/status",
        "PATCH nodeclaims/a/status",
        "PATCH nodes/a",
        "PATCH nodeclaims/a",
    ];
    assert_eq!(writes.iter().map(shape).collect::<Vec<_>>(), expected);
    assert!(
        writes.iter().all(|write| write.body["metadata"]["resourceVersion"].is_string()
            || write.body["preconditions"]["uid"].is_string())
    );
    assert_eq!(
        writes[5].body["metadata"].as_object().unwrap().keys().collect::<Vec<_>>(),
        ["finalizers", "resourceVersion"]
    );
}
