//! The plan for an instance or a Node that has no claim.

use super::release;
use crate::{
    model::{Description, Ending, Finisher, Hint, Instance, InstanceState, Record, TimeExt, listed, mins, secs},
    policy::{
        action::{Action, Allowance, Attempt},
        assess::{
            Assessment, assess,
            phase::{Blocker, Phase, Step},
            steps::{
                cordon,
                inspect::{Inspection, inspect},
                terminate,
            },
        },
        facts::{Need, context::Context, driver::Driver, karpenter::Karpenter},
        plan::{
            Plan, Planned, Then, dead_volumes,
            head_start::{give_head_start, give_release_grace},
            pace::Pace,
            pause::{PATIENCE, Pause, Wait},
        },
    },
};
use std::time::Duration;

/// Twice the time that EC2 may take to show a new instance. Should it appear later, the sweep finds it.
const NEVER_SEEN_LIMIT: Duration = mins(10);

#[derive(Clone, Copy, PartialEq)]
enum IfAlive {
    End,
    Report,
}

pub fn plan(cx: Context) -> Planned {
    let node = cx.facts.observed.node.as_ref();
    let node_is_left = node.is_some_and(|node| node.is_terminating() && node.instance().is_some());
    match &cx.facts.task.hint {
        Hint::Follow { record } => follow(cx, record),
        Hint::Orphan { .. } if cx.policy.terminate_orphans => look_after(cx, IfAlive::End),
        Hint::Orphan { .. } => Ok(Plan::ignore("terminate-orphans is off")),
        Hint::Node { .. } if is_begun(cx) => look_after(cx, IfAlive::End),
        Hint::Node { .. } | Hint::StateChange { state: InstanceState::Terminated, .. } if node_is_left => {
            look_after(cx, IfAlive::Report)
        }
        Hint::Claim { .. } | Hint::Node { .. } => {
            Ok(Plan::after_failure(cx).unwrap_or(Plan::ignore("nothing is left to do")))
        }
        Hint::StateChange { .. } | Hint::Warning { .. } | Hint::Maintenance { .. } | Hint::Rebalance { .. } => {
            Ok(Plan::ignore("the instance has no claim here"))
        }
    }
}

/// Whether the instance is known to be on its way out, as opposed to merely having no claim.
fn is_begun(cx: Context) -> bool {
    matches!(cx.facts.task.hint, Hint::Follow { .. })
        || cx.facts.nodes().any(|node| node.is_being_ended_by_us() && node.instance().is_some())
}

/// A deleting claim has vanished. Its instance is followed to its end, or to a time limit.
fn follow(cx: Context, record: &Record) -> Planned {
    if record.instance_id.is_none() && cx.facts.answers.failure.is_none() {
        return Ok(Plan::done(Step::Release, owed_record(cx, Ending::NeverLaunched)));
    }
    let plan = look_after(cx, IfAlive::End)?;
    let task = &cx.facts.task;
    let is_not_found = matches!(cx.facts.observed.description, Some((Description::NotFound, _)));
    let never_seen = is_not_found && !task.memory.outlived_claim;
    let limit = if never_seen { task.expires.min(task.since.plus(NEVER_SEEN_LIMIT)) } else { task.expires };
    if matches!(plan.then, Then::Pause(_)) && cx.now >= limit {
        return Ok(Plan::done(plan.step, owed_record(cx, Ending::Unconfirmed)));
    }
    Ok(plan)
}

fn look_after(cx: Context, if_alive: IfAlive) -> Planned {
    if let Some(plan) = Plan::after_failure(cx) {
        return Ok(plan);
    }
    if let Inspection::Ours(instance) = inspect(cx)?
        && instance.state.is_alive()
        && let Some(plan) = reason_to_spare(cx, instance, if_alive)?
    {
        return Ok(plan);
    }
    drive(cx, assess(cx)?)
}

fn reason_to_spare(cx: Context, instance: &Instance, if_alive: IfAlive) -> Result<Option<Plan>, Need> {
    let (id, task) = (&instance.id, &cx.facts.task);
    if if_alive == IfAlive::Report {
        let detail = format!(
            "instance {id} is alive and has no claim. End it with: nodeclaim-reaper sweep --terminate --cluster-name {}",
            cx.policy.key()
        );
        let since = cx.facts.observed.node.as_ref().and_then(|node| node.meta.deleted).unwrap_or(task.since);
        return Ok(Some(report(cx, Pause::new(Step::Inspect, Wait::Shutdown, since, detail).paced(Pace::SLOW))));
    }
    // Describe may still show what Karpenter has just terminated.
    if let Some(head_start) = give_head_start(cx) {
        return Ok(Some(head_start));
    }
    let old_enough = instance.launched.unwrap_or(cx.now).plus(cx.policy.orphan_min_age);
    if cx.now < old_enough {
        let pause = Pause::idle_until(Step::Inspect, Wait::OrphanAge, old_enough, "too young to be an orphan");
        return Ok(Some(Plan::pause(pause)));
    }
    let identity = cx.identity()?;
    if !identity.is_confirmed() {
        return Ok(Some(report(cx, Pause::unconfirmed(cx, &[Blocker::DoubtfulOrphan { instance: id, identity }]))));
    }
    Ok(None)
}

fn drive<'a>(cx: Context<'a>, assessment: Assessment<'a>) -> Planned {
    let blockers = &assessment.blockers;
    let pause = match assessment.phase {
        Phase::Gone(ending) => return finish(cx, ending),
        Phase::Released => Pause::released(cx, blockers, PATIENCE),
        Phase::Launching { until } => Pause::launching(until),
        Phase::Unconfirmed => Pause::unconfirmed(cx, blockers),
        Phase::Cordon(instance) if instance.state.is_alive() => {
            return if_unclaimed(cx, Plan::act(Step::Cordon, cordon::missing_writes(cx)));
        }
        // A dying instance is left as it is, and only a claim shows the other two.
        Phase::Cordon(_) | Phase::Reappeared | Phase::StillAlive { .. } => {
            return drive(cx, assessment.look_ahead(cx)?);
        }
        Phase::ShuttingDown(instance) => {
            Pause::shutting_down(cx, &instance.id, cx.facts.terminated_at().unwrap_or(cx.facts.task.since))
        }
        Phase::Evict(removals) => return if_unclaimed(cx, Plan::act(Step::Drain, removals.actions(cx)?)),
        Phase::Drain(drain) => Pause::draining(cx, &drain, blockers, cx.cordoned_at())?,
        Phase::LatePods { until } => Pause::late_pods(until),
        Phase::Detach(attachment) => Pause::detaching(cx, attachment, blockers, cx.cordoned_at(), PATIENCE)?,
        Phase::Hold { until } => Pause::holding(until),
        Phase::Terminate(instance) => return terminate(cx, instance),
    };
    Ok(report(cx, pause))
}

/// Each irreversible action is preceded by a fresh look at all claims, since a new one may have come.
fn if_unclaimed(cx: Context, plan: Plan) -> Planned {
    let claims = cx.all_claims()?;
    let instance = cx.facts.instance().ok_or(Need::Instance)?;
    if instance.is_claimed(claims, cx.now) {
        return Ok(Plan::ignore("the instance has a claim"));
    }
    if instance.may_be_launching_for(claims, cx.now) && !is_begun(cx) {
        let why = "the instance may belong to a claim in mid-launch";
        // The fleet's next sweep looks again. A command has no next sweep.
        return Ok(match cx.facts.order {
            Some(_) => Plan::pause(Pause::idle_until(Step::Inspect, Wait::OrphanAge, cx.now.plus(secs(2)), why)),
            None => Plan::ignore(why),
        });
    }
    Ok(plan)
}

fn terminate(cx: Context, instance: &Instance) -> Planned {
    let task = &cx.facts.task;
    let pause = match &cx.facts.answers.terminate {
        None => {
            let mut attempt = Attempt::after(task.memory.blocked);
            if attempt == Attempt::First && cx.facts.terminated_at().is_some() {
                attempt = Attempt::AfterNoEffect;
            }
            let allowance = match Driver::of_cluster(cx) {
                Driver::Reaper => Allowance::Whole,
                Driver::Karpenter => Allowance::Share,
            };
            return if_unclaimed(cx, Plan::act(Step::Terminate, vec![Action::Terminate(attempt, allowance)]));
        }
        Some(Ok(())) => Pause::shutting_down(cx, &instance.id, cx.facts.terminated_at().unwrap_or(cx.now)),
        Some(Err(fault)) => Pause::failed(cx, Step::Terminate, task.since, fault),
    };
    let mut plan = report(cx, pause);
    plan.actions.extend(terminate::name_pods_left(cx));
    Ok(plan)
}

/// With no claim to carry a block, an Event on the Node does. A chain sends it once.
fn report(cx: Context, pause: Pause) -> Plan {
    let pause = pause.or_stalled(cx);
    let mut actions = vec![];
    if let Some(block) = &pause.block
        && cx.facts.observed.node.is_some()
        && cx.facts.task.memory.blocked != Some(block.reason)
    {
        actions.push(Action::warn_of(block));
    }
    Plan::pause_after(actions, pause)
}

fn finish(cx: Context, ending: Ending) -> Planned {
    if let Some(plan) = dead_volumes::before_release(cx)? {
        return Ok(plan);
    }
    let mut actions = release::nodes(cx)?;
    if !actions.is_empty()
        && let Some(grace) = give_release_grace(cx)
    {
        return Ok(grace);
    }
    actions.extend(owed_record(cx, ending));
    Ok(Plan::done(Step::Release, actions))
}

/// One is owed for a claim that vanished, and for an orphan that we terminated.
fn owed_record(cx: Context, ending: Ending) -> Vec<Action> {
    let (facts, memory) = (cx.facts, &cx.facts.task.memory);
    if facts.answers.recorded {
        return vec![];
    }
    let completed = |mut record: Record| {
        record.ending = ending;
        record.times.terminating = facts.terminated_at().map(TimeExt::whole).or(record.times.terminating);
        record.times.gone = (ending != Ending::Unconfirmed).then(|| cx.gone_since().whole());
        record.blocked_by.extend(memory.blocked.filter(|reason| !record.blocked_by.contains(reason)));
        record.node = record.node.or_else(|| memory.node.clone());
        record.forced_pods = listed(record.forced_pods.into_iter().chain(memory.forced_pods.iter().cloned()));
        if let Some(order) = facts.order.as_ref().filter(|order| order.deadline.is_some()) {
            record.deadline = order.deadline.map(TimeExt::whole);
            record.deadline_set_by = Some(order.by.clone());
        }
        Box::new(record)
    };
    let Hint::Follow { record } = &facts.task.hint else {
        let orphan = facts.task.hint.instance().filter(|_| facts.terminated_at().is_some());
        let record = orphan.map(|id| Record::of_orphan(id, facts.instance(), cx.policy.key()));
        return record.map(completed).map(Action::Record).into_iter().collect();
    };

    let as_expected = !memory.outlived_claim && ending != Ending::Unconfirmed;
    let karpenter_runs = facts.observed.karpenter == Karpenter::Alive;
    let finished_by = match record.finished_by {
        _ if facts.terminated_at().is_some() => Finisher::Reaper,
        Finisher::Unknown if as_expected && karpenter_runs => Finisher::Karpenter,
        shown @ (Finisher::Reaper | Finisher::Karpenter | Finisher::Unknown) => shown,
    };
    // With nobody else about, another replica has almost surely released it and sent its record.
    let is_repeat = record.finished_by == Finisher::Reaper && as_expected && !karpenter_runs;
    let record = completed(Record { finished_by, ..(**record).clone() });
    vec![if is_repeat { Action::RecordAgain(record) } else { Action::Record(record) }]
}
