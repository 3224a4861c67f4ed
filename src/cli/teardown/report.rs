//! What a teardown has removed and what it has left.

use crate::{
    cli::output::{aligned, count},
    model::{Kind, Remedy, printable},
    policy::Policy,
    report::leftovers::{Found, Leftover, Removal, Thing},
};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Default, Serialize)]
pub struct Report {
    /// In a dry run, what would be.
    removed: Vec<Named>,
    /// `None` where it stopped before it had looked.
    left: Option<Vec<Left>>,
    /// The kinds that could not be listed, and why.
    unknown: BTreeMap<Kind, String>,
}

#[derive(Serialize)]
struct Named {
    kind: Kind,
    name: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Left {
    #[serde(flatten)]
    named: Named,
    why: String,
    /// Whether `--all` is meant to see it gone, as opposed to only listing it.
    removed_by_all: bool,
    command: Option<Remedy>,
}

impl From<&Thing> for Named {
    fn from(thing: &Thing) -> Self {
        Self { kind: thing.kind(), name: printable(thing.name()) }
    }
}

impl Report {
    pub fn new<'a>(
        removed: impl Iterator<Item = &'a Thing>,
        left: &[Leftover],
        found: &Found,
        policy: &Policy,
    ) -> Self {
        let describe = |Leftover { thing, removal }: &Leftover| Left {
            named: thing.into(),
            why: match removal {
                Removal::Now => "--all removes it".into(),
                Removal::Waits(why) | Removal::Never(why) | Removal::Unproved(why) => why.clone(),
            },
            removed_by_all: matches!(removal, Removal::Now | Removal::Waits(_)),
            command: thing
                .command(policy)
                .filter(|_| found.mismatch.is_none() && !matches!(removal, Removal::Unproved(_))),
        };
        Self {
            removed: removed.map(Named::from).collect(),
            left: Some(left.iter().map(describe).collect()),
            unknown: found.unknown.iter().map(|(kind, fault)| (*kind, fault.message.clone())).collect(),
        }
    }

    pub fn cut_short(removed: &[Thing]) -> Self {
        Self { removed: removed.iter().map(Named::from).collect(), ..Self::default() }
    }

    pub fn count_removed(&self) -> usize {
        self.removed.len()
    }

    pub fn removed_as_text(&self, heading: &str) -> String {
        let lines: String = self.removed.iter().map(|Named { kind, name }| format!("  {kind}\t{name}\n")).collect();
        if lines.is_empty() { lines } else { format!("{heading}\n{}\n", aligned(&lines)) }
    }

    pub fn left_as_text(&self, heading: &str) -> String {
        let entry = |Left { named: Named { kind, name }, why, command, .. }: &Left| {
            format!("  {kind} {name}: {why}\n")
                + &command.as_ref().map_or(String::new(), |line| format!("    {line}\n"))
        };
        let entries: String = self.left.iter().flatten().map(entry).collect();
        if entries.is_empty() { entries } else { format!("{heading}\n{entries}") }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.unknown.iter().map(|(kind, why)| format!("Whether any {kind} objects remain is unknown: {why}"))
    }

    /// Why `--all` has not finished, if it has not. Volumes are not its to remove.
    pub fn shortfall(&self) -> Option<String> {
        let left = self.left.iter().flatten().filter(|left| left.removed_by_all);
        let left = left.map(|Left { named: Named { kind, name }, why, .. }| format!("\n{kind} {name}: {why}"));
        let unknown = self.unknown.iter().filter(|(kind, _)| **kind != Kind::Volume);
        let lines: Vec<_> = left.chain(unknown.map(|(kind, why)| format!("\nany {kind}: {why}"))).collect();
        let summary = format!("{} left or unknown. Running the command again is safe", count(lines.len(), "thing"));
        (!lines.is_empty()).then(|| summary + &lines.concat())
    }
}
