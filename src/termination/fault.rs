//! A failed call, reduced to what a decision needs.

use super::Reason;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub class: Class,
    pub code: Code,
    /// Printable, and free of request ids, so that it reads the same each time.
    pub message: String,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// May pass by itself.
    Retryable,
    /// Lasts until someone removes a cause that we can name.
    Blocked(Reason),
    /// The same request will always fail.
    Permanent,
}

/// The `result` label of a failed call.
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

impl Fault {
    pub fn new(class: Class, code: Code, message: impl Into<String>) -> Self {
        Self { class, code, message: message.into(), retry_after: None }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Class::Retryable, Code::Unavailable, message)
    }

    pub fn permanent(message: impl Into<String>) -> Self {
        Self::new(Class::Permanent, Code::Refused, message)
    }

    /// Whether the service as a whole failed us, as opposed to answering about one object.
    pub fn is_outage(&self) -> bool {
        matches!(self.code, Code::Throttled | Code::Unavailable)
    }
}
