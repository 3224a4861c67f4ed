//! Why a pod does not leave, and what its owner can run to let it.

use super::budget_fixes::{kubectl, opening, untangling};
use crate::{
    model::{
        Budget, Closed, DO_NOT_DISRUPT, Finding, Limit, ObjectRef, Pod, Reading, Reason, TimeExt, finalizer_removal,
        printable, shortened,
    },
    policy::assess::phase::PodCause,
};
use jiff::Timestamp;

/// Leaves room in a condition for the remedy.
const QUOTED_CHARS: usize = 280;

pub fn finding_of_pod(pod: &Pod, cause: &PodCause, owner: Option<&str>) -> Finding {
    let object = format!("pod/{}", pod.name);
    let of_pod = |reason, why: String, remedy| Finding { remedy, ..about_pod(pod, reason, why, owner) };
    let of_budgets = |reason, name: &str, budgets: &[&Budget], why, remedy| Finding {
        kind: "PodDisruptionBudget".into(),
        name: printable(name),
        objects: std::iter::once(pod.into()).chain(budgets.iter().map(|budget| reference(budget))).collect(),
        ..of_pod(reason, why, remedy)
    };
    match cause {
        PodCause::DoNotDisrupt => {
            let aside = match pod.protected_until(Reading::Karpenters) {
                None => ", which nodeclaim-reaper honours and Karpenter does not",
                Some(until) if until < Timestamp::MAX => ", which Karpenter honours from 1.12",
                Some(_) => "",
            };
            let remedy = kubectl(pod, &["annotate", &object, &format!("{DO_NOT_DISRUPT}-")]);
            of_pod(Reason::DoNotDisrupt, format!("{}{aside}", annotated(pod)), remedy)
        }
        PodCause::Budget { budget, closed } => {
            let why = format!("{}, since {}", allows_none(pod, &budget.name), because(pod, budget, *closed));
            let why = why + &managed(&[budget]);
            of_budgets(Reason::PodDisruptionBudget, &budget.name, &[budget], why, opening(pod, budget, *closed))
        }
        PodCause::UnlistedBudget(name) => {
            of_budgets(Reason::PodDisruptionBudget, name, &[], allows_none(pod, name), None)
        }
        PodCause::SeveralBudgets(budgets) => {
            let names: Vec<_> = budgets.iter().map(|budget| budget.name.as_str()).collect();
            let why = format!(
                "PodDisruptionBudgets {} cover it together, and a pod with more than one cannot be evicted{}",
                names.join(" and "),
                managed(budgets)
            );
            of_budgets(Reason::EvictionRefused, names.last().unwrap_or(&""), budgets, why, untangling(pod, budgets))
        }
        PodCause::EvictionRefused(answer) => {
            let why = format!("its eviction is refused ({})", shortened(answer, QUOTED_CHARS));
            of_pod(Reason::EvictionRefused, why, kubectl(pod, &["delete", &object]))
        }
        PodCause::DeletionRefused(answer) => {
            let why = format!("admission refuses to delete it for the deadline ({})", shortened(answer, QUOTED_CHARS));
            of_pod(Reason::EvictionRefused, why, None)
        }
        PodCause::Finalizer(index) => {
            let finalizer = &pod.finalizers[*index];
            let patch = finalizer_removal(finalizer, *index);
            let why = format!("it has been deleted, and the finalizer {finalizer} keeps it");
            of_pod(Reason::Finalizer, why, kubectl(pod, &["patch", &object, "--type", "json", "-p", &patch]))
        }
    }
}

/// With no remedy.
pub fn about_pod(pod: &Pod, reason: Reason, why: String, owner: Option<&str>) -> Finding {
    Finding {
        namespace: Some(pod.namespace.clone()),
        pod: Some(pod.name.clone()),
        workload: pod.workload.as_ref().map(|workload| printable(&workload.to_string())),
        owner: owner.map(printable),
        objects: vec![pod.into()],
        ..Finding::new(reason, "Pod", &pod.name, why)
    }
}

fn annotated(pod: &Pod) -> String {
    format!("it is annotated {DO_NOT_DISRUPT}={}", shortened(pod.do_not_disrupt.as_deref().unwrap_or_default(), 64))
}

/// Where Karpenter cannot read its `do-not-disrupt`: what that means, and what to write.
pub fn ignored_annotation(pod: &Pod) -> Option<String> {
    let value = pod.do_not_disrupt.as_deref()?;
    if value.eq_ignore_ascii_case("false") || pod.protected_until(Reading::Karpenters).is_some() {
        return None;
    }
    let duration = match pod.protected_until(Reading::Lenient).map(|until| (until, until.after(pod.started).as_secs()))
    {
        Some((until, _)) if until == Timestamp::MAX => None,
        Some((_, seconds @ 1..)) if seconds % 3600 == 0 => Some(format!("\"{}h\"", seconds / 3600)),
        Some((_, seconds @ 1..)) => Some(format!("\"{seconds}s\"")),
        Some(_) | None => Some("a duration such as \"2h\"".into()),
    };
    let or = duration.map_or(String::new(), |duration| format!(" or, from Karpenter 1.12, {duration}"));
    Some(printable(&format!(
        "{}, which protects nothing: Karpenter evicts the pod. Write \"true\"{or}",
        annotated(pod)
    )))
}

fn allows_none(pod: &Pod, budget: &str) -> String {
    format!("PodDisruptionBudget {}/{budget} allows no eviction", pod.namespace)
}

fn managed(budgets: &[&Budget]) -> String {
    let note = |budget: &&Budget| {
        Some(format!(". {} manages budget {}, and would undo a change to it", budget.manager.as_ref()?, budget.name))
    };
    budgets.iter().filter_map(note).collect()
}

fn because(pod: &Pod, budget: &Budget, closed: Closed) -> String {
    let (limit, coverage) = (&budget.limit, budget.coverage.as_deref());
    let spec = pod.workload.as_ref().and_then(|workload| coverage?.specs.get(workload));
    let wanted = if matches!(limit, Limit::MinAvailable(_)) {
        spec.map(|spec| spec.replicas)
    } else {
        Some(budget.status.expected)
    };
    let mut others =
        coverage.iter().flat_map(|coverage| coverage.workloads()).filter(|one| Some(*one) != pod.workload.as_ref());
    match (closed, budget.attainable()) {
        (Closed::NoSpare, selected) if let Some(wanted) = wanted.filter(|wanted| *wanted > selected) => {
            format!("{limit} and it selects only {selected} of {wanted} replicas")
        }
        (Closed::NoSpare, _) if matches!(limit, Limit::MaxUnavailable(_)) => limit.to_string(),
        (Closed::NoSpare, 1) => format!("{limit} and there is one replica"),
        (Closed::NoSpare, replicas) => format!("{limit} and there are {replicas} replicas"),
        (Closed::Uncountable, _) if let Some(other) = others.find(|other| !other.has_replicas()) => {
            format!("{limit} and it also selects pods of {other}, with no replica count to measure that against")
        }
        (Closed::Uncountable, _) => format!("{limit} and its pods have no replica count to measure that against"),
        (Closed::PodUnready, _) => "the pod is not ready and unhealthyPodEvictionPolicy is not AlwaysAllow".into(),
        (Closed::OthersUnready, _) => "other replicas are not ready".into(),
        (Closed::NotReplaced, _) => format!("{limit} and nothing replaces the pods that go first"),
        (Closed::InUse, _) => "other evictions have used it up for now".into(),
    }
}

fn reference(budget: &Budget) -> ObjectRef {
    ObjectRef {
        api_version: "policy/v1",
        kind: "PodDisruptionBudget",
        namespace: Some(budget.namespace.clone()),
        name: budget.name.clone(),
        uid: budget.uid.clone(),
    }
}
