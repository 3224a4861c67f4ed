//! `check`: which Nodes could not be drained, before anything is deleted.

mod files;
mod live;
mod text;

use super::{
    clusters::{AllClusters, Clusters, Keyed},
    markdown::Output,
    output::{count, say},
    selection::Selection,
};
use crate::report::Verdict;
use anyhow::ensure;
use std::path::PathBuf;

pub const EXAMPLES: &str = "Examples:
  # Before an upgrade
  nodeclaim-reaper check --owner-label team

  # What would still hold a Node if pods were moved
  nodeclaim-reaper check --move-pods

  # For one team, with rights in its namespace alone. It exits 1 if a Node could never drain
  nodeclaim-reaper check -n payments

  # Before it is deployed, with no cluster
  helm template shop ./chart | nodeclaim-reaper check -f -

Verdicts, for which admission webhooks are not asked:
  never         It holds until someone changes something
  at-deadline   A terminationGracePeriod will override it
  not-now       It may lift by itself
  moves         With --move-pods: its replacement starts first, and the budget then lets it go
  holds-drift   It holds no drain, but Karpenter will not begin one for drift or consolidation
  unprotected   It looks like a protection, and holds nothing
  unknown       With -f: the manifests do not say how many pods it has";

#[derive(clap::Args)]
pub struct Args {
    /// A NodeClaim, a Node or an instance id
    #[arg(conflicts_with = "all_clusters")]
    name: Option<String>,
    /// Check these manifests in place of a cluster: a file, a folder, or - for the standard input
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1.., conflicts_with_all = ["name", "all_clusters", "nodepool", "selector"])]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub all: AllClusters,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(clusters: &Clusters, args: Args) -> anyhow::Result<()> {
    if !args.files.is_empty() {
        return files::run(&clusters.connector.settings, &args);
    }
    let (found, unread) = clusters.read(async |connector| live::predict(connector, &args).await).await?;
    for found in found.iter().filter(|found| !found.unseen.is_empty()) {
        say(format_args!("warning: {}you may not read all that bears on this:", found.lead()));
        found.unseen.iter().for_each(|what| say(format_args!("  {what}")));
    }
    let checked = found.iter().map(|found| found.nodes).sum();
    let noun = if found.iter().all(|found| found.has_claims) { "Karpenter Node" } else { "Node" };
    let predictions =
        Keyed::flatten(found.into_iter().map(|Keyed { cluster, item }| Keyed { cluster, item: item.predictions }));
    args.output.show(
        &predictions,
        || predictions.iter().map(text::of_prediction).collect(),
        || text::as_markdown(&predictions),
    )?;

    let nodes = predictions.iter().flat_map(|one| one.nodes.iter().map(|node| (one.verdict, (&one.cluster, node))));
    let counts = text::count_by_worst(nodes);
    say(format_args!("Of {}: {}.", count(checked, noun), text::summary(&counts)));
    let never = counts.get(&Verdict::Never).copied().unwrap_or(0);
    ensure!(never == 0, "{} could never drain", count(never, "Node"));
    unread.as_result()
}
