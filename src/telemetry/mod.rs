//! Metrics, health, logs, and the HTTP routes that serve the first two.

pub mod health;
pub mod http;
pub mod logs;
pub mod metrics;

pub use health::{Dependency, HEALTH};
pub use metrics::METRICS;
