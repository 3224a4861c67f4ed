//! Whether a move whose pod is still running can go on.

use crate::{
    model::{CalledOff, Claim, Move, Parent, Pod, TimeExt, printable, secs},
    policy::{
        assess::{
            steps::moving,
            wording::{quoted, why_not_replaced},
        },
        facts::{Need, context::Context},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// A move whose pod has not been detached by then was left by a crash.
const DETACHED_WITHIN: Duration = secs(30);

pub enum Course {
    GoOn,
    /// It times out later.
    Renew(Timestamp),
    /// It must end now, and its replacement is there.
    Evict,
    CallOff(CalledOff),
}

pub fn next_for(cx: Context, one: &Move, pod: &Pod) -> Result<Course, Need> {
    if !one.is_open() {
        return Ok(Course::GoOn);
    }
    let unwanted = why_unwanted(cx, one, pod)?.map(|why| call_off(cx, why, false));
    if !one.has_detached(pod) {
        return unwanted.map_or_else(|| before_detaching(cx, one, pod), Ok);
    }
    let parent = cx.parent(&one.lineage)?;
    let course = unwanted.unwrap_or_else(|| while_detached(cx, one, parent));
    // Were it put back, its ReplicaSet would remove one pod while the open budget let another be evicted.
    let was_to_go = node_must_go(cx) || cx.facts.nodes().any(|node| node.roll().is_some());
    let may_be_evicted = was_to_go && !cx.is_do_not_disrupt(pod) && cx.facts.eviction(pod).is_none();
    let evicts = matches!(course, Course::CallOff(_)) && may_be_evicted && moving::is_replaced(one, parent, cx.now);
    Ok(if evicts { Course::Evict } else { course })
}

fn call_off(cx: Context, why: &str, failed: bool) -> Course {
    Course::CallOff(CalledOff { at: cx.now, why: printable(why), failed })
}

fn node_must_go(cx: Context) -> bool {
    cx.facts.claim().is_none_or(Claim::is_terminating) || cx.open_roll().is_some()
}

fn why_unwanted(cx: Context, open: &Move, pod: &Pod) -> Result<Option<&'static str>, Need> {
    let is_recalled = cx.facts.order.as_ref().is_some_and(|order| order.recalls(open.by.as_ref()));
    // A command and the fleet have settings of their own, so neither turns off the other's moves.
    let is_fleets_own = cx.facts.order.is_none() && open.by.is_none();
    if is_fleets_own && cx.facts.claim().is_none() {
        // Only its tags tell its NodePool.
        cx.description()?;
    }
    Ok(if is_recalled {
        Some("an operator has stopped the move")
    } else if is_fleets_own && !cx.move_rule().is_on {
        Some("moving pods has been turned off")
    } else if !node_must_go(cx) {
        Some("its Node no longer has to go")
    } else if pod.refuses_moves || cx.is_do_not_disrupt(pod) {
        Some("the pod has been annotated against it")
    } else {
        None
    })
}

fn before_detaching(cx: Context, open: &Move, pod: &Pod) -> Result<Course, Need> {
    if let Some(fault) = cx.facts.answers.refused_moves.get(&pod.uid) {
        return Ok(call_off(cx, &format!("the pod may not be patched ({})", quoted(&fault.message)), true));
    }
    let is_ahead = |(_, other): (String, Move)| (other.since, &other.uid) < (open.since, &open.uid);
    let has_lapsed = cx.now.after(open.since) > DETACHED_WITHIN || moving::ahead_of(cx, pod)?.is_some_and(is_ahead);
    Ok(if has_lapsed { call_off(cx, "it did not get its turn", false) } else { Course::GoOn })
}

fn while_detached(cx: Context, open: &Move, parent: &Parent) -> Course {
    match parent {
        _ if open.has_lost(parent) => call_off(cx, "its Deployment has been deleted", false),
        Parent::OrphanedReplicaSet => call_off(cx, "its Deployment has been deleted", false),
        Parent::Deployment(deployment) if deployment.replicas < open.replicas => {
            call_off(cx, "its Deployment has been scaled down", false)
        }
        _ if cx.now < open.until => Course::GoOn,
        _ if moving::is_replaced(open, parent, cx.now) => {
            call_off(cx, "its replacement became available, but the pod could not be evicted", true)
        }
        _ if let Some(until) = renewed(cx, open, parent) => Course::Renew(until),
        _ => call_off(cx, &why_not_replaced(open, parent, cx.now), true),
    }
}

/// Karpenter may give the opened budget to another replica, which then needs a replacement too. So each replica that
/// has started gives the next one a whole timeout.
fn renewed(cx: Context, open: &Move, parent: &Parent) -> Option<Timestamp> {
    let Parent::Deployment(deployment) = parent else { return None };
    let timeout = cx.move_rule().timeout;
    let last_start = deployment.pods.iter().filter_map(|pod| pod.ready_since).max().filter(|at| *at > open.since)?;
    let latest = open.since.plus(timeout.saturating_mul(open.replicas.try_into().unwrap_or(1)));
    Some(last_start.plus(timeout).min(latest)).filter(|until| cx.now < *until)
}
