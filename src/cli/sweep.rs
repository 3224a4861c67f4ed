//! `sweep`: list orphans, and end them on request.

use super::{
    output::{Output, cell, count, say, span},
    preview::{Request, agree},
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
    let request = Request {
        command: "sweep",
        cause: Cause::Operator,
        deadline: args.deadline,
        overrides_admission: false,
        yes: args.attended.yes,
    };
    let going = || survey.shutting_down.iter().cloned().map(Job::Orphan);
    if rows.is_empty() {
        // An earlier run may have been interrupted while it waited for these.
        if args.terminate && !survey.shutting_down.is_empty() {
            say(format_args!("Waiting for {} to shut down.", count(survey.shutting_down.len(), "instance")));
            return finish(&session, request.order(&session, None), going().collect(), args.attended.timeout).await;
        }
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
    let mut jobs: Vec<_> = rows.into_iter().map(|row| Job::Orphan(row.instance_id)).collect();
    let intent = format!("This drains and terminates {}.", count(jobs.len(), "orphan"));
    let order = agree(&session, &jobs, &intent, &request).await?;
    jobs.extend(going());
    finish(&session, order, jobs, args.attended.timeout).await
}

async fn finish(session: &Session, order: Order, jobs: Vec<Job>, timeout: Duration) -> anyhow::Result<()> {
    let mut runner = Runner::new(&session.cluster, order, timeout);
    runner.run(&jobs).await?;
    runner.conclude()
}
