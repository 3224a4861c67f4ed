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
    let Some(first) = events::first_round(claim).filter(|_| has_events) else { return Ok(Due::Nothing) };
    let last = events::last_round(claim, cx.now);
    if events::round(claim, cx.now) == last {
        return Ok(Due::At(first.plus(ROUND.saturating_mul(last as u32 + 1))));
    }
    Ok(match cx.facts.answers.reminded {
        Some(true) => Due::Now(vec![Action::Annotate(vec![Annotation::RemindedAt.at(cx.now)])]),
        Some(false) => Due::Nothing,
        None => {
            let told: Vec<_> = pause.findings.iter().filter(|_| has(Annotation::Told)).collect();
            let mut events = events::of_blocks(cx, claim, &told, force::foresee(cx, claim, pause)?);
            events.extend(force::standing_warnings(cx, claim, pause)?);
            Due::Now(vec![Action::RemindTenants(events)])
        }
    })
}
