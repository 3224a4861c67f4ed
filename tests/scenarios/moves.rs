//! Moves that go through, under the real controller-manager and scheduler.

use crate::{
    prelude::*,
    support::{
        apps::{App, Apps, app},
        karpenter::Karpenter,
        reaper::Replica,
    },
};

fn was_ever_blocked(world: &World, claim: &Claim) -> bool {
    world.history(claim).versions.iter().any(|version| condition_of(version, "TerminationBlocked").is_some())
}

#[tokio::test]
async fn every_kind_of_closed_budget_is_opened_by_a_move_with_no_dip_and_no_block() {
    let mut world = World::start().await;
    let apps = Apps::start(&world).await;
    let three = |name, budget| App { replicas: 3, is_spread: true, budget, ..app(name) };
    let all = [
        app("one"),
        App { budget: json!({"minAvailable": "50%"}), ..app("half") },
        App { budget: json!({"maxUnavailable": 0}), ..app("none") },
        three("three", json!({"minAvailable": 3})),
        three("whole", json!({"minAvailable": "100%"})),
        App { replicas: 2, budget: json!({"maxUnavailable": 0}), ..app("pair") },
        app("scaled"),
        App { spec: json!({"minReadySeconds": 4}), ..app("patient") },
    ];
    let claims = apps.deploy(&world, &all).await;
    world.autoscaler("scaled", "Deployment", "scaled", 1).await;
    all.iter().for_each(|app| apps.start_pods_in(&app.name, secs(1)));
    let old = world.until_pods_are("one", 1).await.remove(0);

    until("all have settled", async || world.cli("check --move-pods").await.status == 0).await;
    let forecast = world.cli("check --move-pods -o json").await.expect(0, &["0 never", "12 moves"]).json();
    assert!(forecast.as_array().unwrap().iter().all(|found| found["verdict"] == "moves" && found["movable"] == true));
    let forecast = world.cli("check").await.expect(1, &["12 never"]).stdout;
    assert_eq!(forecast.matches("Fix with no downtime: give --move-pods").count(), all.len(), "{forecast}");

    world.use_sqs().await;
    let flags = "--mode own --move-pods --notify-after 0s --force-after 0s --warn-before 0s";
    let fleet = [world.run(flags).await, world.run(flags).await];
    world.delete(&refs(&claims)).await;
    world.until_released(&refs(&claims)).await;

    assert_eq!(apps.dips(), [""; 0]);
    for App { name, replicas, .. } in &all {
        world.until_pods_are(name, *replicas).await;
        assert_eq!(apps.most_pods(name), replicas + 1, "{name}");
        for (reason, count) in
            [("MoveBegun", *replicas), ("MoveEnded", *replicas), ("BlocksNodeTermination", 0), ("WillBeForced", 0)]
        {
            assert_eq!(world.events_in(name, reason).await.len(), count, "{name}: {reason}");
        }
    }
    assert!(claims.iter().all(|claim| !was_ever_blocked(&world, claim)));
    let (ready, left) = apps.handover("patient");
    assert!(left - ready >= secs(3), "minReadySeconds was not waited for");
    assert_eq!(world.events_in("one", "MoveEnded").await[0]["involvedObject"]["kind"], "Deployment");
    let record = fleet.iter().flat_map(Replica::records).find(|record| record["name"] == "one").unwrap();
    assert_eq!((&record["movedPods"], &record["blockedBy"]), (&json!([format!("one/{old}")]), &json!([])));
    let sum = async |selector| fleet[0].metric(selector).await + fleet[1].metric(selector).await;
    assert_eq!([sum(r#"moves_total result="moved""#).await, sum("moves_total").await], [13.0; 2]);
    assert!(world.gateway.writes().iter().all(|write| write.method != "DELETE" || !write.path.contains("/pods/")));
}

#[tokio::test]
async fn in_assist_karpenter_evicts_the_old_pod_and_a_healthy_termination_costs_no_write() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let open = App { replicas: 2, is_spread: true, ..app("open") };
    let patient = App { spec: json!({"minReadySeconds": 1}), ..app("patient") };
    let web = App { replicas: 2, is_spread: true, budget: json!({"minAvailable": 2}), ..app("web") };
    let mut claims = apps.deploy(&world, &[web, patient, open]).await;
    let queued = claims.remove(1);
    // The record names a pod only if a replica has seen it leave before the claim does.
    world.ec2.edit(&claims[0].instance, |machine| machine.shutdown = secs(10));
    apps.expect_at_least("open", 1);
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let reaper = world.run("--move-pods").await;
    world.delete(&[&claims[2]]).await;
    world.until_released(&[&claims[2]]).await;
    assert_eq!(world.gateway.writes().len(), 0);

    apps.hold_back("web", true);
    world.delete(&[&claims[0], &claims[1]]).await;
    let old = world.until_detached("web").await["metadata"]["name"].clone();
    reaper.until_metric("moves_in_flight", 1).await;
    world.delete(&[&queued]).await;
    let is_queued = async || world.cli("status web-1 -o json").await.json()["moves"].to_string().contains("goes first");
    until("the other replica waits for its turn", is_queued).await;
    let status = world.cli("status web -o json").await.expect(0, &[]).json();
    assert_eq!((&status["moves"][0]["pod"], &status["blockers"]), (&old, &json!([])));
    assert!(status["moves"][0]["waitsFor"].as_str().unwrap().contains("is not ready"), "{status}");
    let table = world.cli("status").await.expect(0, &[]).stdout;
    assert!(table.lines().any(|line| line.contains("Moving") && line.contains("web/web")), "{table}");
    assert!(world.cli("status web").await.expect(0, &[]).stdout.contains("The move times out"));
    world.cli("check web").await.expect(0, &["1 moves"]);

    apps.hold_back("web", false);
    world.until_released(&[&claims[0], &queued]).await;
    let record = reaper.record_of(&claims[0]).await;
    assert_eq!((&record["finishedBy"], record["movedPods"].as_array().unwrap().len()), (&json!("karpenter"), 1));
    assert!(!was_ever_blocked(&world, &claims[0]) && !was_ever_blocked(&world, &queued));
    let is_eviction = |path: &str| path.ends_with("/eviction");
    assert!(!world.gateway.writes().iter().any(|write| is_eviction(&write.path)));

    world.until_blocked(&claims[1], "PodDisruptionBudget").await;
    assert!(world.cli("status patient").await.stdout.contains("minReadySeconds"));
    assert_eq!(apps.dips(), [""; 0]);
}

#[tokio::test]
async fn observe_only_logs_a_move_a_nodepool_has_its_own_say_and_the_command_that_status_offers_works() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let claims = apps.deploy(&world, &[app("web"), app("db"), app("cache")]).await;
    for claim in &claims[1..] {
        let in_pool = json!({"metadata": {"labels": {"karpenter.sh/nodepool": claim.name}}});
        world.cluster.patch(&claim.path(), in_pool).await;
    }
    world.delete(&refs(&claims)).await;
    let observer = world.run("--mode observe --move-pods").await;
    observer.until_metric(r#"actions_total action="detach_pod" dry_run="true""#, 3).await;
    observer.until_logged(&world.until_pods_are("web", 1).await[0]).await;
    drop(observer);
    let preview = world.cli("terminate web --move-pods --dry-run").await.expect(0, &[]).stdout;
    assert!(preview.contains("moved: its replacement starts first"), "{preview}");
    assert!(!world.gateway.wrote_anything());

    let file = "[move.nodepools.cache]\nmove_pods = true\n[move.nodepools.db]\nmove-pods = false\n";
    let config = format!("--config {}", world.scratch.write("pools.toml", file));
    let _reaper = world.run(&format!("--mode own {config}")).await;
    world.until_released(&[&claims[2]]).await;
    for claim in &claims[..2] {
        world.until_blocked(claim, "PodDisruptionBudget").await;
    }
    let forecast = world.cli(&format!("check db --move-pods {config}")).await.expect(1, &["1 never"]).stdout;
    assert!(forecast.contains("turned off for its NodePool"), "{forecast}");

    let story = world.cli("status web").await.expect(0, &[]).stdout;
    assert!(story.find("--move-pods").unwrap() < story.find("kubectl").unwrap(), "{story}");
    let status = world.cli("status web -o json").await.json();
    assert_eq!((&status["blockers"][0]["movable"], &status["blockers"][0]["notMovable"]), (&json!(true), &Value::Null));
    // The fleet, which moves none of this NodePool's, must leave the command's move alone.
    apps.start_pods_in("web", secs(3));
    world.paste(status["moveCommand"].as_str().unwrap()).await.expect(0, &["is being moved"]);
    world.until_released(&[&claims[0]]).await;
    assert_eq!((apps.dips(), world.events_in("web", "MoveUndone").await), (vec![], vec![]));
}
