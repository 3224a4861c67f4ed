//! In `assist`: the time that Karpenter gets to do a thing before we do.

use super::{
    Plan,
    pause::{Pause, Wait},
};
use crate::{
    model::{TimeExt, secs},
    policy::{
        assess::phase::Step,
        facts::{context::Context, driver::Driver},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// How long Karpenter gets to react to a deletion or a warning.
pub const HEAD_START: Duration = secs(10);
/// How long Karpenter gets to release what EC2 has terminated.
pub const RELEASE_GRACE: Duration = secs(30);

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
