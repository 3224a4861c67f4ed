//! Tells the owners of a block that has lasted, once for each pod and reason.

use super::next::Next;
use crate::{
    model::{Annotation, Claim, Finding, MAX_LISTED, PostType, TimeExt},
    policy::{
        action::{Action, KubeEvent},
        context::Context,
        facts::Need,
        pause::Pause,
        posts,
    },
};

/// Bounds the annotation where pods come and go under one block for weeks.
const MAX_TOLD: usize = 4 * MAX_LISTED;

pub fn next(cx: Context, claim: &Claim, pause: &Pause) -> Result<Next, Need> {
    let mut told: Vec<String> = claim.meta.json(Annotation::Told).unwrap_or_default();
    let is_worth_telling = |finding: &&Finding| cx.policy.has_webhook || finding.pod.is_some();
    let untold: Vec<_> =
        pause.findings.iter().filter(is_worth_telling).filter(|found| !told.contains(&key(found))).collect();
    if untold.is_empty() || told.len() >= MAX_TOLD {
        return Ok(Next::Nothing);
    }
    let shown_since = pause.block.as_ref().and_then(|block| claim.conditions.blocked_since(block.reason));
    let due = shown_since.unwrap_or(cx.now).plus(cx.policy.notify_after);
    if cx.now < due {
        return Ok(Next::At(due));
    }

    let mut events = vec![];
    for finding in &untold {
        let node = claim.node_name.as_ref().unwrap_or(&claim.meta.name);
        let remedy = finding.remedy.as_ref().map_or(String::new(), |remedy| format!(". To lift it, run: {remedy}"));
        let message = format!("Node {node} is waiting to be removed. {}{remedy}", finding.sentence());
        let event = KubeEvent::warning("BlocksNodeTermination", message);
        events.extend(finding.objects.iter().map(|object| (object.clone(), event.clone())));
    }
    let post = posts::about(cx, claim, PostType::Blocked, told.len(), &pause.findings);
    told.extend(untold.into_iter().map(key));
    // The Events come first, since a repeat of one changes nothing.
    let mut actions = if events.is_empty() { vec![] } else { vec![Action::NotifyTenants(events)] };
    actions.extend(posts::with(cx, Action::Annotate, vec![Annotation::Told.json(&told)], post));
    Ok(Next::Now(actions))
}

/// A stored format.
fn key(finding: &Finding) -> String {
    match finding.pod_uid() {
        Some(pod) => format!("{}/{pod}", finding.reason),
        None => finding.reason.to_string(),
    }
}
