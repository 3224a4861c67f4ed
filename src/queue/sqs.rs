//! SQS, with sends, deletes and visibility changes batched by ten.

use super::{
    Delivery, Message, PUT_BACKS, Queue, REASON, RECEIVE_LIMIT, Receipt, SqsAddress, VISIBILITY,
    load::Load,
    sqs_client::{client, was_left_unread},
};
use crate::{
    aws::errors::{classify, classify_answer},
    model::{Class, Fault, printable},
    policy::whole_seconds,
    runtime::batch::{Batcher, Call, Caller, Shape, reply_each},
    telemetry::{Metrics, QueueCall},
};
use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_sqs::{
    Client,
    error::{BuildError, ProvideErrorMetadata, SdkError},
    types::{
        BatchResultErrorEntry, ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry,
        Message as SqsMessage, MessageAttributeValue, MessageSystemAttributeName::ApproximateReceiveCount,
        QueueAttributeName, SendMessageBatchRequestEntry,
    },
};
use std::{collections::HashMap, sync::Arc, time::Duration};

/// Under the 256 KiB that older queues allow a batch.
const BATCH_BYTES: usize = 200 * 1024;
const LONGEST_DELAY: u64 = 900;
/// Nothing waits on a settled message, so those calls can wait longer for company.
const SEND: Shape =
    Shape { size: 10, linger: Duration::from_millis(5), spacing: Duration::from_millis(50), in_flight: 16 };
const SETTLE: Shape = Shape { linger: Duration::from_millis(100), ..SEND };
/// Lets a trickle of messages gather, since a long poll returns with the first.
const GATHER: Duration = Duration::from_millis(20);

pub struct Sqs {
    endpoint: Endpoint,
    sends: Batcher<Sends>,
    settlers: Arc<Settlers>,
    trickling: std::sync::atomic::AtomicBool,
    attributes: HashMap<QueueAttributeName, String>,
    /// From the URL. The redrive target is reached the same way.
    host: Option<String>,
    load: Load,
}

#[derive(Clone)]
struct Endpoint {
    client: Client,
    url: String,
    fifo: bool,
    metrics: Arc<Metrics>,
}

fn counted<T, E>(
    metrics: &Metrics,
    operation: QueueCall,
    action: &str,
    result: Result<T, SdkError<E>>,
) -> Result<T, Fault>
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let result = result.map_err(|error| classify(action, &error));
    metrics.count_queue_call(operation, &result);
    result
}

impl Sqs {
    pub async fn open(aws: &SdkConfig, address: &SqsAddress, metrics: &Arc<Metrics>) -> Result<Self, Fault> {
        let load = Load::default();
        let client = client(aws, address, load.clone());
        let url = match &address.url {
            Some(url) => url.clone(),
            None => {
                let request = client
                    .get_queue_url()
                    .queue_name(&address.name)
                    .set_queue_owner_aws_account_id(address.account.clone());
                counted(metrics, QueueCall::Connect, "sqs:GetQueueUrl", request.send().await)?
                    .queue_url
                    .unwrap_or_default()
            }
        };
        let endpoint = Endpoint { client, url, fifo: address.is_fifo(), metrics: metrics.clone() };
        Ok(Self {
            attributes: endpoint.attributes(QueueCall::Connect).await?,
            sends: Batcher::new(Sends(endpoint.clone()), SEND),
            settlers: Arc::new(Settlers {
                deletes: Batcher::new(Deletes(endpoint.clone()), SETTLE),
                hides: Batcher::new(Hides(endpoint.clone()), SETTLE),
            }),
            trickling: false.into(),
            host: address.endpoint.clone(),
            load,
            endpoint,
        })
    }

    /// As it was when the queue was opened.
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.get(&name.into()).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The redrive target and `maxReceiveCount`.
    pub fn redrive(&self) -> Option<(SqsAddress, u64)> {
        let policy: serde_json::Value = serde_json::from_str(self.attribute("RedrivePolicy")?).ok()?;
        let count = &policy["maxReceiveCount"];
        let count = count.as_u64().or_else(|| count.as_str()?.parse().ok()).unwrap_or(10);
        let target: SqsAddress = policy["deadLetterTargetArn"].as_str()?.parse().ok()?;
        Some((SqsAddress { endpoint: self.host.clone(), ..target }, count))
    }

    fn deliver(&self, received: SqsMessage) -> Option<Delivery> {
        let attribute = |name| received.message_attributes.as_ref()?.get(name)?.string_value();
        let message = Message {
            reason: attribute(REASON).map(printable),
            put_backs: attribute(PUT_BACKS).and_then(|count| count.parse().ok()).unwrap_or(0),
            body: received.body.unwrap_or_default().into_bytes(),
        };
        let receives = received.attributes.as_ref().and_then(|attributes| attributes.get(&ApproximateReceiveCount));
        Some(Delivery {
            is_redelivery: receives.is_some_and(|count| count != "1"),
            weight: Some(self.load.add(message.body.len())),
            message,
            receipt: Box::new(Handle { settlers: self.settlers.clone(), receipt_handle: received.receipt_handle? }),
        })
    }
}

impl Endpoint {
    async fn attributes(&self, operation: QueueCall) -> Result<HashMap<QueueAttributeName, String>, Fault> {
        let request = self.client.get_queue_attributes().queue_url(&self.url).attribute_names(QueueAttributeName::All);
        Ok(counted(&self.metrics, operation, "sqs:GetQueueAttributes", request.send().await)?
            .attributes
            .unwrap_or_default())
    }
}

#[async_trait]
impl Queue for Sqs {
    async fn send(&self, message: Message, delay: Duration) -> Result<(), Fault> {
        let Some(reason) = message.reason.as_ref() else { return self.sends.submit((message, delay)).await };
        // A body at the size limit leaves no room for the reason, and the body matters more.
        match self.sends.submit((message.clone(), delay)).await {
            Err(fault) if fault.class == Class::Permanent => {
                tracing::warn!(reason, %fault, "sending a dead letter without its reason");
                self.sends.submit((message.body.into(), delay)).await
            }
            result => result,
        }
    }

    async fn receive(&self, wait: Duration) -> Result<Vec<Delivery>, Fault> {
        use std::sync::atomic::Ordering::Relaxed;
        if !self.load.has_room(wait).await {
            return Ok(vec![]);
        }
        if self.trickling.load(Relaxed) {
            tokio::time::sleep(GATHER).await;
        }
        // Every `wait` in use is shorter than the 15 s that the SDK is given for a call.
        let request = (self.endpoint.client.receive_message().queue_url(&self.endpoint.url))
            .max_number_of_messages(RECEIVE_LIMIT as i32)
            .wait_time_seconds(wait.as_secs() as i32)
            .visibility_timeout(VISIBILITY.as_secs() as i32)
            .message_system_attribute_names(ApproximateReceiveCount)
            .message_attribute_names(REASON)
            .message_attribute_names(PUT_BACKS);
        let answer = request.send().await;
        if answer.as_ref().is_err_and(was_left_unread) {
            return Ok(vec![]);
        }
        let messages = counted(&self.endpoint.metrics, QueueCall::Receive, "sqs:ReceiveMessage", answer)?
            .messages
            .unwrap_or_default();
        self.trickling.store(messages.len() < RECEIVE_LIMIT, Relaxed);
        Ok(messages.into_iter().filter_map(|message| self.deliver(message)).collect())
    }

    async fn depth(&self) -> Result<u64, Fault> {
        let attributes = self.endpoint.attributes(QueueCall::Depth).await?;
        Ok(attributes
            .get(&QueueAttributeName::ApproximateNumberOfMessages)
            .and_then(|count| count.parse().ok())
            .unwrap_or(0))
    }
}

struct Settlers {
    deletes: Batcher<Deletes>,
    hides: Batcher<Hides>,
}

struct Handle {
    settlers: Arc<Settlers>,
    receipt_handle: String,
}

#[async_trait]
impl Receipt for Handle {
    async fn ack(&self) -> Result<(), Fault> {
        self.settlers.deletes.submit(self.receipt_handle.clone()).await
    }

    async fn release(&self) -> Result<(), Fault> {
        self.settlers.hides.submit((self.receipt_handle.clone(), Duration::ZERO)).await
    }

    async fn extend(&self) -> Result<(), Fault> {
        self.settlers.hides.submit((self.receipt_handle.clone(), VISIBILITY)).await
    }
}

/// Numbers the entries of a batch by their position.
fn entries<T, E>(items: Vec<T>, build: impl Fn(String, T) -> Result<E, BuildError>) -> Option<Vec<E>> {
    Some(items.into_iter().enumerate().filter_map(|(index, item)| build(index.to_string(), item).ok()).collect())
}

/// A batch that answers 200 may still have failed for some entries. Only a listed success counts as one.
fn per_entry<'a>(
    action: &str,
    count: usize,
    answer: Result<(Vec<&'a str>, &'a [BatchResultErrorEntry]), &Fault>,
) -> Vec<Result<(), Fault>> {
    let result = |id: String| {
        let (succeeded, failed) = answer.as_ref().map_err(|fault| (*fault).clone())?;
        match failed.iter().find(|entry| entry.id == id) {
            Some(entry) => Err(classify_answer(
                action,
                if entry.sender_fault { 400 } else { 500 },
                Some(&entry.code),
                entry.message(),
            )),
            None if succeeded.contains(&id.as_str()) => Ok(()),
            None => Err(Fault::unavailable(format!("{action} did not answer for an entry"))),
        }
    };
    (0..count).map(|index| result(index.to_string())).collect()
}

macro_rules! batch_call {
    ($metrics:expr, $operation:expr, $action:literal, $callers:expr, $request:expr) => {{
        let count = $callers.len();
        let answer = counted($metrics, $operation, $action, $request.send().await);
        let answer = answer.as_ref().map(|out| (out.successful.iter().map(|entry| entry.id()).collect(), out.failed()));
        reply_each($callers, per_entry($action, count, answer))
    }};
}

struct Sends(Endpoint);

#[async_trait]
impl Call for Sends {
    type Item = (Message, Duration);
    type Reply = ();

    fn admit(&self, waiting: &[Self::Item]) -> usize {
        let mut bytes = 0;
        let fits = |(message, _): &&Self::Item| {
            bytes += message.body.len();
            bytes <= BATCH_BYTES
        };
        waiting.iter().take_while(fits).count()
    }

    async fn call(&self, items: Vec<Self::Item>, callers: Vec<Caller<()>>) {
        let Endpoint { client, url, fifo, metrics } = &self.0;
        let entry = |id, (message, delay): Self::Item| {
            let mut entry =
                SendMessageBatchRequestEntry::builder().id(id).message_body(String::from_utf8_lossy(&message.body));
            let put_backs = (message.put_backs > 0).then(|| message.put_backs.to_string());
            for (name, value) in [(REASON, message.reason), (PUT_BACKS, put_backs)] {
                if value.is_some() {
                    entry = entry.message_attributes(
                        name,
                        MessageAttributeValue::builder().data_type("String").set_string_value(value).build()?,
                    );
                }
            }
            if *fifo {
                // A group of its own, so that it is neither held up by another message nor taken for a duplicate.
                let unique = format!("{:032x}", fastrand::u128(..));
                entry.message_group_id(&unique).message_deduplication_id(unique).build()
            } else {
                entry.delay_seconds(whole_seconds(delay).min(LONGEST_DELAY) as i32).build()
            }
        };
        batch_call!(
            metrics,
            QueueCall::Send,
            "sqs:SendMessage",
            callers,
            client.send_message_batch().queue_url(url).set_entries(entries(items, entry))
        )
    }
}

struct Deletes(Endpoint);

#[async_trait]
impl Call for Deletes {
    type Item = String;
    type Reply = ();

    async fn call(&self, items: Vec<String>, callers: Vec<Caller<()>>) {
        let entry = |id, handle| DeleteMessageBatchRequestEntry::builder().id(id).receipt_handle(handle).build();
        let request = self.0.client.delete_message_batch().queue_url(&self.0.url);
        batch_call!(
            &self.0.metrics,
            QueueCall::Ack,
            "sqs:DeleteMessage",
            callers,
            request.set_entries(entries(items, entry))
        )
    }
}

struct Hides(Endpoint);

#[async_trait]
impl Call for Hides {
    type Item = (String, Duration);
    type Reply = ();

    async fn call(&self, items: Vec<Self::Item>, callers: Vec<Caller<()>>) {
        let entry = |id, (handle, hidden): Self::Item| {
            let entry = ChangeMessageVisibilityBatchRequestEntry::builder().id(id).receipt_handle(handle);
            entry.visibility_timeout(hidden.as_secs() as i32).build()
        };
        let request = self.0.client.change_message_visibility_batch().queue_url(&self.0.url);
        batch_call!(
            &self.0.metrics,
            QueueCall::Visibility,
            "sqs:ChangeMessageVisibility",
            callers,
            request.set_entries(entries(items, entry))
        )
    }
}
