//! Deleting a claim, and what must be true first.

use crate::{
    model::{Annotation, Annotations, Cause, Reason},
    policy::{
        action::Action,
        assess::{
            phase::Step,
            steps::inspect::{Inspection, inspect},
        },
        facts::{Need, context::Context, identity::Identity},
        plan::{
            Plan,
            pace::Pace,
            pause::{Pause, Wait},
        },
    },
};

/// The bridge sees the deletion and starts the chain that terminates the claim.
pub fn delete(cause: Cause, mut annotations: Annotations) -> Vec<Action> {
    annotations.push((Annotation::Cause, Some(cause.to_string())));
    let event = Action::notify(cause.into(), format!("Deleted for {cause}"));
    vec![Action::Annotate(annotations), Action::DeleteClaim(cause), event]
}

/// Karpenter would act on our deletion, so a wrong account or cluster name must not get that far.
pub fn wait_for_confirmation(cx: Context) -> Result<Option<Plan>, Need> {
    Ok(match inspect(cx)? {
        Inspection::Gone(_) | Inspection::Ours(_) => None,
        Inspection::Launching { until } => Some(Plan::pause(Pause::launching(until))),
        Inspection::Unconfirmed(blocker) => Some(Plan::pause(Pause::unconfirmed(cx, &[blocker]))),
    })
}

/// A deletion by choice waits while nothing would replace the node.
pub fn wait_for_replacements(cx: Context) -> Option<Plan> {
    if cx.facts.observed.karpenter.replaces_nodes() {
        return None;
    }
    let detail = "Karpenter is down, so nothing would replace the node";
    Some(Plan::pause(Pause::new(Step::Inspect, Wait::Karpenter, cx.facts.task.since, detail).paced(Pace::BLOCKED)))
}

/// Whether the block suggests that we are looking at the wrong cluster, region or account.
pub fn points_elsewhere(cx: Context, reason: Reason) -> bool {
    let is_right_account = cx.facts.observed.identity.as_ref().is_some_and(Identity::is_right_account);
    matches!(reason, Reason::NotOwned | Reason::WrongRegion)
        || (reason == Reason::InstanceNotVisible && !is_right_account)
}
