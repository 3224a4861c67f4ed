//! Tells when the pods that hold a claim may have let it go.
//!
//! It goes by what each claim's `held-pods` annotation says. So every replica can tell, whichever looked at the claim
//! last, and one that has just started can too.

use super::next::{Next, longest_wait_of_held};
use crate::model::{Annotation, Budget, Claim, HeldPod, TimeExt, Uid, secs};
use jiff::Timestamp;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// A pod may change between a pass's list and that pass's annotation, so changes from this far back count.
pub const POD_CHANGES_KEPT: Duration = secs(5);

/// By its namespace and name.
type FindBudget<'a> = &'a dyn Fn(&str, &str) -> Option<Arc<Budget>>;

/// What the watches show.
pub struct Sight<'a> {
    /// When each pod that has changed lately did so.
    pub changed_pods: BTreeMap<Uid, Timestamp>,
    /// `None` while budgets are not watched.
    pub budget: Option<FindBudget<'a>>,
    pub now: Timestamp,
}

#[derive(Default)]
pub struct Holds {
    holds: BTreeMap<Uid, Hold>,
    /// By when every held claim's own message is due.
    messages_due: Timestamp,
}

struct Hold {
    claim: Arc<Claim>,
    pods: Vec<HeldPod>,
    woken_at: Timestamp,
    /// Each of the pods' budgets as it was then, or as we first saw it.
    budgets: Vec<Option<Arc<Budget>>>,
    /// Since when there has been a reason to wake it.
    due_since: Option<Timestamp>,
}

/// Why a claim is worth a pass.
enum Sign {
    /// A pod has changed, or a budget's spec has, or a budget has gone.
    Change,
    /// Other claims may be waiting for the same budget.
    Opened(Arc<Budget>),
}

impl Holds {
    /// Takes in all of the cluster's claims.
    pub fn update(&mut self, claims: Vec<Arc<Claim>>, resync_interval: Duration, now: Timestamp) {
        // A message that was sent while more were held is still as far off.
        let held = claims.iter().filter(|claim| claim.is_held()).count();
        self.messages_due = self.messages_due.max(now.plus(longest_wait_of_held(held, resync_interval)));
        let mut old = std::mem::take(&mut self.holds);
        for claim in
            claims.into_iter().filter(|claim| claim.is_terminating() && claim.conditions.block_reason().is_some())
        {
            let Some(listed) = claim.meta.annotation(Annotation::HeldPods) else { continue };
            let same = old
                .remove(&claim.meta.uid)
                .filter(|hold| hold.claim.meta.annotation(Annotation::HeldPods) == Some(listed));
            self.holds.insert(claim.meta.uid.clone(), same.unwrap_or_else(|| Hold::of(claim, now)));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.holds.is_empty()
    }

    pub fn has_budgets(&self) -> bool {
        self.holds.values().flat_map(|hold| &hold.pods).any(|pod| !pod.budgets.is_empty())
    }

    /// Whether a claim has a reason to be woken, and has not been yet.
    pub fn is_any_due(&self) -> bool {
        self.holds.values().any(|hold| hold.due_since.is_some())
    }

    /// The claims that have had a reason for `patience`. An open budget wakes only as many as it would let go, since
    /// their evictions may close it again.
    pub fn take_due(&mut self, sight: &Sight, patience: Duration) -> Vec<(Uid, Next)> {
        let (mut due, mut woken_for) = (vec![], BTreeMap::<Uid, i64>::new());
        for hold in self.holds.values_mut() {
            let Some(sign) = hold.sign(sight) else {
                hold.due_since = None;
                continue;
            };
            if sight.now < hold.due_since.get_or_insert(sight.now).plus(patience) {
                continue;
            }
            if let Sign::Opened(budget) = sign {
                let woken = woken_for.entry(budget.uid.clone()).or_default();
                *woken += 1;
                if *woken > budget.status.allowed.max(1) {
                    continue;
                }
            }
            hold.budgets = hold.current_budgets(sight).map(|(_, budget)| budget).collect();
            (hold.woken_at, hold.due_since) = (sight.now, None);
            due.push((hold.claim.meta.uid.clone(), Next::at_once(&hold.claim, self.messages_due, sight.now)));
        }
        due
    }
}

impl Hold {
    fn of(claim: Arc<Claim>, now: Timestamp) -> Self {
        Self { pods: claim.held_pods(), claim, woken_at: now.minus(POD_CHANGES_KEPT), budgets: vec![], due_since: None }
    }

    fn current_budgets<'a>(&'a self, sight: &'a Sight) -> impl Iterator<Item = (&'a HeldPod, Option<Arc<Budget>>)> {
        let named = self.pods.iter().flat_map(|pod| pod.budgets.iter().map(move |name| (pod, name)));
        named.filter_map(|(pod, name)| Some((pod, sight.budget?(&pod.namespace, name))))
    }

    fn sign(&mut self, sight: &Sight) -> Option<Sign> {
        if self.pods.iter().any(|pod| sight.changed_pods.get(&pod.uid).is_some_and(|at| *at > self.woken_at)) {
            return Some(Sign::Change);
        }
        let mut sign = None;
        for (index, (pod, budget)) in self.current_budgets(sight).enumerate() {
            let spec =
                |budget: &Option<Arc<Budget>>| budget.as_ref().map(|budget| (budget.uid.clone(), budget.generation));
            let before = self.budgets.get(index);
            if before.map_or(budget.is_none(), |before| spec(before) != spec(&budget)) {
                return Some(Sign::Change);
            }
            let is_untried =
                |budget: &Budget| before.and_then(Option::as_ref).is_none_or(|before| before.version != budget.version);
            sign =
                sign.or(budget.filter(|budget| budget.lets_go(!pod.unready) && is_untried(budget)).map(Sign::Opened));
        }
        if sign.is_none() && self.budgets.is_empty() {
            self.budgets = self.current_budgets(sight).map(|(_, budget)| budget).collect();
        }
        sign
    }
}
