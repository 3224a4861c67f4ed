//! Whether a roll may begin. Whoever picks the next claim asks this, and that claim's pass asks again.

use super::{
    holds::{Hold, Outlook, may_pods_hold},
    room::{self, Room},
};
use crate::{
    model::{Claim, Node, TimeExt, mins},
    policy::facts::{
        RollDeadline, RollOrder,
        config::{After, Policy},
        context::Context,
        karpenter::Karpenter,
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// How long the fleet leaves a Node alone after its roll has failed.
const AFTER_A_FAILURE: Duration = mins(24 * 60);

#[derive(Clone, Copy)]
pub struct Gate<'a> {
    pub policy: &'a Policy,
    /// `None` for the fleet.
    pub order: Option<&'a RollOrder>,
    pub karpenter: Karpenter,
    pub now: Timestamp,
}

/// Why no roll of a claim begins now.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::IntoStaticStr)]
pub enum Bar {
    #[strum(serialize = "it has not been drifted for roll_after")]
    NotDue,
    #[strum(serialize = "no pod holds it")]
    NotHeld,
    #[strum(serialize = "more than its pods holds it")]
    HeldByMore,
    #[strum(serialize = "someone else has cordoned its Node")]
    Cordoned,
    #[strum(serialize = "a cordon would not free it")]
    CannotClear,
    #[strum(serialize = "its last roll has only lately been undone")]
    WasUndone,
    #[strum(serialize = "its NodePool's budgets cannot be read")]
    PoolUnknown,
    #[strum(serialize = "the window is closed")]
    OutsideWindow,
    #[strum(serialize = "Karpenter's Lease has expired, or cannot be read")]
    KarpenterIsDown,
    #[strum(serialize = "other Nodes are using its NodePool's budget")]
    PoolInUse,
}

impl<'a> Gate<'a> {
    pub(super) fn of(cx: Context<'a>) -> Self {
        let order = cx.facts.order.as_ref().and_then(|order| order.roll.as_ref());
        Self { policy: cx.policy, order, karpenter: cx.facts.observed.karpenter, now: cx.now }
    }

    /// Whether it is drifted, and has been for as long as the fleet waits.
    pub fn is_due(self, claim: &Claim) -> bool {
        let Some(drifted) = claim.drifted_at().filter(|_| claim.meta.deleted.is_none()) else { return false };
        let is_old = |after| self.now >= drifted.plus(after);
        self.order.is_some() || matches!(self.policy.rolling.rule(claim).after, After::Lasting(after) if is_old(after))
    }

    /// Those that last come first, so the first says whether waiting would help.
    pub fn bar(self, claim: &Claim, node: Option<&Node>, holds: &[Hold], room: &Room) -> Option<Bar> {
        let Some(node) = node.filter(|_| room::of_node(claim, node).is_none()) else { return Some(Bar::HeldByMore) };
        let is_resting = claim.last_roll(node).is_some_and(|roll| match (roll.called_off, self.order) {
            (None, _) => false,
            // An operator has the right to one try. A roll of the fleet's, or of an earlier command, is not that try.
            (Some(_), Some(order)) => roll.by.is_some() && roll.since >= order.began,
            (Some(undone), None) => undone.failed && self.now < undone.at.plus(AFTER_A_FAILURE),
        });
        let is_fleets = self.order.is_none();
        let bars = [
            (!self.is_due(claim), Bar::NotDue),
            (matches!(room, Room::Closed(_)), Bar::HeldByMore),
            (holds.is_empty() || !may_pods_hold(claim, node) || node.meta.deleted.is_some(), Bar::NotHeld),
            (node.unschedulable, Bar::Cordoned),
            (Outlook::of_all(holds) == Some(Outlook::Stays) && !self.may_force(claim, holds), Bar::CannotClear),
            (is_resting, Bar::WasUndone),
            (matches!(room, Room::Unknown(_)), Bar::PoolUnknown),
            (is_fleets && !self.policy.roll_window(claim.nodepool.as_deref()).is_open(self.now), Bar::OutsideWindow),
            (!self.karpenter.replaces_nodes(), Bar::KarpenterIsDown),
            (matches!(room, Room::InUse), Bar::PoolInUse),
        ];
        bars.into_iter().find_map(|(is_so, bar)| is_so.then_some(bar))
    }

    /// Whether deleting the claim would lead to a force, of which each of those pods has had or will get a warning.
    pub fn may_force(self, claim: &Claim, holds: &[Hold]) -> bool {
        let mut staying = holds.iter().filter(|hold| hold.outlook != Outlook::Clears);
        holds.iter().all(|hold| hold.yields_to_a_deadline)
            && match (self.order, self.deadline()) {
                (None, _) => {
                    self.policy.force.rule(claim).after != After::Off && staying.all(|hold| hold.is_tenants_choice)
                }
                (Some(_), Some(deadline)) => staying.all(|hold| deadline.shown.contains(&hold.pod)),
                (Some(_), None) => false,
            }
    }

    pub(super) fn deadline(self) -> Option<&'a RollDeadline> {
        self.order?.deadline.as_ref()
    }
}
