//! Reads for a question about many Nodes at once, such as which of them pods hold. Each object is read once.

use super::{Api, Workloads, errors::apart_from_denial, read_parent, read_restraints};
use crate::{
    model::{Budget, Fault, Lineage, Pod},
    policy::{MoveFacts, Need},
};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// Up to this many, asking for each Node's pods is less work than listing all.
pub const FEW_NODES: usize = 20;
pub const READS_AT_ONCE: usize = 16;

/// Which pods a caller is being shown.
#[derive(Clone, Copy, PartialEq)]
pub enum Shown {
    OfTheNodes,
    All,
}

/// Shows `take` the pods of those Nodes, and perhaps all others too.
pub async fn pods(api: &dyn Api, nodes: &[String], mut take: impl FnMut(Pod, Shown) + Send) -> Result<(), Fault> {
    if nodes.len() > FEW_NODES {
        return api.all_pods(&mut |pod| take(pod, Shown::All)).await;
    }
    for node in nodes {
        api.pods(node).await?.pods.into_iter().for_each(|pod| take(pod, Shown::OfTheNodes));
    }
    Ok(())
}

/// Completes the coverage of each, or reads it where its pods have not been counted.
pub async fn coverage(api: &dyn Api, budgets: Vec<&mut Budget>) -> Result<(), Fault> {
    let (workloads, mut reads) = (&Workloads::default(), vec![]);
    for budget in budgets {
        reads.push(async move {
            budget.coverage = Some(match budget.coverage.take() {
                Some(counted) => workloads.with_specs(api, &budget.namespace, Arc::unwrap_or_clone(counted)).await?,
                None => workloads.coverage(api, budget).await?,
            });
            Ok(())
        });
    }
    stream::iter(reads).buffer_unordered(READS_AT_ONCE).try_collect().await
}

/// By namespace, for those that have the label.
pub async fn owners(
    api: &dyn Api,
    namespaces: BTreeSet<String>,
    label: &str,
) -> Result<BTreeMap<String, String>, Fault> {
    let read = |namespace: String| async move {
        Ok::<_, Fault>(api.namespace_label(&namespace, label).await?.map(|owner| (namespace, owner)))
    };
    let reads: Vec<_> = namespaces.into_iter().map(read).collect();
    let owners: Vec<_> = stream::iter(reads).buffer_unordered(READS_AT_ONCE).try_collect().await?;
    Ok(owners.into_iter().flatten().collect())
}

/// `needs` says what must still be read to tell which pods could be moved.
pub async fn move_facts(
    api: &dyn Api,
    karpenter_lease: &str,
    now: Timestamp,
    needs: impl Fn(&MoveFacts) -> BTreeSet<Need>,
) -> Result<MoveFacts, Fault> {
    let mut known = MoveFacts::default();
    let lineage = |need| if let Need::Parent(lineage) = need { Some(lineage) } else { None };
    let read = |lineage: Lineage| async move { read_parent(api, &lineage).await.map(|parent| (lineage, parent)) };
    let reads: Vec<_> = needs(&known).into_iter().filter_map(lineage).map(read).collect();
    known.parents = stream::iter(reads).buffer_unordered(READS_AT_ONCE).try_collect().await?;
    if needs(&known).contains(&Need::Restraints) {
        known.restraints = Some(apart_from_denial(read_restraints(api, karpenter_lease, now).await.map(Arc::new))?);
    }
    Ok(known)
}
