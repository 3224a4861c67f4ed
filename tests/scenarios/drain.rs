//! Deadline, cordon, drain, detach and hold.

use crate::prelude::*;

fn evicted(world: &World) -> Vec<String> {
    let accepted =
        world.gateway.writes().into_iter().filter(|write| write.path.ends_with("/eviction") && write.status < 300);
    accepted.map(|write| write.body["metadata"]["name"].as_str().unwrap().into()).collect()
}

fn protected_for(value: &str) -> Value {
    json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}})
}

#[tokio::test]
async fn pods_leave_in_tiers_and_some_stay() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    let daemon = json!({"metadata": {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1"}]}});
    let critical = json!({"spec": {"priorityClassName": "system-node-critical"}});
    world.pod("1-critical-daemon", "a", merged(daemon.clone(), &critical)).await;
    world.pod("2-critical", "a", critical).await;
    world.pod("3-daemon", "a", daemon).await;
    world.pod("4-ordinary", "a", json!({})).await;
    world.pod("finished", "a", json!({"status": {"phase": "Succeeded"}})).await;
    world.pod("mirror", "a", json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}})).await;
    world.pod("tolerant", "a", json!({"spec": {"tolerations": [{"operator": "Exists"}]}})).await;
    world.pod("elsewhere", "b", json!({})).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;

    assert_eq!(evicted(&world), ["4-ordinary", "3-daemon", "2-critical", "1-critical-daemon"]);
    let pod_reads =
        world.gateway.requests().into_iter().filter(|asked| asked.method == "GET" && asked.path.contains("/pods"));
    assert!(
        pod_reads.into_iter().all(|asked| asked.path.ends_with("fieldSelector=spec.nodeName%3Da")),
        "no cluster-wide list or watch"
    );
    for reason in ["Cordoned", "Terminating", "Released"] {
        world.until_event("a", reason).await;
    }
    let last = world.history(&claim).versions.pop().unwrap();
    assert!(
        ["Drained", "VolumesDetached", "InstanceTerminating"]
            .iter()
            .all(|kind| condition_of(&last, kind).unwrap()["status"] == "True")
    );
}

#[tokio::test]
async fn a_pod_that_races_the_taint_is_drained_too() {
    let world = World::start().await;
    let claim = world.node("ip-10-0-1-23.ec2.internal", plain()).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    assert_eq!(
        condition_of(&world.until_condition(&claim, "Drained", "Unknown").await, "Drained").unwrap()["reason"],
        "Draining"
    );
    world.pod("late", &claim.name, json!({})).await;
    world.until_released(&[&claim]).await;

    assert_eq!(evicted(&world), ["late"]);
    assert!(world.ec2.terminates_of(&claim.instance)[0].at - world.gateway.writes()[0].at >= secs(5));
}

#[tokio::test]
async fn budgets_and_do_not_disrupt_hold_a_node_until_they_let_go() {
    let world = World::start().await;
    let (budgeted, timed, overlapped) =
        (world.node("a", plain()).await, world.node("b", plain()).await, world.node("c", plain()).await);
    world.pinned_pod("web", "a").await;
    world.pinned_pod("twice", "c").await;
    world.budget(merged(objects::budget("twice"), &json!({"metadata": {"name": "again"}}))).await;
    let _reaper = world.run("--mode own").await;
    world.pod("job", "b", protected_for("12s")).await;
    world.delete(&[&budgeted, &timed, &overlapped]).await;

    assert!(world.until_blocked(&timed, "DoNotDisrupt").await.contains("default/job"));
    assert!(
        world
            .until_blocked(&budgeted, "PodDisruptionBudget")
            .await
            .starts_with("Pod default/web (no workload) holds the Node: PodDisruptionBudget default/web allows no")
    );
    assert!(world.until_blocked(&overlapped, "EvictionRefused").await.contains("default/twice"));
    world.until_released(&[&timed]).await;
    assert_eq!(world.ec2.state(&budgeted.instance), "running");
    world.unpin("web").await;
    world.until_released(&[&budgeted]).await;
    assert_eq!(condition_of(&world.history(&budgeted).versions.pop().unwrap(), "TerminationBlocked"), None);
}

#[tokio::test]
async fn a_deployment_leaves_one_pod_at_a_time_as_its_replacements_become_ready() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static SPARE_NODE_STARTS_PODS: AtomicBool = AtomicBool::new(false);
    let world = World::start().await;
    let roomy = || json!({"status": {"allocatable": {"pods": "10"}}});
    let claim = world.node_with("a", plain(), json!({}), roomy()).await;
    let _scheduler =
        world.run_scheduler(|pod| pod["spec"]["nodeName"] == "a" || SPARE_NODE_STARTS_PODS.load(Relaxed)).await;
    let template =
        json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    world.cluster.create(DEPLOYMENTS, json!({"metadata": {"name": "web"}, "spec": spec})).await;
    let ready =
        async || world.cluster.get(&format!("{DEPLOYMENTS}/web")).await.unwrap()["status"]["readyReplicas"] == 2;
    until("both replicas are ready", ready).await;
    world.budget(objects::budget("web")).await;
    world.node_with("spare", plain(), json!({}), roomy()).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;

    world.until_blocked(&claim, "PodDisruptionBudget").await;
    until("one pod has been evicted", async || !evicted(&world).is_empty()).await;
    assert_eq!((evicted(&world).len(), world.ec2.state(&claim.instance)), (1, "running"));
    SPARE_NODE_STARTS_PODS.store(true, Relaxed);
    world.until_released(&[&claim]).await;
    until("both replacements are ready", ready).await;
    assert!(world.cluster.list(PODS).await.iter().all(|pod| pod["spec"]["nodeName"] == "spare"));
}

#[tokio::test]
async fn two_nodes_with_one_provider_id_are_both_drained_and_released() {
    let world = World::start().await;
    let claim = world.node("first", plain()).await;
    world.cluster.create(NODES, objects::node("second", &claim.instance)).await;
    world.pinned_pod("web", "second").await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    assert!(world.until_blocked(&claim, "PodDisruptionBudget").await.contains("default/web"));
    assert_eq!(world.ec2.state(&claim.instance), "running");
    world.unpin("web").await;
    world.until_released(&[&claim]).await;
    assert_eq!((evicted(&world), world.cluster.list(NODES).await.len()), (vec!["web".into()], 0));
}

#[tokio::test]
async fn at_the_deadline_pods_are_deleted_with_the_time_that_is_left_and_volumes_are_given_up() {
    let world = World::start().await;
    let claim = world.node_with("a", plain(), json!({"spec": {"terminationGracePeriod": "0m20s"}}), json!({})).await;
    world.pod("job", "a", merged(protected_for("true"), &json!({"spec": {"terminationGracePeriodSeconds": 10}}))).await;
    world.stuck_volume("data", "a").await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;

    let last = world.history(&claim).versions.pop().unwrap();
    let time = |value: &Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let deadline = time(&last["metadata"]["annotations"][DEADLINE]);
    assert_eq!(deadline, time(&last["metadata"]["deletionTimestamp"]) + secs(20));
    let deletion = world
        .gateway
        .writes()
        .into_iter()
        .find(|write| write.method == "DELETE" && write.path.ends_with("/job"))
        .unwrap();
    assert!((1..=10).contains(&deletion.body["gracePeriodSeconds"].as_u64().unwrap()));
    let detached = condition_of(&last, "VolumesDetached").unwrap();
    assert_eq!((&detached["status"], &detached["reason"]), (&json!("False"), &json!("TerminationGracePeriodElapsed")));
    assert!(time(&detached["lastTransitionTime"]) >= deadline);
}

#[tokio::test]
async fn a_deadline_annotated_by_hand_frees_a_blocked_claim_and_a_mistyped_one_is_named() {
    let world = World::start().await;
    let claim =
        world.node_with("a", plain(), json!({"metadata": {"annotations": {DEADLINE: "tomorrow"}}}), json!({})).await;
    world.pinned_pod("web", "a").await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    assert!(world.until_blocked(&claim, "PodDisruptionBudget").await.contains("\"tomorrow\" is not a time"));
    world.cluster.patch(&claim.path(), json!({"metadata": {"annotations": {DEADLINE: ago(0)}}})).await;
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn volumes_hold_a_node_except_inline_ones_and_those_of_pods_that_stay() {
    let world = World::start().await;
    let conditions = [condition("Drained", "True", 90), condition("VolumesDetached", "Unknown", 90)];
    let claim = world.node_with("a", plain(), json!({"status": {"conditions": conditions}}), json!({})).await;
    world.pod_with_volume("cache", "a", json!({"spec": {"tolerations": [{"operator": "Exists"}]}})).await;
    let data = world.pod_with_volume("data", "a", json!({})).await;
    // One with no PersistentVolume, which Karpenter skips too.
    let inline = json!({"csi": {"driver": "other.example.com", "volumeHandle": "x"}, "accessModes": ["ReadWriteOnce"]});
    let spec = json!({"attacher": "other.example.com", "nodeName": "a", "source": {"inlineVolumeSpec": inline}});
    world.cluster.create(ATTACHMENTS, json!({"metadata": {"name": "a-inline"}, "spec": spec})).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;

    assert!(world.until_blocked(&claim, "VolumeAttachment").await.contains("(volume data)"));
    assert_eq!(world.ec2.state(&claim.instance), "running");
    world.finish_detach(&data).await;
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn a_stopped_or_dying_instance_is_not_drained() {
    let world = World::start().await;
    let stopped = world.node("stopped", Machine { state: "stopped", ..plain() }).await;
    let dying = world.node("dying", slow()).await;
    world.pinned_pod("one", "stopped").await;
    world.pinned_pod("two", "dying").await;
    world.delete(&[&stopped, &dying]).await;
    world.ec2.set_state(&dying.instance, "shutting-down");
    let _reaper = world.run("--mode own").await;

    world.until_released(&[&stopped]).await;
    world.until_condition(&dying, "InstanceTerminating", "True").await;
    assert!(world.ec2.terminates_of(&dying.instance).is_empty());
    assert!(world.gateway.writes().iter().all(|write| !write.path.contains("/pods/")));
}

#[tokio::test]
async fn the_hold_for_load_balancers_survives_a_restart_and_ends_with_the_deadline_or_the_instance() {
    let world = World::start().await;
    let drained = |age| json!({"status": {"conditions": [condition("Drained", "True", age)]}});
    let (held, dies) = (world.node("held", plain()).await, world.node("dies", plain()).await);
    let served = world.node_with("served", plain(), drained(3700), json!({})).await;
    let hurried =
        world.node_with("hurried", plain(), json!({"spec": {"terminationGracePeriod": "10s"}}), json!({})).await;
    let mut first = world.run("--mode own --deregistration-delay 1h").await;
    world.delete(&[&held, &dies, &served, &hurried]).await;
    let before = world.until_condition(&held, "Drained", "True").await;
    assert_eq!(first.stop().await, 0);

    let _second = world.run("--mode own --deregistration-delay 1h").await;
    world.ec2.set_state(&dies.instance, "terminated");
    world.until_released(&[&served, &hurried, &dies]).await;
    assert_eq!(world.ec2.state(&held.instance), "running");
    assert_eq!(world.read(&held).await["status"], before["status"]);
}
