//! What comes just before TerminateInstances, what can stand in its way, and what follows it.

use super::unfinished::{Unfinished, can_run_pods};
use crate::{
    model::{ConditionType, Instance, Reason, TimeExt, printable},
    policy::{
        action::Action,
        assess::phase::{Blocker, Phase},
        facts::{Need, context::Context},
    },
};

pub fn shutting_down<'a>(_: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    Ok((!instance.state.is_alive()).then(|| Phase::ShuttingDown(instance).into()))
}

/// Unfinished where the claim shows a terminate from before this pass.
pub fn still_alive<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    let accepted = cx.facts.claim().and_then(|claim| claim.conditions.reached(ConditionType::InstanceTerminating));
    let Some(accepted) = accepted.filter(|_| cx.facts.answers.terminate.is_none()) else { return Ok(None) };
    let (_, seen_alive) = cx.description()?;
    Ok(Some(Phase::StillAlive { instance, accepted, seen_alive }.into()))
}

/// Unfinished until `deregistration_delay` after the drain.
pub fn hold<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    let delay = cx.policy.deregistration_delay;
    if delay.is_zero() || !can_run_pods(cx, instance)? {
        return Ok(None);
    }
    let drained = match cx.facts.claim() {
        Some(claim) => claim.conditions.reached(ConditionType::Drained).unwrap_or(cx.now.whole()),
        None => cx.cordoned_at(),
    };
    let until = cx.or_deadline(drained.surely_plus(delay));
    Ok((cx.now < until).then(|| Phase::Hold { until }.into()))
}

/// As far as they have been read. Whoever makes the call learns more from its answer, so this asks for nothing.
pub fn blockers<'a>(cx: Context<'a>, instance: &'a Instance) -> Vec<Blocker<'a>> {
    let protection = cx.facts.observed.protection.clone().and_then(Result::ok).flatten();
    let protected = protection.map(|protection| Blocker::Protected { instance: &instance.id, protection });
    zonal_shift(cx).into_iter().chain(protected).collect()
}

pub fn zonal_shift(cx: Context<'_>) -> Option<Blocker<'_>> {
    let (claim, shifts) = (cx.facts.claim()?, cx.facts.observed.zonal_shifts.as_ref()?);
    let zone = claim.provider.zone()?;
    let is_active = shifts.is_active(zone, claim.conditions.blocked_since(Reason::ZonalShift), cx.now);
    is_active.then_some(Blocker::ZonalShift { zone })
}

/// The Event for a terminate that an operator's deadline has taken past pods that admission would not delete.
pub fn name_pods_left(cx: Context) -> Option<Action> {
    let pods = cx.facts.pods_left();
    let message = format!("Terminated with pods that admission would not delete: {}", pods.join(", "));
    (!pods.is_empty()).then(|| Action::warn("PodsLeft", printable(&message)))
}
