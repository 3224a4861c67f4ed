//! moto, and a plain SQS client for the tests' side of a queue.

use super::{
    REGION, http_client, http_get,
    process::{Process, Scratch, free_port, tool},
};
use aws_config::{BehaviorVersion, Region, SdkConfig, retry::RetryConfig};
use aws_sdk_sqs::{
    config::Credentials,
    types::{QueueAttributeName, SendMessageBatchRequestEntry},
};
use serde_json::{Value, json};
use tokio::sync::{OnceCell, mpsc};

pub struct Moto {
    pub url: String,
    pub port: u16,
    process: Process,
    _scratch: Scratch,
}

impl Moto {
    pub async fn start() -> Self {
        let (scratch, port) = (Scratch::new(), free_port());
        let mut command = tool("moto", "moto_server");
        // Its catalogue of images takes seconds to load, and no test needs it.
        command.args(["-H", "127.0.0.1", "-p", &port.to_string()]).env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
        let (mut process, url) =
            (Process::start(&mut command, &scratch.path("moto.log")), format!("http://127.0.0.1:{port}"));
        let client = http_client(&url, None);
        process.until_ready(async || http_get(&client, "/moto-api/").await.0 == 200).await;
        Self { url, port, process, _scratch: scratch }
    }

    /// One for all tests, which keep apart by naming their queues at random.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Moto> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }
}

pub async fn config(url: &str) -> SdkConfig {
    (aws_config::defaults(BehaviorVersion::latest()).endpoint_url(url).region(Region::new(REGION)))
        .credentials_provider(Credentials::new("test", "test", None, None, "test"))
        .retry_config(RetryConfig::disabled())
        .load()
        .await
}

#[derive(Clone)]
pub struct SqsQueue {
    pub name: String,
    pub url: String,
    pub client: aws_sdk_sqs::Client,
}

impl SqsQueue {
    pub async fn create(endpoint: &str, suffix: &str, attributes: &[(&str, &str)]) -> Self {
        Self::named(endpoint, &format!("q{:016x}{suffix}", fastrand::u64(..)), attributes).await
    }

    pub async fn named(endpoint: &str, name: &str, attributes: &[(&str, &str)]) -> Self {
        let client = aws_sdk_sqs::Client::new(&config(endpoint).await);
        let attributes = attributes.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
        let url = client
            .create_queue()
            .queue_name(name)
            .set_attributes(Some(attributes))
            .send()
            .await
            .unwrap()
            .queue_url
            .unwrap();
        Self { name: name.into(), url, client }
    }

    /// A queue and its redrive target.
    pub async fn with_redrive(endpoint: &str, receives: u32) -> (Self, Self) {
        let dead = Self::create(endpoint, "-dead", &[]).await;
        let policy = json!({"deadLetterTargetArn": dead.arn(), "maxReceiveCount": receives}).to_string();
        (Self::create(endpoint, "", &[("RedrivePolicy", &policy)]).await, dead)
    }

    pub fn arn(&self) -> String {
        format!("arn:aws:sqs:{REGION}:{}:{}", super::ACCOUNT, self.name)
    }

    pub async fn send(&self, body: impl ToString) {
        self.send_all(&[body.to_string()]).await;
    }

    pub async fn send_all(&self, bodies: &[String]) {
        for batch in bodies.chunks(10) {
            let entries = batch.iter().enumerate().map(|(index, body)| {
                let unique = self.name.ends_with(".fifo").then(|| fastrand::u64(..).to_string());
                let entry = SendMessageBatchRequestEntry::builder().id(index.to_string()).message_body(body);
                entry.set_message_group_id(unique.clone()).set_message_deduplication_id(unique).build().unwrap()
            });
            let answer =
                self.client.send_message_batch().queue_url(&self.url).set_entries(Some(entries.collect())).send().await;
            assert_eq!(answer.unwrap().successful.len(), batch.len());
        }
    }

    /// Stands in for EventBridge: what goes into the channel arrives in this queue.
    pub fn feed(&self) -> mpsc::UnboundedSender<String> {
        let (queue, (sender, mut receiver)) = (self.clone(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            let mut bodies = vec![];
            while receiver.recv_many(&mut bodies, 10).await > 0 {
                queue.send_all(&std::mem::take(&mut bodies)).await;
            }
        });
        sender
    }

    /// Receives and deletes what is there.
    pub async fn take(&self) -> Vec<String> {
        let mut bodies = vec![];
        while let Some(messages @ [_, ..]) = self
            .client
            .receive_message()
            .queue_url(&self.url)
            .max_number_of_messages(10)
            .send()
            .await
            .unwrap()
            .messages
            .as_deref()
        {
            for message in messages {
                self.client
                    .delete_message()
                    .queue_url(&self.url)
                    .receipt_handle(message.receipt_handle().unwrap())
                    .send()
                    .await
                    .unwrap();
                bodies.push(message.body().unwrap().into());
            }
        }
        bodies
    }

    /// Ready, delayed and in flight.
    pub async fn size(&self) -> usize {
        let request = self.client.get_queue_attributes().queue_url(&self.url).attribute_names(QueueAttributeName::All);
        let attributes = request.send().await.unwrap().attributes.unwrap();
        let counts = attributes.iter().filter(|(name, _)| name.as_str().starts_with("ApproximateNumberOfMessages"));
        counts.map(|(_, count)| count.parse::<usize>().unwrap()).sum()
    }
}
