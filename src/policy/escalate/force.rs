//! Overrides budgets and do-not-disrupt by policy: warn each pod at stake, let the warning stand, then set a deadline.

use super::{due::Due, events};
use crate::{
    model::{Annotation, Claim, ForceWarning, ObjectRef, Pod, Post, PostType, TimeExt, secs},
    policy::{
        action::{Action, KubeEvent},
        assess::steps::pods,
        facts::{
            Need,
            config::{ForceAfter, ForceRule},
            context::Context,
        },
        plan::{
            pause::Pause,
            posts,
            turn::{self, Progress, Turn},
        },
    },
};
use jiff::Timestamp;

/// When the claim has been terminating for `force_after`, if it is one that may be forced.
fn earliest_force(cx: Context, claim: &Claim, pause: &Pause) -> Option<Timestamp> {
    let ForceAfter::Terminating(after) = cx.policy.force.rule(claim).after else { return None };
    may_be_overridden(cx, pause).then_some(claim.meta.deleted?.surely_plus(after))
}

/// A budget or an annotation can hide a webhook that refuses the eviction too, which only a dry run shows.
pub fn ask_admission(cx: Context, claim: &Claim, pause: &Pause) -> Result<Option<Action>, Need> {
    let warn_before = cx.policy.force.rule(claim).warn_before;
    if earliest_force(cx, claim, pause).is_none_or(|earliest| cx.now < earliest.minus(warn_before)) {
        return Ok(None);
    }
    let mut unasked = pods::next_tier(cx, &pods::to_leave(cx)?);
    unasked.retain(|pod| cx.facts.eviction(pod).is_none());
    Ok((!unasked.is_empty()).then(|| Action::TryEvict(unasked.into_iter().cloned().collect())))
}

pub fn next(cx: Context, claim: &Claim, pause: &Pause) -> Result<Due, Need> {
    let rule = cx.policy.force.rule(claim);
    let Some(earliest) = earliest_force(cx, claim, pause) else { return Ok(Due::Nothing) };
    let warn_from = earliest.minus(rule.warn_before);
    if cx.now < warn_from {
        return Ok(Due::At(warn_from));
    }

    let at_stake = at_stake(cx, pause, rule, earliest.max(cx.now))?;
    let covers_all = |warning: &ForceWarning| at_stake.iter().all(|pod| warning.pods.contains(&pod.uid));
    let warned_at = claim.meta.json(Annotation::ForceWarning).filter(covers_all).map(|warning| warning.at);
    let due = earliest.max(warned_at.unwrap_or(cx.now.whole()).surely_plus(rule.warn_before));
    let deadline = due.max(cx.now).plus(rule.grace);
    if claim.deadline().is_some_and(|current| current <= deadline) {
        return Ok(Due::Nothing);
    }
    if warned_at.is_none() {
        return Ok(warn(cx, claim, pause, &at_stake, rule, due));
    }
    // `observe` forgets its warnings, so it shows the force when one that was given on time would have stood.
    let due = if cx.facts.answers.dry_run { earliest } else { due };
    if cx.now < due {
        return Ok(Due::At(due));
    }
    if !cx.facts.observed.karpenter.replaces_nodes() {
        return Ok(Due::Nothing);
    }
    force_in_turn(cx, claim, pause, rule)
}

/// The Events of a warning that has been given, by the policy or by a command, and still holds.
pub fn standing_warnings(cx: Context, claim: &Claim, pause: &Pause) -> Result<Vec<(ObjectRef, KubeEvent)>, Need> {
    let (rule, warning) = (cx.policy.force.rule(claim), claim.meta.json::<ForceWarning>(Annotation::ForceWarning));
    let ours = claim.deadline().filter(|_| claim.meta.annotations.contains_key(&Annotation::DeadlineSetBy));
    let (force, deadline) = match (ours, &warning, earliest_force(cx, claim, pause)) {
        (Some(deadline), ..) => (cx.now, deadline),
        (None, Some(warning), Some(earliest)) => {
            let due = earliest.max(warning.at.surely_plus(rule.warn_before)).max(cx.now);
            (due, due.plus(rule.grace))
        }
        (None, ..) => return Ok(vec![]),
    };
    let was_warned = |pod: &Pod| warning.as_ref().is_some_and(|warning| warning.pods.contains(&pod.uid));
    let pods = pods::to_leave(cx)?.into_iter().filter(|pod| was_warned(pod) || ours.is_some() && pause.names(pod));
    Ok(pods.map(|pod| events::of_force(claim, pod, force, deadline, cx.now)).collect())
}

/// The pods that a force at that time or later could delete past their protection, or whose grace period it could cut.
fn at_stake<'a>(cx: Context<'a>, pause: &Pause, rule: ForceRule, force: Timestamp) -> Result<Vec<&'a Pod>, Need> {
    let (mut pods, protected) = (pods::to_leave(cx)?, pods::protected(cx)?);
    let needs_longer = |pod: &Pod| pod.deleted.map_or(pod.grace, |gone_by| gone_by.after(force)) > rule.grace;
    // A budget that refused an eviction may be newer than the list of them.
    pods.retain(|pod| protected.contains(pod) || pause.names(pod) || needs_longer(pod));
    Ok(pods)
}

/// An operator's webhook that is moving a pod must not be, so every pod whose turn it is needs an answer.
fn may_be_overridden(cx: Context, pause: &Pause) -> bool {
    pause.is_held_by_tenants() && cx.facts.answers.failure.is_none() && !cx.facts.has_unanswered_eviction()
}

/// The Events first. The warning stands only from when all of them exist.
fn warn(cx: Context, claim: &Claim, pause: &Pause, at_stake: &[&Pod], rule: ForceRule, due: Timestamp) -> Due {
    let Some((warned, all_exist)) = &cx.facts.answers.warned else {
        let event = |pod: &Pod| events::of_force(claim, pod, due, due.plus(rule.grace), cx.now);
        return Due::Now(vec![Action::WarnTenants(at_stake.iter().map(|pod| event(pod)).collect())]);
    };
    if !all_exist || at_stake.iter().any(|pod| !warned.contains(&pod.uid)) {
        return Due::Nothing;
    }
    let warning = ForceWarning { at: cx.now.whole(), pods: warned.clone() };
    let post =
        Post { due: Some(due), ..posts::about(cx, claim, PostType::Warning, warning.at.as_second(), &pause.findings) };
    let mut actions = posts::with(cx, Action::Annotate, vec![Annotation::ForceWarning.json(&warning)], post);
    actions.push(Action::warn("ForceWarning", format!("Its pods have been warned, and it may be forced from {due}")));
    Due::Now(actions)
}

fn force_in_turn(cx: Context, claim: &Claim, pause: &Pause, rule: ForceRule) -> Result<Due, Need> {
    let (force, key) = (&cx.policy.force, Annotation::ForceTurn);
    let progress = |other: &Claim| {
        if force.group(other) != force.group(claim) || !other.meta.has_finalizer() {
            Progress::Irrelevant
        } else if other.meta.time(Annotation::ForcedAt) < other.meta.time(key) {
            Progress::NotBegun
        } else if other.deadline().is_some_and(|deadline| cx.now < deadline) {
            Progress::UnderWay
        } else {
            Progress::Irrelevant
        }
    };
    Ok(match turn::ask(cx, claim, key, rule.limit, progress)? {
        Turn::Take => Due::Now(vec![Action::Annotate(vec![key.at(cx.now)])]),
        Turn::Wait => Due::At(cx.now.plus(secs(2))),
        Turn::StepBack if claim.meta.annotations.contains_key(&key) => {
            Due::Now(vec![Action::Annotate(vec![(key, None)])])
        }
        Turn::StepBack => Due::Nothing,
        Turn::Go => {
            let deadline = cx.now.plus(rule.grace).whole();
            let mut annotations = claim.shorten_deadline(deadline, "force_after", cx.now);
            // The turn is restamped so that no replica's clock can date the force before it.
            annotations.extend([Annotation::ForcedAt.at(cx.now), key.at(cx.now)]);
            let post = posts::about(cx, claim, PostType::Forced, deadline.as_second(), &pause.findings);
            let mut actions = posts::with(cx, Action::Force, annotations, Post { due: Some(deadline), ..post });
            actions.push(Action::warn("Forced", format!("force_after has set the deadline to {deadline}")));
            Due::Now(actions)
        }
    })
}
