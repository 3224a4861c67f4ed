//! Reads files, folders and the standard input, within limits.

use super::{
    Broken,
    objects::Objects,
    yaml::{self, MOST_LEVELS, MOST_VALUES},
};
use crate::{model::printable, runtime::open_input};
use serde_json::Value;
use serde_saphyr::{Error, budget::BudgetBreach};
use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};
use walkdir::{DirEntry, WalkDir};

const MOST_MEBIBYTES: usize = 32;
/// The keys of a kustomization that can change a verdict.
const KUSTOMIZE_CHANGES: [&str; 9] = [
    "replicas",
    "patches",
    "patchesStrategicMerge",
    "patchesJson6902",
    "replacements",
    "transformers",
    "components",
    "commonAnnotations",
    "helmCharts",
];

/// `namespace` is for the objects that name none.
pub fn read(paths: &[PathBuf], namespace: Option<&str>) -> Result<Objects, Broken> {
    let (mut found, mut bytes_left, mut values) = (vec![], MOST_MEBIBYTES << 20, 0);
    for path in paths.iter().map(|path| files_at(path)).collect::<Result<Vec<_>, _>>()?.concat() {
        let name = if path == Path::new("-") { "<stdin>".into() } else { printable(&path.to_string_lossy()) };
        let bytes = bytes_of(&path, bytes_left + 1).map_err(|error| Broken(format!("cannot read {name}: {error}")))?;
        if path == Path::new("-") && bytes.is_empty() {
            return Err(Broken("the standard input is empty. The command before this one may have failed".into()));
        }
        let too_large = |limit| Broken(format!("{name} takes the input past {limit}. Check a part of it at a time"));
        bytes_left = bytes_left.checked_sub(bytes.len()).ok_or_else(|| too_large(format!("{MOST_MEBIBYTES} MiB")))?;
        for document in yaml::documents(&mut &bytes[..]) {
            let document = document.map_err(|error| in_words(&name, &error, &bytes))?;
            if document.value.is_string() {
                let line = document.lines.of([]);
                return Err(Broken(format!("{name}:{line}: this is plain text. With `kubectl get`, give -o yaml")));
            }
            if let Some(key) = change_by_kustomize(&path, &document.value) {
                let line = document.lines.of([key]);
                return Err(Broken(format!(
                    "{name}:{line}: {key} would not be applied. Check what `kustomize build` makes"
                )));
            }
            values += document.lines.count();
            if values > MOST_VALUES {
                return Err(too_large(format!("{MOST_VALUES} values")));
            }
            found.push((name.clone(), document));
        }
    }
    Objects::new(found, namespace)
}

fn change_by_kustomize(path: &Path, document: &Value) -> Option<&'static str> {
    let is_kustomization = path.file_stem().is_some_and(|stem| stem.eq_ignore_ascii_case("kustomization"));
    KUSTOMIZE_CHANGES.into_iter().find(|key| is_kustomization && !document[key].is_null())
}

/// In a folder, the YAML and JSON files at any depth that are not hidden.
fn files_at(path: &Path) -> Result<Vec<PathBuf>, Broken> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let is_shown = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
    let is_manifest = |path: &PathBuf| {
        let has_ending = |ending| path.extension().is_some_and(|its| its.eq_ignore_ascii_case(ending));
        ["yaml", "yml", "json"].into_iter().any(has_ending) && path.is_file()
    };
    let entries = WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(is_shown);
    let paths: Result<Vec<_>, _> = entries.map(|entry| entry.map(DirEntry::into_path)).collect();
    Ok(paths.map_err(|error| Broken(printable(&error.to_string())))?.into_iter().filter(is_manifest).collect())
}

fn bytes_of(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![];
    open_input(path)?.take(most as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn in_words(file: &str, error: &Error, bytes: &[u8]) -> Broken {
    let line = error.location().map(|location| location.line() as usize);
    let text = line.and_then(|line| bytes.split(|byte| *byte == b'\n').nth(line.saturating_sub(1)));
    let why = match error {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            format!("it is nested over {MOST_LEVELS} levels deep")
        }
        Error::Budget { .. } | Error::AliasError { .. } => {
            "it has too many values, once any aliases are expanded".into()
        }
        _ if text.is_some_and(|text| text.windows(2).any(|pair| pair == b"{{")) => {
            "this is a template. Check what `helm template` makes of it".into()
        }
        _ => printable(&error.to_string()),
    };
    Broken(format!("{file}{}: {why}", line.map_or(String::new(), |line| format!(":{line}"))))
}
