//! Whose pods a budget selects. Its status only counts them, and counts finished ones too.

use super::{Pod, Workload, WorkloadSpec};
use kube::core::{Expression, Selector, SelectorExt};
use std::collections::{BTreeMap, BTreeSet};

/// Controllers give these another value for each pod or revision, so only their presence says whose a pod is.
const PASSING_LABELS: [&str; 9] = [
    "pod-template-hash",
    "rollouts-pod-template-hash",
    "controller-revision-hash",
    "pod-template-generation",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "controller-uid",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    members: BTreeMap<Member, Count>,
    /// Of the workloads that could be read.
    pub specs: BTreeMap<Workload, WorkloadSpec>,
}

/// Pods that nothing tells apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    workload: Option<Workload>,
    labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Count {
    /// Ready, or able to become so.
    live: i64,
    ready: i64,
}

impl Member {
    fn of(pod: &Pod) -> Self {
        let mut labels = pod.labels.clone();
        labels
            .iter_mut()
            .filter(|(key, _)| PASSING_LABELS.contains(&key.as_str()))
            .for_each(|(_, value)| value.clear());
        Self { workload: pod.workload.clone(), labels }
    }

    /// Bare pods with the same labels count as one workload.
    fn is_kin_of(&self, other: &Self) -> bool {
        self.workload == other.workload && (self.workload.is_some() || self.labels == other.labels)
    }
}

impl Coverage {
    pub fn add(&mut self, pod: &Pod) {
        // A finished pod matters only through its owner, whose replicas the budget's controller still looks up.
        if pod.is_finished() && pod.workload.is_none() {
            return;
        }
        // A ReplicaSet or a Job has replaced a stopping pod already. Others wait until it has gone.
        let is_replaced = ["Deployment", "Rollout", "ReplicaSet", "Job"].iter().any(|kind| pod.is_of(kind));
        let will_be_back = pod.workload.is_some() && !is_replaced;
        let count = self.members.entry(Member::of(pod)).or_default();
        count.live += i64::from(!pod.is_finished() && (pod.deleted.is_none() || will_be_back));
        count.ready += i64::from(pod.ready && pod.deleted.is_none());
    }

    pub fn workloads(&self) -> BTreeSet<&Workload> {
        self.members.keys().filter_map(|member| member.workload.as_ref()).collect()
    }

    /// How many of the pods could be healthy at once. `selector` is the budget's.
    pub fn attainable(&self, selector: &Selector) -> i64 {
        let mut live = BTreeMap::<_, i64>::new();
        for (member, count) in &self.members {
            *live.entry(member.workload.as_ref()).or_default() += count.live;
        }
        let wanted = |workload: Option<&Workload>| Some(self.wholly_selected(workload?, selector)?.replicas);
        live.into_iter().map(|(workload, live)| live.max(wanted(workload).unwrap_or(0))).sum()
    }

    /// Its spec, if each pod that it makes is selected. That is not so where a budget picks out a leader.
    pub fn wholly_selected(&self, workload: &Workload, selector: &Selector) -> Option<&WorkloadSpec> {
        self.specs.get(workload).filter(|spec| selector.matches(&spec.template_labels))
    }

    /// The pods of that pod's workload, and all others.
    pub fn split(&self, pod: &Pod) -> (Self, Self) {
        let example = Member::of(pod);
        let (own, others) = self.members.clone().into_iter().partition(|(member, _)| member.is_kin_of(&example));
        (Self { members: own, specs: self.specs.clone() }, Self { members: others, specs: self.specs.clone() })
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn are_all_selected_by(&self, selector: &Selector) -> bool {
        self.members.keys().all(|member| selector.matches(&member.labels))
    }

    pub fn ready(&self) -> i64 {
        self.members.values().map(|count| count.ready).sum()
    }

    /// Leaves out those that will not be replaced, or that end by themselves.
    pub fn ready_for_good(&self) -> i64 {
        let lasts = |member: &Member| member.workload.as_ref().is_some_and(|workload| workload.kind != "Job");
        self.members.iter().filter(|(member, _)| lasts(member)).map(|(_, count)| count.ready).sum()
    }

    /// A condition on one label that all these pods meet and none of `others`, with its opposite.
    pub fn told_from(&self, others: &Self) -> Option<(Expression, Expression)> {
        let mut candidates = vec![];
        let labels = &self.members.keys().next()?.labels;
        for (key, value) in labels.iter().filter(|(key, _)| !PASSING_LABELS.contains(&key.as_str())) {
            let values = BTreeSet::from([value.clone()]);
            candidates.push((Expression::In(key.clone(), values.clone()), Expression::NotIn(key.clone(), values)));
        }
        let presence = |key: &String| (Expression::Exists(key.clone()), Expression::DoesNotExist(key.clone()));
        let their_keys = others.members.keys().take(1).flat_map(|member| member.labels.keys());
        candidates.extend(their_keys.map(presence).map(|(has, lacks)| (lacks, has)));
        candidates.extend(labels.keys().map(presence));
        let all_meet = |pods: &Self, test: &Expression| pods.members.keys().all(|member| test.matches(&member.labels));
        candidates.into_iter().find(|(ours, theirs)| all_meet(self, ours) && all_meet(others, theirs))
    }
}
