//! Imports run one way, as docs/architecture.md says.

use std::{collections::BTreeMap, fs, path::Path};

/// Each may use only those before it.
const FOLDERS: [&str; 14] = [
    "model",
    "policy",
    "report",
    "runtime",
    "telemetry",
    "message",
    "aws",
    "cluster",
    "manifests",
    "queue",
    "webhook",
    "settings",
    "fleet",
    "cli",
];

/// The code of a module and of those inside it, without comments and unit tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        return entries.filter(|path| !path.ends_with("tests")).map(|path| code(&path)).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
    lines.filter(|line| !line.trim_start().starts_with("//")).map(|line| format!("{line}\n")).collect()
}

/// The first name of each path that follows `prefix`, as in `prefix{a::B, c::{D, E}}`.
fn names_after(prefix: &str, code: &str) -> Vec<String> {
    let first_name =
        |path: &str| path.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().map(Into::into);
    let mut names = vec![];
    for rest in code.split(prefix).skip(1) {
        let mut depth = 0;
        names.extend(first_name(rest));
        for (index, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(c, '{' | ',') {
                names.extend(first_name(&rest[index + 1..]));
            }
        }
    }
    names
}

fn source(folder: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(folder)
}

#[test]
fn a_folder_uses_only_those_before_it() {
    for (index, folder) in FOLDERS.iter().enumerate() {
        let used = names_after("crate::", &code(&source(folder)));
        let later: Vec<_> = used.iter().filter(|name| FOLDERS[index + 1..].contains(&name.as_str())).collect();
        assert!(later.is_empty(), "{folder} uses {later:?}");
        assert!(index == 0 || used.contains(&"model".into()), "no import of {folder} was read");
    }
}

#[test]
fn the_policy_and_the_fleet_have_no_circle() {
    for (folder, user, used_one) in [("policy", "decide", "termination"), ("fleet", "serve", "scheduler")] {
        let mut uses = BTreeMap::new();
        for path in fs::read_dir(source(folder)).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            if name != "mod" && name != "tests" {
                let top = if path.is_dir() { path.join("mod.rs") } else { path.clone() };
                let mut used =
                    [names_after("super::", &code(&top)), names_after(&format!("{folder}::"), &code(&path))].concat();
                used.retain(|other| *other != name);
                let hidden = used.iter().find(|name| name.starts_with(char::is_uppercase));
                assert_eq!(hidden, None, "{folder}/{name} must name the module that this is in");
                uses.insert(name, used);
            }
        }
        assert!(uses[user].contains(&used_one.into()), "no import of {folder}/{user} was read");
        while let Some(leaf) = uses.iter().find(|(_, used)| used.iter().all(|name| !uses.contains_key(name))) {
            uses.remove(&leaf.0.clone());
        }
        assert!(uses.is_empty(), "these of {folder} are in a circle, or use one: {:?}", uses.keys());
    }
}
