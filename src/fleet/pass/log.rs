//! One log line for each action, and for the end of a pass.

use super::Pass;
use crate::{
    model::{ClusterName, Hint, ObjectRef, Pod, printable},
    policy::{Action, Facts, KubeEvent, Outcome, Policy, Wait},
};
use tracing::{Span, debug, error_span, info, warn};

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    None,
    Real,
    DryRun,
}

pub fn log(action: &Action, effect: Effect) {
    let (name, dry_run) = (<&str>::from(action), effect == Effect::DryRun);
    let announce = |detail: Option<String>| {
        if dry_run { info!(action = name, detail, "would act") } else { info!(action = name, detail, "acted") }
    };
    match action {
        Action::Annotate(_)
        | Action::SetConditions(_)
        | Action::Record(_)
        | Action::RecordAgain(_)
        | Action::TryEvict(_)
        | Action::RemindTenants(_)
        | Action::ListMoves(..)
        | Action::BeginRoll(_)
        | Action::Post(_) => {
            debug!(action = name, dry_run, "acted")
        }
        Action::Evict(pods) | Action::DeletePods(pods, _) | Action::RemoveDeadPods(pods) => {
            announce(Some(pods.iter().map(Pod::to_string).collect::<Vec<_>>().join(" ")))
        }
        Action::Notify(event) | Action::NoteProgress(event) => match event {
            KubeEvent { reason, message, .. } if dry_run => announce(Some(format!("{reason}: {message}"))),
            KubeEvent { reason, message, warning: true, .. } => warn!(reason, detail = message, "warning"),
            KubeEvent { reason, message, .. } => {
                debug!(action = name, detail = format!("{reason}: {message}"), "acted")
            }
        },
        Action::NotifyTenants(events) | Action::WarnTenants(events) => {
            let name = |about: &ObjectRef| {
                format!("{}/{}", about.namespace.as_deref().unwrap_or_default(), printable(&about.name))
            };
            announce(Some(events.iter().map(|(about, _)| name(about)).collect::<Vec<_>>().join(" ")))
        }
        Action::DetachPod(pod, _) | Action::PutPodBack(pod) | Action::DeleteDetachedPod(pod) => {
            announce(Some(pod.to_string()))
        }
        Action::ReportMove(result, event) => announce(Some(format!("{}: {}", <&str>::from(result), event.1.message))),
        Action::UndoRoll(_, roll) => announce(roll.called_off.as_ref().map(|called_off| called_off.why.clone())),
        Action::TakeOver if !dry_run => warn!("takeover: Karpenter has not moved this claim, so we drive it"),
        Action::TakeOver
        | Action::Force(_)
        | Action::DeleteClaim(_)
        | Action::Cordon(..)
        | Action::CordonForRoll(..)
        | Action::MarkOutOfService(_)
        | Action::DeleteNode(_)
        | Action::Terminate(..)
        | Action::ReleaseNode(_)
        | Action::ReleaseClaim => announce(None),
    }
}

/// At the level of errors, so that no log level drops these fields.
pub fn span(facts: &Facts, policy: &Policy) -> Span {
    let instance = facts.instance_id().map_or("", |id| id.as_str());
    let cluster = policy.entry.as_ref().map(ClusterName::as_str);
    error_span!(parent: None, "pass", cluster, claim = claim_name(facts), instance)
}

fn claim_name(facts: &Facts) -> String {
    if let Some(claim) = facts.claim() {
        claim.meta.name.clone()
    } else if let Hint::Claim { name, .. } = &facts.task.hint {
        printable(name)
    } else if let Hint::Follow { record } = &facts.task.hint {
        record.name.as_deref().map(printable).unwrap_or_default()
    } else {
        String::new()
    }
}

pub fn outcome(Pass { facts, step, outcome, .. }: &Pass) {
    match outcome {
        // A command shows its own progress.
        _ if facts.order.is_some() => {}
        Outcome::Done => {}
        Outcome::Ignored(why) => debug!(why, "ignored"),
        Outcome::Paused(pause) => match &pause.block {
            None if pause.wait == Wait::Error => warn!(%step, detail = pause.detail, "retrying after an error"),
            None => debug!(%step, detail = pause.detail, "waiting"),
            Some(block) if facts.task.memory.blocked == Some(block.reason) => {}
            Some(block) => warn!(%step, reason = %block.reason, detail = block.message, "blocked"),
        },
    }
}
