//! One suite for every queue, and for the fast SQS endpoint that the benchmark uses.

use crate::support::{
    PATIENCE,
    aws::{Moto, SqsQueue, config},
    fast_sqs::FastSqs,
    rabbitmq::{Rabbit, queue_name},
    secs, until,
};
use futures::future::{join_all, try_join_all};
use nodeclaim_reaper::queue::{Amqp, AmqpAddress, Delivery, Memory, Message, Queue, Sqs, Topology};
use std::time::{Duration, Instant};

fn message(text: &str) -> Message {
    text.as_bytes().to_vec().into()
}

async fn receive(queue: &dyn Queue, count: usize) -> Vec<Delivery> {
    let mut deliveries = vec![];
    until("the messages arrive", async || {
        deliveries.extend(queue.receive(secs(1)).await.unwrap());
        deliveries.len() >= count
    })
    .await;
    assert_eq!(deliveries.len(), count);
    deliveries
}

async fn conforms(queue: &dyn Queue) {
    // Many at once arrive whole, once each.
    let mut sent: Vec<_> = (0..35).map(|index| message(&format!("{{\"n\": \"{index} é <&> \\\\ 🦀\"}}"))).collect();
    sent.push(Message { reason: Some("why \"so\"".into()), put_backs: 3, ..message("noted") });
    sent.extend([message(&"x".repeat(150_000)), message(&"y".repeat(150_000))]);
    try_join_all(sent.iter().map(|message| queue.send(message.clone(), Duration::ZERO))).await.unwrap();
    until("the depth shows them", async || queue.depth().await.unwrap() == sent.len() as u64).await;
    let deliveries = receive(queue, sent.len()).await;
    assert!(sent.iter().all(|message| deliveries.iter().any(|delivery| delivery.message == *message)));

    // What is held stays hidden, what is released comes back, and what is acknowledged does not.
    deliveries[0].receipt.extend().await.unwrap();
    assert!(queue.receive(secs(1)).await.unwrap().is_empty());
    deliveries[0].receipt.release().await.unwrap();
    assert!(join_all(deliveries[1..].iter().map(|delivery| delivery.receipt.ack())).await.iter().all(Result::is_ok));
    let again = receive(queue, 1).await;
    assert_eq!(again[0].message, deliveries[0].message);
    again[0].receipt.ack().await.unwrap();

    // A delay is never cut short, and a long one does not hold up a short one behind it.
    let start = Instant::now();
    for (text, delay) in [("much later", 600), ("later", 4), ("soon", 1)] {
        queue.send(message(text), secs(delay)).await.unwrap();
    }
    let mut seen = vec![];
    until("both short delays are over", async || {
        for delivery in queue.receive(secs(1)).await.unwrap() {
            assert!(start.elapsed() >= secs(if delivery.message == message("soon") { 1 } else { 4 }));
            delivery.receipt.ack().await.unwrap();
            seen.push(delivery.message);
        }
        seen.len() == 2
    })
    .await;
    assert!(seen.contains(&message("soon")) && seen.contains(&message("later")));
    assert!(queue.receive(secs(1)).await.unwrap().is_empty());
}

async fn sqs_at(url: &str) -> Sqs {
    let queue = SqsQueue::create(url, "", &[]).await;
    Sqs::open(&config(url).await, &queue.name.parse().unwrap(), &Default::default()).await.unwrap()
}

async fn amqp(name: &str) -> Amqp {
    let address: AmqpAddress = Rabbit::shared().await.url(name).parse().unwrap();
    Amqp::open(&address.broker, name, Topology::Work, &Default::default()).await.unwrap()
}

#[tokio::test]
async fn memory_conforms() {
    conforms(&Memory::default()).await;
}

#[tokio::test]
async fn sqs_conforms() {
    conforms(&sqs_at(&Moto::shared().await.url).await).await;
}

#[tokio::test]
async fn the_fast_sqs_endpoint_conforms() {
    conforms(&sqs_at(&FastSqs::start().await.url).await).await;
}

#[tokio::test]
async fn sqs_tells_a_redelivery_from_a_first_delivery() {
    let queue = sqs_at(&Moto::shared().await.url).await;
    queue.send(message("twice"), Duration::ZERO).await.unwrap();
    for is_redelivery in [false, true] {
        let delivery = receive(&queue, 1).await.remove(0);
        assert_eq!(delivery.is_redelivery, is_redelivery);
        delivery.receipt.release().await.unwrap();
    }
}

#[tokio::test]
async fn rabbitmq_conforms() {
    conforms(&amqp(&queue_name()).await).await;
}

#[tokio::test]
async fn sqs_batches_and_reports_each_entrys_own_failure() {
    let endpoint = FastSqs::start().await;
    let queue = sqs_at(&endpoint.url).await;
    endpoint.state().failing_entries = 2;
    let results = join_all((0..10).map(|_| queue.send(message("x"), Duration::ZERO))).await;
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [[false; 2].as_slice(), &[true; 8]].concat());
    assert_eq!(endpoint.state().requests["SendMessageBatch"], 1);
}

#[tokio::test]
async fn rabbitmq_does_not_call_an_unroutable_message_sent() {
    let (name, rabbit) = (queue_name(), Rabbit::shared().await);
    let queue = amqp(&name).await;
    rabbit.channel().await.queue_delete(format!("{name}.delay.1s").into(), Default::default()).await.unwrap();
    assert!(queue.send(message("x"), secs(1)).await.unwrap_err().message.contains("no queue"));
    queue.send(message("x"), secs(1)).await.unwrap();
    assert_eq!(receive(&queue, 1).await[0].message, message("x"));
}

#[tokio::test]
async fn a_failed_publish_does_not_cost_rabbitmq_messages_that_are_held() {
    let (name, rabbit) = (queue_name(), Rabbit::shared().await);
    let queue = amqp(&name).await;
    queue.send(message("held"), Duration::ZERO).await.unwrap();
    let held = receive(&queue, 1).await;
    rabbit.channel().await.queue_delete(format!("{name}.delay.1s").into(), Default::default()).await.unwrap();
    queue.send(message("x"), secs(1)).await.unwrap_err();
    assert!(queue.receive(secs(1)).await.unwrap().is_empty(), "the held message was delivered again");
    held[0].receipt.ack().await.unwrap();
}

#[tokio::test]
async fn rabbitmq_goes_on_delivering_while_hundreds_are_held_and_repeats_none() {
    let queue = amqp(&queue_name()).await;
    try_join_all((0..300).map(|index| queue.send(message(&index.to_string()), Duration::ZERO))).await.unwrap();
    let held = receive(&queue, 300).await;
    assert!(queue.receive(secs(1)).await.unwrap().is_empty());
    try_join_all(held.iter().map(|delivery| delivery.receipt.ack())).await.unwrap();
    // An acknowledgement has no answer, so the broker is given a moment.
    assert!(queue.receive(secs(1)).await.unwrap().is_empty());
    queue.give_back_prefetched().await;
    assert!(queue.receive(secs(1)).await.unwrap().is_empty(), "an acknowledgement was lost");
}

#[tokio::test]
async fn idle_rabbitmq_polls_wait_together_and_not_in_turn() {
    let queue = amqp(&queue_name()).await;
    let polls = try_join_all((0..1000).map(|_| queue.receive(secs(1))));
    assert!(tokio::time::timeout(PATIENCE, polls).await.unwrap().unwrap().iter().all(Vec::is_empty));
}

#[tokio::test]
async fn rabbitmq_dead_letters_a_message_that_is_delivered_too_often() {
    let (name, rabbit) = (queue_name(), Rabbit::shared().await);
    let queue = amqp(&name).await;
    queue.send(message("poison"), Duration::ZERO).await.unwrap();
    for nth in 0..21 {
        let delivery = receive(&queue, 1).await.remove(0);
        assert_eq!(delivery.is_redelivery, nth > 0);
        delivery.receipt.release().await.unwrap();
    }
    until("it is a dead letter", async || rabbit.take(&format!("{name}.dead")).await == [b"poison"]).await;
}
