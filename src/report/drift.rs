//! Where each drifted claim stands, from one look at each pod. It keeps only the pods that hold a Node.

use super::movable::obstacle;
use crate::{
    model::{Budget, Budgets, Claim, Finding, Move, Node, Pod, Reason, Roll, TimeExt, Uid, mins},
    policy::{
        assess::{movable::Obstacle, wording::finding_of_pod},
        drift::{
            holds::{Hold, Outlook, behind_a_cordon, causes, may_pods_hold},
            room::{self, Room},
        },
        facts::{Need, config::Policy, moves::MoveFacts},
    },
};
use jiff::Timestamp;
use serde::Serialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

/// Karpenter repeats an Event every few minutes for as long as it holds.
const EVENT_HOLDS_FOR: Duration = mins(10);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display, strum::IntoStaticStr, strum::VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DriftState {
    /// For Karpenter, which nothing keeps from it.
    Waiting,
    Held,
    /// Under our cordon.
    Rolling,
    Terminating,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Drift {
    pub name: String,
    pub node: Option<String>,
    pub node_pool: Option<String>,
    pub reason: Option<String>,
    pub drifted_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub state: DriftState,
    pub blockers: Vec<Finding>,
    /// The Node's last one.
    pub roll: Option<Roll>,
    #[serde(skip)]
    pub claim: Arc<Claim>,
    #[serde(skip)]
    pub holds: Vec<Hold>,
}

impl Drift {
    /// Those about pods that a roll may not get to leave.
    pub fn lasting_blockers(&self) -> Vec<Finding> {
        let lasts = |pod: &Uid| self.holds.iter().any(|hold| hold.pod == *pod && hold.outlook != Outlook::Clears);
        self.blockers.iter().filter(|blocker| blocker.pod_uid().is_some_and(lasts)).cloned().collect()
    }
}

/// A drifted claim and its Node.
pub type Drifted = (Arc<Claim>, Option<Arc<Node>>);

/// What has been read besides the pods.
#[derive(Default)]
pub struct Surroundings {
    /// By NodePool.
    pub rooms: BTreeMap<String, Room>,
    /// By claim: when Karpenter last said that its pods fit nowhere else, and in which words.
    pub lacks_of_room: BTreeMap<Uid, (Timestamp, String)>,
    /// By namespace.
    pub owners: BTreeMap<String, String>,
    pub moves: MoveFacts,
}

pub struct DriftCensus {
    claims: Vec<Drifted>,
    pub budgets: Budgets,
    /// By Node, for each that pods may hold.
    holders: BTreeMap<String, Vec<Pod>>,
    moves: Vec<Move>,
    /// A move that failed before then does not keep its Deployment from another.
    pub failures_from: Timestamp,
    now: Timestamp,
}

impl DriftCensus {
    /// `moves` are all that the cluster's Nodes list.
    pub fn new(claims: Vec<Drifted>, moves: Vec<Move>, now: Timestamp) -> Self {
        let may_be_held = |(claim, node): &Drifted| {
            let node = node.as_ref().filter(|node| !claim.is_terminating() && may_pods_hold(claim, node))?;
            Some((node.meta.name.clone(), vec![]))
        };
        Self {
            holders: claims.iter().filter_map(may_be_held).collect(),
            claims,
            budgets: Budgets::default(),
            moves,
            failures_from: Timestamp::MIN,
            now,
        }
    }

    /// Those whose pods are to be added.
    pub fn nodes(&self) -> Vec<String> {
        self.holders.keys().cloned().collect()
    }

    pub fn add(&mut self, pod: Pod) {
        if let Some(holders) = self.holders.get_mut(&pod.node)
            && !causes(&pod, self.budgets.of(&pod.namespace), self.now).is_empty()
        {
            holders.push(pod);
        }
    }

    pub fn holders(&self) -> impl Iterator<Item = &Pod> {
        self.holders.values().flatten()
    }

    /// Those whose fixes depend on their coverage.
    pub fn budgets_in_question(&mut self) -> Vec<&mut Budget> {
        let covering = |pod| self.budgets_of(pod).iter().filter(|budget| budget.covers(pod));
        let uids: BTreeSet<_> = self.holders().flat_map(covering).map(|budget| budget.uid.clone()).collect();
        self.budgets.iter_mut().filter(|budget| uids.contains(&budget.uid)).collect()
    }

    /// What must still be read to tell which pods could be moved.
    pub fn needs(&self, known: &MoveFacts) -> BTreeSet<Need> {
        self.holders().filter_map(|pod| self.obstacle(pod, known).err()).collect()
    }

    fn obstacle(&self, pod: &Pod, known: &MoveFacts) -> Result<Option<Obstacle>, Need> {
        obstacle(pod, self.budgets_of(pod), &self.moves, known, self.failures_from, self.now)
    }

    fn budgets_of(&self, pod: &Pod) -> &[Budget] {
        self.budgets.of(&pod.namespace)
    }

    /// The oldest drift first.
    pub fn finish(mut self, around: &Surroundings, policy: &Policy) -> Vec<Drift> {
        self.holders.values_mut().for_each(|pods| pods.sort_by_key(Pod::to_string));
        let mut drifts: Vec<_> = self.claims.iter().filter_map(|one| self.judge(one, around, policy)).collect();
        drifts.sort_by(|a, b| (a.drifted_at, &a.name).cmp(&(b.drifted_at, &b.name)));
        drifts
    }

    fn judge(&self, (claim, node): &Drifted, around: &Surroundings, policy: &Policy) -> Option<Drift> {
        let (node, mut blockers, mut holds) = (node.as_deref(), vec![], vec![]);
        if !claim.is_terminating() && !node.is_some_and(Node::is_tainted) {
            for pod in node.and_then(|node| self.holders.get(&node.meta.name)).into_iter().flatten() {
                let (findings, hold) = self.judge_pod(pod, claim, around, policy);
                blockers.extend(findings);
                holds.push(hold);
            }
            let lack = self.lack_of_room(claim, around).filter(|_| holds.is_empty());
            let mut others = Vec::from_iter(room::of_node(claim, node));
            if let Some(Room::Closed(findings)) = around.rooms.get(claim.nodepool.as_deref().unwrap_or_default()) {
                others.extend(findings.iter().cloned());
            }
            blockers.extend(others.into_iter().chain(lack).map(|finding| finding.judged(Some(Obstacle::NoPod))));
        }
        Some(Drift {
            name: claim.meta.name.clone(),
            node: claim.node_name.clone(),
            node_pool: claim.nodepool.clone(),
            reason: claim.drift_reason(),
            drifted_at: claim.drifted_at()?,
            expires_at: claim.expires_at(),
            state: match node.and_then(Node::open_roll) {
                _ if claim.is_terminating() => DriftState::Terminating,
                Some(_) => DriftState::Rolling,
                None if blockers.is_empty() => DriftState::Waiting,
                None => DriftState::Held,
            },
            blockers,
            roll: node.and_then(|node| claim.last_roll(node)),
            claim: claim.clone(),
            holds,
        })
    }

    fn judge_pod(&self, pod: &Pod, claim: &Claim, around: &Surroundings, policy: &Policy) -> (Vec<Finding>, Hold) {
        let (nodepool, budgets) = (claim.nodepool.as_deref(), self.budgets_of(pod));
        let obstacle =
            self.obstacle(pod, &around.moves).unwrap_or(Some(Obstacle::Unknown("it was not asked for".into())));
        let obstacle = behind_a_cordon(pod, obstacle);
        let obstacle = obstacle.or(policy.moving.is_refused_by(nodepool).then_some(Obstacle::NodePoolRefuses));
        let own = policy.owner_label.as_ref().and_then(|label| pod.labels.get(label));
        let owner = own.or(around.owners.get(&pod.namespace)).map(String::as_str);

        let causes = causes(pod, budgets, self.now);
        let findings = causes.iter().map(|cause| finding_of_pod(pod, cause, owner).judged(obstacle.as_ref())).collect();
        let in_a_roll = if policy.moving.rule(nodepool).is_on { obstacle } else { Some(Obstacle::NodePoolRefuses) };
        let until = self.now.plus(policy.rolling.rule(claim).timeout);
        (findings, Hold::of(pod, &causes, in_a_roll.as_ref(), until, self.now))
    }

    /// Only Karpenter can tell, and it tries only once no pod holds the Node.
    fn lack_of_room(&self, claim: &Claim, around: &Surroundings) -> Option<Finding> {
        let (_, said) =
            around.lacks_of_room.get(&claim.meta.uid).filter(|(at, _)| self.now.after(*at) < EVENT_HOLDS_FOR)?;
        let why = format!(
            "Karpenter finds no other place for its pods. Check the NodePools' limits and requirements ({said})"
        );
        Some(Finding::new(Reason::Stalled, "NodeClaim", &claim.meta.name, why))
    }
}
