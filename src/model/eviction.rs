//! What decides whether a pod may be evicted, and what the API server answers.

use super::{Fault, Uid};
use std::time::Duration;

/// A PodDisruptionBudget, with the pods of one Node that it covers.
#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub name: String,
    pub covers: Vec<Uid>,
    pub allows_healthy: bool,
    pub allows_unhealthy: bool,
}

/// The API server's answer to an eviction or a pod deletion.
#[derive(Clone, Debug, PartialEq)]
pub enum Eviction {
    Accepted,
    Budget {
        name: String,
        retry_after: Option<Duration>,
    },
    Refused(String),
    /// Admission refused to delete it.
    Undeletable(String),
    /// Not asked in this pass, because the pods before it took too long.
    Postponed,
    Failed(Fault),
}
