//! Who drives: we or Karpenter.
//!
//! In `assist` there are two takeovers. That of the cluster lasts while Karpenter's Lease is expired, and leaves no
//! mark. That of one claim, which Karpenter has abandoned, is an annotation and lasts until the claim is gone.

use super::{
    config::Mode,
    context::Context,
    karpenter::Karpenter,
    pause::{Pause, Wait},
    phase::Step,
    plan::Plan,
};
use crate::model::{Annotation, Claim, TimeExt, secs};
use jiff::Timestamp;
use std::time::Duration;

/// How long Karpenter gets to react to a deletion or a warning.
pub const HEAD_START: Duration = secs(10);
/// How long Karpenter gets to release what EC2 has terminated.
pub const RELEASE_GRACE: Duration = secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    Reaper,
    Karpenter,
}

impl Driver {
    pub fn of_cluster(cx: Context) -> Self {
        match cx.policy.mode {
            Mode::Own | Mode::Observe => Self::Reaper,
            Mode::Assist if cx.facts.observed.karpenter == Karpenter::Down => Self::Reaper,
            Mode::Assist => Self::Karpenter,
        }
    }

    pub fn of_claim(cx: Context, claim: &Claim) -> Self {
        if claim.meta.annotations.contains_key(&Annotation::TakenOverAt) { Self::Reaper } else { Self::of_cluster(cx) }
    }
}

/// A pause, if Karpenter drives the cluster and still has until `until` to do the thing itself.
pub fn defer_to_karpenter(cx: Context, step: Step, until: Timestamp) -> Option<Plan> {
    let is_its_turn = Driver::of_cluster(cx) == Driver::Karpenter && cx.now < until;
    is_its_turn.then(|| Plan::pause(Pause::idle_until(step, Wait::Karpenter, until, "Karpenter acts first")))
}

/// From when the message was sent.
pub fn give_head_start(cx: Context) -> Option<Plan> {
    defer_to_karpenter(cx, Step::Inspect, cx.facts.task.since.plus(HEAD_START))
}

/// From when the instance was first seen gone.
pub fn give_release_grace(cx: Context) -> Option<Plan> {
    defer_to_karpenter(cx, Step::Release, cx.gone_since().plus(RELEASE_GRACE))
}
