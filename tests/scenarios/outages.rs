//! An outage shows, does not spin, and heals by itself.

use crate::{
    prelude::*,
    support::{
        proxy::{Link, Proxy},
        rabbitmq::{Rabbit, queue_name},
        reaper::Replica,
    },
};
use std::time::{Duration, Instant};

/// Breaks a dependency, deletes a claim, mends it once the outage shows, and expects the claim to finish.
async fn outlast(world: &World, reaper: &Replica, dependency: &str, calls: &str, set_broken: impl Fn(bool)) {
    let claim = world.claim(&format!("claim-{}", fastrand::u32(..)), plain()).await;
    let (calls_before, start) = (reaper.metric(calls).await, Instant::now());
    set_broken(true);
    world.delete(&[&claim]).await;
    until(&format!("{dependency} shows as down"), async || {
        reaper.get("/readyz").await.1.contains(&format!("{dependency}: "))
            && reaper.metric(&format!("dependency_up dependency=\"{dependency}\"")).await == 0.0
    })
    .await;
    tokio::time::sleep(secs(2)).await;
    assert_eq!(reaper.get("/healthz").await.0, 200);
    assert!(reaper.metric(calls).await - calls_before < 15.0 + 5.0 * start.elapsed().as_secs_f64(), "it spins");
    set_broken(false);
    world.until_released(&[&claim]).await;
    until("it is ready again", async || reaper.get("/readyz").await.0 == 200).await;
}

async fn outlast_each_break(world: &World, reaper: &Replica, proxy: &Proxy, dependency: &str, calls: &str) {
    for link in [Link::Refuse, Link::Reset, Link::Hang] {
        outlast(world, reaper, dependency, calls, |broken| proxy.set(if broken { link } else { Link::Open })).await;
    }
}

#[tokio::test]
async fn of_ec2() {
    let mut world = World::start().await;
    let proxy = Proxy::to_url(&world.ec2.url).await;
    world.env.insert("AWS_ENDPOINT_URL_EC2", proxy.url());
    let reaper = world.run("--mode own").await;
    outlast_each_break(&world, &reaper, &proxy, "ec2", "ec2_calls_total").await;
    for outage in [(503, "RequestLimitExceeded"), (400, "RequestExpired")] {
        outlast(&world, &reaper, "ec2", "ec2_calls_total", |broken| {
            world.ec2.script().outage = broken.then_some(outage)
        })
        .await;
    }
}

#[tokio::test]
async fn of_sqs() {
    let mut world = World::start().await;
    let proxy = world.use_sqs_behind_proxy().await;
    // It also waits out an outage that is there when it starts.
    proxy.set(Link::Reset);
    let reaper = world.spawn("--mode own --resync-interval 10s");
    reaper.until_logged("cannot open SQS queue").await;
    proxy.set(Link::Open);
    outlast_each_break(&world, &reaper.ready().await, &proxy, "queue", "queue_calls_total").await;
}

#[tokio::test]
async fn of_rabbitmq() {
    let (world, rabbit) = (World::start().await, Rabbit::shared().await);
    let proxy = Proxy::to(rabbit.port, Duration::ZERO).await;
    let url = rabbit.url(&queue_name()).replace(&format!(":{}", rabbit.port), &format!(":{}", proxy.port));
    let reaper = world.run(&format!("--mode own --queue {url}")).await;
    outlast_each_break(&world, &reaper, &proxy, "queue", "queue_calls_total").await;
}

#[tokio::test]
async fn of_the_api_server() {
    let mut world = World::start().await;
    let proxy = Proxy::to_url(&world.gateway.url).await;
    world.aim_at(&proxy.url(), ADMIN_TOKEN);
    let reaper = world.run("--mode own").await;
    outlast_each_break(&world, &reaper, &proxy, "kubernetes", "api_calls_total").await;
    for status in [429, 401] {
        let set_broken = |broken: bool| world.gateway.intercept(move |_, _| broken.then_some(status));
        outlast(&world, &reaper, "kubernetes", "api_calls_total", set_broken).await;
    }
}

#[tokio::test]
async fn a_watch_that_is_too_old_is_replaced_by_a_list() {
    let world = World::start().await;
    let claim = world.claim("a", plain()).await;
    world.gateway.intercept(|_, path| path.contains("watch=true").then_some(410));
    let reaper = world.spawn("--mode own");
    reaper.until_logged("answered 410").await;
    world.delete(&[&claim]).await;
    world.gateway.stop_intercepting();
    world.until_released(&[&claim]).await;
    assert!(reaper.ready().await.metric(r#"api_calls_total operation="watch" result="unavailable""#).await >= 1.0);
}

#[tokio::test]
async fn a_denial_for_an_instance_that_has_vanished_is_no_block() {
    let world = World::start().await;
    let claim = world.claim("a", Machine { vanishes: true, ..plain() }).await;
    let reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;
    assert_eq!(reaper.records()[0]["blockedBy"], json!(["InstanceNotVisible"]));
}

#[tokio::test]
async fn a_protected_instance_blocks_only_its_own_claim() {
    let world = World::start().await;
    let (protected, others) =
        (world.claim("protected", Machine { protected: true, ..plain() }).await, many(&world, 8, plain()).await);
    world.delete(&[refs(&others), vec![&protected]].concat()).await;
    let _reaper = world.run("--mode own").await;
    world.until_released(&refs(&others)).await;
    assert!(world.until_blocked(&protected, "TerminationProtection").await.contains("--no-disable-api-termination"));
    world.ec2.edit(&protected.instance, |machine| machine.protected = false);
    world.until_released(&[&protected]).await;
}

#[tokio::test]
async fn stop_protection_is_named_as_such() {
    let world = World::start().await;
    let claim = world.claim("a", Machine { stop_protected: true, ..plain() }).await;
    world.delete(&[&claim]).await;
    assert!(world.cli("status a").await.expect(0, &[]).stdout.contains("--no-disable-api-stop"));
    let _reaper = world.run("--mode own").await;
    assert!(world.until_blocked(&claim, "TerminationProtection").await.contains("--no-disable-api-stop"));
}

#[tokio::test]
async fn a_zone_that_fails_every_filter_holds_up_only_its_own_claims_and_is_no_outage() {
    let world = World::start().await;
    let (dark, others) =
        (world.claim("dark", Machine { zone: "us-west-2b", ..plain() }).await, many(&world, 5, plain()).await);
    let reaper = world.run("--mode own").await;
    world.ec2.script().disrupted_zone = Some("us-west-2b");
    world.ec2.script().disruption_fails_filters = true;
    world.delete(&[refs(&others), vec![&dark]].concat()).await;
    world.until_released(&refs(&others)).await;
    assert!(world.until_blocked(&dark, "Stalled").await.contains("may be disrupted"));
    assert!(!reaper.process.log().contains("dependency is failing"));
    world.ec2.script().disrupted_zone = None;
    world.until_released(&[&dark]).await;
}

#[tokio::test]
async fn one_denied_id_of_190_is_named_and_the_others_go_unthrottled() {
    let world = World::start().await;
    let (denied, others) =
        (world.claim("denied", Machine { denied: true, ..plain() }).await, many(&world, 189, plain()).await);
    world.ec2.enforce_buckets(true);
    world.delete(&[refs(&others), vec![&denied]].concat()).await;
    let _reaper = world.run("--mode own --concurrency 512").await;
    world.until_blocked(&denied, "Unauthorized").await;
    world.until_released(&refs(&others)).await;
    assert!(world.ec2.calls("TerminateInstances").iter().all(|call| call.error != Some("RequestLimitExceeded")));
}
