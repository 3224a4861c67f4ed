//! No pod is left detached, whatever happens in the middle of its move.

use crate::{
    prelude::*,
    support::{
        apps::{App, Apps, also_on, app, deployment_path},
        process::Process,
        tenants::pods_in,
    },
};

async fn replacement(world: &World, name: &str) -> Value {
    let pods = world.cluster.list(&pods_in(name)).await;
    pods.into_iter().find(|pod| pod["status"]["phase"] == "Pending").unwrap()
}

#[tokio::test]
async fn a_replacement_that_does_not_come_up_undoes_the_move_and_the_block_says_why() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let all = [App { spec: also_on("nowhere", "no-such-label"), ..app("nowhere") }, app("quota"), app("crashing")];
    let claims = apps.deploy(&world, &all).await;
    world.allow_one_pod("quota").await;
    apps.hold_back("crashing", true);
    let mut before = vec![];
    for claim in &claims {
        before.push(world.until_pods_are(&claim.name, 1).await);
    }

    let reaper = world.run("--mode own --move-pods --move-timeout 12s --resync-interval 2s").await;
    world.delete(&refs(&claims)).await;
    world.until_detached("crashing").await;
    let container = json!({"name": "app", "image": "app", "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    let path = pod_path(&replacement(&world, "crashing").await) + "/status";
    world.cluster.patch(&path, json!({"status": {"containerStatuses": [container]}})).await;

    let causes = ["nodes are available", "exceeded quota", "container app: CrashLoopBackOff"];
    for ((claim, cause), before) in claims.iter().zip(causes).zip(before) {
        let block = world.until_blocked(claim, "PodDisruptionBudget").await;
        assert!(block.contains("Its move failed") && block.contains(cause), "{block}");
        assert_eq!(world.until_pods_are(&claim.name, 1).await, before);
        let event = world.until_events_in(&claim.name, "MoveUndone", 1).await.remove(0);
        assert!(event["type"] == "Warning" && event["message"].as_str().unwrap().contains(cause), "{event}");
    }
    let looks = reaper.metric(r#"messages_total outcome="blocked""#).await;
    reaper.until_metric(r#"messages_total outcome="blocked""#, looks as usize + 6).await;
    for (selector, count) in [
        (r#"actions_total action="detach_pod""#, 3.0),
        (r#"moves_total result="failed""#, 3.0),
        ("moves_in_flight", 0.0),
    ] {
        assert_eq!(reaper.metric(selector).await, count, "{selector}");
    }
    let status = world.cli("status crashing -o json").await.json();
    assert!(status["blockers"][0]["notMovable"].as_str().unwrap().contains("the next try waits"), "{status}");

    // An operator who has mended it need not wait for the hour.
    apps.hold_back("crashing", false);
    world.cli("terminate crashing --move-pods --yes").await.expect(0, &[]);
    assert_eq!(apps.dips(), [""; 0]);
}

#[tokio::test]
async fn a_change_in_mid_move_ends_with_exactly_the_pods_that_the_deployment_wants() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let names = ["rolled", "grown", "emptied", "deleted", "orphaned", "deadline", "annotated", "remade"];
    let claims = apps.deploy(&world, &names.map(app)).await;
    names.iter().for_each(|name| apps.hold_back(name, true));
    let reaper = world.run("--mode own --move-pods --resync-interval 3s").await;
    world.delete(&refs(&claims)).await;
    let mut old = std::collections::BTreeMap::new();
    for name in names {
        old.insert(name, world.until_detached(name).await);
    }

    ["emptied", "deleted", "deadline", "remade"].iter().for_each(|name| apps.expect_at_least(name, 0));
    let api = &world.cluster;
    let new_version = json!({"template": {"metadata": {"annotations": {"version": "2"}}}});
    for (name, spec) in
        [("rolled", new_version), ("grown", json!({"replicas": 3})), ("emptied", json!({"replicas": 0}))]
    {
        api.patch(&deployment_path(name), json!({"spec": spec})).await;
    }
    api.delete(&deployment_path("deleted")).await;
    // The fleet is paused, so that it never sees the name without a Deployment.
    reaper.process.signal(libc::SIGSTOP);
    let mut spec = api.get(&deployment_path("remade")).await.unwrap()["spec"].take();
    spec["template"]["metadata"]["annotations"] = json!({"version": "2"});
    api.delete(&deployment_path("remade")).await;
    let remade = json!({"metadata": {"name": "remade"}, "spec": spec});
    api.create("/apis/apps/v1/namespaces/remade/deployments", remade).await;
    reaper.process.signal(libc::SIGCONT);
    api.delete(&(deployment_path("orphaned") + "?propagationPolicy=Orphan")).await;
    api.patch(&claims[5].path(), json!({"metadata": {"annotations": {DEADLINE: ago(0)}}})).await;
    let refusal = json!({"metadata": {"annotations": {"nodeclaim-reaper/move": "false"}}});
    api.patch(&pod_path(&old["annotated"]), refusal).await;

    world.until_released(&[&claims[2], &claims[3], &claims[5], &claims[7]]).await;
    for (name, claim) in [("orphaned", &claims[4]), ("annotated", &claims[6])] {
        world.until_blocked(claim, "PodDisruptionBudget").await;
        assert_eq!(world.until_pods_are(name, 1).await, [old[name]["metadata"]["name"].as_str().unwrap()]);
    }
    names.iter().for_each(|name| apps.hold_back(name, false));
    world.until_released(&[&claims[0], &claims[1]]).await;
    for (name, count) in [("rolled", 1), ("grown", 3), ("emptied", 0), ("deleted", 0), ("deadline", 1), ("remade", 1)] {
        world.until_pods_are(name, count).await;
    }
    assert_eq!(api.list(&pods_in("rolled")).await[0]["metadata"]["annotations"]["version"], "2");
    for (result, count) in [("moved", 2.0), ("undone", 5.0), ("cut_short", 1.0), ("failed", 0.0)] {
        assert_eq!(reaper.metric(&format!("moves_total result=\"{result}\"")).await, count, "{result}");
    }
    assert_eq!(apps.dips(), [""; 0]);
}

/// Each life has a queue in memory, so every message dies with it.
#[tokio::test]
async fn a_kill_at_any_step_is_finished_or_undone_by_the_next_replica() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let names = ["listed", "detached", "called-off", "turned-off"];
    let claims = apps.deploy(&world, &names.map(app)).await;
    let life = async |nth: usize, flags: &str| world.run(&format!("--mode own --lease-name life-{nth} {flags}")).await;
    let fail_patches_of = |namespace: &'static str| {
        let is_one = move |method: &str, path: &str| method == "PATCH" && path.starts_with(&pods_in(namespace));
        world.gateway.intercept(move |method, path| is_one(method, path).then_some(503));
    };
    let until_a_patch_fails = async |namespace: &str| {
        let has_failed = async || {
            world
                .gateway
                .writes()
                .iter()
                .any(|write| write.status == 503 && write.path.starts_with(&pods_in(namespace)))
        };
        until("a patch has failed", has_failed).await
    };
    names[1..].iter().for_each(|name| apps.hold_back(name, true));

    fail_patches_of("listed");
    let first = life(1, "--move-pods").await;
    world.delete(&[&claims[0], &claims[1]]).await;
    until_a_patch_fails("listed").await;
    world.until_detached("detached").await;
    drop(first);
    world.gateway.stop_intercepting();
    apps.hold_back("detached", false);
    let second = life(2, "--move-pods").await;
    world.until_released(&[&claims[0], &claims[1]]).await;

    world.delete(&[&claims[2], &claims[3]]).await;
    let old = [world.until_detached("called-off").await, world.until_detached("turned-off").await];
    drop(second);
    fail_patches_of("called-off");
    let third = life(3, "").await;
    until_a_patch_fails("called-off").await;
    world.until_pods_are("turned-off", 1).await;
    drop(third);
    world.gateway.stop_intercepting();
    let _fourth = life(4, "").await;
    for (claim, old) in claims[2..].iter().zip(old) {
        assert_eq!(world.until_pods_are(&claim.name, 1).await, [old["metadata"]["name"].as_str().unwrap()]);
        let event = world.until_events_in(&claim.name, "MoveUndone", 1).await.remove(0);
        assert!(event["message"].as_str().unwrap().contains("turned off"), "{event}");
        world.until_blocked(claim, "PodDisruptionBudget").await;
    }
    assert_eq!(apps.dips(), [""; 0]);
}

#[tokio::test]
async fn a_command_that_is_interrupted_or_times_out_puts_the_pod_back_and_put_back_does_after_a_kill() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    apps.deploy(&world, &[app("web")]).await;
    apps.hold_back("web", true);
    let before = world.until_pods_are("web", 1).await;
    let line = "terminate web --move-pods --yes";
    let start = |log| Process::start(&mut world.command(line), &world.scratch.path(log));

    let mut interrupted = start("interrupted.log");
    world.until_detached("web").await;
    interrupted.signal(libc::SIGINT);
    assert_eq!(eventually("it exits", async || interrupted.exit_status()).await.code(), Some(1));
    assert!(interrupted.log().contains("is back in its ReplicaSet"), "{}", interrupted.log());
    assert_eq!((world.detached("web").await, world.until_pods_are("web", 1).await), (vec![], before.clone()));

    world.cli(&format!("{line} --timeout 8s")).await.expect(1, &["timeout was reached", "is back in its ReplicaSet"]);
    assert_eq!(world.until_pods_are("web", 1).await, before);

    let killed = start("killed.log");
    world.until_detached("web").await;
    drop(killed);
    world.gateway.intercept(|method, path| (method == "PATCH" && path.contains("/pods/")).then_some(403));
    world.cli("put-back").await.expect(1, &["is still detached"]);
    let status = world.cli("status web -o json").await.json();
    world.gateway.stop_intercepting();
    world.paste(status["blockers"][0]["remedy"].as_str().unwrap()).await.expect(0, &["is back in its ReplicaSet"]);
    assert_eq!(world.until_pods_are("web", 1).await, before);
    world.cli("put-back").await.expect(0, &["No pod is detached"]);

    // With its replacement Ready, the ReplicaSet would remove one pod and the open budget would let the other go.
    let killed = start("replaced.log");
    world.until_detached("web").await;
    drop(killed);
    apps.hold_back("web", false);
    let old = world.detached("web").await.remove(0);
    until("the budget opens", async || world.may_evict(&old).await).await;
    world.cli("put-back").await.expect(0, &["No pod is detached"]);
    assert_ne!(world.until_pods_are("web", 1).await, before);
    assert_eq!(world.events_in("web", "MoveEnded").await.len(), 1);
    assert_eq!(apps.dips(), [""; 0]);
}
