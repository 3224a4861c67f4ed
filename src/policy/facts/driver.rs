//! Who drives: we or Karpenter.
//!
//! In `assist` there are two takeovers. That of the cluster lasts while Karpenter's Lease is expired, and leaves no
//! mark. That of one claim, which Karpenter has abandoned, is an annotation and lasts until the claim is gone.

use super::{config::Mode, context::Context, karpenter::Karpenter};
use crate::model::{Annotation, Claim, Pod, Reading};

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

impl Context<'_> {
    /// How whoever evicts this Node's pods reads their `do-not-disrupt`.
    pub fn reading(self) -> Reading {
        match self.facts.claim().map(|claim| Driver::of_claim(self, claim)) {
            Some(Driver::Karpenter) => Reading::Karpenters,
            Some(Driver::Reaper) | None => Reading::Lenient,
        }
    }

    pub fn is_do_not_disrupt(self, pod: &Pod) -> bool {
        pod.is_do_not_disrupt(self.reading(), self.now)
    }
}
