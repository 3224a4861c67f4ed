//! Tells the owners of a block that has lasted, once for each pod and reason.

use super::{due::Due, events, force};
use crate::{
    model::{Annotation, Claim, Finding, MAX_LISTED, Post, PostType, TimeExt},
    policy::{
        action::Action,
        facts::{Need, config::Policy, context::Context},
        plan::{pause::Pause, posts},
    },
};
use jiff::Timestamp;

/// Bounds the annotation where pods come and go under one block for weeks.
const MAX_TOLD: usize = 4 * MAX_LISTED;
const OF_DRIFT: &str = "drifted/";

/// An Event that could not be made is tried again by the next pass.
pub fn events(cx: Context, claim: &Claim, pause: &Pause) -> Result<Due, Need> {
    let (mut told, mut untold) = untold(claim, &pause.findings, Annotation::Told);
    untold.retain(|finding| finding.pod.is_some());
    if let Some(not_now) = not_now(cx, claim, pause, &untold) {
        return Ok(not_now);
    }
    let answer = |finding: &Finding| cx.facts.answers.notified.get(finding.pod_uid()?).copied();
    if untold.iter().any(|finding| answer(finding).is_none()) {
        let events = events::of_blocks(cx, claim, &untold, force::foresee(cx, claim, pause)?);
        return Ok(Due::Now(vec![Action::NotifyTenants(events)]));
    }
    if untold.iter().any(|finding| answer(finding) == Some(false)) {
        return Ok(Due::Nothing);
    }
    told.extend(untold.into_iter().map(|finding| key(claim, finding)));
    Ok(Due::Now(vec![Action::Annotate(vec![Annotation::Told.json(&told)])]))
}

pub fn post(cx: Context, claim: &Claim, pause: &Pause) -> Result<Due, Need> {
    if !cx.policy.has_webhook {
        return Ok(Due::Nothing);
    }
    let (mut posted, unposted) = untold(claim, &pause.findings, Annotation::ToldWebhook);
    if let Some(not_now) = not_now(cx, claim, pause, &unposted) {
        return Ok(not_now);
    }
    let r#type = if claim.is_terminating() { PostType::Blocked } else { PostType::Drifted };
    let longest_grace =
        cx.facts.observed.pods.iter().flatten().filter(|pod| pause.names(pod)).map(|pod| pod.grace).max();
    let due = force::foresee(cx, claim, pause)?
        .zip(longest_grace)
        .map(|(fate, grace)| fate.deletion(grace).max(cx.now.whole()));
    let post = Post { due, ..posts::about(cx, claim, r#type, posted.len(), &pause.findings) };
    posted.extend(unposted.into_iter().map(|finding| key(claim, finding)));
    Ok(Due::Now(posts::with(cx, Action::Annotate, vec![Annotation::ToldWebhook.json(&posted)], post)))
}

/// Whether a pass over a drifted claim would have something to tell the owners of these pods.
pub fn is_owed_word(claim: &Claim, findings: &[Finding], policy: &Policy, now: Timestamp) -> bool {
    let lacks_some = |list| !untold(claim, findings, list).1.is_empty();
    let is_stale = events::round(claim, now) != events::last_round(claim, now);
    let has_a_post = policy.has_webhook
        && (lacks_some(Annotation::ToldWebhook) || claim.meta.annotation(Annotation::Unposted).is_some());
    !findings.is_empty() && (lacks_some(Annotation::Told) || has_a_post || is_stale)
}

/// The keys that the annotation lists, and the findings that it lacks.
fn untold<'a>(claim: &Claim, findings: &'a [Finding], list: Annotation) -> (Vec<String>, Vec<&'a Finding>) {
    let mut told: Vec<String> = claim.meta.json(list).unwrap_or_default();
    // What held its drift is news again once it blocks its termination.
    told.retain(|key| !claim.is_terminating() || !key.starts_with(OF_DRIFT));
    let is_untold = |finding: &&Finding| told.len() < MAX_TOLD && !told.contains(&key(claim, finding));
    let untold = findings.iter().filter(is_untold).collect();
    (told, untold)
}

fn not_now(cx: Context, claim: &Claim, pause: &Pause, untold: &[&Finding]) -> Option<Due> {
    if untold.is_empty() {
        return Some(Due::Nothing);
    }
    let shown_since = match claim.meta.deleted {
        Some(_) => pause.block.as_ref().and_then(|block| claim.conditions.blocked_since(block.reason)),
        // Under a cordon, jobs get that long to end.
        None => claim.roll().map(|roll| roll.since).or(claim.drifted_at()),
    };
    let due = shown_since.unwrap_or(cx.now).plus(cx.policy.notify_after);
    (cx.now < due).then_some(Due::At(due))
}

/// A stored format.
fn key(claim: &Claim, finding: &Finding) -> String {
    let prefix = if claim.is_terminating() { "" } else { OF_DRIFT };
    match finding.pod_uid() {
        Some(pod) => format!("{prefix}{}/{pod}", finding.reason),
        None => format!("{prefix}{}", finding.reason),
    }
}
