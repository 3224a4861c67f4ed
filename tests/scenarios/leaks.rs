//! Instances without claims, claims without instances, wrong settings, and records.

use crate::{
    prelude::*,
    support::{
        aws::SqsQueue,
        karpenter::Karpenter,
        rabbitmq::{Rabbit, queue_name},
    },
};

#[tokio::test]
async fn the_instance_of_a_claim_that_was_stripped_by_hand_is_followed_drained_and_ended() {
    let world = World::start().await;
    let _wedged = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let (stripped, detached) = (world.node("stripped", plain()).await, world.claim("detached", plain()).await);
    world.pod("web", "stripped", json!({})).await;
    let reaper = world.run("").await;
    reaper.until_logged("resynced").await;
    let strip = json!({"metadata": {"finalizers": null}});
    world.delete(&[&stripped]).await;
    world.cluster.patch(&stripped.path(), strip.clone()).await;
    // This one was never terminating: its owner meant to keep the instance.
    world.cluster.patch(&detached.path(), strip).await;
    world.delete(&[&detached]).await;

    world.until_state(&stripped.instance, "terminated").await;
    let eviction = world.gateway.writes().into_iter().find(|write| write.path.ends_with("web/eviction")).unwrap();
    assert!(eviction.at < world.ec2.terminates_of(&stripped.instance)[0].at);
    let record = eventually("it has a record", async || reaper.records().pop()).await;
    assert_eq!([&record["name"], &record["finishedBy"], &record["ending"]], ["stripped", "reaper", "terminated"]);
    assert_eq!((world.cluster.list(NODES).await.len(), world.ec2.state(&detached.instance)), (0, "running"));
}

#[tokio::test]
async fn a_drain_that_has_begun_is_finished_although_the_claim_and_every_message_are_lost() {
    let world = World::start().await;
    let tainted = json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}});
    let claims = [
        world.node("held", plain()).await,
        world.node_with("unheld", plain(), json!({}), json!({"metadata": {"finalizers": null}})).await,
        world.node_with("tainted-by-karpenter", plain(), json!({}), tainted).await,
    ];
    let first = world.run("--mode own").await;
    for claim in &claims {
        world.pinned_pod(&claim.name, &claim.name).await;
        world.delete(&[claim]).await;
        world.until_blocked(claim, "PodDisruptionBudget").await;
    }
    drop(first);
    for claim in &claims {
        world.cluster.patch(&claim.path(), json!({"metadata": {"finalizers": null}})).await;
        world.unpin(&claim.name).await;
    }

    let _second = world.run("--mode own").await;
    for claim in &claims {
        world.until_state(&claim.instance, "terminated").await;
        assert_eq!(world.cluster.get(&format!("{PODS}/{}", claim.name)).await, None);
    }
    until("the Nodes are gone", async || world.cluster.list(NODES).await.is_empty()).await;
}

#[tokio::test]
async fn a_claim_whose_instance_has_died_is_deleted_and_a_stopped_one_only_on_request() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let unannounced = world
        .claim(
            "unannounced",
            Machine { state: "terminated", terminated_at: Some(std::time::Instant::now()), ..plain() },
        )
        .await;
    let (announced, stopped) = (world.node("announced", plain()).await, world.claim("stopped", plain()).await);
    let mut reaper = world.run("--mode own").await;
    world.until_released(&[&unannounced]).await;
    world.ec2.set_state(&stopped.instance, "stopped");
    world.ec2.set_state(&announced.instance, "terminated");
    world.until_released(&[&announced]).await;
    assert!(!world.is_deleting(&stopped).await);
    assert!(reaper.records().iter().all(|record| record["cause"] == "InstanceTerminated"));
    assert_eq!(reaper.stop().await, 0);

    let _reaper = world.run("--mode own --delete-stopped").await;
    world.until_released(&[&stopped]).await;
}

#[tokio::test]
async fn the_sweep_reports_orphans_and_ends_them_only_when_allowed_and_plausible() {
    let world = World::start().await;
    let claimed = world.claim("claimed", plain()).await;
    let orphans = [(); 6].map(|()| world.ec2.launch(plain()));
    let spared = [
        world.ec2.launch(Machine { launched: ago(10), ..plain() }),
        world.ec2.launch(Machine::of("blue-2")),
        claimed.instance,
    ];

    let mut reporting = world.run("--mode own --max-orphans 6 --sweep-interval 1s").await;
    reporting.until_metric(r#"sweeps_total result="ok""#, 2).await;
    assert_eq!(reporting.metric("orphans").await, 6.0);
    assert!(reporting.metric("oldest_orphan_seconds").await >= 3600.0);
    assert_eq!(reporting.stop().await, 0);
    let mut refusing = world.run("--mode own --terminate-orphans --sweep-interval 1s").await;
    refusing.until_metric(r#"sweeps_total result="refused""#, 2).await;
    refusing.until_logged("6 of 8 instances look orphaned").await;
    assert_eq!(refusing.stop().await, 0);
    assert!(world.ec2.calls("TerminateInstances").is_empty());

    let ending = world.run("--mode own --terminate-orphans --max-orphans 6").await;
    ending.until_metric("terminations_total", 6).await;
    assert!(
        orphans.iter().all(|id| world.ec2.state(id) == "terminated")
            && spared.iter().all(|id| world.ec2.state(id) == "running")
    );
    assert!(ending.records().iter().all(|record| record["cause"] == "Orphan"));
}

#[tokio::test]
async fn with_a_wrong_setting_nothing_is_ended_or_released_and_the_mismatch_is_named() {
    let mut world = World::start().await;
    let (live, dead) =
        (world.node("live", plain()).await, world.claim("dead", Machine { state: "terminated", ..plain() }).await);
    world.ec2.launch(Machine::of("green"));
    world.delete(&[&live, &dead]).await;
    let flags = "--mode own --terminate-orphans --sweep-interval 1s";

    // A wrong name and a wrong kubeconfig look the same: green's instances, and blue's claims.
    let mut reaper = world.run(&format!("{flags} --cluster-name green --account-id 123456789012")).await;
    for claim in [&live, &dead] {
        assert!(world.until_blocked(claim, "NotOwned").await.contains("tagged for cluster blue, not green"));
    }
    reaper.until_logged("runs on instances tagged for cluster blue").await;
    assert_eq!(reaper.stop().await, 0);

    world.env.insert("AWS_REGION", "eu-west-1".into());
    let mut reaper = world.run(flags).await;
    assert!(world.until_blocked(&live, "WrongRegion").await.contains("the AWS region is eu-west-1"));
    assert_eq!(reaper.stop().await, 0);

    // Another account, which has a cluster of the same name.
    world.env.remove("AWS_REGION");
    world.ec2.script().machines.clear();
    world.ec2.launch(plain());
    let reaper = world.run(flags).await;
    assert!(world.until_blocked(&dead, "InstanceNotVisible").await.contains("Check the AWS account"));
    reaper.until_metric(r#"messages_total outcome="blocked""#, 6).await;
    assert!(reaper.metric(r#"sweeps_total result="refused""#).await >= 1.0);
    assert_eq!((world.released_count(), world.ec2.calls("TerminateInstances").len()), (0, 0));
}

#[tokio::test]
async fn a_record_reaches_the_log_and_the_outcomes_queue_on_either_broker() {
    let (mut world, rabbit, name) = (World::start().await, Rabbit::shared().await, queue_name());
    world.use_sqs().await;
    let outcomes = SqsQueue::create(&world.env["AWS_ENDPOINT_URL_SQS"], "", &[]).await;
    for target in [outcomes.name.clone(), rabbit.url(&name)] {
        let drifted = merged(condition("DisruptionReason", "True", 5), &json!({"reason": "Drifted"}));
        let claim =
            world.node_with(&queue_name(), plain(), json!({"status": {"conditions": [drifted]}}), json!({})).await;
        let uid = world.read(&claim).await["metadata"]["uid"].as_str().unwrap().to_owned();
        let mut reaper = world.run(&format!("--mode own --outcomes {target}")).await;
        world.delete(&[&claim]).await;
        world.until_released(&[&claim]).await;
        assert_eq!(reaper.stop().await, 0);

        let sent = if target == outcomes.name {
            outcomes.take().await.into_iter().map(String::into_bytes).collect()
        } else {
            rabbit.take(&name).await
        };
        let sent: Vec<Value> = sent.iter().map(|body| serde_json::from_slice(body).unwrap()).collect();
        assert_eq!(sent, reaper.records());
        let expected = json!({
            "schemaVersion": 1, "id": format!("blue/{uid}"), "cluster": "blue", "uid": uid, "name": claim.name, "nodePool": "default",
            "instanceId": claim.instance, "cause": "Drifted", "blockedBy": [], "finishedBy": "reaper", "ending": "terminated", "times": sent[0]["times"],
            "node": claim.name,
        });
        assert_eq!(sent, [expected]);
        let steps = ["deleted", "cordoned", "drained", "volumesDetached", "terminating", "gone", "released"];
        assert!(steps.map(|step| sent[0]["times"][step].as_str().unwrap()).is_sorted());
    }
}
