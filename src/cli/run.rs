//! `run`: one replica of the fleet.

use super::signals::interruption;
use crate::fleet::{self, Connector};

pub const EXAMPLES: &str = "Examples:
  # Beside Karpenter, on the queue that EventBridge fills
  nodeclaim-reaper run --cluster-name prod --queue nodeclaim-reaper-prod

  # See what it would do, changing nothing
  nodeclaim-reaper run --cluster-name prod --mode observe";

pub async fn run(connector: &Connector) -> anyhow::Result<()> {
    let interrupted = interruption()?;
    let health = connector.telemetry.health.clone();
    std::panic::set_hook(Box::new(move |panic| health.task_died(panic.to_string())));
    fleet::run(connector, interrupted).await
}
