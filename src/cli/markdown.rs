//! `-o markdown`: a table to paste into a ticket, in which outside text stays text.

use super::output::{NONE, cell, json, print};
use crate::model::Finding;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Markdown,
}

#[derive(clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    pub output: Format,
}

impl Output {
    pub fn show(
        &self,
        data: &impl Serialize,
        as_text: impl FnOnce() -> String,
        as_markdown: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        print(&match self.output {
            Format::Table => as_text(),
            Format::Json => json(data)?,
            Format::Markdown => as_markdown(),
        })
    }
}

pub fn table(
    header: impl IntoIterator<Item = &'static str>,
    rows: impl Iterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let header: Vec<_> = header.into_iter().map(String::from).collect();
    let rule = vec!["---".into(); header.len()];
    [header, rule]
        .into_iter()
        .chain(rows.map(|row| row.into_iter().map(|text| inert(&text)).collect()))
        .map(line)
        .collect()
}

/// Each claim's cells, in a row for each of its blockers.
pub fn table_of_blockers<'a, const N: usize>(
    header: [&'static str; N],
    claims: impl Iterator<Item = ([String; N], &'a [Finding])>,
) -> String {
    let mut rows = vec![];
    for (cells, blockers) in claims {
        let about = |blocker: &Finding| {
            let holder = super::blockers::workload(blocker).unwrap_or(format!("{} {}", blocker.kind, blocker.name));
            [holder, cell(blocker.owner.as_ref()), blocker.why.clone(), cell(blocker.remedy.as_ref())]
        };
        let further = blockers.iter().map(about).chain(blockers.is_empty().then(Default::default));
        rows.extend(further.map(|further| [&cells[..], &further].concat()));
    }
    table(header.into_iter().chain(["HELD BY", "OWNER", "WHY", "FIX"]), rows.into_iter())
}

/// Only code keeps a ticket system from making a link or a mention, which a backslash does not.
fn inert(text: &str) -> String {
    let text = console::strip_ansi_codes(text).replace(char::is_control, " ");
    let is_number = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    if text == NONE {
        return String::new();
    }
    if is_number || text.chars().all(|c| c.is_ascii_alphabetic() || " ,-".contains(c)) {
        return text;
    }
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, padding) = ("`".repeat(longest + 1), if longest > 0 { " " } else { "" });
    format!("{fence}{padding}{}{padding}{fence}", text.replace('|', "\\|"))
}
