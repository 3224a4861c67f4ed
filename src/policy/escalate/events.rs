//! The Events that tenants get. The API server drops one after an hour, so each belongs to a round of half that.

use crate::{
    model::{Claim, Finding, ObjectRef, Pod, TO_LIFT_IT, TimeExt, mins},
    policy::action::KubeEvent,
};
use jiff::Timestamp;
use std::time::Duration;

pub const ROUND: Duration = mins(30);

/// Counted from the claim's deletion.
pub fn round(claim: &Claim, time: Timestamp) -> u64 {
    time.after(claim.meta.deleted.unwrap_or(time)).as_secs() / ROUND.as_secs()
}

/// For the pod and its budgets.
pub fn of_block(claim: &Claim, finding: &Finding, now: Timestamp) -> Vec<(ObjectRef, KubeEvent)> {
    let remedy = finding.remedy.as_ref().map_or(String::new(), |remedy| format!("{TO_LIFT_IT}{remedy}"));
    let message = format!("Node {} is waiting to be removed. {}{remedy}", node(claim), finding.sentence());
    let event = KubeEvent { round: round(claim, now), ..KubeEvent::warning("BlocksNodeTermination", message) };
    finding.objects.iter().map(|object| (object.clone(), event.clone())).collect()
}

/// `force` is the earliest time at which the deadline is set, and `deadline` the earliest that it may be.
pub fn of_force(
    claim: &Claim,
    pod: &Pod,
    force: Timestamp,
    deadline: Timestamp,
    now: Timestamp,
) -> (ObjectRef, KubeEvent) {
    let message = format!(
        "Node {} must be removed. If this pod is still on it, it will be deleted at {} or later, whatever its \
         PodDisruptionBudget or karpenter.sh/do-not-disrupt says",
        node(claim),
        deadline.minus(pod.grace).max(force).whole(),
    );
    // While one pod's Event is refused, the others' are sent again, each time with a later date.
    let event = KubeEvent {
        once_for_its_reason: true,
        round: round(claim, now),
        ..KubeEvent::warning("WillBeForced", message)
    };
    (pod.into(), event)
}

fn node(claim: &Claim) -> &str {
    claim.node_name.as_ref().unwrap_or(&claim.meta.name)
}
