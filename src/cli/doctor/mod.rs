//! `doctor`: checks what a fleet with these settings and credentials would need.

mod aws;
mod cluster;
mod moves;
mod queues;
mod rbac;

use super::{
    clusters::{AllClusters, Clusters, Keyed},
    output::{Output, aligned, count},
};
use crate::{fleet::Connector, model::printable};
use anyhow::ensure;
use console::style;
use queues::Neighbour;
use rbac::Access;
use serde::Serialize;
use std::{fmt::Display, sync::Arc};

pub const EXAMPLES: &str = "Examples:
  nodeclaim-reaper doctor --cluster-name prod --queue nodeclaim-reaper-prod

  # With the fleet's own settings and permissions
  kubectl -n nodeclaim-reaper exec deploy/nodeclaim-reaper -- nodeclaim-reaper doctor";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub all: AllClusters,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Check {
    check: String,
    result: Verdict,
    detail: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Report(Vec<Check>);

impl Report {
    fn add(&mut self, result: Verdict, check: &str, detail: impl Display, fix: Option<String>) {
        self.0.push(Check { check: check.into(), result, detail: printable(&detail.to_string()), fix });
    }

    fn ok(&mut self, check: &str, detail: impl Display) {
        self.add(Verdict::Ok, check, detail, None);
    }

    fn warn(&mut self, check: &str, detail: impl Display, fix: impl Display) {
        self.add(Verdict::Warn, check, detail, Some(fix.to_string()));
    }

    fn fail(&mut self, check: &str, detail: impl Display, fix: impl Display) {
        self.add(Verdict::Fail, check, detail, Some(fix.to_string()));
    }

    fn as_text(&self) -> String {
        let lines = self.0.iter().map(|Check { check, result, detail, fix }| {
            let result = match result {
                Verdict::Ok => style("ok").green(),
                Verdict::Warn => style("warn").yellow(),
                Verdict::Fail => style("FAIL").red().bold(),
            };
            format!(
                "{result}\t{check}\t{detail}\n{}",
                fix.as_ref().map_or(String::new(), |fix| format!("\t\tFix: {fix}\n"))
            )
        });
        aligned(&format!("RESULT\tCHECK\tDETAIL\n{}", lines.collect::<String>()))
    }
}

pub async fn run(clusters: &Clusters, args: Args) -> anyhow::Result<()> {
    let (examined, unread) = clusters.read(examine).await?;
    let neighbours: Vec<_> = examined.iter().map(|examined| examined.1.clone()).collect();
    let mut sections: Vec<_> =
        examined.into_iter().map(|Keyed { cluster, item: (item, _) }| Keyed { cluster, item }).collect();
    if !clusters.entries.is_empty() {
        sections.push(Keyed { cluster: None, item: Report::default() });
    }
    if let Some(last) = sections.last_mut() {
        queues::check(&mut last.item, &clusters.connector, &neighbours).await;
    }

    let heading = |section: &Keyed<Report>| match &section.cluster {
        Some(key) => format!("{}\n", style(format!("Cluster {key}")).bold()),
        None if clusters.entries.is_empty() => String::new(),
        None => format!("{}\n", style("All clusters").bold()),
    };
    let text: Vec<_> = sections.iter().map(|section| heading(section) + &section.as_text()).collect();
    let checks = Keyed::flatten(sections.into_iter().map(|Keyed { cluster, item }| Keyed { cluster, item: item.0 }));
    args.output.show(&checks, || text.join("\n"))?;
    let failed = checks.iter().filter(|check| check.result == Verdict::Fail).count();
    ensure!(failed == 0, "{} failed", count(failed, "check"));
    unread.as_result()
}

/// All but the queues, which clusters share.
async fn examine(connector: &Connector) -> anyhow::Result<(Report, Neighbour)> {
    let cluster = connector.settings.cluster()?.clone();
    let mut report = Report::default();
    let reached = match connector.kube().await {
        Ok(kube) => cluster::check(&mut report, &kube, connector).await.zip(Some(Arc::new(kube))),
        Err(error) => {
            let fix = if connector.settings.access.eks {
                "Check the name, the region and the role, which must be allowed eks:DescribeCluster"
            } else {
                "Set KUBECONFIG, or pass --kubeconfig and --context"
            };
            report.fail("API server", error, fix);
            None
        }
    };
    let (access, kube) = reached.unzip();
    let is_read_only = access == Some(Access::ReadOnly);
    aws::check(&mut report, connector, kube.clone(), is_read_only).await?;
    if is_read_only {
        rbac::sum_up_read_only(&mut report, &connector.settings);
    }
    let Some(kube) = kube else { return Ok((report, Neighbour { cluster, queue: None })) };
    cluster::fleet(&mut report, &kube, connector, &connector.queue_names()?).await;
    let queue = kube.karpenter_variable("INTERRUPTION_QUEUE").await;
    Ok((report, Neighbour { cluster, queue: queue.and_then(|queue| Some(queue.rsplit('/').next()?.into())) }))
}
