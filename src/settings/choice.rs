//! Which of the file's clusters a command works on.

use super::{Settings, Usage, file::File, sources::Given};
use crate::model::{ClusterName, printable};
use clap::ArgMatches;

/// The settings that say where a cluster is.
const PLACE: [&str; 7] = ["region", "account_id", "role_arn", "external_id", "eks", "kubeconfig", "context"];

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    One,
    /// The one that is named, or else none.
    OneOrNone,
    /// The one that is named, or else all.
    OneOrAll,
    All,
}

pub struct Choice {
    /// Those of the one cluster, or else of the top level.
    pub settings: Settings,
    /// Empty unless the command works through entries of `[clusters]`.
    pub entries: Vec<Settings>,
}

impl Choice {
    /// `levels` are the matches of the command and of those around it, the innermost first.
    pub fn load(levels: &[&ArgMatches], scope: Scope) -> Result<Self, Usage> {
        let given = Given { levels };
        let file = given.file()?;
        let top = given.over(&file, None)?;
        if file.clusters.is_empty() && scope == Scope::All {
            return Err(Usage("--all-clusters needs a --config file with [clusters]".into()));
        }
        let mut entries = vec![];
        for (key, entry) in &file.clusters {
            let settings = given.over(entry, Some(key)).map_err(|why| Usage(format!("cluster {key}: {why}")))?;
            entries.push(Settings { queue_region: top.queue_region.clone(), ..settings });
        }
        let named = given.get("cluster_name").map(|(_, name)| name).filter(|name| !name.trim().is_empty());
        match (scope, named) {
            _ if entries.is_empty() => Ok(Self { settings: top, entries }),
            (Scope::All, _) | (Scope::OneOrAll, None) => {
                refuse_one_place_for_all(&given, &file)?;
                refuse_twins(&entries)?;
                Ok(Self { settings: top, entries })
            }
            (Scope::OneOrAll, Some(name)) => Ok(Self { settings: top, entries: vec![pick(entries, name.trim())?] }),
            (Scope::One | Scope::OneOrNone, Some(name)) => {
                Ok(Self { settings: pick(entries, name.trim())?, entries: vec![] })
            }
            (Scope::OneOrNone, None) => Ok(Self { settings: top, entries: vec![] }),
            (Scope::One, None) => Err(Usage(format!("pick one with --cluster-name: {}", keys(entries.iter())))),
        }
    }
}

fn keys<'a>(entries: impl Iterator<Item = &'a Settings>) -> String {
    entries.filter_map(|settings| settings.entry.as_ref().map(ClusterName::as_str)).collect::<Vec<_>>().join(", ")
}

/// By its key, or else by a name that only one has.
fn pick(mut entries: Vec<Settings>, name: &str) -> Result<Settings, Usage> {
    let is = |found: &Option<ClusterName>| found.as_ref().is_some_and(|found| found.as_str() == name);
    let (all, is_a_key) = (keys(entries.iter()), entries.iter().any(|settings| is(&settings.entry)));
    entries.retain(|settings| is(if is_a_key { &settings.entry } else { &settings.general.cluster_name }));
    match <[Settings; 1]>::try_from(entries) {
        Ok([only]) => Ok(only),
        Err(none) if none.is_empty() => {
            Err(Usage(format!("the config file has no cluster \"{}\". It has: {all}", printable(name))))
        }
        Err(several) => {
            Err(Usage(format!("several clusters are named {name}. Pick one by its key: {}", keys(several.iter()))))
        }
    }
}

fn refuse_one_place_for_all(given: &Given, file: &File) -> Result<(), Usage> {
    for setting in PLACE {
        let Some((origin, text)) = given.get(setting) else { continue };
        // An empty one says to go without, as where the caller's own credentials do in place of the roles.
        let differs = |entry: &File| !text.is_empty() && entry.values.get(setting).is_some_and(|own| *own != text);
        if let Some((key, _)) = file.clusters.iter().find(|(_, entry)| differs(entry)) {
            return Err(Usage(format!(
                "{origin} would override {setting} of cluster {key}. Leave it out, or pick one with --cluster-name"
            )));
        }
    }
    Ok(())
}

/// Each of two clusters with the same tag would take the other's instances for its orphans.
fn refuse_twins(entries: &[Settings]) -> Result<(), Usage> {
    let differ = |one: Option<&str>, other: Option<&str>| one.zip(other).is_some_and(|(one, other)| one != other);
    for (index, settings) in entries.iter().enumerate() {
        let may_be_the_same = |other: &&Settings| {
            other.general.cluster_name == settings.general.cluster_name
                && !differ(other.access.region.as_deref(), settings.access.region.as_deref())
                && !differ(other.access.account(), settings.access.account())
        };
        if let Some(twin) = entries[..index].iter().find(may_be_the_same) {
            return Err(Usage(format!(
                "entries {} have one cluster_name, so each must state a region or an account_id that tells them apart",
                keys([twin, settings].into_iter())
            )));
        }
    }
    Ok(())
}
