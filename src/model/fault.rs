//! A failed call, reduced to what a decision needs.

use super::{InstanceId, Protection, Reason, secs};
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub class: Class,
    pub code: Code,
    /// Printable, and free of request ids, so that it reads the same each time.
    pub message: String,
    pub retry_after: Option<Duration>,
    /// The instances that it is known to be about.
    pub about: Vec<InstanceId>,
    /// Of the API server's answer, if one came.
    pub http_status: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// May pass by itself.
    Retryable,
    /// Lasts until someone removes a cause that we can name.
    Blocked(Reason),
    /// Lasts until someone switches the protection off.
    Protected(Protection),
    /// The call was not sent, because the evidence for it had aged.
    Stale,
    /// The same request will always fail.
    Permanent,
}

/// What the service said. The names are also the `result` label of a failed call.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    Throttled,
    Unavailable,
    Conflict,
    NotFound,
    Denied,
    Refused,
}

pub const DENIED: (Class, Code) = (Class::Blocked(Reason::Unauthorized), Code::Denied);
pub const OUTAGE: (Class, Code) = (Class::Retryable, Code::Unavailable);
pub const THROTTLED: (Class, Code) = (Class::Retryable, Code::Throttled);
pub const PERMANENT: (Class, Code) = (Class::Permanent, Code::Refused);

/// The longest that SQS can delay a message.
const LONGEST_RETRY_AFTER: Duration = secs(900);

/// Takes "not found" for an answer, and leaves every other fault one.
pub fn if_found<T>(result: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match result {
        Err(fault) if fault.code == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Fault {
    pub fn new(class: Class, code: Code, message: impl Into<String>) -> Self {
        Self { class, code, message: message.into(), retry_after: None, about: vec![], http_status: None }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Class::Retryable, Code::Unavailable, message)
    }

    pub fn permanent(message: impl Into<String>) -> Self {
        Self::new(Class::Permanent, Code::Refused, message)
    }

    pub fn stale() -> Self {
        Self::new(Class::Stale, Code::Conflict, "the reads that must come within 5 s before the call took longer")
    }

    pub fn protected(protection: Protection) -> Self {
        Self::new(Class::Protected(protection), Code::Refused, format!("the instance has {protection} protection"))
    }

    /// With the delay that a `Retry-After` header asks for.
    pub fn retrying_after(self, header: Option<&str>) -> Self {
        let seconds = header.and_then(|header| header.trim().parse().ok());
        Self { retry_after: seconds.map(|seconds| secs(seconds).min(LONGEST_RETRY_AFTER)), ..self }
    }

    /// Whether the service as a whole failed us, as opposed to answering about one object.
    pub fn is_outage(&self) -> bool {
        matches!(self.code, Code::Throttled | Code::Unavailable)
    }
}
