//! Keeps a claim's `TerminationBlocked` condition in step with its pause, writing only what is news.

use super::trace;
use crate::{
    model::{Annotation, Annotations, Block, Claim, Conditions, Reason},
    policy::{action::Action, facts::context::Context, plan::pause::Pause},
};

struct BlockChange {
    new: Option<Block>,
}

/// The pause with its final block, and the writes that make the claim show it.
pub struct Shown {
    pub pause: Pause,
    /// Whether `actions` hold a new status.
    pub is_news: bool,
    pub actions: Vec<Action>,
}

/// `conditions` go out with a block that has changed, and so do the annotations that `if_changed` gives for that block.
pub fn show(
    cx: Context,
    claim: &Claim,
    pause: Pause,
    conditions: Conditions,
    if_changed: impl FnOnce(Option<&Block>) -> Annotations,
) -> Shown {
    let (pause, change) = compare(cx, claim, pause);
    let mut annotations = trace::held_pods(cx, claim, &pause);
    annotations.extend(trace::awaited_move(cx, claim, &pause));
    let actions = match &change {
        Some(change) => {
            annotations.extend(if_changed(change.new.as_ref()));
            change.actions(cx, claim, conditions, annotations)
        }
        None if annotations.is_empty() => vec![],
        None => vec![Action::Annotate(annotations)],
    };
    Shown { pause, is_news: change.is_some(), actions }
}

/// Gives the pause its final block, and says how the claim must change to show it, if at all.
fn compare(cx: Context, claim: &Claim, pause: Pause) -> (Pause, Option<BlockChange>) {
    let old = claim.conditions.block().map(|(block, _)| block);
    // A call that failed says nothing about the recorded block, so that stays.
    let kept = old.clone().filter(|_| pause.is_passing_error());
    if kept.as_ref().is_some_and(|block| block.reason != Reason::Stalled) {
        return (pause, None);
    }
    let mut pause = pause.or_stalled(cx);
    pause.block = pause.block.or(kept);
    let change = (pause.block != old).then(|| BlockChange { new: pause.block.clone() });
    (pause, change)
}

impl BlockChange {
    /// The block goes out in one patch with `conditions`, and its history in one with `further`.
    fn actions(&self, cx: Context, claim: &Claim, mut conditions: Conditions, further: Annotations) -> Vec<Action> {
        let mut actions = vec![];
        let annotations: Annotations = self.history(claim).into_iter().chain(further).collect();
        if !annotations.is_empty() {
            actions.push(Action::Annotate(annotations));
        }
        conditions.set_block(self.new.as_ref(), cx.now);
        actions.push(Action::SetConditions(conditions.restamped(claim.meta.generation)));
        actions.extend(self.new.as_ref().map(Action::warn_of));
        actions
    }

    /// The condition goes when a block ends, so an annotation keeps its reason for the record.
    fn history(&self, claim: &Claim) -> Annotations {
        let mut reasons = claim.blocked_by();
        let Some(new) = self.new.as_ref().filter(|new| !reasons.contains(&new.reason)) else { return vec![] };
        reasons.push(new.reason);
        let names: Vec<_> = reasons.iter().map(Reason::to_string).collect();
        vec![(Annotation::BlockedBy, Some(names.join(",")))]
    }
}

/// For when the block ends and nothing else changes.
pub fn clear(cx: Context, claim: &Claim) -> Action {
    let mut conditions = claim.conditions.clone();
    conditions.set_block(None, cx.now);
    Action::SetConditions(conditions.restamped(claim.meta.generation))
}
