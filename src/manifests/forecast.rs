//! Has the live check's forecast judge the manifests, and finds the place of each verdict and of its fix.

use super::{
    Broken,
    budgets::{self, Settled},
    objects::{Object, Objects},
    workloads::{self, Maker},
};
use crate::{
    cluster::wire::{Namespace, Selecting},
    model::{Budgets, DO_NOT_DISRUPT, Finding, Reading, Reason, Restraints, printable},
    policy::{MoveFacts, Moving},
    report::{Bound, Forecast, Nodes, Prediction, Specs, Terms, Verdict},
};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub struct Outcome {
    /// The worst first.
    pub judged: Vec<Judged>,
    /// The namespace of each.
    pub workloads: Vec<String>,
    /// Of the custom resources that bear on no verdict.
    pub other_kinds: BTreeSet<String>,
}

#[derive(PartialEq, Serialize)]
pub struct Judged {
    #[serde(flatten)]
    pub prediction: Prediction,
    /// Of what is at fault.
    #[serde(flatten)]
    pub place: Place,
    /// All of them together lift it.
    pub changes: Vec<Change>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Place {
    pub file: String,
    pub line: u64,
}

#[derive(PartialEq, Serialize)]
pub struct Change {
    #[serde(flatten)]
    pub place: Place,
    pub change: String,
}

impl Place {
    fn of<'a>(object: &Object, path: impl IntoIterator<Item = &'a str>) -> Self {
        Self { file: object.file.clone(), line: object.line(path) }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

pub fn forecast(
    objects: &Objects,
    moving: &Moving,
    owner_label: Option<&str>,
    now: Timestamp,
) -> Result<Outcome, Broken> {
    let makers = workloads::makers(objects, now)?;
    let budgets = budgets::settle(objects, &makers, now)?;
    let (nodes, all) =
        (Nodes::Any(Terms::of(None, Bound::Unbounded, moving)), budgets.iter().map(|one| one.budget.clone()));
    let mut forecast = Forecast::new(nodes, Budgets::new(all.collect()), owner_label.map(Into::into), now);
    let annotated = workloads::annotated_pods(objects, &makers, now)?;
    makers.iter().chain(&annotated).flat_map(Maker::pods).for_each(|pod| forecast.add(&pod));

    let makers_by_uid: BTreeMap<_, _> = makers.iter().chain(&annotated).map(|maker| (&maker.pod.uid, maker)).collect();
    let mut judged = vec![];
    for prediction in forecast.finish(&Specs::new(), &move_facts(objects, &makers, now)?) {
        let Some(maker) = prediction.finding.pod_uid().and_then(|uid| makers_by_uid.get(uid)) else { continue };
        let uid = prediction.finding.objects.last().map(|object| &object.uid);
        let budget = budgets.iter().find(|one| Some(&one.budget.uid) == uid);
        let is_a_guess =
            prediction.finding.reason == Reason::PodDisruptionBudget && budget.is_some_and(|one| one.doubt.is_some());
        judged.extend((!is_a_guess).then(|| placed(prediction, maker, budget, objects)));
    }
    // The pods of one template have one fix here, even where each would need a command of its own.
    judged.dedup();
    judged.extend(budgets.iter().filter_map(|one| Some(unknown(one.object, one.doubt.as_ref()?))));
    let (unknowns, others): (Vec<_>, Vec<_>) =
        objects.custom.iter().partition(|object| workloads::may_make_pods(object));
    let why =
        "its operator may make pods and budgets that these manifests do not show. Run `check -n` once it is deployed";
    judged.extend(unknowns.iter().map(|object| unknown(object, why)));
    for Finding { owner, namespace, .. } in judged.iter_mut().map(|one| &mut one.prediction.finding) {
        let namespace = namespace.as_ref().and_then(|name| objects.get(name, "Namespace", name));
        let label =
            namespace.zip(owner_label).and_then(|(object, key)| object.value["metadata"]["labels"][key].as_str());
        *owner = owner.take().or(label.map(printable));
    }
    let other_kinds =
        others.iter().map(|object| printable(&object.id.kind)).filter(|kind| kind != "ScaledObject").collect();
    let workloads = makers.iter().map(|maker| maker.object).chain(unknowns).map(|object| object.namespace.clone());
    Ok(Outcome { judged, workloads: workloads.collect(), other_kinds })
}

/// Karpenter is taken to be running.
fn move_facts(objects: &Objects, makers: &[Maker], now: Timestamp) -> Result<MoveFacts, Broken> {
    let mut restraints = Restraints { karpenter_runs: true, ..Restraints::default() };
    for object in objects.of_kind("Service").chain(objects.of_kind("NetworkPolicy")) {
        restraints.selectors.extend(object.read::<Selecting>(json!({}), now)?.hash_selectors(&object.id.kind));
    }
    for object in objects.of_kind("Namespace") {
        restraints.refusing_namespaces.extend(object.read::<Namespace>(json!({}), now)?.name_if_it_refuses_moves());
    }
    let mut known = MoveFacts { restraints: Some(Ok(Arc::new(restraints))), ..MoveFacts::default() };
    for maker in makers {
        known.parents.extend(maker.parent(objects, now)?);
    }
    Ok(known)
}

/// A command would only be undone by the next deployment, so its edits take its place.
fn placed(mut prediction: Prediction, maker: &Maker, budget: Option<&Settled>, objects: &Objects) -> Judged {
    let finding = &mut prediction.finding;
    let place = match budget {
        Some(one) if finding.reason == Reason::PodDisruptionBudget => {
            Place::of(one.object, one.budget.limit.field().split('.'))
        }
        Some(one) => Place::of(one.object, ["spec", "selector"]),
        None => {
            Place::of(maker.object, maker.template.iter().copied().chain(["metadata", "annotations", DO_NOT_DISRUPT]))
        }
    };
    let mut changes = vec![];
    // A pod that ends needs none, and its edit could undo that of a workload under the same budget.
    let remedy = finding.remedy.take().filter(|_| !maker.pod.ends_by_itself);
    for edit in remedy.iter().flat_map(|remedy| remedy.edits()) {
        let object = objects.get(&maker.pod.namespace, &edit.object.kind, &edit.object.name);
        changes.extend(
            object
                .map(|object| Change { place: Place::of(object, edit.field.split('.')), change: edit.change.clone() }),
        );
    }
    let is_for_good = maker.pod.protected_until(Reading::Karpenters) == Some(Timestamp::MAX);
    if budget.is_none() && is_for_good && [Verdict::Never, Verdict::HoldsDrift].contains(&prediction.verdict) {
        let change = format!("Remove {DO_NOT_DISRUPT}, or give it a duration such as \"4h\"");
        changes.push(Change { place: place.clone(), change });
    }
    [finding.namespace, finding.pod] = [&maker.pod.namespace, &maker.pod.name].map(|name| Some(printable(name)));
    Judged { prediction: Prediction { nodes: BTreeSet::new(), ..prediction }, place, changes }
}

fn unknown(object: &Object, why: &str) -> Judged {
    let finding = Finding {
        namespace: Some(printable(&object.namespace)),
        workload: Some(printable(&object.id.to_string())),
        ..Finding::new(Reason::PodDisruptionBudget, &printable(&object.id.kind), &object.id.name, why)
    };
    let prediction = Prediction { finding, nodes: BTreeSet::new(), verdict: Verdict::Unknown };
    Judged { prediction, place: Place::of(object, ["kind"]), changes: vec![] }
}
