//! What came of asking a pod to leave.

use super::Fault;
use std::time::Duration;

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
    /// A dry run was accepted, so the pod is still there.
    WouldPass,
    /// In `observe`: nothing was sent.
    Pretended,
}
