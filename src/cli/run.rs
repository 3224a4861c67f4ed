//! `run`: one replica of the fleet.

use super::{clusters::Clusters, signals::interruption};
use crate::fleet;

pub const EXAMPLES: &str = "Examples:
  # Beside Karpenter, on the queue that EventBridge fills
  nodeclaim-reaper run --cluster-name prod --queue nodeclaim-reaper-prod

  # See what it would do, changing nothing
  nodeclaim-reaper run --cluster-name prod --mode observe

  # Every cluster under [clusters] in the file
  nodeclaim-reaper run --config clusters.toml";

pub async fn run(Clusters { connector, entries }: Clusters) -> anyhow::Result<()> {
    let interrupted = interruption()?;
    let health = connector.telemetry.health.clone();
    std::panic::set_hook(Box::new(move |panic| health.task_died(panic.to_string())));
    fleet::run(connector, entries, interrupted).await
}
