//! Overrides budgets and do-not-disrupt by policy: warn each pod at stake, let the warning stand, then set a deadline.

use super::{
    delay::{self, When},
    due::Due,
    events::{self, Fate},
};
use crate::{
    model::{Annotation, Claim, ForceWarning, ObjectRef, Pod, Post, PostType, TimeExt, secs},
    policy::{
        action::{Action, KubeEvent},
        assess::steps::pods,
        facts::{
            Need,
            config::{After, ForceRule},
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

/// When the claim has been terminating for `force_after`.
fn end_of_patience(cx: Context, claim: &Claim) -> Option<Timestamp> {
    let After::Lasting(after) = cx.policy.force.rule(claim).after else { return None };
    Some(claim.meta.deleted?.surely_plus(after))
}

/// The same, if all that holds the claim may be overridden.
fn earliest_force(cx: Context, claim: &Claim, pause: &Pause) -> Option<Timestamp> {
    end_of_patience(cx, claim).filter(|_| may_be_overridden(cx, pause))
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
    let warning = standing(claim, &at_stake);
    let Some(when) = due(cx, claim, earliest, warning.as_ref(), &at_stake)? else { return Ok(Due::Nothing) };
    let is_shown = warning.as_ref().is_some_and(|warning| !when.is_put_off || warning.due >= Some(when.due));
    // The pods must hear if a tenant has put off a force that they were warned of, even to past the claim's deadline.
    let is_outdated = when.is_put_off && !is_shown && claim.force_due().is_some();
    if claim.deadline().is_some_and(|current| current <= when.due.plus(rule.grace)) && !is_outdated {
        return Ok(Due::Nothing);
    }
    if let Some(events) = delay::tell_of_ignored(cx, claim, &at_stake)? {
        return Ok(events);
    }
    if !is_shown {
        return Ok(warn(cx, claim, pause, &at_stake, warning, when));
    }
    // `observe` forgets its warnings, so it shows the force when one that was given on time would have stood.
    let on_time = if cx.facts.answers.dry_run { delay::when(cx, claim, &at_stake, earliest)? } else { None };
    let due = on_time.unwrap_or(when).due;
    if cx.now < due {
        return Ok(Due::At(due));
    }
    if !cx.facts.observed.karpenter.replaces_nodes() {
        return Ok(Due::Nothing);
    }
    force_in_turn(cx, claim, pause, rule)
}

/// The warning that all of those pods have had.
fn standing(claim: &Claim, at_stake: &[&Pod]) -> Option<ForceWarning> {
    let covers_all = |warning: &ForceWarning| at_stake.iter().all(|pod| warning.pods.contains(&pod.uid));
    claim.force_warning().filter(covers_all)
}

/// With the say of the pods in `heard`. `None` where the window never has room.
fn due(
    cx: Context,
    claim: &Claim,
    earliest: Timestamp,
    warning: Option<&ForceWarning>,
    heard: &[&Pod],
) -> Result<Option<When>, Need> {
    let stands_from =
        warning.map_or(cx.now.whole(), |warning| warning.at).surely_plus(cx.policy.force.rule(claim).warn_before);
    // No pod gets less time than it was shown, even if its tenant no longer asks for it.
    let shown = claim.force_warning().and_then(|last| last.due);
    let when = delay::when(cx, claim, heard, earliest.max(stands_from))?;
    Ok(when.map(|when| When { due: shown.map_or(when.due, |shown| shown.max(when.due)), ..when }))
}

/// What the pods that hold the claim must expect, from the policy or from a deadline that the claim has.
///
/// A tenant's say counts here only once a warning has stored its time, since until then it may be taken back.
pub fn foresee(cx: Context, claim: &Claim, pause: &Pause) -> Result<Option<Fate>, Need> {
    // Whatever else holds the claim may lift first, and no pod may go sooner than it was told.
    let has_a_tenants_block = pause.findings.iter().any(|finding| finding.reason.is_tenants_choice());
    let mut force = None;
    if let Some(earliest) = end_of_patience(cx, claim).filter(|_| has_a_tenants_block) {
        let warning = standing(claim, &at_stake(cx, pause, cx.policy.force.rule(claim), earliest.max(cx.now))?);
        force = due(cx, claim, earliest, warning.as_ref(), &[])?.map(|when| when.due);
    }
    let by_deadline = claim.deadline().filter(|_| claim.is_terminating()).map(Fate::of_deadline);
    Ok(force.map(|force| Fate::of_force(cx, claim, force)).or(by_deadline))
}

/// The Events of a warning that has been given, by the policy or by a command, and still holds.
pub fn standing_warnings(cx: Context, claim: &Claim, pause: &Pause) -> Result<Vec<(ObjectRef, KubeEvent)>, Need> {
    let warning = claim.force_warning();
    let has_our_deadline =
        claim.deadline().is_some() && claim.meta.annotations.contains_key(&Annotation::DeadlineSetBy);
    let is_ahead = has_our_deadline || earliest_force(cx, claim, pause).is_some();
    let Some(fate) = foresee(cx, claim, pause)?.filter(|_| is_ahead) else { return Ok(vec![]) };
    let was_warned = |pod: &Pod| warning.as_ref().is_some_and(|warning| warning.pods.contains(&pod.uid));
    let pods = pods::to_leave(cx)?.into_iter().filter(|pod| was_warned(pod) || has_our_deadline && pause.names(pod));
    Ok(pods.map(|pod| events::of_force(claim, pod, &pause.findings, fate, cx.now)).collect())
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

/// The Events first. The warning stands only from when all of them exist, or goes on standing if only its time is new.
fn warn(
    cx: Context,
    claim: &Claim,
    pause: &Pause,
    at_stake: &[&Pod],
    standing: Option<ForceWarning>,
    when: When,
) -> Due {
    let fate = Fate::of_force(cx, claim, when.due);
    let Some((warned, all_exist)) = &cx.facts.answers.warned else {
        let event = |pod: &Pod| {
            let (about, event) = events::of_force(claim, pod, &pause.findings, fate, cx.now);
            (about, if standing.is_some() { KubeEvent { gist: Some(when.due.to_string()), ..event } } else { event })
        };
        return Due::Now(vec![Action::WarnTenants(at_stake.iter().map(|pod| event(pod)).collect())]);
    };
    if !all_exist || at_stake.iter().any(|pod| !warned.contains(&pod.uid)) {
        return Due::Nothing;
    }
    let due = fate.force.unwrap_or(fate.deletion(at_stake.iter().map(|pod| pod.grace).max().unwrap_or_default()));
    let warning = ForceWarning {
        due: Some(when.due),
        delay_from: Some(when.delay_from),
        ..standing.unwrap_or(ForceWarning::new(cx.now, warned.clone()))
    };
    let nth = if when.is_put_off { due } else { warning.at }.as_second();
    let post = Post { due: Some(due), ..posts::about(cx, claim, PostType::Warning, nth, &pause.findings) };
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
