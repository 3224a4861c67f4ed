//! `sweep`: list orphans, and end them on request.

use super::{
    output::{Output, cell, count, say, span},
    runner::{Attended, Job, Runner},
    session::{Purpose, Session},
};
use crate::{
    fleet::{Cluster, Connector},
    model::{Cause, Instance, InstanceId, InstanceState, TimeExt, parse_duration},
    policy::Order,
};
use anyhow::{Context, bail};
use jiff::Timestamp;
use serde::Serialize;
use std::time::Duration;

pub const EXAMPLES: &str = "Examples:
  nodeclaim-reaper sweep --cluster-name prod

  # Drain and terminate them, and wait until EC2 says terminated
  nodeclaim-reaper sweep --cluster-name prod --terminate";

#[derive(clap::Args)]
pub struct Args {
    /// Drain and terminate the orphans, and wait for them
    #[arg(long)]
    terminate: bool,
    /// The time from now after which budgets and do-not-disrupt no longer hold an orphan's Node
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "terminate")]
    deadline: Option<Duration>,
    #[command(flatten)]
    attended: Attended,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub instance_id: InstanceId,
    pub instance_type: String,
    pub state: InstanceState,
    pub launched: Option<Timestamp>,
    pub age_seconds: Option<u64>,
    pub node_pool: Option<String>,
    pub node: Option<String>,
}

impl Row {
    pub fn of(instance: &Instance, cluster: &Cluster) -> Self {
        Self {
            instance_id: instance.id.clone(),
            instance_type: instance.kind.clone(),
            state: instance.state,
            launched: instance.launched,
            age_seconds: instance.launched.map(|launched| cluster.clock.now().after(launched).as_secs()),
            node_pool: instance.nodepool.clone(),
            node: cluster.cache.nodes.keyed(instance.id.as_str()).pop().map(|node| node.meta.name.clone()),
        }
    }

    pub const HEADER: [&str; 6] = ["INSTANCE", "TYPE", "STATE", "AGE", "NODEPOOL", "NODE"];

    pub fn cells(&self) -> [String; 6] {
        let age = self.age_seconds.map(|age| span(Duration::from_secs(age)));
        let (id, state) = (self.instance_id.to_string(), self.state.to_string());
        [id, cell(Some(&self.instance_type)), state, cell(age), cell(self.node_pool.as_ref()), cell(self.node.as_ref())]
    }
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    let session = Session::open(connector, if args.terminate { Purpose::End } else { Purpose::Read }).await?;
    let cluster = &session.cluster;
    let survey = cluster.survey().await.context("cannot compare EC2 with the cluster")?;
    let identity = cluster.identity().await.context("cannot confirm whose instances these are")?;
    if identity.mismatch().is_some() {
        bail!("orphans cannot be told: {}", identity.doubt(&cluster.policy));
    }
    let rows: Vec<_> = survey.orphans.iter().map(|orphan| Row::of(orphan, cluster)).collect();
    args.output.list(
        &rows,
        &format!("No orphans among {}.", count(survey.alive, "instance")),
        Row::HEADER,
        Row::cells,
    )?;
    if rows.is_empty() {
        return Ok(());
    }

    let doubt =
        (!identity.is_confirmed()).then(|| format!("these may not be orphans: {}", identity.doubt(&cluster.policy)));
    match doubt.or_else(|| survey.implausible()) {
        Some(refusal) if args.terminate => bail!(refusal),
        Some(refusal) => say(format_args!("warning: {refusal}")),
        None => {}
    }
    if !args.terminate {
        return Ok(());
    }
    session.confirm(&format!("This drains and terminates {}.", count(rows.len(), "orphan")), args.attended.yes).await?;
    let deadline = args.deadline.map(|deadline| cluster.clock.now().plus(deadline));
    let mut runner = Runner::new(
        cluster,
        Order { cause: Cause::Operator, deadline, overrides_admission: false },
        args.attended.timeout,
    );
    runner.run(&rows.into_iter().map(|row| Job::Orphan(row.instance_id)).collect::<Vec<_>>()).await?;
    runner.conclude()
}
