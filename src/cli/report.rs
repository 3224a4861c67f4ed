//! `report`: what blocks have cost, from records or from the fleet's logs.

use super::{
    markdown,
    output::{cell, count, json, print_verbatim, say, table},
    rows::csv,
};
use crate::{
    model::{TimeExt, printable, read_duration},
    report::{Cost, Costs, CostsBy},
    runtime::open_input,
    settings::Usage,
};
use anyhow::ensure;
use jiff::Timestamp;
use std::{
    io::{self, BufRead, BufReader, IsTerminal, Read},
    path::{Path, PathBuf},
    time::Duration,
};

pub const EXAMPLES: &str = "Examples:
  # Whose pods held Nodes the longest in the last month
  nodeclaim-reaper report fleet-*.log --since 30d

  # From one of the fleet's pods, as a table for a ticket
  kubectl -n nodeclaim-reaper logs deploy/nodeclaim-reaper | nodeclaim-reaper report -o markdown";

/// No record comes near it.
const LONGEST_LINE: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Records, or the fleet's JSON logs, with one on each line. Without any, or with -, the standard input
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Only terminations that ended within this time, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| read_duration(text).ok_or("it is not a duration with a unit, such as 12h or 30d"))]
    since: Option<Duration>,
    /// What each row is about
    #[arg(long, default_value = "owner", ignore_case = true)]
    by: CostsBy,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
    Markdown,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        !args.files.is_empty() || !io::stdin().is_terminal(),
        Usage("name a file of records or logs, or pipe one in".into())
    );
    let mut costs = Costs::new(args.by, args.since.map(|since| Timestamp::now().minus(since)));
    for path in if args.files.is_empty() { vec!["-".into()] } else { args.files } {
        let name = printable(&path.to_string_lossy());
        let unreadable = read(&path, &mut costs).map_err(|error| Usage(format!("cannot read {name}: {error}")))?;
        if let Some(line) = unreadable {
            say(format_args!(
                "warning: line {line} of {name} is the first there that is neither a record nor of the fleet's log"
            ));
        }
    }
    let ((records, recent), lines) = (costs.records(), &costs.lines);
    let hint = "nothing could be read. Each record or log entry must be JSON on one line, in UTF-8 and not compressed";
    ensure!(records + lines.others > 0 || lines.unreadable == 0, Usage(hint.into()));

    let rows = costs.rows();
    let header = [args.by.into(), "NODES HELD", "HOURS", "PODS MOVED", "PODS FORCED"];
    print_verbatim(&match args.output {
        Format::Json => json(&rows)?,
        Format::Csv => csv(&rows, &["key", "nodesHeld", "hoursHeld", "podsMoved", "podsForced"])?,
        Format::Table if rows.is_empty() => String::new(),
        Format::Table => table(header, rows.iter().map(cells)),
        Format::Markdown => markdown::table(header, rows.iter().map(cells)),
    })?;
    say(format_args!(
        "Counted {}. Skipped {}: {} repeated, {} too old, {} of the log with no record, {} unreadable.",
        count(recent, "termination"),
        count(lines.repeats + records - recent + lines.others + lines.unreadable, "line"),
        lines.repeats,
        records - recent,
        lines.others,
        lines.unreadable
    ));
    if args.by == CostsBy::Owner && !rows.is_empty() && rows.iter().all(|row| row.key.is_none()) {
        say("No record names an owner. Give the fleet an owner_label, or use --by namespace.");
    }
    Ok(())
}

/// Answers the number of the first line that could not be read.
fn read(path: &Path, costs: &mut Costs) -> io::Result<Option<usize>> {
    let (mut source, mut line, mut unreadable) = (BufReader::with_capacity(1 << 16, open_input(path)?), vec![], None);
    for number in 1.. {
        line.clear();
        match source.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            LONGEST_LINE if !line.ends_with(b"\n") => _ = source.skip_until(b'\n')?,
            _ => {}
        }
        if !costs.add(&line) {
            unreadable.get_or_insert(number);
        }
    }
    Ok(unreadable)
}

fn cells(cost: &Cost) -> [String; 5] {
    let Cost { key, nodes_held, hours_held, pods_moved, pods_forced } = cost;
    [
        cell(key.as_ref()),
        nodes_held.to_string(),
        format!("{hours_held:.2}"),
        pods_moved.to_string(),
        pods_forced.to_string(),
    ]
}
