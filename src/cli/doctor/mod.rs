//! `doctor`: checks what a fleet with these settings and credentials would need.

mod aws;
mod cluster;
mod queues;

use super::output::{Output, aligned, count};
use crate::{fleet::Connector, model::printable};
use anyhow::ensure;
use console::style;
use serde::Serialize;
use std::{fmt::Display, sync::Arc};

pub const EXAMPLES: &str = "Examples:
  nodeclaim-reaper doctor --cluster-name prod --queue nodeclaim-reaper-prod

  # With the fleet's own settings and permissions
  kubectl -n nodeclaim-reaper exec deploy/nodeclaim-reaper -- nodeclaim-reaper doctor";

#[derive(clap::Args)]
pub struct Args {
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

#[derive(Default, Serialize)]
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

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    connector.settings.cluster()?;
    let mut report = Report::default();
    let kube = match connector.kube().await {
        Ok(kube) => cluster::check(&mut report, &kube, &connector.settings).await.then(|| Arc::new(kube)),
        Err(error) => {
            report.fail("API server", error, "Set KUBECONFIG, or pass --kubeconfig and --context");
            None
        }
    };
    aws::check(&mut report, connector, kube.clone()).await?;
    if let Some(kube) = &kube {
        cluster::fleet(&mut report, kube, connector, &connector.queue_names()?).await;
    }
    let karpenters_queue = match &kube {
        Some(kube) => cluster::interruption_queue(kube).await,
        None => None,
    };
    queues::check(&mut report, connector, karpenters_queue.as_deref()).await?;

    args.output.show(&report, || report.as_text())?;
    let failed = report.0.iter().filter(|check| check.result == Verdict::Fail).count();
    ensure!(failed == 0, "{} failed", count(failed, "check"));
    Ok(())
}
