//! Why a pod does not leave, and what its owner can run to let it.

use super::shell;
use crate::{
    model::{Budget, Closed, Finding, Limit, ObjectRef, Pod, Reason, printable, shortened},
    policy::phase::PodCause,
};

/// Leaves room in a condition for the remedy.
const QUOTED_CHARS: usize = 280;

pub fn finding_of_pod(pod: &Pod, cause: &PodCause, owner: Option<&str>) -> Finding {
    let object = format!("pod/{}", pod.name);
    let about_pod = |reason, why: String, remedy| Finding { remedy, ..Finding::new(reason, "Pod", &pod.name, why) };
    let about_budget = |reason, name, why: String, remedy| Finding {
        remedy,
        ..Finding::new(reason, "PodDisruptionBudget", name, why)
    };
    let mut objects = vec![ObjectRef::from(pod)];
    let finding = match cause {
        PodCause::DoNotDisrupt => {
            let value = shortened(pod.do_not_disrupt.as_deref().unwrap_or_default(), 64);
            let why = format!("it is annotated karpenter.sh/do-not-disrupt={value}");
            about_pod(Reason::DoNotDisrupt, why, kubectl(pod, &["annotate", &object, "karpenter.sh/do-not-disrupt-"]))
        }
        PodCause::Budget { budget, closed } => {
            objects.push(reference(budget));
            let why = format!("{}, since {}", allows_none(pod, &budget.name), because(budget, *closed));
            about_budget(Reason::PodDisruptionBudget, &budget.name, why, opening(pod, budget, *closed))
        }
        PodCause::UnlistedBudget(name) => about_budget(Reason::PodDisruptionBudget, name, allows_none(pod, name), None),
        PodCause::SeveralBudgets(budgets) => {
            objects.extend(budgets.iter().map(|budget| reference(budget)));
            let names: Vec<_> = budgets.iter().map(|budget| budget.name.as_str()).collect();
            let why = format!(
                "PodDisruptionBudgets {} cover it together, and a pod with more than one cannot be evicted",
                names.join(" and ")
            );
            let spare: Vec<_> = names.iter().skip(1).map(|name| format!("pdb/{name}")).collect();
            let words: Vec<_> = ["delete"].into_iter().chain(spare.iter().map(String::as_str)).collect();
            about_budget(Reason::EvictionRefused, names.last().unwrap_or(&""), why, kubectl(pod, &words))
        }
        PodCause::EvictionRefused(answer) => {
            let why = format!("its eviction is refused ({})", shortened(answer, QUOTED_CHARS));
            about_pod(Reason::EvictionRefused, why, kubectl(pod, &["delete", &object]))
        }
        PodCause::DeletionRefused(answer) => {
            let why = format!("admission refuses to delete it for the deadline ({})", shortened(answer, QUOTED_CHARS));
            about_pod(Reason::EvictionRefused, why, None)
        }
        PodCause::Finalizer(index) => {
            let finalizer = &pod.finalizers[*index];
            let patch = shell::removal(finalizer, *index);
            let why = format!("it has been deleted, and the finalizer {finalizer} keeps it");
            about_pod(Reason::Finalizer, why, kubectl(pod, &["patch", &object, "--type", "json", "-p", &patch]))
        }
    };
    Finding {
        namespace: Some(pod.namespace.clone()),
        pod: Some(pod.name.clone()),
        workload: pod.workload.as_ref().map(|workload| printable(&workload.to_string())),
        owner: owner.map(printable),
        objects,
        ..finding
    }
}

fn allows_none(pod: &Pod, budget: &str) -> String {
    format!("PodDisruptionBudget {}/{budget} allows no eviction", pod.namespace)
}

fn because(budget: &Budget, closed: Closed) -> String {
    let limit = &budget.limit;
    match (closed, budget.status.expected) {
        (Closed::NoSpare, _) if matches!(limit, Limit::MaxUnavailable(_)) => limit.to_string(),
        (Closed::NoSpare, 1) => format!("{limit} and there is one replica"),
        (Closed::NoSpare, replicas) => format!("{limit} and there are {replicas} replicas"),
        (Closed::Uncountable, _) => format!("{limit} and its pods have no replica count to measure that against"),
        (Closed::PodUnready, _) => "the pod is not ready and unhealthyPodEvictionPolicy is not AlwaysAllow".into(),
        (Closed::OthersUnready, _) => "other replicas are not ready".into(),
        (Closed::NotReplaced, _) => format!("{limit} and nothing replaces the pods that go first"),
        (Closed::InUse, _) => "other evictions have used it up for now".into(),
    }
}

/// The smallest change that opens the budget for good. No command makes unready replicas ready.
fn opening(pod: &Pod, budget: &Budget, closed: Closed) -> Option<String> {
    let patch = |spec: &str| {
        let (object, patch) = (format!("pdb/{}", budget.name), format!(r#"{{"spec":{{{spec}}}}}"#));
        kubectl(pod, &["patch", &object, "--type", "merge", "-p", &patch])
    };
    let scalable = pod
        .workload
        .as_ref()
        .filter(|_| ["Deployment", "StatefulSet", "ReplicaSet"].iter().any(|kind| pod.is_of(kind)));
    match (closed, &budget.limit, scalable) {
        (Closed::NoSpare, Limit::MinAvailable(least), Some(workload)) => {
            let object = format!("{}/{}", workload.kind.to_lowercase(), workload.name);
            kubectl(pod, &["scale", &object, &format!("--replicas={}", least + 1)])
        }
        (Closed::NoSpare, Limit::MinAvailableShare(_) | Limit::MaxUnavailable(_), _) => {
            patch(r#""minAvailable":null,"maxUnavailable":1"#)
        }
        (Closed::Uncountable, ..) if !pod.ready => {
            patch(r#""maxUnavailable":null,"minAvailable":0,"unhealthyPodEvictionPolicy":"AlwaysAllow""#)
        }
        (Closed::NoSpare | Closed::Uncountable | Closed::NotReplaced, ..) => {
            patch(r#""maxUnavailable":null,"minAvailable":0"#)
        }
        (Closed::PodUnready, ..) => patch(r#""unhealthyPodEvictionPolicy":"AlwaysAllow""#),
        (Closed::OthersUnready | Closed::InUse, ..) => None,
    }
}

fn kubectl(pod: &Pod, words: &[&str]) -> Option<String> {
    shell::command(&[&["kubectl", "-n", &pod.namespace], words].concat())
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
