//! The volumes of a dead instance, with the real controller-manager.

use crate::{prelude::*, support::karpenter::Karpenter};

async fn is_out_of_service(world: &World, claim: &Claim) -> bool {
    let node = world.cluster.get(&claim.node_path()).await.unwrap();
    node["spec"]["taints"].as_array().is_some_and(|taints| taints.iter().any(|taint| taint["key"] == OUT_OF_SERVICE))
}

async fn is_detaching(world: &World, attachment: &str) -> bool {
    world.cluster.get(attachment).await.unwrap()["metadata"]["deletionTimestamp"].is_string()
}

fn ever_marked(world: &World) -> bool {
    world.gateway.writes().iter().any(|write| write.body.to_string().contains(OUT_OF_SERVICE))
}

#[tokio::test]
async fn they_are_freed_once_ec2_says_terminated_and_not_on_the_word_of_an_event() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let claim = world.node("a", plain()).await;
    let attachment = world.pod_with_mounted_volume("db", "a").await;
    world.pod("agent", "a", of_a_daemon_set()).await;
    let reaper = world.run("--mode own").await;
    world.ec2.set_state(&claim.instance, "shutting-down");
    world.until_condition(&claim, "InstanceTerminating", "True").await;
    queue.send(state_change(&claim.instance, "terminated")).await;
    reaper.until_metric(r#"redeliveries_total reason="DescribeLag""#, 2).await;
    assert!(!ever_marked(&world) && !is_detaching(&world, &attachment).await);

    world.ec2.set_state(&claim.instance, "terminated");
    world.until_released(&[&claim]).await;
    assert!(is_detaching(&world, &attachment).await, "the Node went before the detach had begun");
    assert_eq!(world.cluster.get(&format!("{PODS}/db")).await, None);
    assert!(world.cluster.get(&format!("{PODS}/agent")).await.is_some());
    world.until_event("a", "OutOfService").await;
}

#[tokio::test]
async fn assist_frees_them_at_once_and_leaves_the_claim_to_karpenter() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let (live, deleting) = (world.node("live", plain()).await, world.node("deleting", plain()).await);
    let attachments =
        [world.pod_with_mounted_volume("a", "live").await, world.pod_with_mounted_volume("b", "deleting").await];
    let _reaper = world.run("").await;
    world.delete(&[&deleting]).await;
    for (claim, attachment) in [&live, &deleting].into_iter().zip(&attachments) {
        world.ec2.set_state(&claim.instance, "terminated");
        until("the detach begins", async || is_detaching(&world, attachment).await).await;
        assert!(is_out_of_service(&world, claim).await);
    }
    assert_eq!(world.released_count(), 0);
}

#[tokio::test]
async fn a_stopped_instance_a_namesake_node_and_the_setting_each_leave_them_alone() {
    let world = World::start().await;
    let stopped = world.node("stopped", slow()).await;
    let (renamed, kept) = (world.node("renamed", plain()).await, world.node("kept", plain()).await);
    // Its name has gone to a Node of another instance.
    world.cluster.patch(&renamed.node_path(), json!({"metadata": {"finalizers": null}})).await;
    world.cluster.delete(&renamed.node_path()).await;
    world.cluster.create(NODES, objects::node("renamed", &world.ec2.launch(plain()))).await;
    for claim in [&stopped, &renamed, &kept] {
        world.pod_with_mounted_volume(&claim.name, &claim.name).await;
    }
    let mut reaper = world.run("--mode own").await;
    world.ec2.set_state(&stopped.instance, "stopped");
    world.ec2.set_state(&renamed.instance, "terminated");
    world.delete(&[&stopped, &renamed]).await;
    world.until_released(&[&renamed]).await;
    world.until_state(&stopped.instance, "shutting-down").await;
    reaper.stop().await;

    world.ec2.set_state(&kept.instance, "terminated");
    let _reaper = world.run("--mode own --release-volumes=false").await;
    world.until_released(&[&kept]).await;
    assert!(!ever_marked(&world));
    assert_eq!(world.cluster.list(PODS).await.len(), 3);
}

#[tokio::test]
async fn a_node_that_a_new_machine_has_adopted_is_not_marked_and_one_that_falls_silent_is() {
    let world = World::start().await;
    let adopted = ["adopted", "adopted-unready"];
    let mut claims = vec![world.node("silent", plain()).await];
    for name in adopted {
        claims.push(world.node(name, plain()).await);
        world.pod_with_mounted_volume(name, name).await;
    }
    world.mark_unready("adopted-unready").await;
    let heartbeat = |name: &str| json!({"metadata": {"name": name}, "spec": {"renewTime": format!("{:.6}", jiff::Timestamp::now())}});
    let attachment = world.pod_with_mounted_volume("db", "silent").await;
    let _reaper = world.run("--mode own").await;
    for claim in &claims {
        world.cluster.create(LEASES, heartbeat(&claim.name)).await;
        world.ec2.set_state(&claim.instance, "terminated");
    }
    world.delete(&refs(&claims)).await;
    until("all are released", async || {
        for name in adopted {
            world.cluster.patch(&format!("{LEASES}/{name}"), heartbeat(name)).await;
        }
        world.released_count() == 3
    })
    .await;
    assert!(is_detaching(&world, &attachment).await);
    assert_eq!(world.cluster.names(PODS).await, adopted);
    let mut writes = world.gateway.writes().into_iter().filter(|write| write.path.contains("adopted"));
    assert!(writes.all(|write| !write.body.to_string().contains(OUT_OF_SERVICE)));
}

#[tokio::test]
async fn a_detach_that_never_begins_or_a_refused_taint_holds_the_claim_only_briefly() {
    let world = World::start().await;
    let claims = [world.node("ignored", plain()).await, world.node("refused", plain()).await];
    for claim in &claims {
        let spec = json!({"attacher": "ebs", "nodeName": claim.name, "source": {"persistentVolumeName": claim.name}});
        world.cluster.create(ATTACHMENTS, json!({"metadata": {"name": claim.name}, "spec": spec})).await;
        world.ec2.set_state(&claim.instance, "terminated");
    }
    // Its one patch before its deletion is the taint.
    let mut is_deleted = false;
    world.gateway.intercept(move |method, path| {
        is_deleted |= method == "DELETE" && path == format!("{NODES}/refused");
        (method == "PATCH" && path == format!("{NODES}/refused") && !is_deleted).then_some(403)
    });
    let reaper = world.run("--mode own").await;
    world.until_released(&refs(&claims)).await;
    reaper.until_logged("cannot mark the Node out of service").await;
    assert_eq!(reaper.metric(r#"actions_total action="mark_out_of_service""#).await, 1.0);
}
