//! Instances and Nodes that have no claim.

use super::{
    Action, Attempt, Block, Conditions, Decision, Delay, Ending, Finisher, Hint, Instance, Karpenter, Need, Node, Note,
    Outcome, Reason, Record, Sighting, Stage, State, Step, TimeExt, Truth, Wait,
    assist::{HEAD_START, RELEASE_GRACE},
    decide::{Context, Decided},
    drive::name_pods_left,
    evacuate::{Progress, cordon, evacuate},
    mins,
    presence::{Presence, presence},
    standing::Standing,
};
use std::time::Duration;

/// Twice the time that EC2 may take to show a new instance. Should it appear later, the sweep finds it.
const NEVER_SEEN_LIMIT: Duration = mins(10);

pub(super) fn decide(cx: Context) -> Decided {
    let task = &cx.facts.task;
    let node_left = cx.facts.node.as_ref().is_some_and(|node| node.is_terminating() && node.instance().is_some());
    match &task.hint {
        Hint::Follow { record } => follow(cx, record),
        Hint::Orphan { .. } if cx.policy.terminate_orphans => claimless(cx, true),
        Hint::Orphan { .. } => Ok(Decision::ignored("terminate-orphans is off")),
        Hint::Node { .. } if is_begun(cx) => claimless(cx, true),
        Hint::Node { .. } | Hint::StateChange { state: State::Terminated, .. } if node_left => claimless(cx, false),
        Hint::Claim { .. } | Hint::Node { .. } => {
            Ok(cx.after_failure().unwrap_or(Decision::ignored("nothing is left to do")))
        }
        _ => Ok(Decision::ignored("the instance has no claim here")),
    }
}

/// Whether the instance is known to be on its way out, as opposed to merely having no claim.
fn is_begun(cx: Context) -> bool {
    matches!(cx.facts.task.hint, Hint::Follow { .. })
        || cx.facts.nodes().any(|node| node.is_being_ended_by_us() && node.instance().is_some())
}

fn follow(cx: Context, record: &Record) -> Decided {
    if record.instance_id.is_none() && cx.facts.failure.is_none() {
        return Ok(Decision::done(Step::Release, conclude(cx, Ending::NeverLaunched)));
    }
    let decision = claimless(cx, true)?;
    let waiting = matches!(decision.outcome, Outcome::Retry { .. } | Outcome::Blocked { .. });
    let task = &cx.facts.task;
    let never_seen = matches!(cx.facts.sighting, Some((Sighting::NotFound, _))) && !task.memory.outlived_claim;
    let limit = if never_seen { task.expires.min(task.since.plus(NEVER_SEEN_LIMIT)) } else { task.expires };
    Ok(if waiting && cx.now >= limit {
        Decision::done(decision.step, conclude(cx, Ending::Unconfirmed))
    } else {
        decision
    })
}

fn claimless(cx: Context, may_terminate: bool) -> Decided {
    if let Some(decision) = cx.after_failure() {
        return Ok(decision);
    }
    let task = &cx.facts.task;
    let standing = match presence(cx)? {
        Presence::Gone(ending) => {
            let mut actions = cx.release_nodes()?;
            let wait = cx.defer_to_karpenter(cx.gone_since().plus(RELEASE_GRACE), Step::Release);
            if let Some(wait) = wait.filter(|_| !actions.is_empty()) {
                return Ok(wait);
            }
            actions.extend(conclude(cx, ending));
            return Ok(Decision::done(Step::Release, actions));
        }
        Presence::Unsure(standing) => standing,
        Presence::Ours(instance) if !instance.state.is_alive() => {
            cx.awaiting_shutdown(&instance.id, task.memory.terminated_at.unwrap_or(task.since))
        }
        Presence::Ours(instance) if may_terminate => return end(cx, instance),
        Presence::Ours(Instance { id, .. }) => {
            let detail =
                format!("instance {id} is alive and has no claim. End it with: nodeclaim-reaper sweep --terminate");
            let since = cx.facts.node.as_ref().and_then(|node| node.meta.deleted).unwrap_or(task.since);
            Standing { pace: super::Pace::Slow, ..Standing::waiting(Step::Inspect, Wait::Shutdown, since, detail) }
        }
    };
    Ok(report(cx, standing))
}

/// With no claim to carry a block, an Event on the Node does. A chain sends it once.
fn report(cx: Context, standing: Standing) -> Decision {
    let mut decision = standing.unrecorded(cx);
    if let (Outcome::Blocked { block, .. }, Some(_)) = (&decision.outcome, &cx.facts.node)
        && cx.facts.task.memory.blocked != Some(block.reason)
    {
        decision.actions.push(Action::warn(block.reason.into(), &block.message));
    }
    decision
}

fn end(cx: Context, instance: &Instance) -> Decided {
    let (id, task) = (&instance.id, &cx.facts.task);
    // Describe may still show what Karpenter has just terminated.
    if let Some(wait) = cx.defer_to_karpenter(task.since.plus(HEAD_START), Step::Inspect) {
        return Ok(wait);
    }
    let old_enough = instance.launched.unwrap_or(cx.now).plus(cx.policy.orphan_min_age);
    if cx.now < old_enough {
        return Ok(Decision::retry(Wait::OrphanAge, "too young to be an orphan", Delay::until(old_enough, cx.now)));
    }
    let identity = cx.identity()?;
    if !identity.is_confirmed() {
        let block = Block::new(Reason::NotOwned, format!("Instance {id} is not ended: {}", identity.doubt(cx.policy)));
        return Ok(report(cx, Standing::blocked(Step::Inspect, task.since, block)));
    }
    // Each irreversible action is preceded by a fresh look at all claims, since a new one may have come.
    let if_unclaimed = |step, actions| {
        let claims = cx.facts.claims.as_deref().ok_or(Need::Claims)?;
        Ok(if instance.is_claimed(claims) {
            Decision::ignored("the instance has a claim")
        } else if instance.may_be_launching_for(claims) && !is_begun(cx) {
            Decision::ignored("the instance may belong to a claim in mid-launch")
        } else {
            Decision::again(step, actions)
        })
    };

    if let Some(node) = cx.facts.node.as_deref() {
        let actions = cordon(cx);
        if !actions.is_empty() {
            return if_unclaimed(Step::Cordon, actions);
        }
        if instance.state.runs_pods() {
            match evacuate(cx, &mut progress_of(cx, node), node.meta.time(Note::Deadline), true)? {
                Some(Progress::Act(step, actions)) => return if_unclaimed(step, actions),
                Some(Progress::Wait(standing)) => return Ok(report(cx, standing)),
                None => {}
            }
        }
    }
    let since = task.memory.terminated_at.unwrap_or(cx.now);
    let standing = match &cx.facts.terminate {
        None => {
            cx.facts.claims.as_ref().ok_or(Need::Claims)?;
            cx.confirm_before_terminate()?;
            let attempt = match Attempt::after(task.memory.blocked) {
                Attempt::First if task.memory.terminated_at.is_some() => Attempt::AfterNoEffect,
                attempt => attempt,
            };
            return if_unclaimed(Step::Terminate, vec![Action::Terminate(attempt)]);
        }
        Some(Ok(())) => cx.awaiting_shutdown(id, since),
        Some(Err(fault)) => Standing::failed(cx, Step::Terminate, task.since, fault),
    };
    let mut decision = report(cx, standing);
    decision.actions.extend(name_pods_left(cx).filter(|_| cx.facts.terminate == Some(Ok(()))));
    Ok(decision)
}

/// A Node has nowhere to keep conditions, so its waits all count from the cordon.
fn progress_of(cx: Context, node: &Node) -> Conditions {
    let cordoned = node.meta.time(Note::CordonedAt).unwrap_or(cx.now);
    let mut conditions = Conditions::default();
    conditions.reach(Stage::Drained, cordoned);
    conditions.advance(Stage::VolumesDetached, Truth::Unknown, "AwaitingVolumeDetachment", cordoned);
    conditions
}

/// The record of a chain that has reached its end, where one is owed.
fn conclude(cx: Context, ending: Ending) -> Vec<Action> {
    let (facts, memory) = (cx.facts, &cx.facts.task.memory);
    let mut action: fn(_) -> _ = Action::Record;
    let mut record = match &facts.task.hint {
        _ if facts.recorded => return vec![],
        Hint::Follow { record } => {
            let as_expected = !memory.outlived_claim && ending != Ending::Unconfirmed;
            let karpenter_runs = facts.karpenter == Karpenter::Alive;
            // With nobody else about, another replica has almost surely released it and sent its record.
            if record.finished_by == Finisher::Reaper && as_expected && !karpenter_runs {
                action = Action::RecordAgain;
            }
            let finished_by = match record.finished_by {
                _ if memory.terminated_at.is_some() => Finisher::Reaper,
                Finisher::Unknown if as_expected && karpenter_runs => Finisher::Karpenter,
                finisher => finisher,
            };
            Record { finished_by, ..(**record).clone() }
        }
        Hint::Orphan { instance } | Hint::Node { instance: Some(instance), .. } if memory.terminated_at.is_some() => {
            Record::of_orphan(instance, facts.instance(), &cx.policy.cluster)
        }
        _ => return vec![],
    };
    record.ending = ending;
    record.times.terminating = memory.terminated_at.map(TimeExt::whole).or(record.times.terminating);
    record.times.gone = (ending != Ending::Unconfirmed).then(|| cx.gone_since().whole());
    record.blocked_by.extend(memory.blocked.filter(|reason| !record.blocked_by.contains(reason)));
    vec![action(Box::new(record))]
}
