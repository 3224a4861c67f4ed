//! The wait for a drained Node's volumes, so that their pods can start elsewhere.

use super::unfinished::{Unfinished, can_run_pods};
use crate::{
    model::{Attachment, Instance},
    policy::{
        assess::phase::{Blocker, Phase},
        facts::{Need, context::Context},
    },
};

/// Unfinished until the volumes have detached or the deadline has passed.
pub fn detach<'a>(cx: Context<'a>, instance: &'a Instance) -> Result<Option<Unfinished<'a>>, Need> {
    if !can_run_pods(cx, instance)? {
        return Ok(None);
    }
    let attachments = still_attached(cx)?;
    let Some(&first) = attachments.first() else { return Ok(None) };
    if cx.deadline().is_some_and(|deadline| cx.now >= deadline) {
        return Ok(None);
    }
    let blockers = attachments.into_iter().map(Blocker::Attachment).collect();
    Ok(Some(Unfinished { phase: Phase::Detach(first), blockers }))
}

/// Leaves out those that will never detach by themselves.
pub fn still_attached(cx: Context<'_>) -> Result<Vec<&Attachment>, Need> {
    let mut attachments = vec![];
    for attachment in &cx.facts.observed.attachments {
        // An inline volume goes with its pod, so Karpenter does not wait for it either.
        let Some(volume) = &attachment.volume else { continue };
        let kept_by_a_pod = cx.facts.observed.kept_volumes.as_ref().ok_or(Need::KeptVolumes)?.contains(volume);
        if !kept_by_a_pod {
            attachments.push(&**attachment);
        }
    }
    Ok(attachments)
}
