//! Everything that a decision may rest on.

pub mod config;
pub mod context;
pub mod driver;
pub mod gone;
pub mod identity;
pub mod karpenter;
pub mod moves;
pub mod refusal;
pub mod survey;

use crate::model::{
    Annotations, Attachment, Budget, Cause, Claim, ClusterName, Description, Eviction, Fault, Instance, InstanceId,
    Lineage, Move, Node, NodePool, Pod, Protection, Provider, Record, Say, Task, Uid, ZonalShifts,
};
use identity::Identity;
use jiff::Timestamp;
use karpenter::Karpenter;
use moves::{MoveFacts, Recall};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

#[derive(Clone, Debug)]
pub struct Facts {
    /// The message. It says where to look, and is never proof.
    pub task: Task,
    pub order: Option<Order>,
    pub observed: Observed,
    pub answers: Answers,
}

/// An operator's request. It never travels in a message.
#[derive(Clone, Debug)]
pub struct Order {
    pub cause: Cause,
    /// The command and who ran it, for the record.
    pub by: String,
    pub deadline: Option<Timestamp>,
    /// Whether, once the deadline has passed, pods that admission will not delete stop holding the Node.
    pub overrides_admission: bool,
    /// With one, the pass only undoes moves and rolls.
    pub recall: Option<Recall>,
    /// With one, a drifted claim is rolled and not deleted.
    pub roll: Option<RollOrder>,
}

#[derive(Clone, Debug)]
pub struct RollOrder {
    pub began: Timestamp,
    pub deadline: Option<RollDeadline>,
}

/// It is not the order's own deadline, which any claim that Karpenter deletes would get too.
#[derive(Clone, Debug)]
pub struct RollDeadline {
    pub at: Timestamp,
    /// How far off it was when the operator agreed.
    pub span: Duration,
    /// The pods at stake that the operator saw, and that have been warned.
    pub shown: Arc<BTreeSet<Uid>>,
}

impl Order {
    /// Whether it undoes a move or a roll that was begun `by` that command, or by the fleet.
    pub(crate) fn recalls(&self, by: Option<&String>) -> bool {
        self.recall.is_some_and(|whose| whose == Recall::All || by == Some(&self.by))
    }

    /// The annotations that put its deadline on the claim, unless the claim has an earlier one.
    pub(crate) fn deadline_for(&self, claim: &Claim, now: Timestamp) -> Annotations {
        self.deadline.map_or(vec![], |deadline| claim.shorten_deadline(deadline, &self.by, now))
    }
}

/// What the cluster and EC2 have shown in this pass.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    // From the cache, at no cost.
    pub karpenter: Karpenter,
    pub claim: Option<Arc<Claim>>,
    /// The name of another claim that has the same instance and is not being deleted.
    pub other_claim: Option<String>,
    pub node: Option<Arc<Node>>,
    /// Further Nodes with the same provider id. They are drained and released along with `node`.
    pub duplicate_nodes: Vec<Arc<Node>>,
    pub attachments: Vec<Arc<Attachment>>,
    /// How many of the cluster's claims are held. The more there are, the less often each is looked at.
    pub held_claims: usize,

    // `None` until a `Need` asks for it.
    /// With the time at which we asked, since the answer is no newer than that.
    pub description: Option<(Description, Timestamp)>,
    pub pods: Option<Vec<Pod>>,
    /// Of that list, where it is one Node's.
    pub pods_version: Option<String>,
    pub budgets: Option<Vec<Budget>>,
    /// Whether the coverage of those that hold a pod has been asked for.
    pub budgets_have_coverage: bool,
    /// The volumes of pods that stay on the Node.
    pub kept_volumes: Option<Vec<String>>,
    pub identity: Option<Identity>,
    pub claims: Option<Arc<[Arc<Claim>]>>,
    /// Whether `claims` has all that a consistent list showed, and not only what the watch has.
    pub claims_are_listed: bool,
    /// The cluster's instances that have not ended, and that no claim names.
    pub claimless: Option<Arc<[Instance]>>,
    /// The permission to read it is optional, so a refusal is an answer too.
    pub protection: Option<Result<Option<Protection>, Fault>>,
    /// By namespace, for the pods that have no owner label of their own.
    pub owners: Option<BTreeMap<String, String>>,
    /// Of the namespaces of the pods.
    pub says: Option<BTreeMap<String, Say>>,
    pub zonal_shifts: Option<ZonalShifts>,
    pub heartbeat: Option<Heartbeat>,
    pub moves: MoveFacts,
    /// The claim's, with its usage, if it exists. The fault is RBAC's refusal.
    pub nodepool: Option<Result<Option<NodePool>, Fault>>,

    pub read_at: ReadAt,
    pub described_before: bool,
}

impl Observed {
    /// For after a read of a workload's pods. Only lists of moves that are newer still can explain what that has shown.
    pub fn forget_moves(&mut self) {
        (self.moves.elsewhere, self.read_at.nodes) = (None, None);
    }

    /// Forgets the pods, and what was read for them just afterwards.
    pub fn forget_pods(&mut self) {
        (self.pods, self.read_at.pods, self.budgets, self.moves) = (None, None, None, MoveFacts::default());
        self.says = None;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Heartbeat {
    /// When a kubelet last renewed the Lease of one of the Nodes, if ever.
    pub last: Option<Timestamp>,
    pub read_at: Timestamp,
}

/// When each read was asked for, since its answer is no newer than that. `None` means not read.
#[derive(Clone, Debug, Default)]
pub struct ReadAt {
    /// The moment up to which the cache is known to have every change to claims and Nodes.
    pub cache: Option<Timestamp>,
    pub claim: Option<Timestamp>,
    pub nodes: Option<Timestamp>,
    pub pods: Option<Timestamp>,
}

/// What this pass's own calls have answered.
#[derive(Clone, Debug, Default)]
pub struct Answers {
    pub evictions: BTreeMap<Uid, Eviction>,
    pub terminate: Option<Result<(), Fault>>,
    /// When EC2 accepted the terminate.
    pub terminated_at: Option<Timestamp>,
    /// When the API server confirmed our taint. The Node's annotation has only whole seconds.
    pub tainted_at: Option<Timestamp>,
    pub out_of_service_refused: bool,
    pub recorded: bool,
    /// Several replicas may send a claim's record. The one that removes the finalizer counts it.
    pub counts_on_release: Option<Box<Record>>,
    /// The pods that were deleted for the deadline, as `namespace/name`.
    pub forced_pods: Vec<String>,
    /// The pods and budgets that were to get an Event, and whether all that were sent with each now exist.
    pub notified: BTreeMap<Uid, bool>,
    /// The pods that were to be warned of a force, and whether each of them now has its Event.
    pub warned: Option<(Vec<Uid>, bool)>,
    /// Whether the Events that were to be renewed all exist.
    pub reminded: Option<bool>,
    /// Whether the queue took the last post for the webhook.
    pub posted: Option<bool>,
    /// What RBAC or admission said against detaching a pod, putting it back or deleting it.
    pub refused_moves: BTreeMap<Uid, Fault>,
    pub put_back: Vec<Uid>,
    /// A read or a write that failed.
    pub failure: Option<Fault>,
    /// In `observe`: these answers, the claim and the Nodes are as our actions would have left them.
    pub dry_run: bool,
}

/// A fact that costs a call, and that a decision cannot go on without.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Instance,
    /// The claim from the API server, read after the instance was described.
    LiveClaim,
    /// The Nodes, or their absence, from the API server and not the cache.
    LiveNode,
    /// The instance's claims and Nodes again, once the cache is known to be caught up.
    CaughtUp,
    Pods,
    Budgets,
    /// The same, as the watch last showed them.
    WatchedBudgets,
    Coverage,
    Owners,
    Says,
    KeptVolumes,
    Identity,
    /// All claims, once the cache is known to be caught up.
    Claims,
    /// The same, with what a consistent list adds.
    ListedClaims,
    Claimless,
    Protection,
    ZonalShifts,
    Heartbeat,
    NodePool,
    Parent(Lineage),
    Restraints,
    /// The same, from a read that has only just been made.
    FreshRestraints,
    /// Those on other Nodes.
    Moves,
    /// The same, once the cache is known to be caught up.
    CaughtUpMoves,
}

impl Facts {
    pub fn new(task: Task, karpenter: Karpenter) -> Self {
        Self { task, order: None, observed: Observed { karpenter, ..Observed::default() }, answers: Answers::default() }
    }

    /// For when the claim turns out to have another instance than the one that these facts are about.
    pub fn start_over(&mut self) {
        self.observed = Observed { karpenter: self.observed.karpenter, ..Observed::default() };
        self.answers = Answers { terminated_at: self.answers.terminated_at, ..Answers::default() };
    }

    pub fn claim(&self) -> Option<&Claim> {
        self.observed.claim.as_deref()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.observed.node.iter().chain(&self.observed.duplicate_nodes)
    }

    /// All that the Nodes list, open or called off.
    pub fn moves(&self) -> impl Iterator<Item = Move> {
        self.nodes().flat_map(|node| node.moves())
    }

    pub fn set_nodes(&mut self, nodes: Vec<Arc<Node>>) {
        let mut nodes = nodes.into_iter();
        self.observed.node = nodes.next();
        self.observed.duplicate_nodes = nodes.collect();
    }

    /// The cluster's word outranks the message's.
    pub fn instance_id(&self) -> Option<&InstanceId> {
        match self.provider() {
            Some(provider) => provider.instance(),
            None => self.task.hint.instance(),
        }
    }

    pub fn provider(&self) -> Option<&Provider> {
        let of_node = self.observed.node.as_ref().map(|node| &node.provider);
        self.claim().map(|claim| &claim.provider).or(of_node)
    }

    pub fn instance(&self) -> Option<&Instance> {
        let (description, _) = self.observed.description.as_ref()?;
        description.instance()
    }

    /// Whether one of the cluster's objects has been seen to run on an instance with the cluster's tag.
    pub fn prove_identity(&self, cluster: &ClusterName) -> bool {
        self.provider().is_some() && self.instance().is_some_and(|instance| instance.is_in(cluster))
    }

    pub fn eviction(&self, pod: &Pod) -> Option<&Eviction> {
        self.answers.evictions.get(&pod.uid)
    }

    pub fn has_unanswered_eviction(&self) -> bool {
        self.answers.evictions.values().any(|answer| matches!(answer, Eviction::Postponed | Eviction::Failed(_)))
    }

    /// For a reader that asks nothing itself: takes admission's answers from what the fleet noted on the claim.
    pub fn recall_refusals(&mut self) {
        for pod in self.claim().map(Claim::held_pods).unwrap_or_default() {
            let refusal =
                pod.deletion_refused.map(Eviction::Undeletable).or(pod.eviction_refused.map(Eviction::Refused));
            self.answers.evictions.extend(refusal.map(|refusal| (pod.uid, refusal)));
        }
    }

    /// When EC2 first accepted a terminate from this chain.
    pub fn terminated_at(&self) -> Option<Timestamp> {
        self.task.memory.terminated_at.or(self.answers.terminated_at)
    }

    pub fn tainted_at(&self) -> Option<Timestamp> {
        self.answers.tainted_at.or(self.task.memory.tainted_at)
    }

    pub fn ordered_deadline(&self) -> Option<Timestamp> {
        self.order.as_ref()?.deadline
    }

    pub fn overrides_admission(&self) -> bool {
        self.order.as_ref().is_some_and(|order| order.overrides_admission)
    }

    /// Whether an earlier pass of this chain ended in a block or an error, and nothing says that it is over.
    pub fn was_in_trouble(&self) -> bool {
        let memory = &self.task.memory;
        let still_blocked = self.claim().is_none_or(|claim| claim.conditions.block().is_some());
        memory.failing_since.is_some() || (memory.blocked.is_some() && still_blocked)
    }

    /// Whether a call of this pass failed, as opposed to being answered with a no.
    pub fn has_failed(&self) -> bool {
        self.answers.failure.is_some()
            || matches!(self.answers.terminate, Some(Err(_)))
            || self.answers.evictions.values().any(|eviction| matches!(eviction, Eviction::Failed(_)))
    }

    /// The pods that went down with the instance in this pass, because admission refused to delete them.
    pub fn pods_left(&self) -> Vec<String> {
        if self.answers.terminate != Some(Ok(())) {
            return vec![];
        }
        let is_undeletable = |pod: &&Pod| matches!(self.eviction(pod), Some(Eviction::Undeletable(_)));
        self.observed.pods.iter().flatten().filter(is_undeletable).map(Pod::to_string).collect()
    }
}
