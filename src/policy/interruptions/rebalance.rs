//! Rebalance recommendations, and the cap on how many nodes go at once.
//!
//! Replicas share no lock. Each writes a turn on its claim and then lists all claims, so of two that
//! race, at least one sees the other.

use super::deletion::{delete, wait_for_confirmation, wait_for_replacements};
use crate::{
    model::{Annotation, Cause, Claim, TimeExt, mins, secs},
    policy::{
        action::Action,
        config::OnRebalance,
        context::Context,
        facts::Need,
        pause::{Pause, Wait},
        phase::Step,
        plan::{Plan, Planned},
        retry::Pace,
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// The turn of a worker that died lapses. Its owner stops relying on it well before others do.
const TURN_LASTS: Duration = mins(2);
const TURN_USABLE: Duration = secs(30);

struct Turn<'a> {
    claim: &'a Claim,
    taken_at: Timestamp,
}

impl<'a> Turn<'a> {
    fn of(claim: &'a Claim) -> Option<Self> {
        Some(Self { claim, taken_at: claim.meta.time(Annotation::RebalanceTurn)? })
    }

    fn counts(&self, now: Timestamp) -> bool {
        if self.claim.is_terminating() {
            // One that only another controller's finalizer keeps has gone already.
            return self.claim.meta.has_finalizer();
        }
        now.after(self.taken_at) < TURN_LASTS
    }

    /// Those that are already going come first, and the UID breaks a tie.
    fn is_ahead_of(&self, other: &Self) -> bool {
        self.claim.is_terminating() || (self.taken_at, &self.claim.meta.uid) < (other.taken_at, &other.claim.meta.uid)
    }
}

pub fn plan(cx: Context, claim: &Claim) -> Planned {
    let rules = &cx.policy.interruptions;
    if rules.rule(claim, |rules| rules.rebalance).unwrap_or_default() == OnRebalance::Event {
        let event = Action::warn("RebalanceRecommendation", "EC2 reports a raised risk of a Spot interruption");
        return Ok(Plan::done(Step::Inspect, vec![event]));
    }
    if let Some(wait) = wait_for_replacements(cx) {
        return Ok(wait);
    }
    if let Some(wait) = wait_for_confirmation(cx)? {
        return Ok(wait);
    }

    let limit = rules.rule(claim, |rules| rules.rebalance_limit).map_or(1, usize::from);
    let others = other_turns(cx, claim)?;
    let ours = Turn::of(claim).filter(|turn| cx.now.after(turn.taken_at) < TURN_USABLE);
    if others.len() < limit {
        return Ok(match ours {
            Some(_) => Plan::done(Step::Inspect, delete(Cause::RebalanceRecommendation, vec![])),
            None => Plan::act(Step::Inspect, vec![Action::Annotate(vec![Annotation::RebalanceTurn.at(cx.now)])]),
        });
    }
    // The first in line keep their turns while the rest step back, so a race always has a winner.
    let is_first_in_line =
        ours.is_some_and(|ours| others.iter().filter(|other| other.is_ahead_of(&ours)).count() < limit);
    let detail = "the limit on rebalancing nodes is reached";
    let pause = Pause::new(Step::Inspect, Wait::RebalanceTurn, cx.facts.task.since, detail);
    if is_first_in_line {
        return Ok(Plan::pause(pause));
    }
    let step_back = Action::Annotate(vec![(Annotation::RebalanceTurn, None)]);
    Ok(Plan::pause_after(vec![step_back], pause.paced(Pace::Blocked)))
}

/// Those under the same limit as this claim.
fn other_turns<'a>(cx: Context<'a>, claim: &Claim) -> Result<Vec<Turn<'a>>, Need> {
    let rules = &cx.policy.interruptions;
    let shares_limit = |other: &Claim| {
        other.meta.uid != claim.meta.uid && rules.rebalance_group(other) == rules.rebalance_group(claim)
    };
    let turns = cx.all_claims()?.iter().filter(|other| shares_limit(other)).filter_map(|other| Turn::of(other));
    Ok(turns.filter(|turn| turn.counts(cx.now)).collect())
}
