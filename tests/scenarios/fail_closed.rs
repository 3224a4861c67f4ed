//! A check that cannot be made, that reads another cluster, or that reads a stale cache is never a passed one.

use crate::{
    prelude::*,
    support::{karpenter::Karpenter, reaper::Ran},
};
use aws_smithy_types::base64;

const SURE: &str = "--account-id 123456789012 --yes";

fn in_eks(world: &World, status: &str, endpoint: &str) {
    world.ec2.script().eks = Some(json!({"name": "blue", "status": status, "endpoint": endpoint}));
}

#[tokio::test]
async fn the_right_account_and_an_empty_cluster_end_nothing_until_eks_names_that_api_server() {
    let world = World::start().await;
    let instance = world.ec2.launch(plain());
    let each_refuses = async |cause: &str| {
        for command in ["teardown", "teardown --all", "sweep --terminate", &format!("terminate {instance}")] {
            world.cli(&format!("{command} {SURE}")).await.expect(1, &[cause]);
        }
    };
    each_refuses("EKS has no such cluster").await;
    in_eks(&world, "ACTIVE", "https://prod.example");
    each_refuses("EKS names another API server").await;
    let mut fleet = world.run("--mode own --terminate-orphans --account-id 123456789012").await;
    fleet.until_metric(r#"sweeps_total result="refused""#, 1).await;
    fleet.stop().await;
    in_eks(&world, "ACTIVE", &world.gateway.url.replace("http:", "https:"));
    world.ec2.script().denied_actions.push("DescribeCluster");
    each_refuses("eks:DescribeCluster answered AccessDenied").await;
    assert_eq!(world.ec2.state(&instance), "running");

    world.ec2.script().denied_actions.clear();
    world.cli("teardown --yes").await.expect(0, &[]);
    assert_eq!(world.ec2.state(&instance), "terminated");
}

#[tokio::test]
async fn an_api_server_at_another_address_is_known_by_its_authority() {
    let mut world = World::start().await;
    let (instance, authority) = (world.ec2.launch(plain()), base64::encode(world.cluster.certificates()));
    let mut config: Value = serde_json::from_str(&kubeconfig("", ADMIN_TOKEN)).unwrap();
    config["clusters"][0]["cluster"] = json!({"server": world.cluster.url(), "certificate-authority-data": authority});
    world.env.insert("KUBECONFIG", world.scratch.write("tunnel", config.to_string()));
    in_eks(&world, "ACTIVE", "https://prod.example");
    world.cli("sweep --terminate --yes").await.expect(1, &["EKS names another API server"]);
    world.ec2.script().eks.as_mut().unwrap()["certificateAuthority"] = json!({"data": authority});
    world.cli("sweep --terminate --yes").await.expect(0, &[]);
    assert_eq!(world.ec2.state(&instance), "terminated");
}

#[tokio::test]
async fn teardown_without_the_cluster_refuses_on_each_check_that_it_cannot_make() {
    let mut world = World::start().await;
    let (instance, line) = (world.ec2.launch(plain()), format!("teardown --all --no-cluster {SURE}"));
    let refuses = |ran: Ran, cause: &str| ran.expect(1, &["nothing was changed", cause, "--even-if-live"]);
    world.ec2.script().denied_actions.push("DescribeCluster");
    refuses(world.cli(&line).await, "eks:DescribeCluster answered AccessDenied");
    world.ec2.script().denied_actions.clear();
    let mut silent = world.command(&line);
    silent.env("AWS_ENDPOINT_URL_EKS", "http://127.0.0.1:1");
    refuses(Ran::of(silent).await, "eks:DescribeCluster failed");
    in_eks(&world, "CREATING", "https://prod.example");
    refuses(world.cli(&line).await, "is CREATING");
    in_eks(&world, "DELETING", "https://prod.example");
    world.gateway.intercept(|_, path| path.contains("ec2nodeclasses").then_some(403));
    refuses(world.cli(&line).await, "403");
    world.env.insert("KUBECONFIG", world.scratch.write("broken", "clusters: ["));
    world.cli(&line).await.expect(2, &["nothing was changed", "not valid", "KUBECONFIG=/dev/null"]);
    assert_eq!(world.ec2.state(&instance), "running");

    world.env.insert("KUBECONFIG", "/dev/null".into());
    world.cli(&format!("teardown --no-cluster {SURE}")).await.expect(0, &[]);
    assert_eq!(world.ec2.state(&instance), "terminated");
}

#[tokio::test]
async fn teardown_sees_a_karpenter_that_has_no_lease_and_forces_no_pod_that_it_cannot_warn() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pod("job", "a", do_not_disrupt()).await;
    world.pod("karpenter", "elsewhere", json!({"metadata": {"labels": {"app.kubernetes.io/name": "karpenter"}}})).await;
    world.cli("teardown --yes").await.expect(1, &["Karpenter is running"]);
    world.cluster.delete(&format!("{PODS}/karpenter")).await;
    world.gateway.intercept(|method, path| (method == "POST" && path.ends_with("/events")).then_some(403));
    for command in ["teardown", "terminate a"] {
        let ran = world.cli(&format!("{command} --deadline 0s --yes")).await;
        ran.expect(1, &["nothing was changed", "the pods at stake", "403"]);
    }
    assert!(!world.is_deleting(&claim).await);
}

#[tokio::test]
async fn a_watch_that_lags_makes_no_orphan_and_hides_no_other_claim() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let _anchor = world.claim("anchor", plain()).await;
    let mut of_another = plain();
    of_another.tag("karpenter.sh/nodeclaim", "rightful");
    let [wrong, corrected] = [world.claim("wrong", of_another).await, world.node("corrected", plain()).await];
    world.pod("slow", "corrected", exits_after(FOREVER)).await;
    world.delete(&[&corrected]).await;
    world.gateway.let_watches_lag();
    let reaper = world.run("--mode own --terminate-orphans").await;
    reaper.until_metric("sweeps_total", 1).await;

    let late = world.claim("late", plain()).await;
    queue.send(task(json!({"kind": "orphan", "instance": late.instance}), &ago(-300))).await;
    reaper.until_metric(r#"messages_total kind="orphan" outcome="ignored""#, 1).await;

    world.cluster.create(CLAIMS, objects::claim("rightful", &wrong.instance)).await;
    world.delete(&[&wrong]).await;
    let hint = json!({"kind": "claim", "name": "wrong", "uid": world.read(&wrong).await["metadata"]["uid"]});
    queue.send(task(hint, &ago(-300))).await;
    assert!(world.until_blocked(&wrong, "NotOwned").await.contains("NodeClaim rightful"));

    world.until_condition(&corrected, "Drained", "Unknown").await;
    let right = world.ec2.launch(slow());
    let correction = json!({"status": {"providerID": provider_id(&right)}});
    world.cluster.patch(&format!("{}/status", corrected.path()), correction).await;
    world.cluster.call("DELETE", &format!("{PODS}/slow"), &json!({"gracePeriodSeconds": 0})).await;
    world.until_state(&right, "shutting-down").await;
    assert_eq!([&late, &wrong, &corrected].map(|claim| world.ec2.state(&claim.instance)), ["running"; 3]);
}

/// A claim that was deleted before it got the id of its instance, which runs.
async fn unrecorded(world: &World, name: &str, nodepool: &str) -> Claim {
    let mut machine = Machine { launched: ago(590), ..plain() };
    machine.tag("karpenter.sh/nodepool", nodepool);
    let patch = json!({"metadata": {"labels": {"karpenter.sh/nodepool": nodepool}}, "status": {"providerID": null}});
    let claim = world.claim_with(name, machine, patch).await;
    world.delete(&[&claim]).await;
    world.cluster.backdate(name, "creationTimestamp", 600).await;
    world.cluster.backdate(name, "deletionTimestamp", 500).await;
    claim
}

#[tokio::test]
async fn a_claim_that_never_got_its_provider_id_stays_until_the_instance_of_that_time_has_ended() {
    let world = World::start().await;
    let _anchor = world.claim("anchor", plain()).await;
    let (lost, never) = (unrecorded(&world, "lost", "default").await, unrecorded(&world, "never", "other").await);
    world.ec2.script().machines.remove(&never.instance);
    let mut reaper = world.run("--mode own").await;
    world.until_released(&[&never]).await;
    let message = world.until_blocked(&lost, "InvalidProviderID").await;
    reaper.until_metric("orphans", 1).await;
    world.paste(message.split_once("run: ").unwrap().1).await.expect(0, &[]);
    world.until_released(&[&lost]).await;
    reaper.stop().await;

    let swept = unrecorded(&world, "swept", "default").await;
    let mut reaper = world.run("--mode own --terminate-orphans").await;
    world.until_released(&[&swept]).await;
    reaper.stop().await;

    let torn = unrecorded(&world, "torn", "default").await;
    world.cli("teardown --yes").await.expect(0, &[]);
    world.until_released(&[&torn]).await;
}

#[tokio::test]
async fn a_pod_that_is_already_stopping_has_until_the_deadline() {
    let world = World::start().await;
    let claims = [world.node("by-hand", plain()).await, world.node("by-command", plain()).await];
    let patient = merged(exits_after(FOREVER), &json!({"spec": {"terminationGracePeriodSeconds": 3600}}));
    for claim in &claims {
        world.pod(&claim.name, &claim.name, patient.clone()).await;
        world.cluster.delete(&format!("{PODS}/{}", claim.name)).await;
    }
    tokio::time::sleep(secs(5)).await;
    world.cluster.patch(&claims[0].path(), json!({"metadata": {"annotations": {DEADLINE: ago(-300)}}})).await;
    world.delete(&[&claims[0]]).await;
    let _reaper = world.run("--mode own").await;
    world.cli("terminate by-command --deadline 5m --timeout 2s --yes").await.expect(1, &["the timeout was reached"]);
    for claim in &claims {
        let deadline = world.read(claim).await["metadata"]["annotations"][DEADLINE].clone();
        let end = eventually("its grace period is shortened", async || {
            let meta = world.cluster.get(&format!("{PODS}/{}", claim.name)).await.unwrap()["metadata"].take();
            (meta["deletionGracePeriodSeconds"] != 3600).then(|| meta["deletionTimestamp"].clone())
        });
        assert_eq!(end.await, deadline, "{}", claim.name);
    }
}

#[tokio::test]
async fn assist_counts_leaving_pods_as_progress_and_takes_over_a_drain_that_stands_still() {
    let world = World::start().await;
    let _wedged = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let tainted = json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}});
    let mut claims = vec![];
    for name in ["moving", "still"] {
        claims.push(world.node_with(name, plain(), json!({}), tainted.clone()).await);
        world.pod(name, name, json!({})).await;
        world.cluster.delete(&format!("{CLAIMS}/{name}")).await;
        world.cluster.backdate(name, "deletionTimestamp", 3600).await;
    }
    let noted = json!({"count": 1, "since": ago(900)}).to_string();
    for claim in &claims {
        world
            .cluster
            .patch(&claim.path(), json!({"metadata": {"annotations": {"nodeclaim-reaper/standstill": noted}}}))
            .await;
    }
    // One of its pods has left since that was noted.
    world.cluster.call("DELETE", &format!("{PODS}/moving"), &json!({"gracePeriodSeconds": 0})).await;
    let reaper = world.run("").await;
    world.until_released(&[&claims[1]]).await;
    assert_eq!(reaper.metric(r#"takeovers_total scope="claim""#).await, 1.0);
    assert!(world.gateway.writes().iter().all(|write| !write.path.contains("moving")));
    assert_eq!(world.ec2.state(&claims[0].instance), "running");
}
