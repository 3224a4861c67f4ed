//! `check` for a terminal and for a ticket.

use crate::{
    cli::{
        blockers::Paragraph,
        clusters::Keyed,
        markdown,
        output::{cell, wrapped},
    },
    manifests::Judged,
    model::Finding,
    report::{Prediction, Verdict},
};
use console::{StyledObject, style};
use std::collections::BTreeMap;

fn styled(verdict: Verdict) -> StyledObject<Verdict> {
    match verdict {
        Verdict::Never => style(verdict).red().bold(),
        Verdict::Moves => style(verdict).green(),
        _ => style(verdict).yellow(),
    }
}

pub fn of_prediction(prediction: &Keyed<Prediction>) -> String {
    let Prediction { finding, nodes, verdict } = &prediction.item;
    let paragraph = Paragraph {
        lead: &styled(*verdict),
        finding,
        verb: if matches!(verdict, Verdict::Unprotected | Verdict::Moves) { "On" } else { "Holds" },
        nodes,
        to_move: (*verdict < Verdict::Moves).then_some("give --move-pods to run or terminate"),
        shows_fix: *verdict != Verdict::Moves,
    };
    paragraph.as_text(prediction)
}

/// It opens as a compiler's message does, which editors and CI link to the line.
pub fn of_manifest(judged: &Judged) -> String {
    let Prediction { finding, verdict, .. } = &judged.prediction;
    let mut text = format!(
        "{}: {}: {} in {}\n",
        judged.place,
        styled(*verdict),
        subject(finding),
        cell(finding.namespace.as_ref())
    );
    text += &wrapped(&format!("Why: {}", finding.why), "  ");
    if *verdict == Verdict::Never && finding.movable == Some(true) {
        text += "  If the cluster's operator moves pods, this holds nothing: check with --move-pods\n";
    }
    text.extend(changes(judged).iter().map(|change| format!("  Fix at {change}\n")));
    text + "\n"
}

fn changes(judged: &Judged) -> Vec<String> {
    let changes = judged.changes.iter().filter(|_| judged.prediction.verdict != Verdict::Moves);
    changes.map(|one| format!("{}: {}", one.place, one.change)).collect()
}

fn subject(finding: &Finding) -> String {
    let bare = finding.pod.as_ref().map(|pod| format!("Pod/{pod}"));
    finding.workload.clone().or(bare).unwrap_or(format!("{}/{}", finding.kind, finding.name))
}

fn row(Prediction { finding, verdict, .. }: &Prediction, place: String, fix: String) -> [String; 7] {
    let [namespace, owner] = [&finding.namespace, &finding.owner].map(|text| cell(text.as_ref()));
    [verdict.to_string(), subject(finding), namespace, owner, place, finding.why.clone(), fix]
}

fn header(place: &'static str) -> [&'static str; 7] {
    ["VERDICT", "WORKLOAD", "NAMESPACE", "OWNER", place, "WHY", "FIX"]
}

pub fn as_markdown(predictions: &[Keyed<Prediction>]) -> String {
    let nodes = |one: &Keyed<Prediction>| Vec::from_iter(one.nodes.iter().map(|node| one.qualified(node))).join(", ");
    markdown::table(
        header("NODES"),
        predictions.iter().map(|one| row(one, nodes(one), cell(one.finding.remedy.as_ref()))),
    )
}

pub fn manifests_as_markdown(judged: &[Judged]) -> String {
    let rows = judged.iter().map(|one| row(&one.prediction, one.place.to_string(), changes(one).join(". ")));
    markdown::table(header("PLACE"), rows)
}

/// Each subject counts under its worst verdict.
pub fn count_by_worst<T: Ord>(verdicts: impl Iterator<Item = (Verdict, T)>) -> BTreeMap<Verdict, usize> {
    let mut worst = BTreeMap::new();
    for (verdict, subject) in verdicts {
        worst.entry(subject).and_modify(|known: &mut Verdict| *known = verdict.min(*known)).or_insert(verdict);
    }
    let mut counts = BTreeMap::from([Verdict::Never, Verdict::AtDeadline, Verdict::NotNow].map(|verdict| (verdict, 0)));
    worst.into_values().for_each(|verdict| *counts.entry(verdict).or_default() += 1);
    counts
}

pub fn summary(counts: &BTreeMap<Verdict, usize>) -> String {
    Vec::from_iter(counts.iter().map(|(verdict, count)| format!("{count} {verdict}"))).join(", ")
}
