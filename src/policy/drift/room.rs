//! What keeps Karpenter from a drifted Node whatever its pods say: the NodePool's budgets, and the Node itself.

use crate::model::{Allows, Claim, DO_NOT_DISRUPT, Fault, Finding, Node, NodePool, PoolBudget, Reason, Remedy};
use jiff::Timestamp;
use serde_json::json;

const NAMES_SHOWN: usize = 3;

/// Whether a NodePool's budgets let Karpenter begin on a further drifted Node.
#[derive(Clone, Debug)]
pub enum Room {
    /// For that many more at once.
    Open(usize),
    /// Nodes that are on their way out have used them up for now.
    InUse,
    Closed(Vec<Finding>),
    /// NodePools may not be listed.
    Unknown(Fault),
}

impl Room {
    /// `pool` has its usage, and is `None` where there is none of that name.
    pub fn of(name: &str, pool: Option<&NodePool>, now: Timestamp) -> Self {
        let Some(pool) = pool else {
            let why = format!("NodePool {name} does not exist, and Karpenter replaces no Node without one");
            return Self::Closed(vec![Finding::new(Reason::NodePoolBudget, "NodePool", name, why)]);
        };
        let (usage, mut closed, mut places) = (&pool.usage, vec![], usize::MAX);
        for (index, budget) in pool.budgets.iter().enumerate() {
            // A share of no initialized Node is none, which is no fault of the budget.
            match budget.allows(usage.nodes.max(1), now) {
                Allows::Any => {}
                Allows::AtMost(most, _) if most > usage.stuck.len() => {
                    places = places.min(most.saturating_sub(usage.stuck.len() + usage.leaving))
                }
                closing => closed.push(in_words(pool, index, closing)),
            }
        }
        match closed[..] {
            [] if places == 0 => Self::InUse,
            [] => Self::Open(places),
            _ => Self::Closed(closed),
        }
    }
}

fn in_words(pool: &NodePool, index: usize, allows: Allows) -> Finding {
    let (name, budget, stuck) = (&pool.name, &pool.budgets[index], &pool.usage.stuck);
    let (effect, remedy) = match allows {
        Allows::AtMost(0, _) if budget.schedule.is_none() => ("allows no drift".into(), opening(pool, index)),
        Allows::AtMost(0, until) if until == Timestamp::MAX => {
            ("allows no drift, and Karpenter takes its schedule to be always active".into(), None)
        }
        Allows::AtMost(0, until) => (format!("allows no drift until {until}"), None),
        Allows::AtMost(..) => {
            let more = if stuck.len() > NAMES_SHOWN { " and others" } else { "" };
            let names = stuck[..stuck.len().min(NAMES_SHOWN)].join(", ");
            (format!("is used up by claims that are not Ready or are stuck in their termination: {names}{more}"), None)
        }
        Allows::Invalid | Allows::Any => ("is invalid, so Karpenter disrupts none of the pool's Nodes".into(), None),
    };
    let why = format!("NodePool {name} has the budget {}, which {effect}", json!(budget));
    Finding { remedy, ..Finding::new(Reason::NodePoolBudget, "NodePool", name, why) }
}

/// Lets one Node go at a time for drift, and leaves the budget as it is for consolidation.
fn opening(pool: &NodePool, index: usize) -> Option<Remedy> {
    let (old, path) = (&pool.budgets[index], format!("/spec/disruption/budgets/{index}"));
    let mut others = old.reasons.clone().unwrap_or(vec!["Empty".into(), "Underutilized".into()]);
    others.retain(|reason| reason != "Drifted");
    let for_drift = PoolBudget { nodes: "1".into(), reasons: Some(vec!["Drifted".into()]), ..old.clone() };
    let mut patch = vec![json!({"op": "test", "path": format!("{path}/nodes"), "value": old.nodes})];
    if others.is_empty() {
        patch.push(json!({"op": "replace", "path": path, "value": for_drift}));
    } else {
        patch.push(json!({"op": "add", "path": format!("{path}/reasons"), "value": others}));
        patch.push(json!({"op": "add", "path": "/spec/disruption/budgets/-", "value": for_drift}));
    }
    Remedy::kubectl(&["patch", &format!("nodepool/{}", pool.name), "--type", "json", "-p", &json!(patch).to_string()])
}

/// What the claim or its Node has against being replaced.
pub fn of_node(claim: &Claim, node: Option<&Node>) -> Option<Finding> {
    let Some(node) = node.filter(|_| claim.is_initialized()) else {
        let why = format!("NodeClaim {} has no initialized Node, and Karpenter waits for that", claim.meta.name);
        return Some(Finding::new(Reason::Stalled, "NodeClaim", &claim.meta.name, why));
    };
    let name = &node.meta.name;
    node.do_not_disrupt.then(|| Finding {
        remedy: Remedy::kubectl(&["annotate", &format!("node/{name}"), &format!("{DO_NOT_DISRUPT}-")]),
        ..Finding::new(
            Reason::NodeDoNotDisrupt,
            "Node",
            name,
            format!("Node {name} is annotated {DO_NOT_DISRUPT}=true"),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::NOW, model::Usage};

    #[test]
    fn the_places_are_those_of_the_narrowest_budget_less_those_in_use() {
        for (budgets, nodes, leaving, expected) in [
            (&["10%"][..], 0, 0, "Open(1)"),
            (&["10%"], 10, 1, "InUse"),
            (&["50%", "3"], 20, 1, "Open(2)"),
            (&["0%"], 0, 0, "Closed"),
        ] {
            let budgets = budgets.iter().map(|nodes| PoolBudget { nodes: (*nodes).into(), ..PoolBudget::default() });
            let usage = Usage { nodes, leaving, stuck: vec![] };
            let pool = NodePool { name: "default".into(), budgets: budgets.collect(), usage };
            let room = format!("{:?}", Room::of(&pool.name, Some(&pool), NOW));
            assert!(room.starts_with(expected), "{pool:?}: {room}");
        }
    }
}
