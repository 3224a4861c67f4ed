//! The status that the disruption controller would give each budget.

use super::{
    Broken,
    objects::{Object, Objects},
    workloads::{self, MOST_PODS, Maker, OF_ONE_POD},
};
use crate::model::{Budget, BudgetStatus, Coverage, Limit, Pod, printable};
use jiff::Timestamp;
use kube::core::SelectorExt;
use serde::Deserialize;
use serde_json::json;
use std::{collections::BTreeMap, sync::Arc};

pub struct Settled<'a> {
    pub object: &'a Object,
    pub budget: Budget,
    /// Why its status is only a guess.
    pub doubt: Option<String>,
}

pub fn settle<'a>(objects: &'a Objects, makers: &[Maker], now: Timestamp) -> Result<Vec<Settled<'a>>, Broken> {
    let settle_one = |object: &'a Object| {
        let mut budget = read(object, now)?;
        let tells_pods_apart = OF_ONE_POD.iter().any(|label| budget.selector.to_string().contains(label));
        let selected = |maker: &Maker| -> Option<Vec<Pod>> {
            let covers_template = budget.covers(&maker.pod);
            let pods = maker.pods().take_while(|_| covers_template || tells_pods_apart);
            Some(pods.filter(|pod| budget.covers(pod)).collect())
                .filter(|pods: &Vec<_>| covers_template || !pods.is_empty())
        };
        let mut selected: Vec<_> = makers.iter().filter_map(|maker| Some((maker, selected(maker)?))).collect();
        // A pod that has ended no longer counts as healthy. A relative limit fails on a Job's until it is deleted.
        let is_relative = !matches!(budget.limit, Limit::MinAvailable(_));
        let still_counts = |maker: &Maker| is_relative && maker.pod.workload.is_some() && !maker.is_cleared_away();
        if selected.iter().any(|(maker, _)| !maker.pod.ends_by_itself) {
            selected.retain(|(maker, _)| !maker.pod.ends_by_itself || still_counts(maker));
        }
        let (mut coverage, mut covered) = (Coverage::default(), vec![]);
        for (maker, pods) in selected {
            pods.iter().for_each(|pod| coverage.add(pod));
            coverage.specs.extend(maker.spec.clone().map(|spec| (maker.object.id.clone(), spec)));
            covered.push((maker, pods.len() as i64));
        }
        (budget.status, budget.coverage) = (status(&budget.limit, &covered), Some(Arc::new(coverage)));
        Ok(Settled { object, doubt: doubt(&budget, &covered, objects), budget })
    };
    objects.of_kind("PodDisruptionBudget").map(settle_one).collect()
}

fn read(object: &Object, now: Timestamp) -> Result<Budget, Broken> {
    let (budget, spec): (Budget, _) = (object.read(json!({}), now)?, &object.value["spec"]);
    if !spec["minAvailable"].is_null() && !spec["maxUnavailable"].is_null() {
        return Err(object.broken(["spec", "maxUnavailable"], "it has both minAvailable and maxUnavailable"));
    }
    if budget.limit != Limit::Unset && budget.limit.desired_of(1).is_none() {
        return Err(
            object.broken(budget.limit.field().split('.'), "its limit is neither a number nor a share such as 50%")
        );
    }
    Ok(budget)
}

/// `covered` has how many of each workload's pods it selects.
fn status(limit: &Limit, covered: &[(&Maker, i64)]) -> BudgetStatus {
    let healthy = covered.iter().map(|(_, count)| count).sum();
    let owned = || covered.iter().filter(|(maker, count)| *count > 0 && maker.pod.workload.is_some());
    let expected = match limit {
        Limit::MinAvailable(_) => Some(healthy),
        Limit::Unset => Some(0),
        // These go by the owners' replicas, which a Job or a DaemonSet does not have.
        Limit::MinAvailableShare(_) | Limit::MaxUnavailable(_) => {
            owned().map(|(maker, _)| Some(maker.spec.as_ref()?.replicas)).sum()
        }
    };
    let Some(expected) = expected else { return BudgetStatus { sync_failed: true, ..BudgetStatus::default() } };
    let desired = limit.desired_of(expected).unwrap_or(0);
    let allowed = if expected > 0 { healthy.saturating_sub(desired).max(0) } else { 0 };
    BudgetStatus { is_current: true, sync_failed: false, allowed, healthy, desired, expected }
}

fn doubt(budget: &Budget, covered: &[(&Maker, i64)], objects: &Objects) -> Option<String> {
    if covered.is_empty() {
        return Some("it selects no pod of these manifests, so the replicas under it are not known".into());
    }
    let is_certain = |maker: &Maker| match budget.limit {
        Limit::MinAvailable(least) => least == 0 || maker.is_counted(),
        _ => maker.is_counted() || maker.pod.daemon,
    };
    let uncounted = match covered.iter().find(|(maker, _)| !is_certain(maker)) {
        Some((maker, _)) => maker.pod.workload.as_ref()?,
        None => &objects.custom.iter().find(|object| may_open(object, budget))?.id,
    };
    Some(format!("these manifests do not say how many pods {} has under it", printable(&uncounted.to_string())))
}

/// Whether a custom resource has a pod template that the closed budget selects, and enough such pods would open it.
fn may_open(object: &Object, budget: &Budget) -> bool {
    let labels = BTreeMap::deserialize(&object.value["spec"]["template"]["metadata"]["labels"]);
    object.namespace == budget.namespace
        && budget.status.allowed == 0
        && budget.limit.spares_one_of(MOST_PODS)
        && workloads::may_make_pods(object)
        && labels.is_ok_and(|labels| budget.selector.matches(&labels))
}
