//! `check`: which Nodes could not be drained, before anything is deleted.

use super::{
    aim,
    clusters::{AllClusters, Clusters, Keyed},
    output::{Output, count, say, wrapped},
    selection::{Name, Selection},
};
use crate::{
    cluster::{Api, Kube, Workloads, errors::apart_from_denial, read_parent, read_restraints},
    fleet::Connector,
    model::{Budget, Claim, Code, Fault, Node, Workload, printable},
    policy::{MoveFacts, Moving, Need},
    report::{Bound, Forecast, Prediction, Specs, Terms, Verdict},
    settings::Settings,
};
use anyhow::{Context, ensure};
use console::style;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use jiff::Timestamp;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use strum::VariantArray;

pub const EXAMPLES: &str = "Examples:
  # Before an upgrade
  nodeclaim-reaper check --owner-label team

  # What would still hold a Node if pods were moved
  nodeclaim-reaper check --move-pods

  # In CI, for one team. It exits 1 if a Node could never drain
  nodeclaim-reaper check -n payments -o json

Verdicts, for which admission webhooks are not asked:
  never         It holds until someone changes something
  at-deadline   A terminationGracePeriod will override it
  not-now       It may lift by itself
  moves         With --move-pods: its replacement starts first, and the budget then lets it go
  holds-drift   It holds no drain, but Karpenter will not begin one for drift or consolidation
  unprotected   It looks like a protection, and holds nothing";

/// Up to this many, asking for each Node's pods is less work than listing all.
const FEW_NODES: usize = 20;
const READS_AT_ONCE: usize = 16;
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
    let counts = Verdict::VARIANTS.iter().map(|verdict| {
        let with_verdict = predictions.iter().filter(|prediction| prediction.verdict == *verdict);
        let nodes = with_verdict.flat_map(|found| found.nodes.iter().map(|node| (&found.cluster, node)));
        (*verdict, nodes.filter(|node| counted.insert(*node)).count())
    });
    let counts: BTreeMap<_, _> = counts.filter(|(verdict, nodes)| *verdict <= Verdict::NotNow || *nodes > 0).collect();
    let parts: Vec<_> = counts.iter().map(|(verdict, nodes)| format!("{nodes} {verdict}")).collect();
    say(format_args!("Of {}: {}.", count(checked, "Karpenter Node"), parts.join(", ")));
    let never = counts.get(&Verdict::Never).copied().unwrap_or(0);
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
    let moving = settings.moving();
    let nodes: BTreeMap<_, _> = claims.into_iter().filter_map(|claim| node_of(&claim, &moving)).collect();
    let checked = nodes.len();

    let label = settings.owners.owner_label.as_deref();
    let mut predictions = forecast(&kube, nodes, settings).await.with_context(unreadable)?;
    predictions.retain(|prediction| args.selection.matches(&prediction.finding));
    if let Some(label) = label {
        add_namespace_owners(&kube, label, &mut predictions).await;
    }
    let aim = aim::of(connector, Some(&kube));
    let aimed = |prediction: Prediction| Prediction { finding: prediction.finding.aimed(&aim), ..prediction };
    Ok((checked, predictions.into_iter().map(aimed).collect()))
}

fn node_of(claim: &Claim, moving: &Moving) -> Option<(String, Terms)> {
    let bound =
        if claim.deadline().is_some() || claim.grace_period.is_some() { Bound::ByDeadline } else { Bound::Unbounded };
    let nodepool = claim.nodepool.as_deref();
    let terms = Terms { bound, moves_pods: moving.rule(nodepool).is_on, refuses_moves: moving.is_refused_by(nodepool) };
    Some((claim.node_name.clone()?, terms))
}

async fn forecast(kube: &Kube, nodes: BTreeMap<String, Terms>, settings: &Settings) -> anyhow::Result<Vec<Prediction>> {
    let few: Option<Vec<_>> = (nodes.len() <= FEW_NODES).then(|| nodes.keys().cloned().collect());
    let mut forecast =
        Forecast::new(nodes, kube.all_budgets().await?, settings.owners.owner_label.clone(), Timestamp::now());
    let nodes = match few {
        Some(names) => {
            for name in &names {
                kube.pods(name).await?.pods.iter().for_each(|pod| forecast.add(pod));
            }
            try_join_all(names.iter().map(|name| kube.node(name))).await.map(|all| all.into_iter().flatten().collect())
        }
        None => {
            let take = |pod| {
                forecast.count(&pod);
                forecast.add(&pod);
            };
            kube.for_each_pod(take).await?;
            kube.nodes().await
        }
    };
    match nodes {
        Err(fault) if fault.code == Code::Denied => {
            say(format_args!("warning: the Nodes' own annotations are unknown: {fault}"))
        }
        nodes => nodes?.iter().for_each(|node: &Node| forecast.add_node(node)),
    }
    read_coverage(kube, forecast.budgets_in_question()).await?;
    let specs = read_specs(kube, forecast.annotated_workloads()).await?;
    let known = read_for_moves(kube, &forecast, &settings.karpenter.karpenter_lease).await?;
    Ok(forecast.finish(&specs, &known))
}

async fn read_for_moves(kube: &Kube, forecast: &Forecast, karpenter_lease: &str) -> Result<MoveFacts, Fault> {
    let mut known = MoveFacts::default();
    let needs = forecast.needs(&known).into_iter();
    let lineages = needs.filter_map(|need| if let Need::Parent(lineage) = need { Some(lineage) } else { None });
    let read = async |lineage| read_parent(kube, &lineage).await.map(|parent| (lineage, parent));
    known.parents = stream::iter(lineages).map(&read).buffer_unordered(READS_AT_ONCE).try_collect().await?;
    if forecast.needs(&known).contains(&Need::Restraints) {
        let restraints = read_restraints(kube, karpenter_lease, Timestamp::now()).await;
        known.restraints = Some(apart_from_denial(restraints.map(Arc::new))?);
    }
    Ok(known)
}

async fn read_coverage(kube: &Kube, budgets: Vec<&mut Budget>) -> Result<(), Fault> {
    let workloads = Workloads::default();
    let read = async |budget: &mut Budget| {
        budget.coverage = Some(match budget.coverage.take() {
            Some(counted) => workloads.with_specs(kube, &budget.namespace, Arc::unwrap_or_clone(counted)).await?,
            None => workloads.coverage(kube, budget).await?,
        });
        Ok(())
    };
    stream::iter(budgets).map(Ok).try_for_each_concurrent(READS_AT_ONCE, &read).await
}

async fn read_specs(kube: &Kube, workloads: BTreeSet<(String, Workload)>) -> Result<Specs, Fault> {
    let read = async |(namespace, workload): (String, Workload)| {
        Ok::<_, Fault>(Workloads::spec(kube, &namespace, &workload).await?.map(|spec| ((namespace, workload), spec)))
    };
    let specs: Vec<_> = stream::iter(workloads).map(&read).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(specs.into_iter().flatten().collect())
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
        Verdict::Moves => style(verdict).green(),
        Verdict::AtDeadline | Verdict::NotNow | Verdict::HoldsDrift | Verdict::Unprotected => style(verdict).yellow(),
    };
    let subject = match (&finding.namespace, &finding.pod) {
        (Some(namespace), Some(pod)) => {
            format!(
                "{} in {}",
                finding.workload.clone().unwrap_or(format!("Pod/{pod}")),
                prediction.qualified(namespace)
            )
        }
        (None, _) | (_, None) => format!("{} {}", finding.kind, prediction.qualified(&finding.name)),
    };
    let holds = if matches!(prediction.verdict, Verdict::Unprotected | Verdict::Moves) { "On" } else { "Holds" };
    let owner = finding.owner.as_ref().map_or(String::new(), |owner| format!(", owner {owner}"));
    let mut shown: Vec<_> = nodes.iter().take(NODES_SHOWN).cloned().collect();
    if nodes.len() > NODES_SHOWN {
        shown.push(format!("and {} more", nodes.len() - NODES_SHOWN));
    }
    let mut text = format!("{verdict}: {subject}{owner}\n");
    text += &wrapped(&format!("{holds} {}: {}", count(nodes.len(), "Node"), shown.join(", ")), "  ");
    text += &wrapped(&format!("Why: {}", finding.why), "  ");
    if prediction.verdict < Verdict::Moves {
        text += &match &finding.not_movable {
            None => wrapped("Fix with no downtime: give --move-pods to run or terminate", "  "),
            Some(why) => wrapped(&format!("It cannot be moved: {why}"), "  "),
        };
    }
    if let Some(remedy) = finding.remedy.as_ref().filter(|_| prediction.verdict != Verdict::Moves) {
        text += &format!("  Fix:\n    {remedy}\n");
    }
    text + "\n"
}
