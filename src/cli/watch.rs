//! `--watch`: reads again when a watch shows a change. A terminal is redrawn, and a pipe gets a line for each change.

use super::{clusters::Keyed, markdown::Format, output::say, plugin::as_typed, selection::Name, signals::interruption};
use crate::{
    cluster::{Cache, Kube, Stir},
    model::{Claim, TimeExt, error_chain, secs},
    settings::Usage,
};
use anyhow::{Context, ensure};
use console::Term;
use jiff::Timestamp;
use serde::Serialize;
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind, Write},
    sync::Arc,
    time::Duration,
};
use tokio::time::{Instant, MissedTickBehavior, interval};

/// How often the cache in memory is looked at.
const GLANCE: Duration = Duration::from_millis(250);
/// For what no watch shows, such as a schedule that opens or an instance's state.
const READ_ANYWAY: Duration = secs(60);
const AFTER_A_FAILURE: Duration = secs(5);
/// Reads take at most a fifth of the time, however busy the cluster is.
const REST_PER_READ: u32 = 4;

/// What a command shows of the claims that it is about.
pub trait View {
    type Row: Serialize;
    const READS_NODEPOOLS: bool;

    fn is_about(claim: &Claim) -> bool;
    async fn read(&self, claims: Vec<Arc<Claim>>) -> anyhow::Result<Vec<Keyed<Self::Row>>>;
    /// The claim's name, and where it stands in words that change only when that does.
    fn line(row: &Self::Row) -> (String, String);
    fn screen(&self, rows: &[Keyed<Self::Row>], now: Timestamp) -> String;
}

pub struct Watch<'a> {
    pub kube: &'a Kube,
    /// Loaded, and kept current by the caller.
    pub cache: &'a Cache,
    /// With one, it ends once that claim has gone.
    pub name: &'a Option<String>,
    pub format: Format,
}

impl Watch<'_> {
    pub async fn run<V: View>(&self, view: &V) -> anyhow::Result<()> {
        ensure!(self.format != Format::Markdown, Usage("--watch prints a table or JSON, and no markdown".into()));
        let (nodes, is_stirred) = (RefCell::new(BTreeSet::new()), Cell::new(true));
        let stirred = |stir| match stir {
            Stir::Pod(node) if !nodes.borrow().contains(&node) => {}
            Stir::Pod(_) | Stir::Anything => is_stirred.set(true),
        };
        let result = tokio::select! {
            denied = self.kube.report_stirs(V::READS_NODEPOOLS, &stirred) => denied.context("--watch needs the right to watch"),
            shown = self.show(view, &nodes, &is_stirred) => shown,
            () = interruption()? => Ok(()),
        };
        // `| head` has seen enough.
        let is_closed =
            |error: &anyhow::Error| error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe);
        result.or_else(|error| if is_closed(&error) { Ok(()) } else { Err(error) })
    }

    async fn show<V: View>(
        &self,
        view: &V,
        nodes: &RefCell<BTreeSet<String>>,
        is_stirred: &Cell<bool>,
    ) -> anyhow::Result<()> {
        let mut named = self.cache.claims.all();
        Name::narrow(self.name.as_slice(), &mut named)?;
        let is_named =
            |claim: &Arc<Claim>| self.name.is_none() || named.iter().any(|one| one.meta.uid == claim.meta.uid);
        let (mut printer, mut glances) = (Printer::new(self.format == Format::Json), interval(GLANCE));
        glances.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut rows, mut versions, mut read_at, mut rest) = (None, vec![], Instant::now(), Duration::ZERO);
        loop {
            glances.tick().await;
            let claims: Vec<_> = self.cache.claims.all().into_iter().filter(is_named).collect();
            let is_over = self.name.is_some() && claims.is_empty();
            let about = || claims.iter().filter(|claim| V::is_about(claim));
            let now_versions: Vec<_> = about().map(|claim| self.versions_of(claim)).collect();
            let is_due = is_stirred.get() || now_versions != versions || read_at.elapsed() > READ_ANYWAY;
            if is_over || (is_due && read_at.elapsed() >= rest) {
                is_stirred.set(false);
                nodes.replace(about().filter_map(|claim| claim.node_name.clone()).collect());
                let began = Instant::now();
                match self.read(view, claims).await {
                    Ok(read) => {
                        printer.note::<V>(&read)?;
                        (rows, versions, rest) = (Some(read), now_versions, began.elapsed() * REST_PER_READ);
                    }
                    Err(error) if rows.is_none() => return Err(error),
                    Err(error) => {
                        printer.warn(format!("warning: this may be out of date: {}", error_chain(&*error)));
                        is_stirred.set(true);
                        rest = AFTER_A_FAILURE;
                    }
                }
                read_at = Instant::now();
            }
            printer.draw(|| view.screen(rows.as_deref().unwrap_or_default(), Timestamp::now()))?;
            if is_over {
                return Ok(());
            }
        }
    }

    async fn read<V: View>(&self, view: &V, claims: Vec<Arc<Claim>>) -> anyhow::Result<Vec<Keyed<V::Row>>> {
        let is_current = self.cache.claims.feed.is_current() && self.cache.nodes.feed.is_current();
        ensure!(is_current, "the watches have lost the API server");
        view.read(claims).await
    }

    fn versions_of(&self, claim: &Claim) -> (String, Option<String>) {
        (claim.meta.version.clone(), self.cache.node_of(claim).map(|node| node.meta.version.clone()))
    }
}

struct Printer {
    terminal: Option<Term>,
    as_json: bool,
    /// By claim.
    lines: BTreeMap<String, String>,
    drawn: String,
    warning: String,
}

impl Printer {
    fn new(as_json: bool) -> Self {
        let terminal = Some(Term::stdout()).filter(|terminal| terminal.is_term() && !as_json);
        Self { terminal, as_json, lines: BTreeMap::new(), drawn: String::new(), warning: String::new() }
    }

    /// Tells a pipe what has changed.
    fn note<V: View>(&mut self, rows: &[Keyed<V::Row>]) -> anyhow::Result<()> {
        self.warning.clear();
        if self.terminal.is_some() {
            return Ok(());
        }
        let (mut before, now, mut text) = (std::mem::take(&mut self.lines), Timestamp::now().whole(), String::new());
        for row in rows {
            let (name, line) = V::line(row);
            if before.remove(&name).as_ref() != Some(&line) {
                text +=
                    &if self.as_json { serde_json::to_string(row)? + "\n" } else { format!("{now} {name}: {line}\n") };
            }
            self.lines.insert(name, line);
        }
        for name in before.into_keys() {
            let gone = serde_json::json!({"name": name, "listed": false});
            text += &if self.as_json { format!("{gone}\n") } else { format!("{now} {name}: no longer listed\n") };
        }
        Ok(io::stdout().write_all(as_typed(&text).as_bytes())?)
    }

    fn warn(&mut self, warning: String) {
        if self.terminal.is_none() && self.warning != warning {
            say(&warning);
        }
        self.warning = warning;
    }

    /// `screen` opens with its summary, so a short terminal loses only rows.
    fn draw(&mut self, screen: impl FnOnce() -> String) -> io::Result<()> {
        let Some(terminal) = &self.terminal else { return Ok(()) };
        let ((height, width), whole) = (terminal.size(), as_typed(&format!("{}\n{}", self.warning, screen())));
        let lines = whole.trim_start().lines().take(usize::from(height).saturating_sub(1));
        let text: String =
            lines.map(|line| console::truncate_str(line, width.into(), "…").into_owned() + "\n").collect();
        if text != self.drawn {
            terminal.clear_screen()?;
            terminal.write_str(&text)?;
            self.drawn = text;
        }
        Ok(())
    }
}
