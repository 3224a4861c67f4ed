//! A leader that cannot lead, and fleets that share a Lease or a queue.

use crate::{
    prelude::*,
    support::{
        aws::{Moto, SqsQueue},
        proxy::{Link, Proxy},
        rabbitmq::{Rabbit, queue_name},
        reaper::Replica,
    },
};
use std::time::Duration;

/// Deletes a claim that only `follower` can get published.
async fn takes_over(world: &World, leader: &Replica, follower: &Replica) {
    let claim = world.claim("a", plain()).await;
    world.delete(&[&claim]).await;
    follower.until_metric("leader", 1).await;
    world.until_released(&[&claim]).await;
    until("the first says that it does not lead", async || leader.metric("leader").await == 0.0).await;
}

#[tokio::test]
async fn a_leader_that_alone_loses_its_queue_is_replaced() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let (proxy, mut command) =
        (Proxy::to(Moto::shared().await.port, Duration::ZERO).await, world.command("run --mode own"));
    command.env("AWS_ENDPOINT_URL_SQS", proxy.url());
    let leader = Replica::start(command, &world.scratch.path("leader.log")).ready().await;
    leader.until_metric("leader", 1).await;
    let follower = world.run("--mode own").await;
    proxy.set(Link::Hang);
    takes_over(&world, &leader, &follower).await;
}

#[tokio::test]
async fn a_leader_that_alone_loses_its_lists_is_replaced() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let leader = world.run("--mode own").await;
    world.aim_at(&world.cluster.url(), ADMIN_TOKEN);
    leader.until_metric("leader", 1).await;
    world.gateway.intercept(|_, path| (!path.contains("/leases")).then_some(503));
    leader.until_logged(r#""dependency":"cache""#).await;
    takes_over(&world, &leader, &world.run("--mode own").await).await;
}

#[tokio::test]
async fn a_lone_leader_without_its_queue_shows_that_nobody_leads_and_counts_what_it_drops() {
    let mut world = World::start().await;
    let proxy = world.use_sqs_behind_proxy().await;
    let (claim, reaper) = (world.claim("a", plain()).await, world.run("--mode own --resync-interval 6s").await);
    reaper.until_metric("leader", 1).await;
    proxy.set(Link::Refuse);
    world.delete(&[&claim]).await;
    until("the gauge of the alert falls", async || reaper.metric("leader").await == 0.0).await;
    reaper.until_metric(r#"dropped_total what="unsent""#, 1).await;
    proxy.set(Link::Open);
    world.until_released(&[&claim]).await;
    reaper.until_metric("leader", 1).await;
}

#[tokio::test]
async fn an_outage_of_the_queue_that_all_replicas_share_leaves_the_lease_at_rest() {
    let mut world = World::start().await;
    let proxy = world.use_sqs_behind_proxy().await;
    let (claim, first) = (world.claim("a", plain()).await, world.run("--mode own").await);
    first.until_metric("leader", 1).await;
    let second = world.run("--mode own").await;
    proxy.set(Link::Refuse);
    world.delete(&[&claim]).await;
    second.until_logged("cannot lead properly").await;
    for _ in 0..25 {
        assert_eq!(first.metric("leader").await + second.metric("leader").await, 0.0);
        tokio::time::sleep(secs(1)).await;
    }
    proxy.set(Link::Open);
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn a_second_fleet_with_another_queue_and_the_same_lease_says_so_and_so_does_doctor() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let other = SqsQueue::with_redrive(&world.env["AWS_ENDPOINT_URL_SQS"], 10).await.0.name;
    world.claim("a", plain()).await;
    let mut first = world.run("--mode own").await;
    first.until_metric("leader", 1).await;
    let (peer, second) = (world.run("--mode own").await, world.run(&format!("--mode own --queue {other}")).await);
    second.until_logged("the Lease is held by a fleet with another queue").await;
    assert_eq!((second.metric("lease_conflict").await, peer.metric("lease_conflict").await), (1.0, 0.0));
    world.cli("doctor").await.expect(0, &[]);
    let report = world.cli(&format!("doctor --queue {other}")).await.expect(1, &["1 check failed"]).stdout;
    assert!(report.contains(&format!("uses SQS queue {}, so no deletion reaches", queue.name)), "{report}");

    drop(peer);
    assert_eq!(first.stop().await, 0);
    until("the conflict is over", async || second.metric("lease_conflict").await == 0.0).await;
}

/// `observe` is reading the queue before the acting fleet starts, under another Lease name.
async fn observe_swallows_no_warning(world: &World, observers_flags: &str, send: impl AsyncFn(String)) {
    let claims = many(world, 20, plain()).await;
    let observer = world.run(&format!("--mode observe {observers_flags}")).await;
    let acting = world.run("--mode own --lease-name acting").await;
    acting.until_metric("leader", 1).await;
    for claim in &claims {
        send(spot_warning(&claim.instance).to_string()).await;
    }
    world.until_released(&refs(&claims)).await;
    assert_eq!(observer.metric(r#"messages_total kind="warning""#).await, 0.0);
    assert!(observer.metric(r#"messages_total kind="claim""#).await >= 1.0, "it still sees deletions");
}

#[tokio::test]
async fn observe_leaves_an_acting_fleets_sqs_queue_alone() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    observe_swallows_no_warning(&world, "", async |body| queue.send(body).await).await;
}

#[tokio::test]
async fn observe_leaves_an_acting_fleets_rabbitmq_queue_alone_under_any_host_name() {
    let (mut world, rabbit, name) = (World::start().await, Rabbit::shared().await, queue_name());
    world.env.insert("REAPER_QUEUE", rabbit.url(&name));
    let by_another_name = format!("--queue {}", rabbit.url(&name).replace("127.0.0.1", "localhost"));
    observe_swallows_no_warning(&world, &by_another_name, async |body| rabbit.publish(&name, body.as_bytes()).await)
        .await;
}
