//! Which of the pods that a report finds held could be moved.

use crate::{
    model::{Budget, Move, Pod, Reading},
    policy::{
        assess::{
            movable::{Case, Obstacle, candidate},
            steps::{moving::recent_failure, pods},
        },
        facts::{Need, moves::MoveFacts},
    },
};
use jiff::Timestamp;

/// `None` where nothing is in the way. `listed` are the moves on the Nodes that are checked. Those that
/// failed before `failures_from` do not count.
pub fn obstacle(
    pod: &Pod,
    budgets: &[Budget],
    listed: &[Move],
    known: &MoveFacts,
    failures_from: Timestamp,
    now: Timestamp,
) -> Result<Option<Obstacle>, Need> {
    if let Some(own) = listed.iter().find(|one| one.has_detached(pod)) {
        return Ok((!own.is_open()).then_some(Obstacle::StillDetached));
    }
    let (lineage, budget) = match candidate(pod, &pods::predict(pod, budgets, Reading::Karpenters, now), now) {
        Ok(candidate) => candidate,
        Err(obstacle) => return Ok(Some(obstacle)),
    };
    let of_deployment = || listed.iter().filter(|one| one.lineage.shares_deployment_with(&lineage));
    if of_deployment().any(Move::is_open) {
        return Ok(None);
    }
    if let Some(failure) = of_deployment().find_map(|one| recent_failure(one, failures_from, now)) {
        return Ok(Some(failure));
    }
    Ok(Case { pod, lineage, budget, budgets, now }.judge(known)?.err())
}
