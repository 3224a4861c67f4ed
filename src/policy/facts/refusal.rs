//! Why something that cannot be undone is not done. A check that could not be made refuses, like one that failed.

use crate::model::{Code, Fault};

#[derive(Debug, thiserror::Error)]
#[error("{cause}. {way_on}")]
pub struct Refusal {
    pub cause: String,
    pub way_on: String,
}

impl Refusal {
    pub fn new(cause: impl Into<String>, way_on: impl Into<String>) -> Self {
        Self { cause: cause.into(), way_on: way_on.into() }
    }

    /// `question` follows "cannot tell".
    pub fn unanswered(question: &str, fault: &Fault) -> Self {
        let way_on = match fault.code {
            Code::Denied => "Allow that call",
            Code::Throttled | Code::Unavailable | Code::Conflict => "Try again once that call works",
            Code::NotFound | Code::Refused => "Correct that",
        };
        Self::new(format!("cannot tell {question}: {fault}"), way_on)
    }

    pub fn or(self, other_way: &str) -> Self {
        Self { way_on: format!("{}, or {other_way}", self.way_on), ..self }
    }
}

/// Every answer that a command's guard rests on goes through this, so none can pass by failing.
pub fn answered<T>(question: &str, answer: Result<T, Fault>) -> Result<T, Refusal> {
    answer.map_err(|fault| Refusal::unanswered(question, &fault))
}
