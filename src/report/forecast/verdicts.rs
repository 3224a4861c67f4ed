//! What each cause means for its Nodes, as Karpenter and the Eviction API would have it.

use crate::{
    model::{
        Budget, Closed, DO_NOT_DISRUPT, Finding, Node, Pod, Reading, Reason, Remedy, Uid, WorkloadSpec, printable,
    },
    policy::{
        Moving,
        assess::{
            movable::Obstacle,
            phase::PodCause,
            steps::pods,
            wording::{about_pod, finding_of_pod, ignored_annotation, kubectl, merge_patch},
        },
    },
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};

const HOLDS_DRIFT: &str = "Karpenter will not begin to replace the Node for drift or consolidation";
const STAYS: &str =
    "A drain does not wait for it: it tolerates the disruption taint or is static, so it ends with the instance";

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    /// Until someone changes something.
    Never,
    /// It would be `Never`, but for the claim's `terminationGracePeriod`.
    AtDeadline,
    /// It may lift by itself.
    NotNow,
    /// It would be `Never` or `AtDeadline`, but its pod gets moved.
    Moves,
    /// It holds no drain, but keeps Karpenter from beginning one.
    HoldsDrift,
    /// It looks like a protection, and holds nothing.
    Unprotected,
    /// Manifests do not say how many pods there will be.
    Unknown,
}

/// One cause in one workload, with one of its pods as the example.
#[derive(Debug, PartialEq, Serialize)]
pub struct Prediction {
    #[serde(flatten)]
    pub finding: Finding,
    pub nodes: BTreeSet<String>,
    pub verdict: Verdict,
}

/// The Nodes that are checked.
pub enum Nodes {
    Named(BTreeMap<String, Terms>),
    /// Where the claims are not known.
    Any(Terms),
}

impl Nodes {
    fn terms(&self, node: &str) -> Option<Terms> {
        match self {
            Self::Named(nodes) => nodes.get(node).copied(),
            Self::Any(terms) => Some(*terms).filter(|_| !node.is_empty()),
        }
    }
}

/// What a Node's claim and NodePool say of its drain.
#[derive(Clone, Copy)]
pub struct Terms {
    pub bound: Bound,
    pub moves_pods: bool,
    /// Its NodePool's own table turns moving off.
    pub refuses_moves: bool,
}

impl Terms {
    pub fn of(nodepool: Option<&str>, bound: Bound, moving: &Moving) -> Self {
        Self { bound, moves_pods: moving.rule(nodepool).is_on, refuses_moves: moving.is_refused_by(nodepool) }
    }
}

/// Whether a Node's claim will get a deadline.
#[derive(Clone, Copy, PartialEq)]
pub enum Bound {
    ByDeadline,
    Unbounded,
}

/// Pods that have one verdict and one fix.
pub struct Alike {
    pub example: Pod,
    /// How many are on each Node.
    nodes: BTreeMap<String, i64>,
    /// Each that is annotated, as kubectl takes it.
    annotated: Vec<String>,
}

impl Alike {
    pub fn new(example: &Pod) -> Self {
        Self { example: example.clone(), nodes: BTreeMap::new(), annotated: vec![] }
    }

    pub fn add(&mut self, pod: &Pod) {
        *self.nodes.entry(pod.node.clone()).or_default() += 1;
        self.annotated.extend(pod.do_not_disrupt.as_ref().map(|_| format!("pod/{}", pod.name)));
    }

    /// The template is changed too, or the next pods would have it again.
    fn without_annotation(&self, spec: Option<&WorkloadSpec>) -> Option<Remedy> {
        let pod = Some(&self.example).filter(|pod| !pod.mirror)?;
        let removal = format!("{DO_NOT_DISRUPT}-");
        let names = self.annotated.iter().map(String::as_str);
        let of_pods = kubectl(pod, &["annotate"].into_iter().chain(names).chain([&*removal]).collect::<Vec<_>>());
        let Some(workload) = pod.workload.as_ref().filter(|workload| workload.has_replicas() || pod.daemon) else {
            return of_pods;
        };
        let template = json!({"template": {"metadata": {"annotations": {DO_NOT_DISRUPT: null}}}});
        let of_template = merge_patch(pod, &workload.path(), template);
        match spec {
            Some(spec) if !spec.template_is_do_not_disrupt || spec.manager.is_some() => of_pods,
            Some(spec) if spec.rolls_out => of_template,
            Some(_) | None => Remedy::in_turn([of_pods, of_template]),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    verdict: Verdict,
    namespace: Option<String>,
    /// A bare pod or a Node is a workload of its own.
    workload: String,
    reason: Reason,
    why: String,
    remedy: Option<Remedy>,
    not_movable: Option<String>,
}

/// The ready pods under an open budget that nothing would replace.
struct Unreplaced {
    allowed: i64,
    /// What it would allow with all its pods healthy.
    spare: i64,
    /// A DaemonSet's are replaced once a new Node comes.
    has_daemons: bool,
    /// By Node: how many, and the first.
    nodes: BTreeMap<String, (i64, Finding)>,
}

pub struct Verdicts {
    nodes: Nodes,
    owner_label: Option<String>,
    now: Timestamp,
    predictions: BTreeMap<Key, Prediction>,
    /// By budget.
    unreplaced: BTreeMap<Uid, Unreplaced>,
}

impl Verdicts {
    pub fn new(nodes: Nodes, owner_label: Option<String>, now: Timestamp) -> Self {
        Self { nodes, owner_label, now, predictions: BTreeMap::new(), unreplaced: BTreeMap::new() }
    }

    pub fn is_about(&self, node: &str) -> bool {
        self.nodes.terms(node).is_some()
    }

    pub fn judge_node(&mut self, Node { meta, do_not_disrupt, .. }: &Node) {
        if *do_not_disrupt && self.is_about(&meta.name) {
            let why = format!("the Node is annotated {DO_NOT_DISRUPT}=true. {HOLDS_DRIFT}. It holds no drain");
            let remedy = Remedy::kubectl(&["annotate", &format!("node/{}", meta.name), &format!("{DO_NOT_DISRUPT}-")]);
            let finding = Finding { remedy, ..Finding::new(Reason::DoNotDisrupt, "Node", &meta.name, why) };
            self.note(&meta.name, &finding.judged(Some(Obstacle::NoPod)), Verdict::HoldsDrift);
        }
    }

    /// For a pod that is detached, and waits for its replacement.
    pub fn note_move(&mut self, pod: &Pod) {
        let finding = about_pod(pod, Reason::PodDisruptionBudget, "it is being moved now".into(), None);
        self.note(&pod.node, &finding.judged(None::<Obstacle>), Verdict::Moves);
    }

    /// `budgets` are those of the pods' namespace, `spec` is their workload's, and `obstacle` keeps them from a move.
    pub fn judge(
        &mut self,
        alike: &Alike,
        budgets: &[Budget],
        spec: Option<&WorkloadSpec>,
        obstacle: Option<Obstacle>,
    ) {
        let pod = &alike.example;
        let owner = self.owner_label.as_ref().and_then(|label| pod.labels.get(label)).map(String::as_str);
        let ignored = ignored_annotation(pod).map(|why| about_pod(pod, Reason::DoNotDisrupt, why, owner));
        let mut found = Vec::from_iter(ignored.map(|finding| (finding, Verdict::Unprotected)));
        for cause in pods::predict(pod, budgets, Reading::Karpenters, self.now) {
            let mut finding = finding_of_pod(pod, &cause, owner);
            if matches!(cause, PodCause::DoNotDisrupt) {
                finding.remedy = alike.without_annotation(spec);
            }
            found.push(if pod.stays(self.now) {
                of_one_that_stays(finding)
            } else {
                (finding, verdict_of(pod, &cause))
            });
        }
        for (finding, verdict) in found {
            let finding = finding.judged(obstacle.as_ref());
            alike.nodes.keys().for_each(|node| self.note(node, &finding, verdict));
        }
        if let [budget] = pods::budgets_of(pod, budgets)[..] {
            self.count_if_unreplaced(alike, budget, owner);
        }
    }

    fn count_if_unreplaced(&mut self, alike: &Alike, budget: &Budget, owner: Option<&str>) {
        let pod = &alike.example;
        // A DaemonSet's pod is replaced only on a Node that is new.
        let is_unreplaced = (pod.workload.is_none() || pod.daemon) && !pod.ends_by_itself && !pod.stays(self.now);
        if !is_unreplaced || !pod.ready || budget.refuses(pod).is_some() {
            return;
        }
        let unreplaced = self.unreplaced.entry(budget.uid.clone()).or_insert(Unreplaced {
            allowed: budget.status.allowed,
            spare: budget.attainable() - budget.status.desired,
            has_daemons: false,
            nodes: BTreeMap::new(),
        });
        unreplaced.has_daemons |= pod.daemon;
        let finding = finding_of_pod(pod, &PodCause::Budget { budget, closed: Closed::NotReplaced }, owner);
        let finding = finding.judged(Some(Obstacle::NotOfADeployment));
        for (node, count) in &alike.nodes {
            unreplaced.nodes.entry(node.clone()).or_insert_with(|| (0, finding.clone())).0 += count;
        }
    }

    pub fn finish(mut self) -> Vec<Prediction> {
        for Unreplaced { allowed, spare, has_daemons, nodes } in std::mem::take(&mut self.unreplaced).into_values() {
            let in_all: i64 = nodes.values().map(|(count, _)| count).sum();
            for (node, (count, finding)) in nodes.into_iter().filter(|_| in_all > allowed) {
                // Which Node is left holding it depends on the order in which they go.
                let lasts = count > spare || (in_all > spare && !has_daemons);
                self.note(&node, &finding, if lasts { Verdict::Never } else { Verdict::NotNow });
            }
        }
        self.predictions.into_values().collect()
    }

    fn note(&mut self, node: &str, finding: &Finding, verdict: Verdict) {
        let Some(terms) = self.nodes.terms(node) else { return };
        let is_refused = terms.refuses_moves && finding.movable == Some(true);
        let finding = if is_refused { &finding.clone().judged(Some(Obstacle::NodePoolRefuses)) } else { finding };
        let verdict = match verdict {
            Verdict::Never if terms.moves_pods && finding.movable == Some(true) => Verdict::Moves,
            Verdict::Never if terms.bound == Bound::ByDeadline => Verdict::AtDeadline,
            verdict => verdict,
        };
        let key = Key {
            verdict,
            namespace: finding.namespace.clone(),
            workload: finding.workload.clone().or(finding.pod.clone()).unwrap_or(finding.name.clone()),
            reason: finding.reason,
            why: finding.why.clone(),
            remedy: finding.remedy.clone(),
            not_movable: finding.not_movable.clone(),
        };
        let new = || Prediction { finding: finding.clone(), nodes: BTreeSet::new(), verdict };
        self.predictions.entry(key).or_insert_with(new).nodes.insert(node.into());
    }
}

/// Nobody evicts it, so no budget is asked. Karpenter still heeds its annotation when it picks Nodes to replace.
fn of_one_that_stays(finding: Finding) -> (Finding, Verdict) {
    let why = |meaning: &str| printable(&format!("{}. {meaning}. {STAYS}", finding.why));
    if finding.reason == Reason::DoNotDisrupt {
        let why = why(&format!("{HOLDS_DRIFT}, unless a terminationGracePeriod lets it for drift"));
        (Finding { why, ..finding }, Verdict::HoldsDrift)
    } else {
        (Finding { why: why("That holds no drift"), remedy: None, ..finding }, Verdict::Unprotected)
    }
}

fn verdict_of(pod: &Pod, cause: &PodCause) -> Verdict {
    let lasts = match cause {
        PodCause::DoNotDisrupt => pod.protected_until(Reading::Karpenters) == Some(Timestamp::MAX),
        PodCause::Budget { budget, .. } => budget.never_opens(),
        PodCause::SeveralBudgets(_) => true,
        PodCause::UnlistedBudget(_)
        | PodCause::EvictionRefused(_)
        | PodCause::DeletionRefused(_)
        | PodCause::Finalizer(_) => false,
    };
    if lasts && !pod.ends_by_itself { Verdict::Never } else { Verdict::NotNow }
}
