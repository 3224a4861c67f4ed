//! `check`: which Nodes could not be drained, before anything is deleted.

use super::{
    clusters::{AllClusters, Clusters, Keyed},
    output::{Output, count, say, wrapped},
    selection::{Name, Selection},
};
use crate::{
    cluster::{Api, Kube},
    fleet::Connector,
    model::{Claim, printable},
    policy::{Bound, Forecast, Prediction, Verdict},
};
use anyhow::{Context, ensure};
use console::style;
use jiff::Timestamp;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub const EXAMPLES: &str = "Examples:
  # Before an upgrade
  nodeclaim-reaper check --owner-label team

  # In CI, for one team. It exits 1 if a Node could never drain
  nodeclaim-reaper check -n payments -o json

Verdicts, for which admission webhooks are not asked:
  never         It holds until someone changes something
  at-deadline   A terminationGracePeriod will override it
  not-now       It may lift by itself";

/// Up to this many, asking for each Node's pods is less work than listing all.
const FEW_NODES: usize = 20;
const NODES_SHOWN: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// A NodeClaim, a Node or an instance id
    #[arg(conflicts_with = "all_clusters")]
    name: Option<String>,
    #[command(flatten)]
    pub all: AllClusters,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(clusters: &Clusters, args: Args) -> anyhow::Result<()> {
    let (found, unread) = clusters.read(async |connector| predict(connector, &args).await).await?;
    let checked = found.iter().map(|found| found.0).sum();
    let predictions =
        Keyed::flatten(found.into_iter().map(|Keyed { cluster, item: (_, item) }| Keyed { cluster, item }));
    args.output.show(&predictions, || predictions.iter().map(as_text).collect())?;

    // Each Node counts under its worst verdict, which comes first.
    let mut counted = BTreeSet::new();
    let [never, at_deadline, not_now] = [Verdict::Never, Verdict::AtDeadline, Verdict::NotNow].map(|verdict| {
        let with_verdict = predictions.iter().filter(|prediction| prediction.verdict == verdict);
        let nodes = with_verdict.flat_map(|found| found.nodes.iter().map(|node| (&found.cluster, node)));
        nodes.filter(|node| counted.insert(*node)).count()
    });
    let summary =
        format!("Of {}: {never} never, {at_deadline} at-deadline, {not_now} not-now", count(checked, "Karpenter Node"));
    say(summary + ".");
    ensure!(never == 0, "{} could never drain", count(never, "Node"));
    unread.as_result()
}

/// With the number of Nodes that were checked.
async fn predict(connector: &Connector, args: &Args) -> anyhow::Result<(usize, Vec<Prediction>)> {
    let (settings, kube) = (&connector.settings, connector.kube().await?);
    let unreadable = || format!("cannot read the cluster at {}", kube.server);
    let mut claims: Vec<_> = kube.claims().await.with_context(unreadable)?.into_iter().map(Arc::new).collect();
    if let Some(name) = args.name.as_deref().map(Name::new) {
        claims.retain(|claim| name.leads_to(claim));
        ensure!(!claims.is_empty(), "no NodeClaim has the name, Node or instance \"{}\"", printable(name.bare));
    }
    args.selection.narrow(&kube, &mut claims).await?;
    let nodes: BTreeMap<_, _> = claims.into_iter().filter_map(|claim| node_of(&claim)).collect();
    let checked = nodes.len();

    let label = settings.owners.owner_label.as_deref();
    let mut predictions = forecast(&kube, nodes, label).await.with_context(unreadable)?;
    predictions.retain(|prediction| args.selection.matches(&prediction.finding));
    if let Some(label) = label {
        add_namespace_owners(&kube, label, &mut predictions).await;
    }
    Ok((checked, predictions))
}

fn node_of(claim: &Claim) -> Option<(String, Bound)> {
    let bound =
        if claim.deadline().is_some() || claim.grace_period.is_some() { Bound::ByDeadline } else { Bound::Unbounded };
    Some((claim.node_name.clone()?, bound))
}

async fn forecast(kube: &Kube, nodes: BTreeMap<String, Bound>, label: Option<&str>) -> anyhow::Result<Vec<Prediction>> {
    let few: Option<Vec<_>> = (nodes.len() <= FEW_NODES).then(|| nodes.keys().cloned().collect());
    let mut forecast = Forecast::new(nodes, kube.all_budgets().await?, label.map(Into::into), Timestamp::now());
    match few {
        Some(names) => {
            for name in names {
                kube.pods(&name).await?.pods.iter().for_each(|pod| forecast.add(pod));
            }
        }
        None => kube.for_each_pod(|pod| forecast.add(&pod)).await?,
    }
    Ok(forecast.finish())
}

async fn add_namespace_owners(kube: &Kube, label: &str, predictions: &mut [Prediction]) {
    let mut owners = BTreeMap::new();
    for finding in predictions.iter_mut().map(|prediction| &mut prediction.finding) {
        let (None, Some(namespace)) = (&finding.owner, &finding.namespace) else { continue };
        if !owners.contains_key(namespace) {
            match kube.namespace_label(namespace, label).await {
                Ok(owner) => _ = owners.insert(namespace.clone(), owner),
                Err(fault) => return say(format_args!("warning: the namespaces' owners are unknown: {fault}")),
            }
        }
        finding.owner = owners.get(namespace).cloned().flatten();
    }
}

fn as_text(prediction: &Keyed<Prediction>) -> String {
    let Prediction { finding, nodes, verdict } = &prediction.item;
    let verdict = match verdict {
        Verdict::Never => style(verdict).red().bold(),
        Verdict::AtDeadline | Verdict::NotNow => style(verdict).yellow(),
    };
    let namespace = prediction.qualified(finding.namespace.as_deref().unwrap_or_default());
    let workload = finding.workload.clone().unwrap_or(format!("Pod/{}", finding.pod.as_deref().unwrap_or_default()));
    let owner = finding.owner.as_ref().map_or(String::new(), |owner| format!(", owner {owner}"));
    let mut shown: Vec<_> = nodes.iter().take(NODES_SHOWN).cloned().collect();
    if nodes.len() > NODES_SHOWN {
        shown.push(format!("and {} more", nodes.len() - NODES_SHOWN));
    }
    let mut text = format!("{verdict}: {workload} in {namespace}{owner}\n");
    text += &wrapped(&format!("Holds {}: {}", count(nodes.len(), "Node"), shown.join(", ")), "  ");
    text += &wrapped(&format!("Why: {}", finding.why), "  ");
    if let Some(remedy) = &finding.remedy {
        text += &format!("  Fix:\n    {remedy}\n");
    }
    text + "\n"
}
