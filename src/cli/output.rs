//! Data goes to stdout and messages to stderr, with colour only on a terminal.

use super::plugin::as_typed;
use crate::model::{TimeExt, shortened};
use console::measure_text_width;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;
use std::{
    fmt::Display,
    io::{ErrorKind, Write},
    time::Duration,
};
use tabwriter::TabWriter;

/// What tables and prose keep within. A command to paste is never wrapped.
pub const WIDTH: usize = 100;
const PADDING: usize = 3;
/// What a refusal opens with.
pub const UNCHANGED: &str = "nothing was changed";
pub const NONE: &str = "<none>";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    pub output: Format,
}

impl Output {
    pub fn show(&self, data: &impl Serialize, as_text: impl FnOnce() -> String) -> anyhow::Result<()> {
        print(&self.text(data, as_text)?)
    }

    fn text(&self, data: &impl Serialize, as_text: impl FnOnce() -> String) -> anyhow::Result<String> {
        Ok(match self.output {
            Format::Json => json(data)?,
            Format::Table => as_text(),
        })
    }

    /// Shows stored items as they are. An empty table is a message on stderr, so that a pipe gets nothing.
    pub fn list<T: Serialize, const N: usize>(
        &self,
        items: &[T],
        if_empty: &str,
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> anyhow::Result<()> {
        if items.is_empty() && self.output == Format::Table {
            say(if_empty);
            return Ok(());
        }
        print_verbatim(&self.text(&items, || table(header, items.iter().map(row)))?)
    }
}

pub fn json(data: &impl Serialize) -> serde_json::Result<String> {
    Ok(serde_json::to_string_pretty(data)? + "\n")
}

pub fn print(text: &str) -> anyhow::Result<()> {
    print_verbatim(&as_typed(text))
}

pub fn print_verbatim(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        // `| head` has seen enough.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn say(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", as_typed(&message.to_string()));
}

/// Aligns the tab-separated cells of `text`.
pub fn aligned(text: &str) -> String {
    let mut writer = TabWriter::new(vec![]).padding(PADDING).ansi(true);
    let _ = writer.write_all(text.as_bytes());
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    aligned(&std::iter::once(header.map(String::from)).chain(rows).map(|row| row.join("\t") + "\n").collect::<String>())
}

/// With the last column cut, where that makes it fit.
pub fn fitted<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows: Vec<_> = rows.collect();
    let width_of =
        |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).fold(header[column].len(), Ord::max);
    let taken: usize = (0..N - 1).map(|column| width_of(column) + PADDING).sum();
    let room = WIDTH.saturating_sub(taken).max(header[N - 1].len());
    for row in &mut rows {
        row[N - 1] = shortened(&row[N - 1], room);
    }
    table(header, rows.into_iter())
}

/// Breaks only at spaces, so that a name stays whole.
pub fn wrapped(text: &str, indent: &str) -> String {
    let options = textwrap::Options::new(WIDTH).initial_indent(indent).subsequent_indent(indent).break_words(false);
    textwrap::fill(text, options.word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"
}

pub fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} [{bar:24}] {pos}/{len} {elapsed} {wide_msg}");
    ProgressBar::new(0).with_style(style.unwrap_or(ProgressStyle::default_bar()).progress_chars("=> "))
}

pub fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or(NONE.into())
}

/// The two largest units, as kubectl shows an age.
pub fn span(span: Duration) -> String {
    let seconds = span.as_secs();
    match (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60) {
        (0, 0, 0, s) => format!("{s}s"),
        (0, 0, m, s) => format!("{m}m{s}s"),
        (0, h, m, _) => format!("{h}h{m}m"),
        (d, h, ..) => format!("{d}d{h}h"),
    }
}

pub fn relative(time: Timestamp, now: Timestamp) -> String {
    if time > now { format!("in {}", span(time.after(now))) } else { format!("{} ago", span(now.after(time))) }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// One cell, with each name once.
pub fn distinct(names: impl Iterator<Item = String>) -> String {
    let mut seen = vec![];
    for name in names {
        if !seen.contains(&name) {
            seen.push(name);
        }
    }
    cell(Some(seen.join(",")))
}
