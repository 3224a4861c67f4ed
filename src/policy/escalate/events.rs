//! The Events that tenants get. The API server drops one after an hour, so each belongs to a round of half that.

use crate::{
    model::{Annotation, Claim, Finding, ObjectRef, Pod, TimeExt, mins},
    policy::{action::KubeEvent, facts::context::Context},
};
use jiff::Timestamp;
use std::time::Duration;

pub const ROUND: Duration = mins(30);

/// Since when the claim has had to go.
pub fn first_round(claim: &Claim) -> Option<Timestamp> {
    claim.meta.deleted.or(claim.drifted_at())
}

pub fn round(claim: &Claim, time: Timestamp) -> u64 {
    time.after(first_round(claim).unwrap_or(time)).as_secs() / ROUND.as_secs()
}

/// The last in which the Events were made anew.
pub fn last_round(claim: &Claim, now: Timestamp) -> u64 {
    claim.meta.time(Annotation::RemindedAt).map_or(0, |time| round(claim, time.min(now)))
}

/// How a claim's pods come to be deleted past their protection.
#[derive(Clone, Copy)]
pub struct Fate {
    /// The earliest time at which the deadline is set, unless it is already.
    pub force: Option<Timestamp>,
    /// The earliest that it may be.
    pub deadline: Timestamp,
}

impl Fate {
    /// A force never lengthens a deadline that the claim has.
    pub fn of_force(cx: Context, claim: &Claim, force: Timestamp) -> Self {
        let deadline = force.plus(cx.policy.force.rule(claim).grace);
        claim.deadline().filter(|own| *own <= deadline).map_or(Self { force: Some(force), deadline }, Self::of_deadline)
    }

    pub fn of_deadline(deadline: Timestamp) -> Self {
        Self { force: None, deadline }
    }

    /// When a pod with that grace period is deleted, at the earliest.
    pub fn deletion(self, grace: Duration) -> Timestamp {
        self.deadline.minus(grace).max(self.force.unwrap_or(Timestamp::MIN)).whole()
    }
}

/// For the pods and their budgets.
pub fn of_blocks(cx: Context, claim: &Claim, findings: &[&Finding], fate: Option<Fate>) -> Vec<(ObjectRef, KubeEvent)> {
    let plight =
        if claim.is_terminating() { "is waiting to be removed" } else { "is out of date, and waiting to be replaced" };
    let mut events = vec![];
    for finding in findings {
        let pod = cx.facts.observed.pods.iter().flatten().find(|pod| Some(&pod.uid) == finding.pod_uid());
        let pod = pod.filter(|pod| pod.deleted.is_none());
        let force = fate.zip(pod).map(|(fate, pod)| format!(". {}", will_be_deleted(fate.deletion(pod.grace))));
        let (cause, fix) = (format!("Node {} {plight}. {}", node(claim), finding.sentence()), finding.to_lift_it());
        let event = KubeEvent {
            // Until the pods are warned, the time of a force may be later at each look.
            gist: Some(format!("{cause}{fix}")),
            round: round(claim, cx.now),
            ..KubeEvent::warning("BlocksNodeTermination", format!("{cause}{}{fix}", force.unwrap_or_default()))
        };
        events.extend(finding.objects.iter().map(|object| (object.clone(), event.clone())));
    }
    events
}

/// It ends with the first of `findings` that is about the pod, and its fix.
pub fn of_force(claim: &Claim, pod: &Pod, findings: &[Finding], fate: Fate, now: Timestamp) -> (ObjectRef, KubeEvent) {
    let cause = findings.iter().find(|finding| finding.pod_uid() == Some(&pod.uid));
    let message = format!(
        "Node {} must be removed. {}{}",
        node(claim),
        will_be_deleted(fate.deletion(pod.grace).max(now.whole())),
        cause.map(Finding::cause_and_fix).unwrap_or_default(),
    );
    // While one pod's Event is refused, the others' are sent again, each time with a later date.
    let gist = Some(String::new());
    (pod.into(), KubeEvent { gist, round: round(claim, now), ..KubeEvent::warning("WillBeForced", message) })
}

pub fn will_be_deleted(at: Timestamp) -> String {
    format!(
        "If the pod is still there, it will be deleted at {at} or later, whatever its PodDisruptionBudget or \
         karpenter.sh/do-not-disrupt says"
    )
}

fn node(claim: &Claim) -> &str {
    claim.node_name.as_ref().unwrap_or(&claim.meta.name)
}
