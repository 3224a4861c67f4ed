//! The smallest change that lets a pod go for good, and takes no protection from another workload.
//!
//! What cannot be shown to do both is not offered.

use crate::model::{Autoscaler, Budget, Closed, Coverage, Limit, Pod, Remedy, Scaler};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector};
use serde_json::{Value, json};

/// A budget that asks for more than this was never meant to be met by scaling.
const MOST_REPLICAS_ADDED: i64 = 2;

/// A budget, and its pods as one of them sees them.
struct Case<'a> {
    pod: &'a Pod,
    budget: &'a Budget,
    own: Coverage,
    others: Coverage,
}

/// What a budget of the workload's own must ask for, for its pods to go.
#[derive(strum::Display)]
enum OpenLimit {
    #[strum(to_string = "maxUnavailable: 1")]
    OneAtATime,
    #[strum(to_string = "minAvailable: {0}")]
    MinAvailable(i64),
}

/// No command makes unready replicas ready.
pub fn opening(pod: &Pod, budget: &Budget, closed: Closed) -> Option<Remedy> {
    let case = Case::new(pod, budget)?;
    match closed {
        Closed::OthersUnready | Closed::InUse => None,
        Closed::PodUnready if case.is_own() && budget.manager.is_none() => {
            let change = "Set unhealthyPodEvictionPolicy to AlwaysAllow";
            case.patch_budget(json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"}), change)
        }
        Closed::PodUnready => kubectl(pod, &["delete", &format!("pod/{}", pod.name)]),
        Closed::NoSpare => case.scale_up().or_else(|| case.relax()),
        Closed::Uncountable | Closed::NotReplaced => case.relax(),
    }
}

/// Leaves the pod under one of its budgets, and opens that one.
pub fn untangling(pod: &Pod, budgets: &[&Budget]) -> Option<Remedy> {
    let mut cases: Vec<_> = budgets.iter().map(|budget| Case::new(pod, budget)).collect::<Option<_>>()?;
    cases.sort_by_key(|case| !case.is_own());
    cases.iter().find_map(|Case { budget: kept, .. }| {
        let leaving = cases.iter().filter(|case| case.budget.uid != kept.uid);
        let mut steps: Vec<_> = leaving.map(|case| case.leave_to(kept)).collect();
        match kept.refuses(pod) {
            None | Some(Closed::OthersUnready | Closed::InUse) => {}
            Some(closed) => steps.push(opening(pod, kept, closed)),
        }
        Remedy::in_turn(steps)
    })
}

impl<'a> Case<'a> {
    fn new(pod: &'a Pod, budget: &'a Budget) -> Option<Self> {
        let (own, others) = budget.coverage.as_ref()?.split(pod);
        Some(Self { pod, budget, own, others })
    }

    /// One that selects a whole namespace is also for the workloads that are yet to come.
    fn is_own(&self) -> bool {
        self.others.is_empty() && !self.budget.selector.selects_all()
    }

    /// It leaves the budget as it is, and costs no downtime.
    fn scale_up(&self) -> Option<Remedy> {
        let (Limit::MinAvailable(least), Some(workload)) = (&self.budget.limit, &self.pod.workload) else {
            return None;
        };
        let spec = self.own.wholly_selected(workload, &self.budget.selector).filter(|spec| spec.manager.is_none())?;
        let added = (least + 1 - self.own.ready() - self.others.ready_for_good()).max(1);
        let wanted = (added <= MOST_REPLICAS_ADDED).then_some(spec.replicas + added)?;
        match &spec.scaler {
            // If it has grown by the time that this is run, it is not shrunk.
            Scaler::Nothing => {
                let (to, from) = (format!("--replicas={wanted}"), format!("--current-replicas={}", spec.replicas));
                let remedy = kubectl(self.pod, &["scale", &workload.path(), &to, &from])?;
                Some(remedy.editing(
                    &workload.kind,
                    &workload.name,
                    "spec.replicas",
                    &format!("Set replicas to {wanted}"),
                ))
            }
            Scaler::Autoscaler(autoscaler) if autoscaler.manager.is_none() => {
                let Autoscaler { name, least, most, .. } = autoscaler;
                let patch = json!([
                    {"op": "test", "path": "/spec/minReplicas", "value": least},
                    {"op": "test", "path": "/spec/maxReplicas", "value": most},
                    {"op": "add", "path": "/spec/maxReplicas", "value": wanted.max(*most)},
                    {"op": "add", "path": "/spec/minReplicas", "value": wanted.max(*least)},
                ]);
                let both = if wanted > *most { " and maxReplicas" } else { "" };
                let change = format!("Set minReplicas{both} to {}", wanted.max(*least));
                let remedy = json_patch(self.pod, &format!("hpa/{name}"), patch)?;
                Some(remedy.editing("HorizontalPodAutoscaler", name, "spec.minReplicas", &change))
            }
            Scaler::Autoscaler(_) | Scaler::Unknown => None,
        }
    }

    /// A budget that is shared stays as it is for the others, and the workload gets one of its own.
    fn relax(&self) -> Option<Remedy> {
        if self.is_own() {
            let mut spec = match self.open_limit() {
                OpenLimit::OneAtATime => json!({"minAvailable": null, "maxUnavailable": 1}),
                OpenLimit::MinAvailable(least) => json!({"minAvailable": least, "maxUnavailable": null}),
            };
            if !self.pod.ready {
                spec["unhealthyPodEvictionPolicy"] = "AlwaysAllow".into();
            }
            return self.patch_budget(spec, &format!("Make its only limit {}", self.open_limit()));
        }
        if !self.others_lose_nothing() {
            return None;
        }
        let limit = match self.open_limit() {
            OpenLimit::MinAvailable(0) => return self.exclude(),
            OpenLimit::MinAvailable(least) => format!("--min-available={least}"),
            OpenLimit::OneAtATime => "--max-unavailable=1".into(),
        };
        let (ours, _) = self.own.told_from(&self.others)?;
        let (name, selector) = (format!("{}-own", self.pod.workload.as_ref()?.name), self.narrowed(ours));
        let creation = kubectl(self.pod, &["create", "pdb", &name, &format!("--selector={selector}"), &limit])?;
        let change = format!("Add a budget {name} with {} that selects {selector}", self.open_limit());
        Remedy::in_turn([self.exclude(), Some(self.editing_budget(creation, "kind", &change))])
    }

    fn open_limit(&self) -> OpenLimit {
        // A DaemonSet's pod is replaced only on a Node that is new.
        let Some(workload) = self.pod.workload.as_ref().filter(|_| !self.pod.daemon) else {
            return OpenLimit::MinAvailable(0);
        };
        match self.own.wholly_selected(workload, &self.budget.selector) {
            Some(_) => OpenLimit::OneAtATime,
            None => OpenLimit::MinAvailable((self.own.attainable(&self.budget.selector) - 1).max(0)),
        }
    }

    /// Takes the workload from under this budget, if `kept` covers as much of it.
    fn leave_to(&self, kept: &Budget) -> Option<Remedy> {
        if !self.own.are_all_selected_by(&kept.selector) {
            return None;
        }
        if self.is_own() && self.budget.manager.is_none() {
            let deletion = kubectl(self.pod, &["delete", &format!("pdb/{}", self.budget.name)])?;
            return Some(self.editing_budget(deletion, "kind", "Remove this budget"));
        }
        // Others that are under both are held as it is.
        self.exclude().filter(|_| self.others_lose_nothing() || self.others.are_all_selected_by(&kept.selector))
    }

    /// Whether they could go as well as now, once this workload's pods no longer count toward the budget.
    fn others_lose_nothing(&self) -> bool {
        let others = self.others.attainable(&self.budget.selector);
        others == 0 || self.budget.never_opens() || self.budget.limit.spares_one_of(others)
    }

    /// It fails if the budget has changed, since it would undo another workload's fix that was printed beside it.
    fn exclude(&self) -> Option<Remedy> {
        let (_, theirs) = self.own.told_from(&self.others)?;
        let added = LabelSelector::from(Selector::from(theirs.clone())).match_expressions?;
        let expressions = LabelSelector::from(self.narrowed(theirs)).match_expressions;
        let patch = json!([
            {"op": "test", "path": "/metadata/generation", "value": self.budget.generation},
            {"op": "add", "path": "/spec/selector/matchExpressions", "value": expressions},
        ]);
        let remedy = json_patch(self.pod, &format!("pdb/{}", self.budget.name), patch);
        let change = format!("Add {} to its selector's matchExpressions", json!(added.first()?));
        Some(self.editing_budget(remedy.filter(|_| self.budget.manager.is_none())?, "spec.selector", &change))
    }

    fn narrowed(&self, by: Expression) -> Selector {
        self.budget.selector.clone().into_iter().chain([by]).collect()
    }

    fn patch_budget(&self, spec: Value, change: &str) -> Option<Remedy> {
        let remedy = merge_patch(self.pod, &format!("pdb/{}", self.budget.name), spec);
        Some(self.editing_budget(remedy.filter(|_| self.budget.manager.is_none())?, self.budget.limit.field(), change))
    }

    fn editing_budget(&self, remedy: Remedy, field: &'static str, change: &str) -> Remedy {
        remedy.editing("PodDisruptionBudget", &self.budget.name, field, change)
    }
}

/// Of the spec of an object in the pod's namespace.
pub fn merge_patch(pod: &Pod, object: &str, spec: Value) -> Option<Remedy> {
    kubectl(pod, &["patch", object, "--type", "merge", "-p", &json!({"spec": spec}).to_string()])
}

fn json_patch(pod: &Pod, object: &str, patch: Value) -> Option<Remedy> {
    kubectl(pod, &["patch", object, "--type", "json", "-p", &patch.to_string()])
}

pub fn kubectl(pod: &Pod, words: &[&str]) -> Option<Remedy> {
    Remedy::kubectl(&[&["-n", &pod.namespace], words].concat())
}
