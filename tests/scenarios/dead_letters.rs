//! Bad messages, and the `dlq` commands.

use crate::{
    prelude::*,
    support::rabbitmq::{Rabbit, queue_name},
};
use aws_sdk_sqs::types::MessageAttributeValue;

fn ours(version: u32, cluster: &str) -> String {
    event(
        "nodeclaim-reaper",
        "Termination Task",
        json!({"formatVersion": version, "cluster": cluster, "task": "unknown"}),
    )
    .to_string()
}

/// Each with a phrase of its reason.
fn bad_messages() -> Vec<(String, &'static str)> {
    vec![
        ("not json".into(), "not JSON"),
        (format!("\"{}\"", "x".repeat(300_000)), "over the limit"),
        ("[".repeat(40) + &"]".repeat(40), "nested deeper"),
        (state_change("i-\u{1b}[2J", "terminated").to_string(), "detail.instance-id"),
        (ours(1, "green"), "from cluster green's fleet"),
    ]
}

async fn lists_and_replays(world: &World, mut reaper: crate::support::reaper::Replica, expected: &[(String, &str)]) {
    reaper.until_metric(r#"messages_total outcome="dead_lettered""#, expected.len()).await;
    assert_eq!(reaper.stop().await, 0);
    // Twice, since listing must leave them in place.
    for _ in 0..2 {
        let listed = world.cli("dlq list -o json").await.expect(0, &[]).json();
        assert_eq!(listed.as_array().unwrap().len(), expected.len());
        for (body, reason) in expected {
            let row = listed.as_array().unwrap().iter().find(|row| row["body"] == *body).unwrap();
            assert!(row["reason"].as_str().unwrap().contains(reason), "{}", row["reason"]);
        }
    }
    let table = world.cli("dlq list").await.stdout;
    assert!(
        table.starts_with("BYTES") && table.lines().count() == expected.len() + 1 && !table.contains('\u{1b}'),
        "{table}"
    );
    world.cli("dlq replay").await.expect(0, &[&format!("Moved {} messages", expected.len())]);
    assert_eq!(world.cli("dlq list").await.expect(0, &["No dead letters"]).stdout, "");
}

#[tokio::test]
async fn on_sqs_they_go_to_the_redrive_target_with_their_reason_and_body() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let mut expected = bad_messages();
    for (body, _) in &expected {
        queue.send(body).await;
    }
    // One that has been put back as often as it may be.
    let put_backs = MessageAttributeValue::builder().data_type("String").string_value("60").build().unwrap();
    expected.push((ours(2, "blue"), "format version 2 needs a newer release"));
    let request = queue.client.send_message().queue_url(&queue.url).message_body(&expected[5].0);
    request.message_attributes("reaper-put-backs", put_backs).send().await.unwrap();

    lists_and_replays(&world, world.run("--mode own").await, &expected).await;
    let replayed = queue.take().await;
    assert!(expected.iter().all(|(body, _)| replayed.contains(body)));
}

#[tokio::test]
async fn on_rabbitmq_they_go_to_its_dead_queue_and_keep_their_bytes() {
    let (mut world, rabbit, name) = (World::start().await, Rabbit::shared().await, queue_name());
    world.env.insert("REAPER_QUEUE", rabbit.url(&name));
    let (reaper, mut expected) = (world.run("--mode own").await, bad_messages());
    for (body, _) in &expected {
        rabbit.publish(&name, body.as_bytes()).await;
    }
    rabbit.publish(&name, &[0xff]).await;
    expected.push(("\u{fffd}".into(), "not UTF-8"));

    lists_and_replays(&world, reaper, &expected).await;
    assert!(rabbit.take(&name).await.contains(&vec![0xff]));
}

#[tokio::test]
async fn other_kinds_are_acknowledged_newer_ones_put_back_and_bad_ones_logged_where_nothing_takes_them() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let queue = crate::support::aws::SqsQueue::create(&world.env["AWS_ENDPOINT_URL_SQS"], "", &[]).await;
    let other = event("aws.s3", "Object Created", json!({}));
    queue
        .send_all(&["{oops".into(), other.to_string(), lifecycle("i-0123456789abcdef0").to_string(), ours(2, "blue")])
        .await;
    let reaper = world.run(&format!("--queue {}", queue.name)).await;
    for (kind, outcome) in
        [("malformed", "dropped"), ("other", "ignored"), ("lifecycle", "ignored"), ("newer", "put_back")]
    {
        reaper.until_metric(&format!("messages_total kind=\"{kind}\" outcome=\"{outcome}\""), 1).await;
    }
    until("only the newer one is left", async || queue.size().await == 1).await;
    assert!(reaper.lines().iter().any(|line| line["body"] == "{oops" && line["level"] == "ERROR"));
    world.cli(&format!("dlq list --queue {}", queue.name)).await.expect(2, &["there is no dead-letter queue"]);
}
