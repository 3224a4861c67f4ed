//! Gets a post about a claim into the queue once, however many replicas look at the claim.
//!
//! The post goes on the claim in the same versioned patch as the change that it reports, so only one replica queues
//! it. It is removed once the queue has it, and one that a crash has left there is queued again.

use super::Plan;
use crate::{
    model::{Annotation, Annotations, Claim, Finding, MAX_LISTED, Post, PostType, TimeExt, mins},
    policy::{action::Action, assess::phase::Step, facts::context::Context},
};
use jiff::Timestamp;
use std::time::Duration;

const LEFT_BY_A_CRASH_AFTER: Duration = mins(1);
/// An object's annotations may have 256 KiB in all.
const MAX_BYTES: usize = 64 * 1024;

/// `nth` tells apart the posts of one type about one claim.
pub fn about(cx: Context, claim: &Claim, r#type: PostType, nth: impl std::fmt::Display, findings: &[Finding]) -> Post {
    let id = format!("{}/{}/{type}/{nth}", cx.policy.key(), claim.meta.uid);
    let mut bytes = 0;
    let fits = |finding: &Finding| {
        bytes += serde_json::to_string(finding).map_or(0, |json| json.len());
        bytes <= MAX_BYTES
    };
    let aimed = findings.iter().map(|finding| finding.clone().aimed(&cx.policy.aim));
    Post {
        claim: Some(claim.meta.name.clone()),
        instance_id: claim.instance().cloned(),
        blockers: aimed.take(MAX_LISTED).take_while(fits).collect(),
        ..Post::new(r#type, id, cx.now.whole())
    }
}

/// `write` with those annotations, and the post if there is a webhook.
pub fn with(cx: Context, write: fn(Annotations) -> Action, mut annotations: Annotations, post: Post) -> Vec<Action> {
    if !cx.policy.has_webhook {
        return vec![write(annotations)];
    }
    annotations.push(Annotation::Unposted.json(&post));
    vec![write(annotations), Action::Post(Box::new(post))]
}

/// A claim holds one post at a time. This says until when another replica may still be queueing it.
pub fn busy_until(cx: Context, claim: &Claim) -> Option<Timestamp> {
    let post: Post = claim.meta.json(Annotation::Unposted).filter(|_| cx.policy.has_webhook)?;
    Some(post.time.min(cx.now).plus(LEFT_BY_A_CRASH_AFTER))
}

/// Finishes with the post that the claim holds, if that is for this pass to do.
pub fn tidy(cx: Context, claim: &Claim) -> Option<Plan> {
    if !cx.policy.has_webhook || cx.facts.answers.failure.is_some() {
        return None;
    }
    let post: Post = claim.meta.json(Annotation::Unposted)?;
    let is_abandoned = cx.now.duration_since(post.time).unsigned_abs() >= LEFT_BY_A_CRASH_AFTER;
    let actions = match cx.facts.answers.posted {
        Some(true) => vec![Action::Annotate(vec![(Annotation::Unposted, None)])],
        None if is_abandoned => with(cx, Action::Annotate, vec![], Post { time: cx.now.whole(), ..post.bounded() }),
        Some(false) | None => return None,
    };
    Some(Plan::act(Step::Inspect, actions))
}
