//! `cargo upgrade-test`: a replica of an earlier release and one of this release on one queue.

#[path = "../support/mod.rs"]
mod support;

use serde_json::json;
use support::{cluster::PODS, ec2::Machine, objects::FINALIZER, reaper::Replica, receiver::Receiver, world::World};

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
    let theirs = json!({"metadata": {"finalizers": ["example.com/audit", FINALIZER]}});
    let kept = world.claim_with("kept", Machine::default(), theirs).await;
    let (forced, freed) =
        (world.node("forced", Machine::default()).await, world.node("freed", Machine::default()).await);
    world.pinned_pod("web", "forced").await;
    // A finalizer is a reason that format 1 lacks, and this pod's stays in the claim's history.
    world.pod("backed-up", "freed", json!({"metadata": {"finalizers": ["example.com/backup"]}})).await;

    let old = previous_release(&world, "--mode own --resync-interval 2s").ready().await;
    let flags = format!(
        "--mode own --notify-after 0s --force-after 1s --warn-before 2s --force-grace 1s --webhook {}",
        receiver.url
    );
    let new = world.run(&format!("{flags} --resync-interval 2s")).await;
    world.delete(&[&kept, &forced, &freed]).await;
    new.until_metric(r#"redeliveries_total reason="Finalizer""#, 3).await;
    world.cluster.patch(&format!("{PODS}/backed-up"), json!({"metadata": {"finalizers": null}})).await;
    world.until_released(&[&forced, &freed]).await;
    receiver.until_posts("forced", 1).await;

    old.until_metric(r#"messages_total kind="newer" outcome="put_back""#, 1).await;
    for replica in [&old, &new] {
        assert!(replica.metric(r#"messages_total kind="claim""#).await >= 3.0);
        assert_eq!(replica.metric(r#"messages_total outcome="dead_lettered""#).await, 0.0);
    }
    assert!(dead_letters.take().await.is_empty());
}
