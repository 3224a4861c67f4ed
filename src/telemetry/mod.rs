//! Metrics, health and logs.

mod drift;
mod health;
mod labels;
pub mod logs;
mod metrics;

pub use health::{Dependency, Health};
pub use labels::{ApiCall, Dropped, Ec2Call, QueueCall};
pub use metrics::Metrics;

use std::sync::Arc;

/// Made once and handed to whatever reports something.
#[derive(Clone, Default)]
pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
}
