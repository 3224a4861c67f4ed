//! Scheduled maintenance. The schedule lives in an annotation, so it outlasts messages and restarts.

use super::deletion::{delete, wait_for_confirmation, wait_for_replacements};
use crate::{
    model::{Annotation, Cause, Claim, TimeExt, mins},
    policy::{
        action::Action,
        assess::phase::Step,
        facts::{config::Policy, context::Context},
        plan::{
            Plan, Planned,
            pause::{Pause, Wait},
        },
    },
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::cmp::{Ordering, Reverse};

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

impl Entry {
    fn is_outdated_by(&self, news: &Self) -> bool {
        match news.as_of.cmp(&self.as_of) {
            Ordering::Less => false,
            // Event times are whole seconds; in a tie a cancellation wins.
            Ordering::Equal => self.start.is_some() && self.start != news.start,
            Ordering::Greater => true,
        }
    }
}

fn entries(claim: &Claim) -> Vec<Entry> {
    claim.meta.json(Annotation::Maintenance).unwrap_or_default()
}

/// When the claim is to be deleted, if its schedule says so.
pub fn maintenance_due(claim: &Claim, policy: &Policy) -> Option<Timestamp> {
    let start = entries(claim).iter().filter_map(|entry| entry.start).min()?;
    Some(start.minus(policy.interruptions.maintenance_lead(claim)?))
}

/// Only writes the schedule. The bridge sees it, and sends the claim when it falls due.
pub fn schedule(cx: Context, claim: &Claim, event: &str, start: Option<Timestamp>, as_of: Timestamp) -> Plan {
    if cx.policy.interruptions.maintenance_lead(claim).is_none() && start.is_some() {
        return Plan::ignore("maintenance is set to ignore");
    }
    // News dated far ahead would outrank all that follows it.
    let as_of = if as_of > cx.now.plus(mins(60)) { cx.now.whole() } else { as_of };
    let news = Entry { event: event.into(), start, as_of };
    let mut entries = entries(claim);
    if entries.iter().any(|known| known.event == event && !known.is_outdated_by(&news)) {
        return Plan::ignore("the plan already has this or later news");
    }
    entries.retain(|known| known.event != event);
    entries.push(news);
    // The soonest are kept first, and then the latest cancellations.
    entries.sort_by_key(|entry| (entry.start.is_none(), entry.start, Reverse(entry.as_of)));
    entries.truncate(MAX_ENTRIES);
    let annotate = Action::Annotate(vec![Annotation::Maintenance.json(&entries)]);
    let notify = match start {
        Some(start) => Action::warn("MaintenanceScheduled", format!("AWS maintenance starts at {start}")),
        None => Action::notify("MaintenanceCancelled", "AWS maintenance is cancelled or over"),
    };
    Plan::done(Step::Inspect, vec![annotate, notify])
}

pub fn delete_if_due(cx: Context, claim: &Claim) -> Planned {
    let Some(due) = maintenance_due(claim, cx.policy) else {
        return Ok(Plan::ignore("the claim is not being deleted"));
    };
    if cx.now < due {
        return Ok(Plan::pause(Pause::idle_until(Step::Inspect, Wait::Maintenance, due, "maintenance is not due yet")));
    }
    if let Some(wait) = wait_for_replacements(cx) {
        return Ok(wait);
    }
    if let Some(wait) = wait_for_confirmation(cx)? {
        return Ok(wait);
    }
    Ok(Plan::done(Step::Inspect, delete(Cause::ScheduledMaintenance, vec![])))
}
