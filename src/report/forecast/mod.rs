//! Which Nodes could not be drained, from one look at each pod. It keeps only what it will report.

mod moves;
mod verdicts;

pub use verdicts::{Bound, Prediction, Terms, Verdict};

use crate::{
    model::{Budget, Coverage, Move, Node, Pod, Reading, Workload, WorkloadSpec},
    policy::{
        assess::{movable::Obstacle, steps::pods},
        facts::{Need, moves::MoveFacts},
    },
};
use jiff::Timestamp;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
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
    /// By namespace.
    budgets: BTreeMap<String, Vec<Budget>>,
    now: Timestamp,
    suspects: BTreeMap<Likeness, Alike>,
    moves: Vec<Move>,
    verdicts: Verdicts,
}

impl Forecast {
    pub fn new(
        nodes: BTreeMap<String, Terms>,
        all_budgets: Vec<Budget>,
        owner_label: Option<String>,
        now: Timestamp,
    ) -> Self {
        let mut budgets: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for budget in all_budgets {
            budgets.entry(budget.namespace.clone()).or_default().push(budget);
        }
        Self {
            budgets,
            now,
            suspects: BTreeMap::new(),
            moves: vec![],
            verdicts: Verdicts::new(nodes, owner_label, now),
        }
    }

    /// For a caller that goes through every pod of the cluster, and so need not ask for each budget's.
    pub fn count(&mut self, pod: &Pod) {
        for budget in self.budgets.get_mut(&pod.namespace).into_iter().flatten().filter(|budget| budget.covers(pod)) {
            Arc::make_mut(budget.coverage.get_or_insert_with(Arc::<Coverage>::default)).add(pod);
        }
    }

    pub fn add(&mut self, pod: &Pod) {
        if !self.verdicts.is_about(&pod.node) || pod.is_finished() || pod.deleted.is_some() {
            return;
        }
        let budgets = pods::budgets_of(pod, self.budgets.get(&pod.namespace).map_or(&[][..], Vec::as_slice));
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
        self.budgets.values_mut().flatten().filter(|one| names.contains(&(&one.namespace, &one.name))).collect()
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
        let budgets = self.budgets.get(&pod.namespace).map_or(&[][..], Vec::as_slice);
        moves::obstacle(pod, budgets, &self.moves, known, self.now)
    }

    /// By verdict, namespace and workload. `specs` are of the annotated workloads.
    pub fn finish(mut self, specs: &Specs, known: &MoveFacts) -> Vec<Prediction> {
        for (likeness, alike) in &self.suspects {
            let spec =
                likeness.workload.clone().and_then(|workload| specs.get(&(likeness.namespace.clone(), workload)));
            let obstacle = self.obstacle(&alike.example, known);
            let obstacle = obstacle.unwrap_or_else(|need| Some(Obstacle::Unknown(format!("{need:?}"))));
            let budgets = self.budgets.get(&likeness.namespace).map_or(&[][..], Vec::as_slice);
            if obstacle.is_none() && self.moves.iter().any(|one| one.has_detached(&alike.example)) {
                self.verdicts.note_move(&alike.example);
            } else {
                self.verdicts.judge(alike, budgets, spec, obstacle);
            }
        }
        self.verdicts.finish()
    }
}
