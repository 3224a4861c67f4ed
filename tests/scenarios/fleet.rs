//! Several replicas on one queue, any of which may die.

use crate::{
    prelude::*,
    support::{
        aws::{Moto, SqsQueue},
        fast_sqs::FastSqs,
        rabbitmq::{PASSWORD, Rabbit, queue_name},
        reaper::Replica,
    },
};

async fn leader_of(replicas: &[Replica]) -> usize {
    eventually("a replica leads", async || {
        replicas.iter().position(|replica| replica.process.log().contains("resynced"))
    })
    .await
}

/// Kills the leader and one other of three while claims are at every step.
async fn survive_two_kills(world: &World, flags: &str) -> Replica {
    let machine = |index: u64| Machine { shutdown: secs(1 + index % 5), ..plain() };
    let mut claims = many(world, 12, machine(2)).await;
    for index in 0..8 {
        claims.push(world.node(&format!("node-{index}"), machine(index)).await);
        world.pod(&format!("pod-{index}"), &format!("node-{index}"), json!({})).await;
    }
    let mut replicas = futures::future::join_all([(); 3].map(|()| world.run(flags))).await;
    let leader = leader_of(&replicas).await;
    world.delete(&refs(&claims)).await;
    until("work is under way", async || !world.ec2.calls("TerminateInstances").is_empty()).await;
    drop(replicas.remove(leader));
    until("some claim is released", async || world.released_count() > 0).await;
    drop(replicas.remove(0));
    assert!(world.released_count() < claims.len(), "the kills came too late to prove anything");

    world.until_released(&refs(&claims)).await;
    replicas[0].until_metric("leader", 1).await;
    assert!(world.cluster.list(NODES).await.is_empty());
    replicas.remove(0)
}

#[tokio::test]
async fn two_of_three_replicas_die_on_sqs() {
    let mut world = World::start().await;
    let (_, dead) = world.use_sqs().await;
    survive_two_kills(&world, "--mode own").await;
    assert_eq!(dead.size().await, 0);
}

#[tokio::test]
async fn two_of_three_replicas_die_on_rabbitmq_with_events_from_a_fifo_queue() {
    let (mut world, moto) = (World::start().await, Moto::shared().await);
    let events = SqsQueue::create(&moto.url, ".fifo", &[("FifoQueue", "true")]).await;
    world.env.insert("AWS_ENDPOINT_URL_SQS", moto.url.clone());
    world.ec2.script().events = Some(events.feed());
    let _survivor = survive_two_kills(
        &world,
        &format!("--mode own --queue {} --events {}", Rabbit::shared().await.url(&queue_name()), events.name),
    )
    .await;
    until("the events are consumed", async || events.size().await == 0).await;
}

#[tokio::test]
async fn sigterm_hands_the_lease_over_gives_work_back_and_exits_0() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let claim = world.claim("a", plain()).await;
    let mut first = world.run("--mode own").await;
    first.until_logged("resynced").await;
    // The pass is still waiting for EC2 when the time to finish runs out.
    world.ec2.script().latency = secs(600);
    world.delete(&[&claim]).await;
    first.until_metric("passes_in_flight", 1).await;
    assert_eq!(first.stop().await, 0);
    let lease = world.cluster.get(&format!("{LEASES}/nodeclaim-reaper")).await.unwrap();
    assert!(lease["spec"]["holderIdentity"].is_null());
    let returned = queue.take().await;
    assert!(returned.len() == 1 && returned[0].contains("\"name\":\"a\""), "{returned:?}");

    world.ec2.script().latency = secs(0);
    let _second = world.run("--mode own").await;
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn a_long_pass_keeps_its_message_hidden() {
    let (mut world, sqs) = (World::start().await, FastSqs::start().await);
    let queue = SqsQueue::create(&sqs.url, "", &[]).await;
    world.env.insert("AWS_ENDPOINT_URL_SQS", sqs.url.clone());
    let claim = world.claim("a", plain()).await;
    let reaper = world.run(&format!("--mode own --queue {}", queue.name)).await;
    // The pass finds each answer too old to act on and asks again, which outlasts the 30 s that a receive hides it for.
    world.ec2.script().latency = secs(12);
    world.delete(&[&claim]).await;
    reaper.until_metric(r#"queue_calls_total operation="visibility" result="ok""#, 4).await;
    assert_eq!(reaper.metric("messages_total").await, 0.0, "the pass ended too soon to prove anything");
    assert_eq!((sqs.state().redeliveries, world.ec2.calls("TerminateInstances").len()), (0, 0));
    world.ec2.script().latency = secs(0);
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn a_fresh_deletion_does_not_wait_behind_a_backlog_of_retries() {
    let (mut world, sqs) = (World::start().await, FastSqs::start().await);
    let queue = SqsQueue::create(&sqs.url, "", &[]).await;
    world.env.insert("AWS_ENDPOINT_URL_SQS", sqs.url.clone());
    world.ec2.script().events = Some(queue.feed());
    let backlog = many(&world, 120, Machine::of("green")).await;
    world.delete(&refs(&backlog)).await;
    let fresh = world.claim("fresh", plain()).await;
    world.ec2.script().latency = secs(1) / 2;
    let reaper = world.run(&format!("--mode own --concurrency 4 --queue {}", queue.name)).await;
    reaper.until_metric(r#"redeliveries_total reason="Backlog""#, 1).await;

    world.delete(&[&fresh]).await;
    world.until_released(&[&fresh]).await;
    assert!(reaper.metric("claims_blocked").await < 60.0, "most of the backlog was served first");
    assert!(reaper.metric("passes_in_flight").await <= 8.0, "four have a slot, and four slow ones may stand aside");
}

#[tokio::test]
async fn a_broker_restart_loses_nothing_over_tls() {
    let (mut world, mut rabbit) = (World::start().await, Rabbit::start().await);
    world.env.insert("SSL_CERT_FILE", rabbit.authority());
    let url = format!("amqps://reaper:{PASSWORD}@127.0.0.1:{}", rabbit.tls_port);
    let (before, during) = (world.claim("before", slow()).await, world.claim("during", plain()).await);
    // With no resync to fall back on, only the broker's own copy can finish the first claim.
    let reaper = world.run(&format!("--mode own --resync-interval 1h --queue {url}")).await;
    world.delete(&[&before]).await;
    reaper.until_metric(r#"redeliveries_total reason="Shutdown""#, 1).await;

    rabbit.kill();
    until("readiness shows it", async || reaper.get("/readyz").await.1.contains("queue: ")).await;
    world.delete(&[&during]).await;
    world.ec2.set_state(&before.instance, "terminated");
    rabbit.restart().await;
    world.until_released(&[&before, &during]).await;
    assert!(!reaper.ready().await.process.log().contains(PASSWORD));
}

#[tokio::test]
async fn a_wrong_broker_password_is_a_configuration_error() {
    let (world, rabbit) = (World::start().await, Rabbit::shared().await);
    let url = rabbit.url("q").replace(PASSWORD, "hunter2");
    let ran = world
        .cli(&format!("run --listen 127.0.0.1:0 --queue {url}"))
        .await
        .expect(2, &["cannot open RabbitMQ queue q"]);
    assert!(!ran.stderr.contains("hunter2"));
}

#[tokio::test]
async fn an_api_server_restart_loses_nothing() {
    let mut world = World::start().await;
    world.use_sqs().await;
    world.aim_at(&world.cluster.url(), ADMIN_TOKEN);
    let (before, after) = (many(&world, 5, slow()).await, world.node("after", plain()).await);
    let reaper = world.run("--mode own").await;
    world.delete(&refs(&before)).await;
    world.until_condition(&before[4], "InstanceTerminating", "True").await;

    world.cluster.kill_api_server();
    until("readiness shows it", async || reaper.get("/readyz").await.0 == 503).await;
    before.iter().for_each(|claim| world.ec2.set_state(&claim.instance, "terminated"));
    world.cluster.restart_api_server().await;
    world.delete(&[&after]).await;
    until("every claim is gone", async || world.cluster.get(CLAIMS).await.unwrap()["items"] == json!([])).await;
    assert_eq!(world.ec2.state(&after.instance), "terminated");
    reaper.ready().await;
}
