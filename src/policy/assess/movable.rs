//! Whether a held pod can be moved. It can only where a rollout would do the same, and its budget would then open.

use super::phase::PodCause;
use crate::{
    model::{
        Budget, DO_NOT_DISRUPT, Deployment, Lineage, MAY_MOVE, Parent, Pod, Relabel, Restraints, Strategy,
        TEMPLATE_HASH,
    },
    policy::facts::{Need, moves::MoveFacts},
};
use jiff::Timestamp;
use kube::core::{Selector, SelectorExt};

/// Why a blocker cannot be moved.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error("it is not a pod")]
    NoPod,
    #[error("it is annotated {DO_NOT_DISRUPT}")]
    DoNotDisrupt,
    #[error("a pod under more than one budget cannot be evicted, even once it has a replacement")]
    SeveralBudgets,
    #[error("a move only opens a budget, and that is not what holds it")]
    NotHeldByABudget,
    #[error("only the pods of a Deployment are moved")]
    NotOfADeployment,
    #[error("it is annotated {MAY_MOVE}=false")]
    PodRefuses,
    #[error("its namespace is annotated {MAY_MOVE}=false")]
    NamespaceRefuses,
    #[error("move_pods is turned off for its NodePool")]
    NodePoolRefuses,
    #[error("its replacement could land on the same Node, since it tolerates the taint or names the Node")]
    SameNode,
    #[error("its budget opens without a move, once its pods are ready")]
    BudgetMayOpen,
    #[error("one further pod would not open its budget")]
    BudgetStaysClosed,
    #[error("its budget also covers other pods, which could be evicted in its place")]
    SharedBudget,
    #[error("its Deployment has the strategy Recreate, so no further pod may run beside it")]
    Recreate,
    #[error("its Deployment has a maxSurge of 0, so no further pod may run beside it")]
    NoSurge,
    #[error("its Deployment is paused")]
    Paused,
    #[error("its Deployment is rolling out or scaling, or has a pod that is not available")]
    Unsettled,
    #[error("only one Node at a time can use its volume {0}")]
    Volume(String),
    #[error("{0} selects it by {TEMPLATE_HASH}, which a move takes off")]
    SelectedByHash(String),
    #[error("Karpenter would evict it without waiting for its replacement's minReadySeconds")]
    MinReady,
    #[error("a move of pod {pod} has failed, and the next try waits until {until}")]
    HasFailed { pod: String, until: Timestamp },
    #[error("it is detached from its ReplicaSet, and has yet to be put back")]
    StillDetached,
    #[error("what a move rests on cannot be read: {0}")]
    Unknown(String),
}

impl Obstacle {
    /// Whether a Deployment also looks like this while one of its pods is being moved.
    pub fn may_be_a_moves_doing(&self) -> bool {
        matches!(self, Self::BudgetMayOpen | Self::BudgetStaysClosed | Self::SharedBudget | Self::Unsettled)
    }
}

/// The pod's Deployment if it can be moved.
pub type Movable<'a> = Result<&'a Deployment, Obstacle>;

/// What can be told with no further read. Answers the one budget that holds the pod.
pub fn candidate<'a>(pod: &Pod, causes: &[PodCause<'a>], now: Timestamp) -> Result<(Lineage, &'a Budget), Obstacle> {
    let budget = match causes {
        [PodCause::Budget { budget, .. }] => budget,
        [PodCause::DoNotDisrupt, ..] => return Err(Obstacle::DoNotDisrupt),
        [PodCause::SeveralBudgets(_)] => return Err(Obstacle::SeveralBudgets),
        _ => return Err(Obstacle::NotHeldByABudget),
    };
    let lineage = Lineage::of(pod).ok_or(Obstacle::NotOfADeployment)?;
    refuse_if(pod.refuses_moves, Obstacle::PodRefuses)?;
    refuse_if(pod.stays(now), Obstacle::SameNode)?;
    Ok((lineage, budget))
}

/// A candidate, and the budgets that are known of its namespace.
pub struct Case<'a> {
    pub pod: &'a Pod,
    pub lineage: Lineage,
    /// With its coverage.
    pub budget: &'a Budget,
    pub budgets: &'a [Budget],
    pub now: Timestamp,
}

impl Case<'_> {
    /// The cheaper reads are asked for first.
    pub fn judge<'k>(&self, known: &'k MoveFacts) -> Result<Movable<'k>, Need> {
        if let Err(obstacle) = self.check_budget() {
            return Ok(Err(obstacle));
        }
        let deployment = match self.check_deployment(known.parent(&self.lineage)?) {
            Ok(deployment) => deployment,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        Ok(match known.restraints.as_ref().ok_or(Need::Restraints)? {
            Ok(restraints) => self.check_restraints(deployment, restraints).map(|()| deployment),
            Err(fault) => Err(Obstacle::Unknown(fault.to_string())),
        })
    }

    fn check_budget(&self) -> Result<(), Obstacle> {
        let Self { pod, budget, .. } = self;
        let mut of_namespace = self.budgets.iter().filter(|other| other.namespace == pod.namespace);
        if let Some(other) = of_namespace.find(|other| self.changes(&other.selector)) {
            return Err(Obstacle::SelectedByHash(format!("PodDisruptionBudget {}/{}", other.namespace, other.name)));
        }
        refuse_if(!budget.never_opens(), Obstacle::BudgetMayOpen)?;
        let coverage = budget.coverage.as_ref().ok_or(Obstacle::Unknown("the pods of its budget".into()))?;
        let (_, others) = coverage.split(pod);
        refuse_if(others.attainable(&budget.selector) > 0, Obstacle::SharedBudget)
    }

    fn check_deployment<'k>(&self, parent: &'k Parent) -> Movable<'k> {
        let deployment = match parent {
            Parent::Deployment(deployment) => deployment,
            Parent::OrphanedReplicaSet | Parent::Gone => return Err(Obstacle::NotOfADeployment),
            Parent::Unknown(fault) => return Err(Obstacle::Unknown(fault.to_string())),
        };
        refuse_if(deployment.strategy == Strategy::Recreate, Obstacle::Recreate)?;
        refuse_if(deployment.strategy == Strategy::RollingWithoutSurge, Obstacle::NoSurge)?;
        refuse_if(deployment.names_a_node, Obstacle::SameNode)?;
        if let Some(volume) = &deployment.single_node_volume {
            return Err(Obstacle::Volume(volume.clone()));
        }
        refuse_if(deployment.is_paused, Obstacle::Paused)?;
        refuse_if(!self.is_settled(deployment), Obstacle::Unsettled)?;
        let Budget { selector, status, .. } = self.budget;
        let counts_the_replacement = selector.matches(&deployment.template_labels) && !status.sync_failed;
        refuse_if(!counts_the_replacement || status.desired != deployment.replicas, Obstacle::BudgetStaysClosed)?;
        Ok(deployment)
    }

    /// It goes by the pods themselves, since the Deployment's status lags behind them.
    fn is_settled(&self, deployment: &Deployment) -> bool {
        let pods = &deployment.pods;
        !deployment.is_rolling_out
            && pods.len() as i64 == deployment.replicas
            && pods.iter().any(|pod| pod.uid == self.pod.uid)
            && pods.iter().all(|pod| pod.hash == self.lineage.hash && deployment.is_available(pod, self.now))
    }

    fn check_restraints(&self, deployment: &Deployment, restraints: &Restraints) -> Result<(), Obstacle> {
        let namespace = &self.pod.namespace;
        refuse_if(restraints.refusing_namespaces.contains(namespace), Obstacle::NamespaceRefuses)?;
        let mut selectors = restraints.selectors.iter().filter(|one| one.namespace.iter().all(|its| its == namespace));
        if let Some(found) = selectors.find(|one| self.changes(&one.selector)) {
            return Err(Obstacle::SelectedByHash(found.object.clone()));
        }
        refuse_if(restraints.karpenter_runs && !deployment.min_ready.is_zero(), Obstacle::MinReady)
    }

    /// Whether detaching the pod would take it out of that selection, or put it in.
    fn changes(&self, selector: &Selector) -> bool {
        selector.matches(&self.pod.labels) != selector.matches(&Relabel::Detach.applied_to(&self.pod.labels))
    }
}

fn refuse_if(is_so: bool, obstacle: Obstacle) -> Result<(), Obstacle> {
    if is_so { Err(obstacle) } else { Ok(()) }
}
