//! Tells the owners of a block that has lasted, once for each pod and reason.

use super::{due::Due, events};
use crate::{
    model::{Annotation, Claim, Finding, MAX_LISTED, PostType, TimeExt},
    policy::{
        action::Action,
        facts::{Need, context::Context},
        plan::{pause::Pause, posts},
    },
};

/// Bounds the annotation where pods come and go under one block for weeks.
const MAX_TOLD: usize = 4 * MAX_LISTED;

/// An Event that could not be made is tried again by the next pass.
pub fn events(cx: Context, claim: &Claim, pause: &Pause) -> Result<Due, Need> {
    let (mut told, mut untold) = untold(claim, pause, Annotation::Told);
    untold.retain(|finding| finding.pod.is_some());
    if let Some(not_now) = not_now(cx, claim, pause, &untold) {
        return Ok(not_now);
    }
    let answer = |finding: &Finding| cx.facts.answers.notified.get(finding.pod_uid()?).copied();
    if untold.iter().any(|finding| answer(finding).is_none()) {
        let events = untold.iter().flat_map(|finding| events::of_block(claim, finding, cx.now));
        return Ok(Due::Now(vec![Action::NotifyTenants(events.collect())]));
    }
    if untold.iter().any(|finding| answer(finding) == Some(false)) {
        return Ok(Due::Nothing);
    }
    told.extend(untold.into_iter().map(key));
    Ok(Due::Now(vec![Action::Annotate(vec![Annotation::Told.json(&told)])]))
}

pub fn post(cx: Context, claim: &Claim, pause: &Pause) -> Result<Due, Need> {
    if !cx.policy.has_webhook {
        return Ok(Due::Nothing);
    }
    let (mut posted, unposted) = untold(claim, pause, Annotation::ToldWebhook);
    if let Some(not_now) = not_now(cx, claim, pause, &unposted) {
        return Ok(not_now);
    }
    let post = posts::about(cx, claim, PostType::Blocked, posted.len(), &pause.findings);
    posted.extend(unposted.into_iter().map(key));
    Ok(Due::Now(posts::with(cx, Action::Annotate, vec![Annotation::ToldWebhook.json(&posted)], post)))
}

/// The keys that the annotation lists, and the findings that it lacks.
fn untold<'a>(claim: &Claim, pause: &'a Pause, list: Annotation) -> (Vec<String>, Vec<&'a Finding>) {
    let told: Vec<String> = claim.meta.json(list).unwrap_or_default();
    let is_untold = |finding: &&Finding| told.len() < MAX_TOLD && !told.contains(&key(finding));
    let untold = pause.findings.iter().filter(is_untold).collect();
    (told, untold)
}

fn not_now(cx: Context, claim: &Claim, pause: &Pause, untold: &[&Finding]) -> Option<Due> {
    if untold.is_empty() {
        return Some(Due::Nothing);
    }
    let shown_since = pause.block.as_ref().and_then(|block| claim.conditions.blocked_since(block.reason));
    let due = shown_since.unwrap_or(cx.now).plus(cx.policy.notify_after);
    (cx.now < due).then_some(Due::At(due))
}

/// A stored format.
fn key(finding: &Finding) -> String {
    match finding.pod_uid() {
        Some(pod) => format!("{}/{pod}", finding.reason),
        None => finding.reason.to_string(),
    }
}
