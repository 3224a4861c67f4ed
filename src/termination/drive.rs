//! The steps of a termination that we drive ourselves.

use super::{
    Action, Attempt, Block, Claim, Conditions, Decision, Ending, Finisher, Instance, Karpenter, Mode, Note, Outcome,
    Pace, Reason, Record, Stage, Step, TimeExt,
    decide::{Context, Decided},
    evacuate::{Progress, cordon, evacuate},
    presence::{Presence, presence},
    record::blocked_by,
    secs,
    standing::Standing,
};
use jiff::Timestamp;
use std::time::Duration;

/// An instance that is still alive this long after an accepted terminate was not terminated.
const TAKES_EFFECT: Duration = secs(5);

pub(super) fn decide(cx: Context, claim: &Claim) -> Decided {
    let settle = |standing: Standing, conditions| Ok(standing.record(cx, claim, conditions, true));
    let mut conditions = claim.conditions.clone();
    if let Some(fault) = &cx.facts.failure {
        return settle(Standing::failed(cx, Step::Inspect, claim.moved(), fault), conditions);
    }
    let instance = match presence(cx)? {
        Presence::Gone(ending) => return release(cx, claim, ending),
        Presence::Unsure(_) if !claim.meta.is_held() => return Ok(Decision::ignored("the claim is already released")),
        Presence::Unsure(standing) => {
            // One that has lost its tags since a terminate without effect.
            if conditions.terminated_by_us() && outlived_terminate(cx, claim) {
                conditions.remove(Stage::InstanceTerminating);
            }
            return settle(standing, conditions);
        }
        Presence::Ours(instance) => instance,
    };

    // The block is evidence of a miss, and must not outlive a sighting.
    if conditions.block().is_some_and(|(block, _)| block.reason == Reason::InstanceNotVisible) {
        conditions.set_block(None, cx.now);
        return Ok(Decision::again(
            Step::Inspect,
            vec![Action::SetConditions(conditions.restamped(claim.meta.generation))],
        ));
    }

    let node = cx.node()?;
    let mut actions = deadline(cx, claim);
    actions.extend(cordon(cx));
    if !actions.is_empty() {
        for node in cx.facts.nodes().filter(|node| !node.is_tainted()) {
            actions.push(Action::notify("Cordoned", format!("Cordoned Node {}", node.meta.name)));
        }
        return Ok(Decision::again(Step::Cordon, actions));
    }

    if !instance.state.is_alive() {
        conditions.reach(Stage::InstanceTerminating, cx.now);
        let since = conditions.reached(Stage::InstanceTerminating).unwrap_or(cx.now);
        return settle(cx.awaiting_shutdown(&instance.id, since), conditions);
    }
    if let Some(accepted) = conditions.reached(Stage::InstanceTerminating)
        && cx.facts.terminate.is_none()
    {
        let (_, asked_at) = cx.sighting()?;
        let effective = accepted.surely_plus(TAKES_EFFECT);
        if asked_at < effective {
            let wake = Some(effective.max(cx.now.plus(secs(1))));
            return settle(Standing { wake, ..after_terminate(cx, claim, instance, accepted) }, conditions);
        }
        let contested = is_contested(cx, claim, accepted);
        if !contested {
            conditions.remove(Stage::InstanceTerminating);
        }
        // The block paces the repeats, so it is written even where the condition has to stay.
        if !contested || claim.conditions.block().is_none_or(|(block, _)| block.reason == Reason::Stalled) {
            let standing = Standing::blocked(Step::Terminate, cx.now, Block::ineffective(&instance.id));
            return Ok(Decision { outcome: Outcome::Again, ..standing.record(cx, claim, conditions, true) });
        }
    }

    if node.is_some() && instance.state.runs_pods() {
        match evacuate(cx, &mut conditions, claim.deadline(), true)? {
            Some(Progress::Act(step, actions)) => return Ok(Decision::again(step, actions)),
            Some(Progress::Wait(standing)) => return settle(name_bad_deadline(claim, standing), conditions),
            None => {}
        }
    }
    terminate(cx, claim, instance, conditions)
}

fn deadline(cx: Context, claim: &Claim) -> Vec<Action> {
    let mut notes =
        cx.facts.order.and_then(|order| order.deadline).map_or(vec![], |at| claim.shorten_deadline(at, cx.now));
    if notes.is_empty() && !claim.meta.notes.contains_key(&Note::Deadline) {
        notes.extend(claim.grace_deadline().map(|deadline| Note::Deadline.at(deadline)));
    }
    if notes.is_empty() { vec![] } else { vec![Action::Annotate(notes)] }
}

/// Whoever typed the deadline by hand expects it to end this block.
pub(super) fn name_bad_deadline(claim: &Claim, mut standing: Standing) -> Standing {
    if let (Some(text), None) = (claim.meta.note(Note::Deadline), claim.meta.time(Note::Deadline))
        && let Some(block) = &mut standing.block
    {
        let note = Note::Deadline;
        let message = format!("Ignoring {note}: \"{text}\" is not a time like 2027-01-05T08:00:00Z. {}", block.message);
        *block = Block::new(block.reason, message);
    }
    standing
}

fn outlived_terminate(cx: Context, claim: &Claim) -> bool {
    let effective = claim.conditions.reached(Stage::InstanceTerminating).map(|at| at.surely_plus(TAKES_EFFECT));
    cx.facts.instance().is_some_and(|instance| instance.state.is_alive())
        && cx.sighting().ok().zip(effective).is_some_and(|((_, asked_at), effective)| asked_at >= effective)
}

/// Karpenter has put the condition back, since we took over or since we removed it. Removing it again would be a fight.
fn is_contested(cx: Context, claim: &Claim, accepted: Timestamp) -> bool {
    let since_takeover =
        cx.policy.mode == Mode::Assist && claim.meta.time(Note::TakenOverAt).is_some_and(|taken| accepted >= taken);
    let since_removal = blocked_by(claim).contains(&Reason::TerminateIneffective);
    cx.facts.karpenter != Karpenter::Down && !claim.conditions.terminated_by_us() && (since_takeover || since_removal)
}

fn terminate(cx: Context, claim: &Claim, instance: &Instance, mut conditions: Conditions) -> Decided {
    let mut decision = match &cx.facts.terminate {
        None => {
            cx.confirm_before_terminate()?;
            let attempt = Attempt::after(claim.conditions.block().map(|(block, _)| block.reason));
            return Ok(Decision::again(Step::Terminate, vec![Action::Terminate(attempt)]));
        }
        Some(Err(fault)) => {
            let ready = conditions.reached(Stage::Drained).map(|drained| drained.plus(cx.policy.deregistration_delay));
            let since = ready.map_or(claim.moved(), |ready| ready.max(claim.moved()));
            return Ok(Standing::failed(cx, Step::Terminate, since, fault).record(cx, claim, conditions, true));
        }
        Some(Ok(())) => {
            conditions.reach(Stage::InstanceTerminating, cx.now);
            after_terminate(cx, claim, instance, cx.now).record(cx, claim, conditions, true)
        }
    };
    if cx.facts.node.is_some() {
        decision.actions.push(Action::notify("Terminating", format!("Terminating instance {}", instance.id)));
    }
    decision.actions.extend(name_pods_left(cx));
    Ok(decision)
}

/// The Event for a terminate that an operator's deadline has taken past pods that admission would not delete.
pub(super) fn name_pods_left(cx: Context) -> Option<Action> {
    let pods = cx.facts.undeletable_pods();
    let message = format!("Terminated with pods that admission would not delete: {}", pods.join(", "));
    (!pods.is_empty()).then(|| Action::warn("PodsLeft", crate::text::printable(&message)))
}

/// Repeats back off from the first terminate that had no effect, whose time the block keeps.
fn after_terminate(cx: Context, claim: &Claim, instance: &Instance, accepted: Timestamp) -> Standing {
    match claim.conditions.block() {
        Some((block, since)) if block.reason == Reason::TerminateIneffective => {
            Standing { pace: Pace::Slow, ..Standing::blocked(Step::Shutdown, since, block) }
        }
        _ => cx.awaiting_shutdown(&instance.id, accepted),
    }
}

/// The record goes out before the finalizer does, so that a crash between them can only repeat it.
pub(super) fn release(cx: Context, claim: &Claim, ending: Ending) -> Decided {
    let mut actions = cx.release_nodes()?;
    if !claim.meta.is_held() {
        return Ok(Decision::done(Step::Release, actions));
    }
    if !claim.bears_our_mark() {
        actions.push(Action::Annotate(vec![Note::TakenOverAt.at(cx.now)]));
    }
    if !cx.facts.recorded {
        let mut record =
            Record { ending, finished_by: Finisher::Reaper, ..Record::of_claim(claim, &cx.policy.cluster) };
        record.times.cordoned = cx.facts.node.as_ref().and_then(|node| node.meta.time(Note::CordonedAt));
        record.times.gone = Some(cx.gone_since().whole());
        record.times.released = Some(cx.now.whole());
        actions.push(Action::Record(Box::new(record)));
    }
    // Someone else's finalizer will keep the claim, which must not go on showing a block.
    if claim.meta.finalizers.len() > 1 && claim.conditions.block().is_some() {
        let mut conditions = claim.conditions.clone();
        conditions.set_block(None, cx.now);
        actions.push(Action::SetConditions(conditions.restamped(claim.meta.generation)));
    }
    actions.push(Action::ReleaseClaim);
    // A claim that never had a Node is spared the write: those come and go in thousands when launches fail.
    if claim.node_name.is_some() {
        actions.push(Action::notify("Released", "The instance is gone, so the finalizer was removed"));
    }
    Ok(Decision::done(Step::Release, actions))
}
