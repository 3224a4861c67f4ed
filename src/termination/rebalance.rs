//! Rebalance recommendations, and the cap on how many nodes go at once.
//!
//! Replicas share no lock. Each writes a turn on its claim and then lists all claims, so of two that
//! race, at least one sees the other.

use super::{
    Action, Cause, Claim, Decision, Delay, Need, Note, Pace, Step, TimeExt, Wait,
    decide::{Context, Decided},
    interruption::{delete, unless_ours},
    maintenance::wait_for_replacements,
    mins,
    policy::OnRebalance,
    secs,
};
use std::time::Duration;

/// The turn of a worker that died lapses. Its owner stops relying on it well before others do.
const TURN_LASTS: Duration = mins(2);
const TURN_USABLE: Duration = secs(30);

pub(super) fn decide(cx: Context, claim: &Claim) -> Decided {
    let rules = &cx.policy.interruptions;
    if rules.rule(claim, |rules| rules.rebalance).unwrap_or_default() == OnRebalance::Event {
        let notice = Action::warn("RebalanceRecommendation", "EC2 reports a raised risk of a Spot interruption");
        return Ok(Decision::done(Step::Inspect, vec![notice]));
    }
    if let Some(wait) = wait_for_replacements(cx) {
        return Ok(wait);
    }
    if let Some(refusal) = unless_ours(cx)? {
        return Ok(refusal);
    }
    let limit = rules.rule(claim, |rules| rules.rebalance_limit).map_or(1, usize::from);
    let claims = cx.facts.claims.as_deref().ok_or(Need::Claims)?;
    let others: Vec<_> = claims
        .iter()
        // One that only another controller's finalizer keeps has gone already.
        .filter(|other| other.meta.is_held() || !other.is_terminating())
        .filter(|other| {
            other.meta.uid != claim.meta.uid && rules.rebalance_group(other) == rules.rebalance_group(claim)
        })
        .filter_map(|other| {
            let turn = other.meta.time(Note::RebalanceTurn)?;
            (other.is_terminating() || cx.now.after(turn) < TURN_LASTS).then_some((
                !other.is_terminating(),
                turn,
                &other.meta.uid,
            ))
        })
        .collect();
    let wait = |pace| {
        let delay = Delay::paced(pace, cx.now.after(cx.facts.task.since));
        Decision::retry(Wait::RebalanceTurn, "the limit on rebalancing nodes is reached", delay)
    };
    Ok(match claim.meta.time(Note::RebalanceTurn).filter(|turn| cx.now.after(*turn) < TURN_USABLE) {
        Some(_) if others.len() < limit => {
            Decision::done(Step::Inspect, delete(Cause::RebalanceRecommendation, vec![]))
        }
        None if others.len() < limit => {
            Decision::again(Step::Inspect, vec![Action::Annotate(vec![Note::RebalanceTurn.at(cx.now)])])
        }
        // The first in line keep their turns while the rest step back, so a race always has a winner.
        Some(turn) if others.iter().filter(|other| **other < (true, turn, &claim.meta.uid)).count() < limit => {
            wait(Pace::Quick)
        }
        _ => Decision { actions: vec![Action::Annotate(vec![(Note::RebalanceTurn, None)])], ..wait(Pace::Blocked) },
    })
}
