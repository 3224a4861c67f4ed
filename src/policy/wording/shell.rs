//! Commands that can be pasted into a shell. A budget's name, for one, may hold any character.

use crate::model::printable;
use serde_json::json;

/// `None` where a word cannot be shown on a terminal as it is.
pub fn command(words: &[&str]) -> Option<String> {
    let is_plain = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=".contains(c));
    let quoted =
        |word: &&str| if is_plain(word) { (*word).into() } else { format!("'{}'", word.replace('\'', r"'\''")) };
    let line = words.iter().map(quoted).collect::<Vec<String>>().join(" ");
    (printable(&line) == line).then_some(line)
}

/// A JSON patch that removes that finalizer, and fails if another has taken its place.
pub fn removal(finalizer: &str, index: usize) -> String {
    let path = format!("/metadata/finalizers/{index}");
    json!([{"op": "test", "path": path, "value": finalizer}, {"op": "remove", "path": path}]).to_string()
}
