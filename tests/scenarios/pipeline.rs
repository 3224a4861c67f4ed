//! Messages from the bridge and from EventBridge, and what the service shows of them.

use crate::{prelude::*, support::aws::SqsQueue, support::fast_sqs::FastSqs};

#[tokio::test]
async fn a_state_change_releases_the_claim_bare_or_inside_sns() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    world.ec2.script().events = None;
    // Five minutes into a shutdown, the next poll is a minute away.
    let waiting = json!({"status": {"conditions": [condition("InstanceTerminating", "True", 400)]}});
    let dying = || Machine { state: "shutting-down", ..slow() };
    let (bare, wrapped) =
        (world.claim_with("bare", dying(), waiting.clone()).await, world.claim_with("wrapped", dying(), waiting).await);
    world.delete(&[&bare, &wrapped]).await;
    let reaper = world.run(&format!("--mode own --queue {}", queue.arn())).await;
    world.until_blocked(&bare, "SlowShutdown").await;
    world.until_blocked(&wrapped, "SlowShutdown").await;

    // The first event comes before Describe shows it.
    queue.send(state_change(&bare.instance, "terminated")).await;
    reaper.until_metric(r#"redeliveries_total reason="DescribeLag""#, 1).await;
    world.ec2.set_state(&bare.instance, "terminated");
    world.ec2.set_state(&wrapped.instance, "terminated");
    queue.send(in_sns(&state_change(&wrapped.instance, "terminated"))).await;
    world.until_released(&[&bare, &wrapped]).await;

    reaper.until_metric(r#"shutdowns_noticed_total by="event""#, 2).await;
    assert_eq!(reaper.metric("release_lag_seconds_count").await, 2.0);
    assert_eq!(reaper.metric(r#"step_duration_seconds_count step="total""#).await, 2.0);
    let released = reaper
        .lines()
        .into_iter()
        .find(|line| line["action"] == "release_claim" && line["span"]["claim"] == "bare")
        .unwrap();
    assert_eq!(released["span"]["instance"], bare.instance);
    assert!(!reaper.get("/metrics").await.1.contains(&bare.instance));
}

#[tokio::test]
async fn events_of_other_instances_cost_no_call_and_wait_for_the_cache() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    queue.send_all(&vec![state_change("i-0123456789abcdef0", "terminated").to_string(); 20]).await;
    world.gateway.intercept(|_, path| path.contains("nodeclaims").then_some(503));
    let reaper = world.spawn(&format!("--mode own --queue {}", queue.url));
    until("the watch has failed twice", async || {
        world.gateway.requests().iter().filter(|asked| asked.status == 503).count() >= 3
    })
    .await;
    assert!(reaper.get("/readyz").await.1.contains("cache: "));
    assert_eq!((queue.size().await, reaper.get("/healthz").await.0), (20, 200));

    world.gateway.stop_intercepting();
    reaper.until_metric(r#"messages_total kind="state_change" outcome="not_ours""#, 20).await;
    until("they are acknowledged", async || queue.size().await == 0).await;
    assert!(world.ec2.script().calls.iter().all(|call| !call.ids.contains(&"i-0123456789abcdef0".into())));
}

#[tokio::test]
async fn deleting_a_node_deletes_its_claim_and_a_node_without_a_claim_is_released_once_its_instance_is_gone() {
    let world = World::start().await;
    let held = world.node("held", plain()).await;
    let unheld = world.node_with("unheld", plain(), json!({}), json!({"metadata": {"finalizers": null}})).await;
    let left = world.ec2.launch(plain());
    world.cluster.create(NODES, objects::node("left", &left)).await;
    let reaper = world.run("--mode own").await;
    for node in ["held", "unheld", "left"] {
        world.cluster.delete(&format!("{NODES}/{node}")).await;
    }
    world.until_released(&[&held, &unheld]).await;
    assert!(reaper.records().iter().all(|record| record["cause"] == "NodeDeleted"));
    assert_eq!((world.cluster.list(NODES).await.len(), world.ec2.state(&left)), (1, "running"));

    world.ec2.set_state(&left, "terminated");
    until("the Node is released", async || world.cluster.list(NODES).await.is_empty()).await;
}

#[tokio::test]
async fn a_node_without_the_finalizer_is_deleted_only_at_release() {
    let world = World::start().await;
    let claim = world.node_with("a", slow(), json!({}), json!({"metadata": {"finalizers": null}})).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_condition(&claim, "InstanceTerminating", "True").await;
    assert!(world.cluster.get(&claim.node_path()).await.unwrap()["metadata"]["deletionTimestamp"].is_null());

    world.ec2.set_state(&claim.instance, "terminated");
    world.until_released(&[&claim]).await;
    assert_eq!(world.cluster.get(&claim.node_path()).await, None);
}

#[tokio::test]
async fn messages_do_not_multiply_and_retries_never_become_dead_letters() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let (queue, dead) = SqsQueue::with_redrive(&world.env["AWS_ENDPOINT_URL_SQS"], 1).await;
    let claim = world.node("a", plain()).await;
    world.pinned_pod("web", "a").await;
    let reaper = world.run(&format!("--mode own --resync-interval 7s --queue {}", queue.name)).await;
    world.delete(&[&claim]).await;
    for state in ["running", "stopped", "terminated", "shutting-down"] {
        queue.send_all(&vec![state_change(&claim.instance, state).to_string(); 5]).await;
    }
    reaper.until_metric(r#"messages_total kind="claim""#, 6).await;
    until("the events have run out", async || queue.size().await <= 1).await;
    for _ in 0..30 {
        assert!(queue.size().await <= 3);
        tokio::time::sleep(secs(1) / 4).await;
    }
    assert_eq!(dead.size().await, 0);
}

#[tokio::test]
async fn entries_that_fail_inside_a_batch_are_sent_again() {
    let mut world = World::start().await;
    let sqs = FastSqs::start().await;
    let queue = SqsQueue::create(&sqs.url, "", &[]).await;
    world.env.insert("AWS_ENDPOINT_URL_SQS", sqs.url.clone());
    let claims = many(&world, 12, plain()).await;
    let reaper = world.run(&format!("--mode own --queue {} --resync-interval 1h", queue.name)).await;
    sqs.state().failing_entries = usize::MAX;
    world.delete(&refs(&claims)).await;
    until("readiness shows it", async || reaper.get("/readyz").await.1.starts_with("sending: ")).await;
    sqs.state().failing_entries = 7;
    world.until_released(&refs(&claims)).await;
    assert_eq!(sqs.state().failing_entries, 0);
    reaper.ready().await;
}
