//! Scheduled maintenance. The plan lives in an annotation, so it outlasts messages and restarts.

use super::{
    Action, Cause, Claim, Decision, Delay, Note, Pace, Policy, Step, TimeExt, Wait,
    decide::{Context, Decided},
    interruption::{delete, unless_ours},
    mins,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const MAX_ENTRIES: usize = 8;

/// A stored format. A cancelled event stays, without its start, so that a late copy cannot revive it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    event: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    start: Option<Timestamp>,
    as_of: Timestamp,
}

fn entries(claim: &Claim) -> Vec<Entry> {
    claim.meta.note(Note::Maintenance).and_then(|plan| serde_json::from_str(plan).ok()).unwrap_or_default()
}

/// When the claim is to be deleted, if a plan says so.
pub fn maintenance_due(claim: &Claim, policy: &Policy) -> Option<Timestamp> {
    let start = entries(claim).iter().filter_map(|entry| entry.start).min()?;
    Some(start.minus(policy.interruptions.maintenance_lead(claim)?))
}

/// Only writes the plan. The bridge sees it, and sends the claim when it falls due.
pub(super) fn plan(cx: Context, claim: &Claim, event: &str, start: Option<Timestamp>, as_of: Timestamp) -> Decision {
    if cx.policy.interruptions.maintenance_lead(claim).is_none() && start.is_some() {
        return Decision::ignored("maintenance is set to ignore");
    }
    let mut entries = entries(claim);
    // News dated far ahead would outrank all that follows it.
    let as_of = if as_of > cx.now.plus(mins(60)) { cx.now.whole() } else { as_of };
    // Event times are whole seconds; in a tie the cancellation wins.
    let is_stale =
        |known: &Entry| known.as_of > as_of || known.as_of == as_of && (known.start.is_none() || known.start == start);
    if entries.iter().any(|known| known.event == event && is_stale(known)) {
        return Decision::ignored("the plan already has this or later news");
    }
    entries.retain(|known| known.event != event);
    entries.push(Entry { event: event.into(), start, as_of });
    entries.sort_by_key(|entry| (entry.start.is_none(), entry.start, std::cmp::Reverse(entry.as_of)));
    entries.truncate(MAX_ENTRIES);
    let notice = match start {
        Some(start) => Action::warn("MaintenanceScheduled", format!("AWS maintenance starts at {start}")),
        None => Action::notify("MaintenanceCancelled", "AWS maintenance is cancelled or over"),
    };
    let plan = (Note::Maintenance, serde_json::to_string(&entries).ok());
    Decision::done(Step::Inspect, vec![Action::Annotate(vec![plan]), notice])
}

pub(super) fn decide(cx: Context, claim: &Claim) -> Decided {
    let Some(due) = maintenance_due(claim, cx.policy) else {
        return Ok(Decision::ignored("the claim is not being deleted"));
    };
    if cx.now < due {
        return Ok(Decision::retry(Wait::Maintenance, "maintenance is not due yet", Delay::until(due, cx.now)));
    }
    Ok(match wait_for_replacements(cx) {
        Some(wait) => wait,
        None => unless_ours(cx)?
            .unwrap_or_else(|| Decision::done(Step::Inspect, delete(Cause::ScheduledMaintenance, vec![]))),
    })
}

/// A deletion by choice waits while nothing would replace the node.
pub(super) fn wait_for_replacements(cx: Context) -> Option<Decision> {
    let delay = Delay::paced(Pace::Blocked, cx.now.after(cx.facts.task.since));
    (!cx.facts.karpenter.replaces_nodes())
        .then(|| Decision::retry(Wait::Karpenter, "Karpenter is down, so nothing would replace the node", delay))
}
