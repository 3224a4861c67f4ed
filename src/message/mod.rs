//! Message bodies: EventBridge's envelope, bare or inside SNS's, around AWS's events or our own tasks.

mod aws;

use crate::model::{ClusterName, Hint, Post, Task, TimeExt, listed, printable};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

/// The largest event that EventBridge delivers.
pub const MAX_BYTES: usize = 256 * 1024;
const MAX_DEPTH: usize = 32;
const SOURCE: &str = "nodeclaim-reaper";
/// What we write. Format 2 is format 1 with further reasons, and posts.
const NEWEST_FORMAT: u64 = 2;
const LONGEST_NAME: usize = 253;

#[derive(Debug, PartialEq)]
pub enum Body {
    Task(Box<Task>),
    /// An event from AWS, with one hint for each instance that it names.
    News(Vec<Hint>),
    /// For the webhook.
    Post(Box<Post>),
    Lifecycle,
    /// Well-formed, and of a kind that we do not act on.
    Other,
    Newer(u64),
    Malformed(String),
}

/// Whom a message is for.
#[derive(Debug, PartialEq)]
pub enum Recipient {
    /// By its key.
    Cluster(String),
    /// Whichever cluster there has the instance.
    AnyIn {
        account: String,
        region: String,
    },
    Nobody,
}

impl Body {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Task(task) => (&task.hint).into(),
            Self::News(hints) => hints.first().map_or("other", Into::into),
            Self::Post(_) => "post",
            Self::Lifecycle => "lifecycle",
            Self::Other => "other",
            Self::Newer(_) => "newer",
            Self::Malformed(_) => "malformed",
        }
    }
}

pub fn encode(task: &Task, cluster: &ClusterName) -> Vec<u8> {
    envelope(task.since, json!({"formatVersion": NEWEST_FORMAT, "cluster": cluster, "task": task}))
}

pub fn encode_post(post: &Post, cluster: &ClusterName) -> Vec<u8> {
    envelope(post.time, json!({"formatVersion": NEWEST_FORMAT, "cluster": cluster, "post": post}))
}

fn envelope(time: Timestamp, detail: Value) -> Vec<u8> {
    let envelope = json!({
        "version": "0",
        "id": format!("{:032x}", fastrand::u128(..)),
        "source": SOURCE,
        "detail-type": "Termination Task",
        "time": time.whole(),
        "resources": [],
        "detail": detail,
    });
    envelope.to_string().into_bytes()
}

pub fn open(body: &[u8]) -> (Recipient, Body) {
    let malformed = |why: String| Body::Malformed(printable(&why));
    match unwrapped(body) {
        Ok(event) => (recipient(&event), read(&event).unwrap_or_else(malformed)),
        Err(why) => (Recipient::Nobody, malformed(why)),
    }
}

fn unwrapped(body: &[u8]) -> Result<Value, String> {
    let event = read_json(body)?;
    match (event["Type"].as_str(), event["Message"].as_str()) {
        (Some("Notification"), Some(inner)) => {
            read_json(inner.as_bytes()).map_err(|why| format!("inside the SNS envelope: {why}"))
        }
        _ => Ok(event),
    }
}

fn recipient(event: &Value) -> Recipient {
    let (text, detail) = (|value: &Value| value.as_str().map(printable), &event["detail"]);
    if event["source"] == SOURCE {
        return text(&detail["cluster"]).map_or(Recipient::Nobody, Recipient::Cluster);
    }
    // AWS Health may deliver in another account and region than those that it is about.
    let account = text(&detail["affectedAccount"]).or_else(|| text(&event["account"]));
    let region = text(&detail["eventRegion"]).or_else(|| text(&event["region"]));
    account.zip(region).map_or(Recipient::Nobody, |(account, region)| Recipient::AnyIn { account, region })
}

fn read(event: &Value) -> Result<Body, String> {
    if matches!(event["Type"].as_str(), Some("SubscriptionConfirmation" | "UnsubscribeConfirmation")) {
        return Ok(Body::Other);
    }
    match (event["source"].as_str(), event["detail-type"].as_str()) {
        (Some(SOURCE), _) => read_task(&event["detail"]),
        (Some(source), Some(kind)) => aws::read(source, kind, event),
        // Auto Scaling can also notify a queue directly, with no envelope.
        _ if event["Event"] == "autoscaling:TEST_NOTIFICATION" || event["LifecycleTransition"].is_string() => {
            Ok(Body::Lifecycle)
        }
        _ => Err("not an EventBridge event: \"source\" or \"detail-type\" is missing".into()),
    }
}

fn read_json(body: &[u8]) -> Result<Value, String> {
    if body.len() > MAX_BYTES {
        return Err(format!("the body has {} bytes, over the limit of {MAX_BYTES}", body.len()));
    }
    let text = std::str::from_utf8(body).map_err(|_| "the body is not UTF-8")?;
    let value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| format!("not JSON: {error}"))?;
    if depth(&value) > MAX_DEPTH {
        Err(format!("the JSON is nested deeper than {MAX_DEPTH} levels"))
    } else {
        Ok(value)
    }
}

/// The parser's own limit of 128 bounds this recursion.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn read_task(detail: &Value) -> Result<Body, String> {
    let version = detail["formatVersion"].as_u64().ok_or("detail.formatVersion is missing or not a number")?;
    match detail["cluster"].as_str() {
        _ if version > NEWEST_FORMAT => Ok(Body::Newer(version)),
        None => Err("detail.cluster is missing".into()),
        Some(_) if version == NEWEST_FORMAT && detail["post"].is_object() => {
            Ok(match Post::deserialize(&detail["post"]) {
                Ok(post) => Body::Post(Box::new(post.bounded())),
                Err(_) => Body::Newer(version),
            })
        }
        Some(_) => match Task::deserialize(&detail["task"]) {
            Ok(mut task) => {
                task.memory.node = task.memory.node.as_deref().map(printable);
                task.memory.forced_pods = listed(task.memory.forced_pods);
                Ok(Body::Task(Box::new(Task { hint: bounded(task.hint)?, ..task })))
            }
            // A later release may add to format 2.
            Err(_) if version == NEWEST_FORMAT => Ok(Body::Newer(version)),
            Err(error) => Err(format!("detail.task: {error}")),
        },
    }
}

/// These fields are held, logged, sent on and written to annotations.
fn bounded(hint: Hint) -> Result<Hint, String> {
    Ok(match hint {
        Hint::Claim { name, .. } | Hint::Node { name, .. } if name.len() > LONGEST_NAME => {
            return Err(format!("detail.task.hint.name has {} bytes, over the limit of {LONGEST_NAME}", name.len()));
        }
        Hint::Maintenance { instance, event, start, as_of } => {
            Hint::Maintenance { instance, event: printable(&event), start, as_of }
        }
        Hint::Follow { record } => Hint::Follow { record: Box::new(record.bounded()) },
        Hint::Claim { .. }
        | Hint::Node { .. }
        | Hint::StateChange { .. }
        | Hint::Warning { .. }
        | Hint::Rebalance { .. }
        | Hint::Orphan { .. } => hint,
    })
}
