//! Messages that are as large, or last as long, as a sender can make them.

use crate::{
    prelude::*,
    support::{
        aws::SqsQueue,
        fast_sqs::FastSqs,
        rabbitmq::{Rabbit, queue_name},
    },
};

const LIMIT_MIB: f64 = 128.0;
const MIB: usize = 1 << 20;

fn claim_hint(name: &str, uid: &Value) -> Value {
    json!({"kind": "claim", "name": name, "uid": uid})
}

#[tokio::test]
async fn a_flood_of_the_largest_sqs_messages_stays_within_128_mib() {
    let (mut world, sqs) = (World::start().await, FastSqs::start().await);
    let (queue, dead) = SqsQueue::with_redrive(&sqs.url, 10).await;
    world.env.insert("AWS_ENDPOINT_URL_SQS", sqs.url.clone());
    let reaper = world.run(&format!("--mode own --queue {}", queue.name)).await;
    // Small ones come first, so that every poll is open when the large ones arrive.
    (0..2000).for_each(|_| sqs.inject(&queue.name, state_change("i-0123456789abcdef0", "running").to_string()));
    (0..150).for_each(|_| sqs.inject(&queue.name, "x".repeat(MIB)));
    for index in 0..300 {
        let task = task(claim_hint(&format!("gone-{index}"), &json!(format!("uid-{index}"))), &ago(-300));
        sqs.inject(&queue.name, merged(task, &json!({"padding": "x".repeat(250_000)})).to_string());
    }
    until("most are handled", async || sqs.size(&dead.name) >= 50).await;
    until("all are handled", async || sqs.size(&queue.name) == 0).await;
    assert!(sqs.size(&dead.name) >= 150);
    assert!(reaper.process.mebibytes("VmHWM") < LIMIT_MIB, "{} MiB", reaper.process.mebibytes("VmHWM"));
}

#[tokio::test]
async fn large_bad_messages_that_no_queue_takes_do_not_stop_the_receiving() {
    let (mut world, sqs) = (World::start().await, FastSqs::start().await);
    let (queue, dead) = SqsQueue::with_redrive(&sqs.url, 10).await;
    world.env.insert("AWS_ENDPOINT_URL_SQS", sqs.url.clone());
    let claim = world.claim("a", plain()).await;
    let reaper = world.run(&format!("--mode own --queue {}", queue.name)).await;
    sqs.delete_queue(&dead.name);
    (0..10).for_each(|_| sqs.inject(&queue.name, "x".repeat(MIB)));
    reaper.until_logged("dead-lettering a bad message").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;
    assert!(sqs.size(&queue.name) >= 10);
}

#[tokio::test]
async fn a_flood_of_large_rabbitmq_messages_stays_within_128_mib() {
    let (world, rabbit, name) = (World::start().await, Rabbit::shared().await, queue_name());
    let reaper = world.run(&format!("--mode own --queue {}", rabbit.url(&name))).await;
    reaper.process.signal(libc::SIGSTOP);
    let (channel, body) = (rabbit.channel().await, vec![b'x'; MIB]);
    for _ in 0..150 {
        channel
            .basic_publish("".into(), name.as_str().into(), Default::default(), &body, Default::default())
            .await
            .unwrap()
            .await
            .unwrap();
    }
    reaper.process.signal(libc::SIGCONT);
    reaper.until_metric(r#"messages_total outcome="dead_lettered""#, 150).await;
    assert!(reaper.process.mebibytes("VmHWM") < LIMIT_MIB, "{} MiB", reaper.process.mebibytes("VmHWM"));
}

#[tokio::test]
async fn oversized_fields_are_cut_or_dead_letters_and_expiries_are_capped() {
    const NEVER: &str = "9999-12-30T00:00:00Z";
    let mut world = World::start().await;
    let (queue, dead) = world.use_sqs().await;
    let (planned, stuck, huge) =
        (world.claim("planned", plain()).await, world.claim("stuck", Machine::of("green")).await, "x".repeat(200_000));
    world.delete(&[&stuck]).await;
    let mut reaper = world.run("--mode own").await;
    let record = json!({
        "schemaVersion": 1, "id": "blue/a", "cluster": "blue", "cause": huge, "times": {}, "blockedBy": [],
        "finishedBy": "unknown", "ending": "unconfirmed",
    });
    for hint in [
        json!({"kind": "maintenance", "instance": planned.instance, "event": huge, "start": ago(-864_000), "asOf": ago(0)}),
        json!({"kind": "follow", "record": record}),
        claim_hint(&huge, &json!("a")),
        claim_hint("stuck", &world.read(&stuck).await["metadata"]["uid"]),
    ] {
        queue.send(task(hint, NEVER)).await;
    }
    world.until_event("planned", "MaintenanceScheduled").await;
    reaper.until_logged("termination finished").await;
    assert!(reaper.process.log().lines().all(|line| line.len() < 4096));
    assert!(world.read(&planned).await["metadata"]["annotations"].to_string().len() < 4096);
    until("the long name is a dead letter", async || dead.size().await == 1).await;
    reaper.until_metric(r#"messages_total kind="claim" outcome="blocked""#, 2).await;
    assert_eq!(reaper.stop().await, 0);
    let successors =
        eventually("a successor is due", async || Some(queue.take().await).filter(|bodies| !bodies.is_empty()));
    assert!(successors.await.iter().all(|body| !body.contains(NEVER)));
}
