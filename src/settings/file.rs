//! The TOML file.

use crate::{
    model::{ClusterName, printable},
    policy::{ForceOverride, Interruptions, MoveOverride, RollOverride},
};
use serde::de::DeserializeOwned;
use std::{collections::BTreeMap, path::Path};
use toml::{Table, Value};

/// What all clusters of a fleet share, and no entry can therefore set.
const OF_THE_FLEET: [&str; 9] =
    ["queue", "events", "dead_letter", "outcomes", "listen", "log_level", "ec2_share", "skip_os_shutdown", "clusters"];

/// The one setting that takes a list. As text, its items are separated by semicolons.
pub const LIST: &str = "window";

#[derive(Default)]
pub struct File {
    /// By key, as the text that a flag would carry.
    pub values: BTreeMap<String, String>,
    pub interruptions: Interruptions,
    pub force_by_nodepool: BTreeMap<String, ForceOverride>,
    pub moves_by_nodepool: BTreeMap<String, MoveOverride>,
    pub rolls_by_nodepool: BTreeMap<String, RollOverride>,
    /// Each entry of `[clusters]`, with what it takes from the top level.
    pub clusters: BTreeMap<ClusterName, File>,
}

impl File {
    pub fn read(path: &Path, keys: &[String]) -> Result<Self, String> {
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        text.and_then(|text| Self::parse(&text, keys)).map_err(|why| printable(&format!("{}: {why}", path.display())))
    }

    fn parse(text: &str, keys: &[String]) -> Result<Self, String> {
        // The parser's own rendering quotes the line, which may hold a password.
        let table: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
            let key = before
                .rsplit('\n')
                .next()
                .and_then(|line| line.split_once('='))
                .map(|(key, _)| format!(" ({})", key.trim()));
            format!("line {}{}: {}", before.matches('\n').count() + 1, key.unwrap_or_default(), error.message())
        })?;
        let mut top = underscored(table, "")?;
        let entries = top.remove("clusters").map(|entries| as_table(entries, "clusters")).transpose()?;
        if entries.as_ref().is_some_and(Table::is_empty) {
            return Err("[clusters] is empty. Give each cluster a table, such as [clusters.prod]".into());
        }
        if entries.is_some() && top.contains_key("cluster_name") {
            return Err("cluster_name at the top would name every cluster. Move it into an entry of [clusters]".into());
        }
        let mut file = Self::of_table(top.clone(), keys)?;
        for (key, entry) in entries.into_iter().flatten() {
            let name = format!("clusters.{key}");
            let entry =
                Self::of_entry(as_table(entry, &name)?, &top, keys).map_err(|why| format!("[{name}]: {why}"))?;
            file.clusters.insert(key.parse().map_err(|why| format!("[clusters]: {why}"))?, entry);
        }
        Ok(file)
    }

    fn of_entry(entry: Table, top: &Table, keys: &[String]) -> Result<Self, String> {
        let (entry, mut defaults) = (underscored(entry, "")?, top.clone());
        if let Some(key) = OF_THE_FLEET.iter().find(|key| entry.contains_key(**key)) {
            return Err(format!("{key} is the same for all clusters, so it goes at the top, before any table"));
        }
        // An entry that says how its API server is reached takes no other way from the top.
        if entry.get("eks") == Some(&Value::Boolean(true)) {
            defaults.retain(|key, _| key != "kubeconfig" && key != "context");
        } else if entry.contains_key("kubeconfig") || entry.contains_key("context") {
            defaults.remove("eks");
        }
        Self::of_table(laid_over(defaults, entry), keys)
    }

    fn of_table(table: Table, keys: &[String]) -> Result<Self, String> {
        let mut file = Self::default();
        for (key, value) in table {
            let text = match value {
                Value::Table(mut table) if key == "interruptions" => {
                    let nodepools = by_nodepool(&mut table, &key)?;
                    file.interruptions = Interruptions { cluster: rules(table, &key)?, nodepools };
                    continue;
                }
                Value::Table(table) if key == "force" => {
                    file.force_by_nodepool = only_by_nodepool(table, &key)?;
                    continue;
                }
                Value::Table(table) if key == "move" => {
                    file.moves_by_nodepool = only_by_nodepool(table, &key)?;
                    continue;
                }
                Value::Table(table) if key == "roll" => {
                    file.rolls_by_nodepool = only_by_nodepool(table, &key)?;
                    continue;
                }
                _ if !keys.contains(&key) => {
                    return Err(format!("unknown key \"{key}\""));
                }
                Value::String(text) => text,
                Value::Array(items) if key == LIST && items.iter().all(Value::is_str) => {
                    items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(";")
                }
                Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => value.to_string(),
                other => return Err(format!("{key} takes a single value, not this {}", other.type_str())),
            };
            file.values.insert(key, text);
        }
        Ok(file)
    }
}

fn as_table(value: Value, name: &str) -> Result<Table, String> {
    match value {
        Value::Table(table) => Ok(table),
        _ => Err(format!("{name} must be a table")),
    }
}

fn laid_over(mut defaults: Table, table: Table) -> Table {
    for (key, value) in table {
        let value = match (defaults.remove(&key), value) {
            (Some(Value::Table(default)), Value::Table(inner)) => Value::Table(laid_over(default, inner)),
            (_, value) => value,
        };
        defaults.insert(key, value);
    }
    defaults
}

/// People copy a key from its flag, so hyphens do as well as underscores.
fn underscored(table: Table, prefix: &str) -> Result<Table, String> {
    let mut result = Table::new();
    for (key, value) in table {
        if result.insert(key.replace('-', "_"), value).is_some() {
            return Err(format!("{prefix}{key} is set twice"));
        }
    }
    Ok(result)
}

/// Takes the tables `[<parent>.nodepools.<name>]` out of `table`.
fn by_nodepool<T: DeserializeOwned>(table: &mut Table, parent: &str) -> Result<BTreeMap<String, T>, String> {
    let mut nodepools = BTreeMap::new();
    let Some(pools) = table.remove("nodepools") else { return Ok(nodepools) };
    for (pool, value) in as_table(pools, &format!("{parent}.nodepools"))? {
        let name = format!("{parent}.nodepools.{pool}");
        nodepools.insert(pool, rules(as_table(value, &name)?, &name)?);
    }
    Ok(nodepools)
}

/// For a table that holds nothing else.
fn only_by_nodepool<T: DeserializeOwned>(mut table: Table, name: &str) -> Result<BTreeMap<String, T>, String> {
    let nodepools = by_nodepool(&mut table, name)?;
    match table.keys().next() {
        Some(stray) => {
            Err(format!("{name}.{stray}: [{name}] holds only nodepools. The cluster's own keys go at the top"))
        }
        None => Ok(nodepools),
    }
}

fn rules<T: DeserializeOwned>(table: Table, name: &str) -> Result<T, String> {
    let table = underscored(table, &format!("{name}."))?;
    table
        .try_into()
        .map_err(|error| format!("[{name}]: {}", error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")))
}
