//! An SQS endpoint that is fast enough for load, and that can fail single entries of a batch.

use super::{ACCOUNT, serve};
use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

#[derive(Clone)]
pub struct FastSqs {
    pub url: String,
    state: Arc<Mutex<Queues>>,
    changed: Arc<Notify>,
}

#[derive(Default)]
pub struct Queues {
    queues: HashMap<String, Queue>,
    serial: u64,
    /// By action.
    pub requests: BTreeMap<String, usize>,
    /// Entries of batches to fail, each within a 200 answer.
    pub failing_entries: usize,
    pub latency: Duration,
    /// How often a message has been received again.
    pub redeliveries: usize,
}

#[derive(Default)]
struct Queue {
    /// By when each becomes visible. The serial number is the receipt handle, and changes with each receive.
    messages: BTreeMap<(Instant, u64), Value>,
    handles: HashMap<u64, Instant>,
    attributes: Value,
}

impl Queue {
    fn put(&mut self, serial: u64, message: Value, hidden_seconds: &Value) {
        let visible = Instant::now() + Duration::from_secs(hidden_seconds.as_u64().unwrap_or(0));
        self.messages.insert((visible, serial), message);
        self.handles.insert(serial, visible);
    }

    fn remove(&mut self, entry: &Value) -> Option<(u64, Value)> {
        let serial = entry["ReceiptHandle"].as_str()?.parse().ok()?;
        Some((serial, self.messages.remove(&(self.handles.remove(&serial)?, serial))?))
    }
}

impl FastSqs {
    pub async fn start() -> Self {
        let mut sqs = Self { url: String::new(), state: Arc::default(), changed: Arc::default() };
        sqs.url = serve(
            Router::new()
                .route("/", post(Self::answer))
                .layer(axum::extract::DefaultBodyLimit::disable())
                .with_state(sqs.clone()),
        )
        .await;
        sqs
    }

    pub fn state(&self) -> MutexGuard<'_, Queues> {
        self.state.lock()
    }

    /// Adds a message with no request, as EventBridge does.
    pub fn inject(&self, queue: &str, body: String) {
        let state = &mut *self.state();
        state.serial += 1;
        state.queues.get_mut(queue).unwrap().put(state.serial, json!({"Body": body}), &Value::Null);
        self.changed.notify_waiters();
    }

    pub fn delete_queue(&self, queue: &str) {
        self.state().queues.remove(queue);
    }

    pub fn size(&self, queue: &str) -> usize {
        self.state().queues[queue].messages.len()
    }

    async fn answer(State(sqs): State<Self>, headers: HeaderMap, body: String) -> (StatusCode, String) {
        let action = headers["x-amz-target"].to_str().unwrap().trim_start_matches("AmazonSQS.");
        let request: Value = serde_json::from_str(&body).unwrap();
        let name = request["QueueName"].as_str().or(request["QueueUrl"].as_str()).unwrap().rsplit('/').next().unwrap();
        *sqs.state().requests.entry(action.into()).or_default() += 1;
        if action == "CreateQueue" {
            sqs.state()
                .queues
                .insert(name.into(), Queue { attributes: request["Attributes"].clone(), ..Queue::default() });
        }
        if !sqs.state().queues.contains_key(name) {
            return (
                StatusCode::BAD_REQUEST,
                json!({"__type": "com.amazonaws.sqs#QueueDoesNotExist", "message": "no such queue"}).to_string(),
            );
        }
        let answer = match action {
            "CreateQueue" | "GetQueueUrl" => json!({"QueueUrl": format!("http://127.0.0.1/{ACCOUNT}/{name}")}),
            "GetQueueAttributes" => {
                let queue = &sqs.state().queues[name];
                let (ready, mut attributes) =
                    (queue.messages.range(..(Instant::now(), u64::MAX)).count(), queue.attributes.clone());
                attributes["ApproximateNumberOfMessages"] = ready.to_string().into();
                attributes["ApproximateNumberOfMessagesNotVisible"] = (queue.messages.len() - ready).to_string().into();
                json!({"Attributes": attributes})
            }
            "ReceiveMessage" => json!({"Messages": sqs.receive(name, &request).await}),
            "DeleteMessage" => sqs.batch(name, "DeleteMessageBatch", std::slice::from_ref(&request)),
            _ => sqs.batch(name, action, request["Entries"].as_array().unwrap()),
        };
        let latency = sqs.state().latency;
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        (StatusCode::OK, answer.to_string())
    }

    fn batch(&self, name: &str, action: &str, entries: &[Value]) -> Value {
        assert!((1..=10).contains(&entries.len()), "a batch has 1 to 10 entries");
        let Queues { queues, serial, failing_entries, .. } = &mut *self.state();
        let (queue, mut succeeded, mut failed) = (queues.get_mut(name).unwrap(), vec![], vec![]);
        for entry in entries {
            if let Some(left) = failing_entries.checked_sub(1) {
                *failing_entries = left;
                failed.push(json!({"Id": entry["Id"], "SenderFault": false, "Code": "InternalError"}));
                continue;
            }
            match (action, queue.remove(entry)) {
                ("SendMessageBatch", _) => {
                    *serial += 1;
                    let message =
                        json!({"Body": entry["MessageBody"], "MessageAttributes": entry["MessageAttributes"]});
                    queue.put(*serial, message, &entry["DelaySeconds"]);
                }
                ("ChangeMessageVisibilityBatch", Some((serial, message))) => {
                    queue.put(serial, message, &entry["VisibilityTimeout"])
                }
                _ => {}
            }
            succeeded.push(json!({"Id": entry["Id"], "MessageId": "", "MD5OfMessageBody": ""}));
        }
        if action != "DeleteMessageBatch" {
            self.changed.notify_waiters();
        }
        json!({"Successful": succeeded, "Failed": failed})
    }

    async fn receive(&self, name: &str, request: &Value) -> Vec<Value> {
        let end = Instant::now() + Duration::from_secs(request["WaitTimeSeconds"].as_u64().unwrap_or(0));
        let hidden = request.get("VisibilityTimeout").cloned().unwrap_or(30.into());
        loop {
            let changed = self.changed.notified();
            let (mut taken, wake) = (vec![], {
                let queue = &self.state().queues[name];
                queue.messages.keys().next().map_or(end, |(visible, _)| end.min(*visible))
            });
            while taken.len() < request["MaxNumberOfMessages"].as_u64().unwrap_or(1) as usize {
                let Queues { queues, serial, redeliveries, .. } = &mut *self.state();
                let queue = queues.get_mut(name).unwrap();
                let Some(entry) = queue.messages.first_entry().filter(|entry| entry.key().0 <= Instant::now()) else {
                    break;
                };
                let ((_, old), mut message) = entry.remove_entry();
                queue.handles.remove(&old);
                *serial += 1;
                *redeliveries += usize::from(message["ReceiptHandle"].is_string());
                message["ReceiptHandle"] = serial.to_string().into();
                queue.put(*serial, message.clone(), &hidden);
                taken.push(message);
            }
            if !taken.is_empty() || Instant::now() >= end {
                return taken;
            }
            let _ = timeout_at(wake, changed).await;
        }
    }
}
