//! Which pods keep Karpenter from beginning on a drifted Node, and whether a roll would get them to leave.
//!
//! These are Karpenter's rules, which differ from a drain's. Every tier counts at once, and so does `do-not-disrupt`
//! on a pod that no drain would evict.

use crate::{
    model::{Budget, Claim, Closed, Node, Pod, Reading, Uid},
    policy::assess::{movable::Obstacle, phase::PodCause},
};
use jiff::Timestamp;

const KUBERNETES_OWN: [&str; 7] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job", "Node", "Rollout"];

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outlook {
    /// It ends by itself, or is moved.
    Clears,
    /// Its budget may open, or its operator may react to the cordon.
    MayClear,
    Stays,
}

/// What a roll can expect of one pod that holds the Node.
#[derive(Clone, Debug)]
pub struct Hold {
    pub pod: Uid,
    pub outlook: Outlook,
    /// Whether a deadline would remove it. One that no drain evicts would end with its instance, unwarned.
    pub yields_to_a_deadline: bool,
    /// Whether `force_after` overrides all that holds it.
    pub is_tenants_choice: bool,
}

impl Outlook {
    pub fn of_all(holds: &[Hold]) -> Option<Self> {
        holds.iter().map(|hold| hold.outlook).max()
    }
}

/// With a `terminationGracePeriod`, Karpenter begins whatever the pods say. And it may have begun already.
pub fn may_pods_hold(claim: &Claim, node: &Node) -> bool {
    claim.grace_period.is_none() && !node.is_tainted()
}

pub fn causes<'a>(pod: &Pod, budgets: &'a [Budget], now: Timestamp) -> Vec<PodCause<'a>> {
    if pod.is_finished() || pod.deleted.is_some() {
        return vec![];
    }
    let mut causes = Vec::from_iter(pod.is_do_not_disrupt(Reading::Karpenters, now).then_some(PodCause::DoNotDisrupt));
    let covering: Vec<_> = budgets.iter().filter(|budget| budget.covers(pod) && !pod.stays(now)).collect();
    match covering[..] {
        [] => {}
        [budget] if budget.status.allowed > 0 || (budget.always_allows_unready && !pod.ready) => {}
        [budget] => causes.push(PodCause::Budget { budget, closed: budget.refuses(pod).unwrap_or(Closed::PodUnready) }),
        [_, _, ..] => causes.push(PodCause::SeveralBudgets(covering)),
    }
    causes
}

/// What keeps a pod from being moved off a cordoned Node, given what would keep it on a tainted one.
pub fn behind_a_cordon(pod: &Pod, obstacle: Option<Obstacle>) -> Option<Obstacle> {
    obstacle.or(pod.tolerates_a_cordon().then_some(Obstacle::SameNode))
}

impl Hold {
    /// `obstacle` keeps it from being moved in a roll that lasts `until` then.
    pub fn of(pod: &Pod, causes: &[PodCause], obstacle: Option<&Obstacle>, until: Timestamp, now: Timestamp) -> Self {
        let of_cause = |cause: &PodCause| match cause {
            _ if pod.ends_by_itself || obstacle.is_none() => Outlook::Clears,
            PodCause::DoNotDisrupt if pod.protected_until(Reading::Karpenters) <= Some(until) => Outlook::Clears,
            PodCause::Budget { budget, .. }
                if !budget.never_opens() || obstacle == Some(&Obstacle::Unsettled) || has_an_operator(pod, budget) =>
            {
                Outlook::MayClear
            }
            _ => Outlook::Stays,
        };
        Self {
            pod: pod.uid.clone(),
            outlook: causes.iter().map(of_cause).max().unwrap_or(Outlook::Clears),
            yields_to_a_deadline: !pod.stays(now),
            is_tenants_choice: !causes.iter().any(|cause| matches!(cause, PodCause::SeveralBudgets(_))),
        }
    }
}

/// An operator has made the pod or the budget, or labels one replica as the primary, which alone the budget selects.
fn has_an_operator(pod: &Pod, budget: &Budget) -> bool {
    let Some(workload) = &pod.workload else { return budget.manager.is_some() };
    let selects_a_primary = budget.coverage.as_ref().is_some_and(|coverage| {
        coverage.specs.contains_key(workload) && coverage.wholly_selected(workload, &budget.selector).is_none()
    });
    budget.manager.is_some() || !KUBERNETES_OWN.contains(&workload.kind.as_str()) || selects_a_primary
}
