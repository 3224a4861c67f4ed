//! Decisions at their boundaries in time, which a test on real servers would have to wait for.

mod assist;
mod claimless;
mod drain;
mod force;
mod gone;
mod moves;
mod schedule;

use super::*;
use crate::{fixtures::*, model::*};
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};

/// A claim deleted `since` ago, with every fact read.
fn deleting(since: Duration, description: Description, edit: impl FnOnce(&mut Claim)) -> Facts {
    let mut claim = claim();
    claim.meta.deleted = Some(ago(since));
    edit(&mut claim);
    let mut facts = Facts::new(Task::of_event(Hint::claim(&claim), NOW), Karpenter::Alive);
    facts.observed = Observed {
        claim: Some(Arc::new(claim)),
        description: Some((description, NOW)),
        read_at: ReadAt { cache: Some(NOW), claim: Some(NOW), nodes: Some(NOW), pods: Some(NOW) },
        pods: Some(vec![]),
        budgets: Some(vec![]),
        identity: Some(Identity::Matched),
        claims_are_listed: true,
        budgets_have_coverage: true,
        claimless: Some([].into()),
        protection: Some(Ok(None)),
        zonal_shifts: Some(ZonalShifts::default()),
        ..facts.observed
    };
    facts
}

fn running() -> Description {
    Description::Found(instance(InstanceState::Running))
}

fn with_pods(mut facts: Facts, pods: Vec<Pod>) -> Facts {
    let mut node = Node { taints: vec![Taint::disrupted()], excluded_from_load_balancers: true, ..node() };
    node.meta.deleted = Some(NOW);
    node.meta.annotate(&vec![Annotation::CordonedAt.at(ago(mins(1)))]);
    (facts.observed.node, facts.observed.pods) = (Some(Arc::new(node)), Some(pods));
    facts
}

fn actions(facts: &Facts, mode: Mode) -> Vec<&'static str> {
    decide(facts, &Policy { mode, ..policy() }, NOW).unwrap().actions().iter().map(Into::into).collect()
}

fn outcome(facts: &Facts) -> Option<Outcome> {
    decide(facts, &policy(), NOW).unwrap().outcome(facts, None)
}

fn waits_for(outcome: Option<Outcome>, wait: Wait) -> bool {
    matches!(outcome, Some(Outcome::Paused(pause)) if pause.wait == wait && pause.block.is_none())
}

fn releases(facts: &Facts, mode: Mode) -> bool {
    actions(facts, mode).contains(&"release_claim")
}
