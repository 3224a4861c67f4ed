//! Makes the tenants' Events anew in each round, for as long as the block or the force that they tell of is ahead.

use super::{
    due::Due,
    events::{self, ROUND},
    force,
};
use crate::{
    model::{Annotation, Claim, TimeExt},
    policy::{
        action::Action,
        facts::{Need, context::Context},
        plan::pause::Pause,
    },
};

pub fn events(cx: Context, claim: &Claim, pause: &Pause) -> Result<Due, Need> {
    let has = |key| claim.meta.annotations.contains_key(&key);
    let has_events = has(Annotation::Told) || has(Annotation::ForceWarning) || has(Annotation::DeadlineSetBy);
    let Some(deleted) = claim.meta.deleted.filter(|_| has_events) else { return Ok(Due::Nothing) };
    let last = claim.meta.time(Annotation::RemindedAt).map_or(0, |time| events::round(claim, time.min(cx.now)));
    if events::round(claim, cx.now) == last {
        return Ok(Due::At(deleted.plus(ROUND.saturating_mul(last as u32 + 1))));
    }
    Ok(match cx.facts.answers.reminded {
        Some(true) => Due::Now(vec![Action::Annotate(vec![Annotation::RemindedAt.at(cx.now)])]),
        Some(false) => Due::Nothing,
        None => {
            let told = pause.findings.iter().filter(|_| has(Annotation::Told));
            let mut events: Vec<_> = told.flat_map(|finding| events::of_block(claim, finding, cx.now)).collect();
            events.extend(force::standing_warnings(cx, claim, pause)?);
            Due::Now(vec![Action::RemindTenants(events)])
        }
    })
}
