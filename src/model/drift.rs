//! A claim that Karpenter has marked `Drifted`, and our roll of it.
//!
//! A roll is written twice, in a stored format. On the claim it takes a place under `roll_limit`. On the Node it marks
//! the cordon as ours, in the patch that makes the cordon.

use super::{Annotation, CalledOff, Cause, Claim, ConditionType, Node, TimeExt, printable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Roll {
    /// It also tells one roll of a Node from the next.
    pub since: Timestamp,
    /// When it times out.
    pub until: Timestamp,
    /// The command that began it. `None` for the fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// The Node keeps it, so that no slow replica cordons it again for the same roll.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub called_off: Option<CalledOff>,
}

impl Roll {
    pub fn is_open(&self) -> bool {
        self.called_off.is_none()
    }
}

impl Claim {
    pub fn drifted_at(&self) -> Option<Timestamp> {
        self.conditions.reached(ConditionType::Drifted).filter(|_| self.is_ec2)
    }

    /// Such as `AMIDrift` or `NodePoolDrifted`.
    pub fn drift_reason(&self) -> Option<String> {
        self.conditions.get(ConditionType::Drifted)?.reason.as_deref().map(printable)
    }

    /// When Karpenter deletes it whatever holds it.
    pub fn expires_at(&self) -> Option<Timestamp> {
        Some(self.meta.created.plus(self.expire_after?))
    }

    pub fn is_initialized(&self) -> bool {
        self.conditions.reached(ConditionType::Initialized).is_some()
    }

    pub fn roll(&self) -> Option<Roll> {
        self.meta.json(Annotation::Roll).filter(Roll::is_open)
    }

    /// Its Node keeps it, unless it was called off before the cordon.
    pub fn last_roll(&self, node: &Node) -> Option<Roll> {
        let on_claim = self.meta.json(Annotation::Roll).filter(|roll: &Roll| !roll.is_open());
        on_claim.into_iter().chain(node.roll()).max_by_key(|roll| roll.since)
    }

    /// The mark comes just before the deletion.
    pub fn is_deleted_for_a_roll(&self) -> bool {
        self.meta.annotation(Annotation::Cause) == Some(Cause::Drifted.into())
    }

    /// Whether it is between our cordon and its release.
    pub fn is_rolling(&self) -> bool {
        self.meta.has_finalizer() && self.roll().is_some()
    }
}

impl Node {
    /// The last one, open or called off.
    pub fn roll(&self) -> Option<Roll> {
        self.meta.json(Annotation::Roll)
    }

    /// Whether it lists a move or has a cordon of ours, which someone must see through or undo.
    pub fn has_our_work(&self) -> bool {
        !self.moves().is_empty() || self.open_roll().is_some()
    }

    pub fn open_roll(&self) -> Option<Roll> {
        self.roll().filter(Roll::is_open)
    }
}
