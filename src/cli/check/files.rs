//! `check -f`.

use super::{Args, text};
use crate::{
    cli::output::{count, say, wrapped},
    manifests::{self, Judged},
    model::printable,
    report::Verdict,
    settings::{Settings, Usage},
};
use anyhow::ensure;
use jiff::Timestamp;

pub fn run(settings: &Settings, args: &Args) -> anyhow::Result<()> {
    let (moving, owner_label) = (settings.moving(), settings.owners.owner_label.as_deref());
    let mut outcome = manifests::read(&args.files, args.selection.namespace())
        .and_then(|objects| manifests::forecast(&objects, &moving, owner_label, Timestamp::now()))
        .map_err(|broken| Usage(broken.to_string()))?;
    if let (Some(asked), Some(other)) = (args.selection.namespace(), outcome.workloads.first()) {
        let why = format!("no workload of these manifests is in {asked}. The first is in {}", printable(other));
        ensure!(outcome.workloads.iter().any(|its| its == asked), Usage(why));
    }
    outcome.judged.retain(|one| args.selection.matches(&one.prediction.finding));
    let judged = &outcome.judged;
    args.output.show(
        judged,
        || judged.iter().map(text::of_manifest).collect(),
        || text::manifests_as_markdown(judged),
    )?;

    let subject = |Judged { prediction, .. }: &Judged| {
        let finding = &prediction.finding;
        (prediction.verdict, (finding.namespace.clone(), finding.workload.clone().or(finding.pod.clone())))
    };
    let counts = text::count_by_worst(judged.iter().map(subject));
    outcome.workloads.retain(|its| args.selection.namespace().is_none_or(|namespace| namespace == its));
    let scope = args.selection.namespace().map_or(String::new(), |namespace| format!(" in {namespace}"));
    say(format_args!("Checked {}{scope}: {}.", count(outcome.workloads.len(), "workload"), text::summary(&counts)));
    if !outcome.other_kinds.is_empty() {
        let kinds = Vec::from_iter(outcome.other_kinds).join(", ");
        say(wrapped(&format!("These kinds are taken to make no pods, and were not checked: {kinds}."), "").trim_end());
    }
    let never = counts.get(&Verdict::Never).copied().unwrap_or(0);
    ensure!(never == 0, "{} would keep a Node from ever draining", count(never, "workload"));
    Ok(())
}
