//! Never the wrong instance, and never a release on weak evidence.

use crate::prelude::*;

fn unready() -> Value {
    json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown", "lastTransitionTime": ago(600)}]}})
}

#[tokio::test]
async fn only_an_instance_with_both_tags_and_a_deleting_claim_is_terminated() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let tagged = |tags: &[(&str, &str)]| Machine {
        tags: tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        ..plain()
    };
    let (ours, pool) = ("kubernetes.io/cluster/blue", "karpenter.sh/nodepool");
    let empty_pool = world.claim("empty-pool", tagged(&[(ours, "owned"), (pool, "")])).await;
    let no_pool = world.claim("no-pool", tagged(&[(ours, "owned")])).await;
    let shared = world.claim("shared", tagged(&[(ours, "shared"), (pool, "a")])).await;
    let longer = world.claim("longer", Machine::of("blue-2")).await;
    let foreign = world
        .claim_with(
            "foreign",
            plain(),
            json!({"spec": {"nodeClassRef": {"group": "eks.amazonaws.com", "kind": "NodeClass"}}}),
        )
        .await;
    let garbled = world
        .claim_with("garbled", plain(), json!({"status": {"providerID": "aws:///us-west-2a/i-*\n\u{1b}[2J"}}))
        .await;
    let far = world
        .claim_with("far", plain(), json!({"status": {"providerID": "aws:///eu-west-1a/i-0123456789abcdef0"}}))
        .await;
    let kept = world.claim("kept", plain()).await;
    let twin = world.claim_with("twin", plain(), json!({"status": {"providerID": provider_id(&kept.instance)}})).await;
    let reaper = world.run("--mode own").await;

    // Forged news of a claim that is not deleting.
    let hint = json!({"kind": "claim", "name": "kept", "uid": world.read(&kept).await["metadata"]["uid"]});
    queue.send(task(hint, &ago(-300))).await;
    queue.send(state_change(&kept.instance, "terminated")).await;
    world.delete(&[&empty_pool, &no_pool, &shared, &longer, &foreign, &garbled, &far, &twin]).await;

    world.until_released(&[&empty_pool]).await;
    for claim in [&no_pool, &shared] {
        assert!(world.until_blocked(claim, "NotOwned").await.contains("lacks the tag"));
    }
    assert!(world.until_blocked(&longer, "NotOwned").await.contains("cluster blue-2, not blue"));
    assert!(world.until_blocked(&twin, "NotOwned").await.contains("NodeClaim kept"));
    assert!(world.until_blocked(&garbled, "InvalidProviderID").await.contains(r"i-*\n\u{1b}[2J"));
    assert!(world.until_blocked(&far, "WrongRegion").await.contains("eu-west-1a"));
    reaper.until_metric(r#"messages_total kind="state_change" outcome="ignored""#, 1).await;
    reaper.until_metric(r#"messages_total kind="claim" outcome="ignored""#, 1).await;

    let terminated: Vec<_> = world.ec2.calls("TerminateInstances").into_iter().flat_map(|call| call.ids).collect();
    assert_eq!(terminated, [empty_pool.instance]);
    assert!(!world.is_deleting(&kept).await);
    assert!(world.gateway.writes().iter().all(|write| !write.path.contains("foreign")));
}

#[tokio::test]
async fn not_found_counts_only_with_every_piece_of_evidence() {
    let world = World::start().await;
    let _anchor = world.claim("anchor", plain()).await;
    let gone = world.node_with("gone", plain(), json!({}), unready()).await;
    let ready = world.node("ready", plain()).await;
    let young = world
        .claim_with("young", plain(), json!({"status": {"conditions": [condition("Launched", "True", 10)]}}))
        .await;
    let launching = world.claim_with("launching", plain(), json!({"status": {"providerID": null}})).await;
    let dark = world.claim("dark", Machine { zone: "us-west-2b", ..plain() }).await;
    world.ec2.script().disrupted_zone = Some("us-west-2b");
    for claim in [&gone, &ready, &young] {
        world.ec2.script().machines.remove(&claim.instance);
    }
    let reaper = world.run("--mode own").await;
    world.delete(&[&gone, &ready, &young, &launching, &dark]).await;

    world.until_released(&[&gone]).await;
    let last = world.history(&gone).versions.pop().unwrap();
    assert_eq!(condition_of(&last, "TerminationBlocked").unwrap()["reason"], "InstanceNotVisible");
    assert_eq!(world.cluster.get(&gone.node_path()).await, None);
    reaper.until_metric(r#"redeliveries_total reason="Launch""#, 3).await;
    assert!(world.until_blocked(&ready, "InstanceNotVisible").await.contains("Node ready is Ready"));
    world.until_blocked(&young, "InstanceNotVisible").await;
    assert!(world.until_blocked(&dark, "Stalled").await.contains("may be disrupted"));
    assert_eq!(world.released_count(), 1);
    assert_eq!(reaper.records()[0]["ending"], "not-found");
}

#[tokio::test]
async fn an_instance_that_has_aged_out_is_gone_on_the_same_evidence_as_one_that_is_not_found() {
    let world = World::start().await;
    let _anchor = world.claim("anchor", plain()).await;
    let gone = world.node_with("gone", Machine::ended_yesterday(), json!({}), unready()).await;
    let ready = world.node("ready", Machine::ended_yesterday()).await;
    let reaper = world.run("--mode own").await;
    world.delete(&[&gone, &ready]).await;
    world.until_released(&[&gone]).await;
    assert!(world.until_blocked(&ready, "InstanceNotVisible").await.contains("Node ready is Ready"));
    assert_eq!(reaper.records()[0]["ending"], "not-found");
}

#[tokio::test]
async fn a_second_not_found_does_not_release_a_node_once_the_first_has_been_withdrawn() {
    let world = World::start().await;
    let _anchor = world.claim("anchor", plain()).await;
    let missed = merged(condition("TerminationBlocked", "True", 60), &json!({"reason": "InstanceNotVisible"}));
    let launched = condition("Launched", "True", 3600);
    let claim = world.node_with("a", plain(), json!({"status": {"conditions": [launched, missed]}}), unready()).await;
    let reaper = world.run("--mode own").await;
    reaper.until_metric("sweeps_total", 1).await;
    let machine = world.ec2.script().machines.remove(&claim.instance).unwrap();
    world.ec2.script().latency = secs(1);
    world.delete(&[&claim]).await;
    // While the pass waits for EC2, another replica sees the instance and withdraws the block.
    reaper.until_metric("passes_in_flight", 1).await;
    world.cluster.patch(&format!("{}/status", claim.path()), json!({"status": {"conditions": [launched]}})).await;
    reaper.until_metric(r#"messages_total kind="claim""#, 1).await;
    world.ec2.script().machines.insert(claim.instance.clone(), Machine { shutdown: FOREVER, ..machine });
    let node = world.cluster.get(&claim.node_path()).await.expect("the Node was released");
    assert_eq!(node["metadata"]["finalizers"], json!([FINALIZER]));
}

#[tokio::test]
async fn not_found_needs_a_confirmed_identity_which_the_account_id_gives() {
    let world = World::start().await;
    let claim = world.claim("a", plain()).await;
    world.ec2.script().machines.clear();
    world.delete(&[&claim]).await;
    let mut unsure = world.run("--mode own").await;
    assert!(world.until_blocked(&claim, "InstanceNotVisible").await.contains("--account-id"));
    unsure.until_metric(r#"messages_total outcome="blocked""#, 3).await;
    assert_eq!(unsure.stop().await, 0);
    assert_eq!(world.released_count(), 0);

    world
        .cli("run --account-id 999999999999 --listen 127.0.0.1:0")
        .await
        .expect(2, &["account 123456789012, but --account-id is 999999999999"]);
    let _sure = world.run("--mode own --account-id 1234-5678-9012").await;
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn a_node_that_has_taken_over_the_name_is_left_alone() {
    let world = World::start().await;
    let old = world.claim_with("old", plain(), json!({"status": {"nodeName": "reused"}})).await;
    let new = world.node("reused", plain()).await;
    world.pod("tenant", "reused", json!({})).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&old]).await;
    world.until_released(&[&old]).await;

    assert!(
        world.gateway.writes().iter().all(|write| !write.path.contains("/nodes/") && !write.path.contains("/pods/"))
    );
    assert_eq!(world.ec2.state(&new.instance), "running");
}

#[tokio::test]
async fn the_kubeconfig_of_another_kind_of_cluster_makes_no_orphans_even_with_the_right_account() {
    let world = World::start().await;
    let instance = world.ec2.launch(plain());
    world
        .cluster
        .create(
            NODES,
            merged(objects::node("laptop", ""), &json!({"spec": {"providerID": "kind://docker/kind/laptop"}})),
        )
        .await;
    for command in ["teardown", "sweep --terminate"] {
        world
            .cli(&format!("{command} --yes --account-id 123456789012"))
            .await
            .expect(1, &["Node laptop is Ready", "kubeconfig"]);
    }
    assert_eq!(world.ec2.state(&instance), "running");
}

#[tokio::test]
async fn a_provider_id_that_is_corrected_in_mid_pass_does_not_inherit_the_old_sighting() {
    let world = World::start().await;
    let claim = world.claim("a", plain()).await;
    let (reaper, right) = (world.run("--mode own").await, world.ec2.launch(slow()));
    reaper.until_metric("sweeps_total", 1).await;
    world.ec2.set_state(&claim.instance, "terminated");
    world.ec2.script().latency = secs(3);
    world.delete(&[&claim]).await;
    reaper.until_metric("passes_in_flight", 1).await;
    world
        .cluster
        .patch(&format!("{}/status", claim.path()), json!({"status": {"providerID": provider_id(&right)}}))
        .await;
    world.until_state(&right, "shutting-down").await;
    assert_eq!(world.released_count(), 0);
}
