//! `drift` for a terminal.

use crate::{
    cli::{
        blockers::{self, Paragraph},
        clusters::Keyed,
        markdown,
        output::{cell, count, distinct, fitted, relative, span, wrapped},
    },
    model::{Finding, TimeExt},
    report::{Drift, DriftState},
};
use console::style;
use jiff::Timestamp;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// A table of the claims, and then each cause once.
pub fn list(drifts: &[Keyed<Drift>], now: Timestamp) -> String {
    if drifts.is_empty() {
        return String::new();
    }
    let row = |drift: &Keyed<Drift>| {
        let [name, reason, age, expiry, state] = cells(drift, now);
        [name, reason, age, expiry, state, held_by(drift)]
    };
    let table = fitted(["NAME", "REASON", "DRIFTED", "EXPIRES", "STATE", "HELD BY"], drifts.iter().map(row));
    table + "\n" + &causes(drifts) + &drifts.iter().filter_map(|drift| last_roll(drift, now)).collect::<String>()
}

pub fn as_markdown(drifts: &[Keyed<Drift>], now: Timestamp) -> String {
    let rows = drifts.iter().map(|drift| (cells(drift, now), &drift.blockers[..]));
    markdown::table_of_blockers(["NAME", "REASON", "DRIFTED", "EXPIRES", "STATE"], rows)
}

/// With no age, so that it changes only when the drift does.
pub fn standing(drift: &Drift) -> String {
    match drift.state {
        state if drift.blockers.is_empty() => state.to_string(),
        DriftState::Held => format!("held by {}", held_by(drift)),
        state => format!("{state}, held by {}", held_by(drift)),
    }
}

fn cells(drift: &Keyed<Drift>, now: Timestamp) -> [String; 5] {
    [
        drift.qualified(&drift.name),
        cell(drift.reason.as_ref()),
        span(now.after(drift.drifted_at)),
        cell(drift.expires_at.map(|expiry| relative(expiry, now))),
        drift.state.to_string(),
    ]
}

fn held_by(drift: &Drift) -> String {
    distinct(drift.blockers.iter().map(|blocker| blockers::workload(blocker).unwrap_or(blocker.reason.to_string())))
}

fn causes(drifts: &[Keyed<Drift>]) -> String {
    let mut causes = BTreeMap::new();
    for drift in drifts {
        for blocker in &drift.blockers {
            let key =
                (&drift.cluster, blockers::workload(blocker), &blocker.why, &blocker.remedy, &blocker.not_movable);
            let (.., nodes) = causes.entry(key).or_insert((drift, blocker, BTreeSet::new()));
            nodes.insert(drift.node.clone().unwrap_or(drift.name.clone()));
        }
    }
    let as_text = |(drift, finding, nodes): (&Keyed<Drift>, &Finding, BTreeSet<String>)| {
        let to_move = finding.pod.as_ref().map(|_| "give --move-pods to roll or run");
        let lead = style(finding.reason).red().bold();
        Paragraph { lead: &lead, finding, verb: "Holds", nodes: &nodes, to_move, shows_fix: true }.as_text(drift)
    };
    causes.into_values().map(as_text).collect()
}

fn last_roll(drift: &Keyed<Drift>, now: Timestamp) -> Option<String> {
    let (roll, name) = (drift.roll.as_ref()?, drift.qualified(&drift.name));
    let line = match (&roll.called_off, drift.state) {
        (_, DriftState::Terminating) if !drift.claim.is_rolling() => return None,
        (_, DriftState::Terminating) => format!("{name} keeps its place under roll_limit until it is released."),
        (None, _) => format!("The roll of {name} times out {}.", relative(roll.until, now)),
        (Some(end), _) => format!("The roll of {name} was undone {}: {}.", relative(end.at, now), end.why),
    };
    Some(wrapped(&crate::model::printable(&line), ""))
}

/// Such as "31 of 40 Nodes are current; 6 held by 3 teams; the oldest for 19 days."
pub fn summary(drifts: &[Keyed<Drift>], claims: usize, current: usize, now: Timestamp) -> String {
    let in_state = |state| drifts.iter().filter(move |drift| drift.state == state);
    let verb = if current == 1 || claims == 1 { "is" } else { "are" };
    let mut parts = vec![format!("{current} of {} {verb} current", count(claims, "Node"))];
    for state in [DriftState::Held, DriftState::Rolling, DriftState::Terminating, DriftState::Waiting] {
        let by = if state == DriftState::Held { holders(in_state(state)) } else { String::new() };
        parts.extend(
            Some(in_state(state).count()).filter(|nodes| *nodes > 0).map(|nodes| format!("{nodes} {state}{by}")),
        );
    }
    let oldest = drifts.iter().map(|drift| drift.drifted_at).min();
    parts.extend(oldest.map(|oldest| format!("the oldest for {}", in_words(now.after(oldest)))));
    parts.join("; ") + "."
}

/// A namespace stands in for an owner that is not known.
fn holders<'a>(held: impl Iterator<Item = &'a Keyed<Drift>>) -> String {
    let blockers = held.flat_map(|drift| &drift.blockers);
    let teams: BTreeSet<_> = blockers.filter_map(|one| one.owner.as_ref().or(one.namespace.as_ref())).collect();
    if teams.is_empty() { String::new() } else { format!(" by {}", count(teams.len(), "team")) }
}

/// In its largest unit.
pub fn in_words(span: Duration) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let (length, unit) = units.into_iter().find(|(length, _)| span.as_secs() >= *length).unwrap_or((1, "second"));
    count((span.as_secs() / length) as usize, unit)
}
