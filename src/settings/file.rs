//! The TOML file.

use crate::{
    model::printable,
    policy::{ForceOverride, Interruptions},
};
use serde::de::DeserializeOwned;
use std::{collections::BTreeMap, path::Path};
use toml::{Table, Value};

#[derive(Default)]
pub struct File {
    /// By key, as the text that a flag would carry.
    pub values: BTreeMap<String, String>,
    pub interruptions: Interruptions,
    pub force_by_nodepool: BTreeMap<String, ForceOverride>,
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
        let mut file = Self::default();
        for (key, value) in underscored(table, "")? {
            let text = match value {
                Value::Table(mut table) if key == "interruptions" => {
                    let nodepools = by_nodepool(&mut table, &key)?;
                    file.interruptions = Interruptions { cluster: rules(table, &key)?, nodepools };
                    continue;
                }
                Value::Table(mut table) if key == "force" => {
                    file.force_by_nodepool = by_nodepool(&mut table, &key)?;
                    match table.keys().next() {
                        Some(stray) => {
                            return Err(format!(
                                "force.{stray}: [force] holds only nodepools. The cluster's own keys go at the top"
                            ));
                        }
                        None => continue,
                    }
                }
                _ if !keys.contains(&key) => {
                    return Err(format!("unknown key \"{key}\""));
                }
                Value::String(text) => text,
                Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => value.to_string(),
                other => return Err(format!("{key} takes a single value, not this {}", other.type_str())),
            };
            file.values.insert(key, text);
        }
        Ok(file)
    }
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
    let as_table = |value, name: &str| match value {
        Value::Table(table) => Ok(table),
        _ => Err(format!("{name} must be a table")),
    };
    let mut nodepools = BTreeMap::new();
    let Some(pools) = table.remove("nodepools") else { return Ok(nodepools) };
    for (pool, value) in as_table(pools, &format!("{parent}.nodepools"))? {
        let name = format!("{parent}.nodepools.{pool}");
        nodepools.insert(pool, rules(as_table(value, &name)?, &name)?);
    }
    Ok(nodepools)
}

fn rules<T: DeserializeOwned>(table: Table, name: &str) -> Result<T, String> {
    let table = underscored(table, &format!("{name}."))?;
    table
        .try_into()
        .map_err(|error| format!("[{name}]: {}", error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")))
}
