//! Rebalance recommendations, and the cap on how many nodes go at once.

use super::deletion::{delete, wait_for_confirmation, wait_for_replacements};
use crate::{
    model::{Annotation, Cause, Claim},
    policy::{
        action::Action,
        assess::phase::Step,
        facts::{config::OnRebalance, context::Context},
        plan::{
            Plan, Planned,
            pace::Pace,
            pause::{Pause, Wait},
            turn::{self, Progress, Turn},
        },
    },
};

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
    let progress = |other: &Claim| {
        // One that only another controller's finalizer keeps has gone already.
        let has_gone = other.is_terminating() && !other.meta.has_finalizer();
        if has_gone || rules.rebalance_group(other) != rules.rebalance_group(claim) {
            Progress::Irrelevant
        } else if other.is_terminating() {
            Progress::UnderWay
        } else {
            Progress::NotBegun
        }
    };
    let key = Annotation::RebalanceTurn;
    let pause = Pause::new(
        Step::Inspect,
        Wait::RebalanceTurn,
        cx.facts.task.since,
        "the limit on rebalancing nodes is reached",
    );
    Ok(match turn::ask(cx, claim, key, limit, progress)? {
        Turn::Go => Plan::done(Step::Inspect, delete(Cause::RebalanceRecommendation, vec![])),
        Turn::Take => Plan::act(Step::Inspect, vec![Action::Annotate(vec![key.at(cx.now)])]),
        Turn::Wait => Plan::pause(pause),
        Turn::StepBack => Plan::pause_after(vec![Action::Annotate(vec![(key, None)])], pause.paced(Pace::BLOCKED)),
    })
}
