//! The plan for a claim that we drive: in `own` and `observe`, after a takeover, and for the commands.

use super::{
    block_change::{self, Shown},
    release, trace,
};
use crate::{
    model::{
        Annotation, Claim, ConditionStatus,
        ConditionType::{Drained, InstanceTerminating, VolumesDetached},
        Conditions, Instance, Reason, TimeExt, secs,
    },
    policy::{
        action::{Action, Allowance, Attempt},
        assess::{
            Assessment, assess,
            phase::{Blocker, Phase, Step},
            steps::{can_run_pods, cordon, detach, terminate},
            wording::about_instance,
        },
        facts::{Need, config::Mode, context::Context, karpenter::Karpenter},
        plan::{
            Plan, Planned, Then, dead_volumes,
            pace::Pace,
            pause::{PATIENCE, Pause},
        },
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// An instance that is still alive this long after an accepted terminate was not terminated.
const TAKES_EFFECT: Duration = secs(5);

pub fn plan(cx: Context, claim: &Claim) -> Planned {
    if let Some(fault) = &cx.facts.answers.failure {
        let pause = Pause::failed(cx, Step::Inspect, claim.moved(), fault);
        return Ok(report(cx, claim, claim.conditions.clone(), pause));
    }
    drive(cx, claim, assess(cx)?)
}

fn drive<'a>(cx: Context<'a>, claim: &Claim, assessment: Assessment<'a>) -> Planned {
    let (now, blockers) = (cx.now, &assessment.blockers);
    let mut conditions = claim.conditions.clone();
    // Before the drain, `assess` goes by the cache, which may not have the Node that we must cordon.
    if matches!(assessment.phase, Phase::Cordon(_) | Phase::ShuttingDown(_) | Phase::StillAlive { .. }) {
        cx.node()?;
    }
    let pause = match assessment.phase {
        Phase::Gone(ending) => {
            return dead_volumes::before_release(cx)?.map_or_else(|| release::claim(cx, claim, ending), Ok);
        }
        Phase::Released => Pause::released(cx, blockers, PATIENCE),
        Phase::Launching { .. } | Phase::Unconfirmed if !claim.meta.has_finalizer() => {
            return Ok(Plan::ignore(release::ALREADY_RELEASED));
        }
        Phase::Launching { until } => Pause::launching(until),
        Phase::Unconfirmed => {
            // It may have lost its tags since a terminate without effect.
            if conditions.terminated_by_us() && has_outlived_terminate(cx, claim) {
                conditions.remove(InstanceTerminating);
            }
            Pause::unconfirmed(cx, blockers)
        }
        Phase::Reappeared => return Ok(Plan::act(Step::Inspect, vec![block_change::clear(cx, claim)])),
        Phase::Cordon(instance) => return cordon(cx, instance),
        Phase::ShuttingDown(instance) => {
            conditions.reach(InstanceTerminating, now);
            Pause::shutting_down(cx, &instance.id, conditions.reached(InstanceTerminating).unwrap_or(now))
        }
        Phase::StillAlive { instance, accepted, .. } => {
            return match still_alive(cx, claim, instance, accepted) {
                Some(plan) => Ok(plan),
                None => drive(cx, claim, assessment.look_ahead(cx)?),
            };
        }
        Phase::Evict(removals) => {
            let forced = Some(trace::forced_pods(cx, claim, &removals)?).filter(|changes| !changes.is_empty());
            let actions = forced.map(Action::Annotate).into_iter().chain(removals.actions(cx)?);
            return Ok(Plan::act(Step::Drain, actions.collect()));
        }
        Phase::Drain(drain) => {
            conditions.advance(Drained, ConditionStatus::Unknown, "Draining", now);
            let began = conditions.pending(Drained).or(conditions.reached(Drained)).unwrap_or(now);
            Pause::draining(cx, &drain, blockers, began)?
        }
        Phase::LatePods { until } => {
            conditions.advance(Drained, ConditionStatus::Unknown, "Draining", now);
            Pause::late_pods(until)
        }
        Phase::Detach(attachment) => {
            conditions.reach(Drained, now);
            conditions.advance(VolumesDetached, ConditionStatus::Unknown, "AwaitingVolumeDetachment", now);
            let began = conditions.get(VolumesDetached).map_or(now, |condition| condition.since);
            Pause::detaching(cx, attachment, blockers, began, PATIENCE)?
        }
        Phase::Hold { until } => {
            mark_emptied(cx, &mut conditions)?;
            Pause::holding(until)
        }
        Phase::Terminate(instance) => return terminate(cx, claim, instance),
    };
    Ok(report(cx, claim, conditions, pause))
}

/// Pauses, with `conditions` and the block on the claim.
fn report(cx: Context, claim: &Claim, conditions: Conditions, pause: Pause) -> Plan {
    let Shown { pause, is_news, mut actions } = block_change::show(cx, claim, pause, conditions.clone(), |_| vec![]);
    let conditions = conditions.restamped(claim.meta.generation);
    if !is_news && conditions != claim.conditions {
        actions.push(Action::SetConditions(conditions));
    }
    Plan::pause_after(actions, pause)
}

fn cordon(cx: Context, instance: &Instance) -> Planned {
    let mut actions = cordon::missing_writes(cx);
    let untainted: Vec<_> = cx.facts.nodes().filter(|node| !node.is_tainted()).collect();
    if instance.state.runs_pods() {
        // With the list of pods before it, the Node's deletion shows that they were this Node's, which saves a read.
        if untainted.is_empty() {
            cx.pods()?;
        } else {
            actions.retain(|action| !matches!(action, Action::DeleteNode(_)));
        }
    }
    for node in untainted {
        actions.push(Action::progress("Cordoned", format!("Cordoned Node {}", node.meta.name)));
    }
    Ok(Plan::act(Step::Cordon, actions))
}

fn mark_emptied(cx: Context, conditions: &mut Conditions) -> Result<(), Need> {
    conditions.reach(Drained, cx.now);
    if detach::still_attached(cx)?.is_empty() {
        conditions.reach(VolumesDetached, cx.now);
    } else {
        conditions.advance(VolumesDetached, ConditionStatus::False, "TerminationGracePeriodElapsed", cx.now);
    }
    Ok(())
}

fn terminate(cx: Context, claim: &Claim, instance: &Instance) -> Planned {
    let mut conditions = claim.conditions.clone();
    if can_run_pods(cx, instance)? {
        mark_emptied(cx, &mut conditions)?;
    }
    match &cx.facts.answers.terminate {
        None => {
            let attempt = Attempt::after(claim.conditions.block_reason());
            Ok(Plan::act(Step::Terminate, vec![Action::Terminate(attempt, Allowance::Whole)]))
        }
        Some(Err(fault)) => {
            let due = conditions.reached(Drained).map(|drained| drained.plus(cx.policy.deregistration_delay));
            let since = due.map_or(claim.moved(), |due| due.max(claim.moved()));
            Ok(report(cx, claim, conditions, Pause::failed(cx, Step::Terminate, since, fault)))
        }
        Some(Ok(())) => {
            conditions.reach(InstanceTerminating, cx.now);
            let mut plan = report(cx, claim, conditions, await_effect(cx, claim, instance, cx.now));
            if cx.facts.observed.node.is_some() {
                plan.actions.push(Action::progress("Terminating", format!("Terminating instance {}", instance.id)));
            }
            plan.actions.extend(terminate::name_pods_left(cx));
            Ok(plan)
        }
    }
}

/// Waits for the terminate to take effect, then records that it had none. `None` means that it is time to repeat it.
fn still_alive(cx: Context, claim: &Claim, instance: &Instance, accepted: Timestamp) -> Option<Plan> {
    let mut conditions = claim.conditions.clone();
    if !has_outlived_terminate(cx, claim) {
        let wake = accepted.surely_plus(TAKES_EFFECT).max(cx.now.plus(secs(1)));
        let pause = Pause { wake: Some(wake), ..await_effect(cx, claim, instance, accepted) };
        return Some(report(cx, claim, conditions, pause));
    }
    if !is_contested(cx, claim, accepted) {
        conditions.remove(InstanceTerminating);
    } else if conditions.block_reason().is_some_and(|reason| reason != Reason::Stalled) {
        return None;
    }
    // The block paces the repeats, so it is written even where the condition has to stay.
    let pause = Pause::blocked(Step::Terminate, cx.now, Blocker::TerminateIneffective(&instance.id).in_words(cx));
    Some(Plan { then: Then::Continue, ..report(cx, claim, conditions, pause) })
}

fn has_outlived_terminate(cx: Context, claim: &Claim) -> bool {
    let Some(accepted) = claim.conditions.reached(InstanceTerminating) else { return false };
    let Ok((description, asked_at)) = cx.description() else { return false };
    let is_alive = description.instance().is_some_and(|instance| instance.state.is_alive());
    is_alive && asked_at >= accepted.surely_plus(TAKES_EFFECT)
}

/// Karpenter has put the condition back, since we took over or since we removed it. Removing it again would be a fight.
fn is_contested(cx: Context, claim: &Claim, accepted: Timestamp) -> bool {
    let taken_over = claim.meta.time(Annotation::TakenOverAt).filter(|_| cx.policy.mode == Mode::Assist);
    let since_takeover = taken_over.is_some_and(|taken_over| accepted >= taken_over);
    let since_removal = claim.blocked_by().contains(&Reason::TerminateIneffective);
    let is_karpenters = cx.facts.observed.karpenter != Karpenter::Down && !claim.conditions.terminated_by_us();
    is_karpenters && (since_takeover || since_removal)
}

/// Repeats back off from the first terminate that had no effect, whose time the block keeps.
fn await_effect(cx: Context, claim: &Claim, instance: &Instance, accepted: Timestamp) -> Pause {
    match claim.conditions.block() {
        Some((block, since)) if block.reason == Reason::TerminateIneffective => {
            Pause::blocked(Step::Shutdown, since, about_instance(cx, block.reason, block.message)).paced(Pace::SLOW)
        }
        Some(_) | None => Pause::shutting_down(cx, &instance.id, accepted),
    }
}
