//! `cargo upgrade-test`: a replica of an earlier release and one of this release on one queue.

#[path = "../support/mod.rs"]
mod support;

use serde_json::json;
use support::{ec2::Machine, reaper::Replica, receiver::Receiver, world::World};

fn previous_release(world: &World, flags: &str) -> Replica {
    let binary = std::env::var("PREVIOUS_BINARY").expect("set PREVIOUS_BINARY to a binary of the earlier release");
    let ours = world.command(&format!("run {flags}"));
    let mut command = std::process::Command::new(binary);
    command.env_clear().envs(ours.get_envs().filter_map(|(name, value)| Some((name, value?)))).args(ours.get_args());
    Replica::start(command, &world.scratch.path("previous.log"))
}

#[tokio::test]
async fn both_releases_share_a_queue_without_a_dead_letter() {
    let mut world = World::start().await;
    let (_, dead_letters) = world.use_sqs().await;
    let receiver = Receiver::start().await;
    let forced = world.node("forced", Machine::default()).await;
    world.pinned_pod("web", "forced").await;
    // A finalizer is a reason that format 1 lacks. There are several, since either replica may take a message.
    let mut kept = vec![];
    for name in ["a", "b", "c", "d", "e"] {
        kept.push(world.node(name, Machine::default()).await);
        world.pod(name, name, json!({"metadata": {"finalizers": ["example.com/backup"]}})).await;
    }
    let claims: Vec<_> = kept.iter().chain([&forced]).collect();

    // So that posts go round the queue until each replica has met some.
    receiver.fail(Some(503));
    let force = "--force-after 1s --warn-before 2s --force-grace 1s";
    let flags = format!("--mode own --notify-after 0s {force} --webhook {}", receiver.url);
    let (mut old, new) = (previous_release(&world, &flags).ready().await, world.run(&flags).await);
    world.delete(&claims).await;
    for replica in [&old, &new] {
        replica.until_metric(r#"redeliveries_total reason="Finalizer""#, 2).await;
        replica.until_metric(r#"messages_total kind="post""#, 4).await;
        assert_eq!(replica.metric(r#"messages_total kind="newer""#).await, 0.0);
        assert!(replica.metric(r#"messages_total kind="claim""#).await >= 3.0);
        assert_eq!(replica.metric(r#"messages_total outcome="dead_lettered""#).await, 0.0);
    }

    assert_eq!(old.stop().await, 0);
    receiver.fail(None);
    world.until_released(&claims).await;
    receiver.until_posts("forced", 1).await;
    assert!(dead_letters.take().await.is_empty());
}
