//! Frees the volumes of an instance that has ended with them attached.
//!
//! Its kubelet will never unmount them, so Kubernetes would wait six minutes before detaching. It does not wait for a
//! Node that is out of service. On a machine that still ran, that would corrupt them, so only `terminated` is enough.

use super::{
    Plan,
    awaited::{AttachmentWait, Awaited},
    pause::{Pause, Wait},
};
use crate::{
    model::{Attachment, Ending, Hint, InstanceState, Node, Pod, TimeExt, mins, read_time, secs},
    policy::{
        action::Action,
        assess::{
            phase::Step,
            steps::inspect::{Inspection, inspect},
        },
        facts::{Need, context::Context},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// The controller-manager takes under a second, if it is running.
const DETACH_BEGINS_WITHIN: Duration = secs(10);
/// A kubelet renews its Lease every 10 s.
const SILENT_AFTER: Duration = secs(12);
/// This only saves time, so reads that keep failing must not keep the claim.
const GIVE_UP_AFTER: Duration = mins(1);

/// Those of the instance's Nodes whose detach has not begun, unless the setting is off.
pub fn stranded(cx: Context<'_>) -> Vec<&Attachment> {
    let mut attachments: Vec<_> = cx.facts.observed.attachments.iter().map(|attachment| &**attachment).collect();
    attachments.retain(|attachment| {
        let has_node = cx.facts.nodes().any(|node| node.meta.name == attachment.node);
        cx.policy.release_volumes && has_node && attachment.meta.deleted.is_none()
    });
    attachments
}

/// The next write, if one is left to make.
pub fn free(cx: Context) -> Result<Option<Plan>, Need> {
    if !applies(cx)? || may_have_a_kubelet(cx)? {
        return Ok(None);
    }
    // They are listed by the Node's name. The versioned patch then shows that it was still this Node's.
    let pods = cx.pods()?;
    let taints: Vec<_> = (nodes(cx).into_iter().filter(|node| node.out_of_service().is_none()))
        .map(|node| Action::MarkOutOfService(node.meta.name.clone()))
        .collect();
    if !taints.is_empty() && !cx.facts.answers.out_of_service_refused {
        return Ok(Some(Plan::act(Step::Release, taints)));
    }
    let is_to_go = |pod: &&Pod| {
        let is_marked = cx.facts.nodes().any(|node| node.meta.name == pod.node && node.out_of_service().is_some());
        // A DaemonSet would only put its pod back.
        let comes_back = pod.mirror || (pod.daemon && pod.volume_claims.is_empty());
        is_marked && !comes_back && cx.facts.eviction(pod).is_none()
    };
    let pods: Vec<_> = pods.iter().filter(is_to_go).cloned().collect();
    if pods.is_empty() {
        return Ok(None);
    }
    cx.live_node()?;
    let event = Action::warn("OutOfService", "The instance has ended with volumes attached, so its pods were removed");
    Ok(Some(Plan::act(Step::Release, vec![Action::RemoveDeadPods(pods), event])))
}

/// As `free`, and then keeps the Node a little, since the controller-manager reads the taint from it.
pub fn before_release(cx: Context) -> Result<Option<Plan>, Need> {
    if let Some(plan) = free(cx)? {
        return Ok(Some(plan));
    }
    if !applies(cx)? || cx.facts.answers.dry_run {
        return Ok(None);
    }
    if may_have_a_kubelet(cx)? {
        let pause = Pause::new(Step::Release, Wait::Detach, cx.now, "a kubelet has only just renewed the Node's Lease");
        return Ok((cx.now.after(cx.gone_since()) <= SILENT_AFTER + secs(3)).then(|| Plan::pause(pause)));
    }
    let tainted_at = |node: &Node| read_time(node.out_of_service()?.time_added.as_deref()?);
    let began = nodes(cx).into_iter().filter_map(tainted_at).min();
    let began = began.map_or(cx.gone_since(), |began| began.min(cx.now));
    let until = began.surely_plus(DETACH_BEGINS_WITHIN);
    if cx.now >= until {
        return Ok(None);
    }
    let pause = Pause::new(Step::Release, Wait::Detach, began, "its volumes are being freed").waking_by(until);
    if cx.facts.answers.out_of_service_refused || cx.facts.has_failed() {
        return Ok(Some(Plan::pause(pause)));
    }
    Ok(Some(Plan::pause(pause.awaiting(Awaited::Attachments(AttachmentWait::until_detaching(&stranded(cx)))))))
}

fn applies(cx: Context) -> Result<bool, Need> {
    let is_worth_trying = !stranded(cx).is_empty() && cx.now.after(cx.gone_since()) < GIVE_UP_AFTER;
    Ok(is_worth_trying && matches!(inspect(cx)?, Inspection::Gone(Ending::Terminated)))
}

/// A new machine of the same name adopts the Node as it is, with the dead one's provider id. It need not be Ready.
fn may_have_a_kubelet(cx: Context) -> Result<bool, Need> {
    let Some(heartbeat) = cx.facts.observed.heartbeat.ok_or(Need::Heartbeat)?.last else { return Ok(false) };
    let is_after = |ended: Timestamp| heartbeat >= ended.plus(secs(1));
    Ok(match cx.facts.task.hint {
        Hint::StateChange { state: InstanceState::Terminated, at: Some(ended), .. } => is_after(ended),
        _ => is_after(cx.gone_since()) || cx.now.after(heartbeat) < SILENT_AFTER,
    })
}

fn nodes(cx: Context<'_>) -> Vec<&Node> {
    let attachments = stranded(cx);
    let has_one = |node: &&Node| attachments.iter().any(|attachment| attachment.node == node.meta.name);
    cx.facts.nodes().map(|node| &**node).filter(has_one).collect()
}
