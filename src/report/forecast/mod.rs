//! Which Nodes could not be drained, from one look at each pod. It keeps only what it will report.

mod verdicts;

pub use verdicts::{Bound, Nodes, Prediction, Terms, Verdict};

use super::movable::obstacle;
use crate::{
    model::{Budget, Budgets, Move, Node, Pod, Reading, Workload, WorkloadSpec},
    policy::{
        assess::{movable::Obstacle, steps::pods},
        facts::{Need, moves::MoveFacts},
    },
};
use jiff::Timestamp;
use std::collections::{BTreeMap, BTreeSet};
use verdicts::{Alike, Verdicts};

/// What pods must share to have one verdict and one fix.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness {
    namespace: String,
    workload: Option<Workload>,
    /// Of one that is bare or not ready, whose fix may be about it alone.
    name: Option<String>,
    budgets: Vec<String>,
    annotation: Option<String>,
    is_protected: bool,
    stays: bool,
    refuses_moves: bool,
}

/// By namespace.
pub type Specs = BTreeMap<(String, Workload), WorkloadSpec>;

pub struct Forecast {
    pub budgets: Budgets,
    now: Timestamp,
    suspects: BTreeMap<Likeness, Alike>,
    moves: Vec<Move>,
    verdicts: Verdicts,
}

impl Forecast {
    pub fn new(nodes: Nodes, budgets: Budgets, owner_label: Option<String>, now: Timestamp) -> Self {
        Self {
            budgets,
            now,
            suspects: BTreeMap::new(),
            moves: vec![],
            verdicts: Verdicts::new(nodes, owner_label, now),
        }
    }

    pub fn add(&mut self, pod: &Pod) {
        if !self.verdicts.is_about(&pod.node) || pod.is_finished() || pod.deleted.is_some() {
            return;
        }
        let budgets = pods::budgets_of(pod, self.budgets.of(&pod.namespace));
        let may_be_held = match budgets[..] {
            [] => false,
            [only] => only.refuses(pod).is_some() || pod.workload.is_none() || pod.daemon,
            [_, _, ..] => true,
        };
        if !may_be_held && pod.do_not_disrupt.is_none() {
            return;
        }
        let likeness = Likeness {
            namespace: pod.namespace.clone(),
            workload: pod.workload.clone(),
            name: (pod.workload.is_none() || !pod.ready).then(|| pod.name.clone()),
            budgets: budgets.iter().map(|budget| budget.name.clone()).collect(),
            annotation: pod.do_not_disrupt.clone(),
            is_protected: pod.is_do_not_disrupt(Reading::Karpenters, self.now),
            stays: pod.stays(self.now),
            refuses_moves: pod.refuses_moves,
        };
        self.suspects.entry(likeness).or_insert_with(|| Alike::new(pod)).add(pod);
    }

    pub fn add_node(&mut self, node: &Node) {
        self.moves.extend(node.moves());
        self.verdicts.judge_node(node);
    }

    /// Those whose verdicts and fixes depend on their coverage.
    pub fn budgets_in_question(&mut self) -> Vec<&mut Budget> {
        let names = self.suspects.keys().flat_map(|one| one.budgets.iter().map(|name| (&one.namespace, name)));
        let names: BTreeSet<_> = names.collect();
        self.budgets.iter_mut().filter(|one| names.contains(&(&one.namespace, &one.name))).collect()
    }

    /// Those whose template may hold the `do-not-disrupt` of their pods, with their namespaces.
    pub fn annotated_workloads(&self) -> BTreeSet<(String, Workload)> {
        let annotated = self.suspects.keys().filter(|one| one.is_protected);
        annotated.filter_map(|one| Some((one.namespace.clone(), one.workload.clone()?))).collect()
    }

    /// What must still be read to tell which pods could be moved.
    pub fn needs(&self, known: &MoveFacts) -> BTreeSet<Need> {
        self.suspects.values().filter_map(|alike| self.obstacle(&alike.example, known).err()).collect()
    }

    fn obstacle(&self, pod: &Pod, known: &MoveFacts) -> Result<Option<Obstacle>, Need> {
        obstacle(pod, self.budgets.of(&pod.namespace), &self.moves, known, Timestamp::MIN, self.now)
    }

    /// By verdict, namespace and workload. `specs` are of the annotated workloads.
    pub fn finish(mut self, specs: &Specs, known: &MoveFacts) -> Vec<Prediction> {
        for (likeness, alike) in &self.suspects {
            let spec =
                likeness.workload.clone().and_then(|workload| specs.get(&(likeness.namespace.clone(), workload)));
            let obstacle = self.obstacle(&alike.example, known);
            let obstacle = obstacle.unwrap_or_else(|need| Some(Obstacle::Unknown(format!("{need:?}"))));
            let budgets = self.budgets.of(&likeness.namespace);
            if obstacle.is_none() && self.moves.iter().any(|one| one.has_detached(&alike.example)) {
                self.verdicts.note_move(&alike.example);
            } else {
                self.verdicts.judge(alike, budgets, spec, obstacle);
            }
        }
        self.verdicts.finish()
    }
}
