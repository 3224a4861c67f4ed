//! `sweep`: list orphans, and end them on request.

use super::{
    clusters::{AllClusters, Clusters, Keyed},
    cost::{self, Cost},
    output::{aligned, cell, count, say, span},
    preview::{Request, agree},
    rows::{RowFormat, RowOutput},
    runner::{Attended, Job, Runner},
    session::{Purpose, Session},
};
use crate::{
    aws::{Account, Instances},
    fleet::{Cluster, Connector},
    model::{Cause, Instance, InstanceId, InstanceState, Price, TimeExt, parse_duration},
    policy::{Order, Survey, answered},
};
use anyhow::bail;
use jiff::Timestamp;
use serde::Serialize;
use std::time::Duration;

pub const EXAMPLES: &str = "Examples:
  # The cluster of the kubeconfig's context
  nodeclaim-reaper sweep

  # With their cost, for a spreadsheet
  nodeclaim-reaper sweep --cluster-name prod -o csv > orphans.csv

  # Drain and terminate them, and wait until EC2 says terminated
  nodeclaim-reaper sweep --cluster-name prod --terminate";

#[derive(clap::Args)]
pub struct Args {
    /// Drain and terminate the orphans, and wait for them
    #[arg(long, conflicts_with = "all_clusters")]
    pub terminate: bool,
    /// The time from now after which budgets and do-not-disrupt no longer hold an orphan's Node
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "terminate")]
    deadline: Option<Duration>,
    #[command(flatten)]
    pub all: AllClusters,
    #[command(flatten)]
    attended: Attended,
    #[command(flatten)]
    output: RowOutput,
}

#[derive(Clone, Serialize)]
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

#[derive(Clone, Serialize)]
struct PricedRow {
    #[serde(flatten)]
    row: Row,
    #[serde(flatten)]
    cost: Cost,
}

/// One for each row. A price that cannot be had stops nothing.
async fn costs(rows: &[Row], connector: &Connector, region: &str) -> Vec<Cost> {
    let (account, ids) =
        (Account::new(&connector.aws), rows.iter().map(|row| row.instance_id.clone()).collect::<Vec<_>>());
    let region = account.region(region);
    let resources = match region.instances(Instances::WithIds(&ids)).await {
        Ok(resources) => resources,
        Err(fault) => return vec![Cost::new(None, Price::Unknown(fault.message)); rows.len()],
    };
    let prices = account.price_list().of(&resources, &region).await;
    let cost = |id: &InstanceId| match resources.iter().zip(&prices).find(|(resource, _)| resource.id == id.as_str()) {
        Some((resource, price)) => Cost::new(Some(resource), price.clone()),
        None => Cost::new(None, Price::Unknown("EC2 no longer shows it".into())),
    };
    ids.iter().map(cost).collect()
}

/// One cluster's orphans.
struct Found {
    session: Session,
    survey: Survey,
    rows: Vec<PricedRow>,
    /// Why none may be ended.
    refusal: Option<String>,
}

async fn find(connector: &Connector, purpose: Purpose) -> anyhow::Result<Found> {
    let session = Session::open(connector, purpose).await?;
    let cluster = &session.cluster;
    let survey = answered("which instances have no claim", cluster.survey().await)?;
    let identity = answered("whose instances these are", cluster.identity().await)?;
    if identity.mismatch().is_some() {
        bail!("orphans cannot be told: {}", identity.doubt(&cluster.policy));
    }
    let rows: Vec<_> = survey.orphans.iter().map(|orphan| Row::of(orphan, cluster)).collect();
    let costs = costs(&rows, connector, &cluster.policy.region).await;
    let rows: Vec<_> = rows.into_iter().zip(costs).map(|(row, cost)| PricedRow { row, cost }).collect();
    let doubt =
        (!identity.is_confirmed()).then(|| format!("these may not be orphans: {}", identity.doubt(&cluster.policy)));
    let refusal = doubt.or_else(|| survey.implausible()).filter(|_| !rows.is_empty());
    Ok(Found { session, survey, rows, refusal })
}

fn show(rows: &[Keyed<PricedRow>], args: &Args) -> anyhow::Result<()> {
    const COLUMNS: [&str; 7] = ["instanceId", "instanceType", "state", "launched", "ageSeconds", "nodePool", "node"];
    let (first_column, first_header) =
        if args.all.all_clusters { (&["cluster"][..], &["CLUSTER"][..]) } else { (&[][..], &[][..]) };
    let header = [first_header, &Row::HEADER, &Cost::HEADER].concat().join("\t");
    let line = |priced: &Keyed<PricedRow>| {
        let cells = priced.cluster.iter().map(ToString::to_string).chain(priced.row.cells()).chain(priced.cost.cells());
        cells.collect::<Vec<_>>().join("\t") + "\n"
    };
    let as_text = || match rows {
        [] => String::new(),
        _ => aligned(&format!("{header}\n{}", rows.iter().map(line).collect::<String>())),
    };
    args.output.show(rows, &[first_column, &COLUMNS, &Cost::COLUMNS].concat(), as_text)
}

pub async fn run(clusters: &Clusters, args: Args) -> anyhow::Result<()> {
    let purpose = if args.terminate { Purpose::End } else { Purpose::Read };
    let (found, unread) = clusters.read(async |connector| find(connector, purpose).await).await?;
    let rows =
        Keyed::flatten(found.iter().map(|found| Keyed { cluster: found.cluster.clone(), item: found.rows.clone() }));
    show(&rows, &args)?;
    let costs = || rows.iter().map(|priced| &priced.cost);
    if !rows.is_empty() {
        say(format_args!("{}: {}.", count(rows.len(), "orphan"), cost::total(costs())));
        cost::missing_prices(costs()).into_iter().for_each(say);
    } else if args.output.output == RowFormat::Table {
        let alive = found.iter().map(|found| found.survey.alive).sum();
        say(format_args!("No orphans among {}.", count(alive, "instance")));
    }
    if let ([only], true) = (&found[..], args.terminate) {
        return end(only, &args).await;
    }
    for found in &found {
        found.refusal.iter().for_each(|refusal| say(format_args!("warning: {}{refusal}", found.lead())));
    }
    unread.as_result()
}

async fn end(Found { session, survey, rows, refusal }: &Found, args: &Args) -> anyhow::Result<()> {
    if let Some(refusal) = refusal {
        bail!("{refusal}");
    }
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
        if !survey.shutting_down.is_empty() {
            say(format_args!("Waiting for {} to shut down.", count(survey.shutting_down.len(), "instance")));
            return finish(session, request.order(session, None), going().collect(), args.attended.timeout).await;
        }
        return Ok(());
    }
    let mut jobs: Vec<_> = rows.iter().map(|priced| Job::Orphan(priced.row.instance_id.clone())).collect();
    let intent = format!("This drains and terminates {}.", count(jobs.len(), "orphan"));
    let order = agree(session, &jobs, &intent, &request).await?;
    jobs.extend(going());
    finish(session, order, jobs, args.attended.timeout).await
}

async fn finish(session: &Session, order: Order, jobs: Vec<Job>, timeout: Duration) -> anyhow::Result<()> {
    let mut runner = Runner::new(&session.cluster, order, timeout);
    runner.run(&jobs).await?;
    runner.conclude()
}
