//! One log line for each action.

use crate::{
    model::{ObjectRef, Pod, printable},
    policy::{Action, KubeEvent},
};
use tracing::{debug, info, warn};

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
        Action::TakeOver if !dry_run => warn!("takeover: Karpenter has not moved this claim, so we drive it"),
        Action::TakeOver
        | Action::Force(_)
        | Action::DeleteClaim(_)
        | Action::Cordon(..)
        | Action::MarkOutOfService(_)
        | Action::DeleteNode(_)
        | Action::Terminate(..)
        | Action::ReleaseNode(_)
        | Action::ReleaseClaim => announce(None),
    }
}
