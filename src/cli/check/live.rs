//! Reads a cluster for `check`, or as much of one namespace as the caller may.

use super::Args;
use crate::{
    cli::{aim, output::say, selection::Name},
    cluster::{
        Api, Kube, Workloads,
        census::{self, FEW_NODES, READS_AT_ONCE, Shown},
        errors::apart_from_denial,
    },
    fleet::Connector,
    model::{Budget, Budgets, Claim, Fault, Pod, Restraints, Scaler, Workload},
    policy::{MoveFacts, Moving},
    report::{Bound, Forecast, Nodes, Prediction, Specs, Terms},
    settings::Settings,
};
use anyhow::Context;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use jiff::Timestamp;
use std::{collections::BTreeSet, sync::Arc};

const CLAIMS: &str = "NodeClaims: each Node is taken to be Karpenter's, and to have no terminationGracePeriod";
const NODES: &str = "Nodes: their own annotations are unknown, and so are moves that are under way";
const WORKLOADS: &str = "Workloads or autoscalers: no fix adds a replica";
const OTHER_NAMESPACES: &str = "Other namespaces: one of their NetworkPolicies could still forbid a move";

#[derive(Default)]
pub struct Found {
    pub predictions: Vec<Prediction>,
    /// How many were checked.
    pub nodes: usize,
    pub has_claims: bool,
    /// What RBAC has hidden, and what follows from that.
    pub unseen: Vec<&'static str>,
}

pub async fn predict(connector: &Connector, args: &Args) -> anyhow::Result<Found> {
    let (settings, kube, namespace) = (&connector.settings, connector.kube().await?, args.selection.namespace());
    let (unreadable, moving) = (|| format!("cannot read the cluster at {}", kube.server), settings.moving());
    let nodes = match apart_from_denial(kube.claims().await).with_context(unreadable)? {
        Ok(claims) => {
            let mut claims = claims.into_iter().map(Arc::new).collect();
            Name::narrow(args.name.as_slice(), &mut claims)?;
            args.selection.narrow(&kube, &mut claims).await?;
            Nodes::Named(claims.into_iter().filter_map(|claim| node_of(&claim, &moving)).collect())
        }
        Err(_) if namespace.is_some() && args.name.is_none() && !args.selection.is_by_claim() => {
            Nodes::Any(Terms::of(None, Bound::Unbounded, &moving))
        }
        Err(fault) => {
            return Err(fault)
                .context("cannot list NodeClaims. With rights in one namespace, give only -n and its name");
        }
    };
    let mut found = forecast(&kube, nodes, namespace, settings).await.with_context(unreadable)?;
    found.predictions.retain(|prediction| args.selection.matches(&prediction.finding));
    if let Some(label) = &settings.owners.owner_label
        && let Err(fault) = add_namespace_owners(&kube, label, &mut found.predictions).await
    {
        say(format_args!("warning: the namespaces' owners are unknown: {fault}"));
    }
    let aim = aim::of(connector, Some(&kube));
    let aimed = |prediction: Prediction| Prediction { finding: prediction.finding.aimed(&aim), ..prediction };
    Ok(Found { predictions: found.predictions.into_iter().map(aimed).collect(), ..found })
}

fn node_of(claim: &Claim, moving: &Moving) -> Option<(String, Terms)> {
    let bound =
        if claim.deadline().is_some() || claim.grace_period.is_some() { Bound::ByDeadline } else { Bound::Unbounded };
    Some((claim.node_name.clone()?, Terms::of(claim.nodepool.as_deref(), bound, moving)))
}

async fn forecast(kube: &Kube, nodes: Nodes, namespace: Option<&str>, settings: &Settings) -> Result<Found, Fault> {
    let named: Option<Vec<_>> =
        if let Nodes::Named(nodes) = &nodes { Some(nodes.keys().cloned().collect()) } else { None };
    let mut found = Found {
        has_claims: named.is_some(),
        unseen: Vec::from_iter(named.is_none().then_some(CLAIMS)),
        ..Found::default()
    };
    let budgets = match namespace {
        Some(namespace) => kube.budgets(namespace).await?,
        None => kube.all_budgets().await?,
    };
    let (now, mut in_use) = (Timestamp::now(), BTreeSet::new());
    let mut forecast = Forecast::new(nodes, Budgets::new(budgets), settings.owners.owner_label.clone(), now);
    let mut take = |pod: Pod, shown| {
        if shown == Shown::All {
            forecast.budgets.count(&pod);
        }
        forecast.add(&pod);
        in_use.extend(Some(pod.node).filter(|node| named.is_none() && !node.is_empty()));
    };
    match namespace {
        Some(namespace) => kube.pods_in(namespace, |pod| take(pod, Shown::All)).await?,
        None => census::pods(kube, named.as_deref().unwrap_or_default(), take).await?,
    }
    let names = named.unwrap_or(in_use.into_iter().collect());
    found.nodes = names.len();
    let nodes = if names.len() <= FEW_NODES {
        try_join_all(names.iter().map(|name| kube.node(name))).await.map(|all| all.into_iter().flatten().collect())
    } else {
        kube.nodes().await
    };
    match apart_from_denial(nodes)? {
        Ok(nodes) => nodes.iter().for_each(|node| forecast.add_node(node)),
        Err(_) => found.unseen.push(NODES),
    }
    census::coverage(kube, forecast.budgets_in_question()).await?;
    let lacks_a_spec = namespace.is_some() && forecast.budgets_in_question().iter().any(|budget| lacks_a_spec(budget));
    found.unseen.extend(lacks_a_spec.then_some(WORKLOADS));
    let specs = read_specs(kube, forecast.annotated_workloads()).await?;
    let mut known =
        census::move_facts(kube, &settings.karpenter.karpenter_lease, now, |known| forecast.needs(known)).await?;
    if let (Some(namespace), MoveFacts { restraints: Some(restraints @ Err(_)), .. }) = (namespace, &mut known) {
        let own = apart_from_denial(kube.restraints_in(Some(namespace)).await)?;
        *restraints = own.map(|own| Arc::new(Restraints { karpenter_runs: true, ..own }));
        found.unseen.extend(restraints.is_ok().then_some(OTHER_NAMESPACES));
    }
    Ok(Found { predictions: forecast.finish(&specs, &known), ..found })
}

fn lacks_a_spec(budget: &Budget) -> bool {
    budget.coverage.as_ref().is_some_and(|coverage| {
        let is_read = |workload| coverage.specs.get(workload).is_some_and(|spec| spec.scaler != Scaler::Unknown);
        coverage.workloads().into_iter().any(|workload| workload.has_replicas() && !is_read(workload))
    })
}

async fn read_specs(kube: &Kube, workloads: BTreeSet<(String, Workload)>) -> Result<Specs, Fault> {
    let read = async |(namespace, workload): (String, Workload)| {
        Ok::<_, Fault>(Workloads::spec(kube, &namespace, &workload).await?.map(|spec| ((namespace, workload), spec)))
    };
    let specs: Vec<_> = stream::iter(workloads).map(&read).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(specs.into_iter().flatten().collect())
}

async fn add_namespace_owners(kube: &Kube, label: &str, predictions: &mut [Prediction]) -> Result<(), Fault> {
    let findings = predictions.iter_mut().map(|prediction| &mut prediction.finding);
    let unowned: Vec<_> = findings.filter(|finding| finding.owner.is_none()).collect();
    let namespaces = unowned.iter().filter_map(|finding| finding.namespace.clone()).collect();
    let owners = census::owners(kube, namespaces, label).await?;
    for finding in unowned {
        finding.owner = finding.namespace.as_ref().and_then(|namespace| owners.get(namespace)).cloned();
    }
    Ok(())
}
