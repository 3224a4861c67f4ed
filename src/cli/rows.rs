//! The output of the commands whose rows are meant for spreadsheets too.

use super::output::{json, print};
use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum RowFormat {
    Table,
    Json,
    Csv,
}

#[derive(clap::Args)]
pub struct RowOutput {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    pub output: RowFormat,
}

impl RowOutput {
    /// `columns` are the fields of a row's JSON, in the order of the CSV.
    pub fn show(
        &self,
        rows: &[impl Serialize],
        columns: &[&str],
        as_text: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        match self.output {
            RowFormat::Table => print(&as_text()),
            RowFormat::Json => print(&json(&rows)?),
            RowFormat::Csv => print(&csv(rows, columns)?),
        }
    }
}

pub fn csv(rows: &[impl Serialize], columns: &[&str]) -> anyhow::Result<String> {
    // Where a spreadsheet splits at semicolons, an unquoted one would start a new cell.
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(vec![]);
    writer.write_record(columns)?;
    for row in rows {
        let row = serde_json::to_value(row)?;
        writer.write_record(columns.iter().map(|column| inert(&row[column])))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A spreadsheet runs a cell that starts like a formula, and shows one that starts with an apostrophe as text.
fn inert(value: &Value) -> String {
    const STARTS_A_FORMULA: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    match value {
        Value::Null => String::new(),
        Value::String(text) if text.trim_start().starts_with(STARTS_A_FORMULA) => format!("'{text}"),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
