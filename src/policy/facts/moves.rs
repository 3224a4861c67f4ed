//! What has been read for moving pods.

use super::{Need, config::MoveRule, context::Context};
use crate::model::{Fault, Lineage, MOVING, Move, Parent, Pod, Restraints};
use std::{collections::BTreeMap, sync::Arc};

/// Each is missing until a `Need` asks for it.
#[derive(Clone, Debug, Default)]
pub struct MoveFacts {
    pub parents: BTreeMap<Lineage, Parent>,
    /// The fault is RBAC's refusal.
    pub restraints: Option<Result<Arc<Restraints>, Fault>>,
    pub restraints_are_fresh: bool,
    /// The moves on the cluster's other Nodes, each with its Node's name.
    pub elsewhere: Option<Vec<(String, Move)>>,
    /// Whether those include all that were listed before this pass's last write of its own list.
    pub elsewhere_is_caught_up: bool,
}

impl MoveFacts {
    pub fn parent(&self, lineage: &Lineage) -> Result<&Parent, Need> {
        self.parents.get(lineage).ok_or_else(|| Need::Parent(lineage.clone()))
    }
}

/// Whose moves a command puts back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recall {
    /// Those that it has begun.
    Own,
    All,
}

impl<'a> Context<'a> {
    pub fn nodepool(self) -> Option<&'a str> {
        match self.facts.claim() {
            Some(claim) => claim.nodepool.as_deref(),
            None => self.facts.instance()?.nodepool.as_deref(),
        }
    }

    pub fn move_rule(self) -> MoveRule {
        self.policy.moving.rule(self.nodepool())
    }

    pub fn parent(self, lineage: &Lineage) -> Result<&'a Parent, Need> {
        // The wait for a replacement ends when its budget changes, so the budget is read first.
        self.budgets()?;
        self.facts.observed.moves.parent(lineage)
    }

    /// The pod's move as its Node lists it, open or called off.
    pub fn move_of(self, pod: &Pod) -> Result<Option<Move>, Need> {
        let listed = self.facts.moves().find(|listed| listed.uid == pod.uid);
        if pod.labels.contains_key(MOVING) && listed.as_ref().is_none_or(|listed| !listed.is_open()) {
            // Another replica may have just detached it, and the cache may not have its list yet.
            self.live_node()?;
        }
        Ok(listed)
    }

    /// Those of that Deployment, each with its Node's name.
    pub fn moves_of_deployment(self, lineage: &Lineage) -> Result<Vec<(String, Move)>, Need> {
        let elsewhere = self.facts.observed.moves.elsewhere.as_ref().ok_or(Need::Moves)?;
        let mut moves = elsewhere.clone();
        for node in self.facts.nodes() {
            moves.extend(node.moves().into_iter().map(|listed| (node.meta.name.clone(), listed)));
        }
        moves.retain(|(_, listed)| listed.lineage.shares_deployment_with(lineage));
        Ok(moves)
    }
}
