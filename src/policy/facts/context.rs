//! The facts, the settings and the time, which every decision is given.

use super::{
    Facts, Need,
    config::{After, Policy},
    identity::Identity,
};
use crate::model::{Annotation, Budget, Claim, Description, Node, Pod, Roll, TimeExt};
use jiff::Timestamp;
use std::sync::Arc;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub facts: &'a Facts,
    pub policy: &'a Policy,
    pub now: Timestamp,
}

impl<'a> Context<'a> {
    /// With the time at which it was asked for.
    pub fn description(self) -> Result<(&'a Description, Timestamp), Need> {
        let (description, asked_at) = self.facts.observed.description.as_ref().ok_or(Need::Instance)?;
        Ok((description, *asked_at))
    }

    pub fn live_node(self) -> Result<Option<&'a Node>, Need> {
        self.facts.observed.read_at.nodes.ok_or(Need::LiveNode)?;
        Ok(self.facts.observed.node.as_deref())
    }

    /// The cached Node, unless the claim names one that the cache has not seen.
    pub fn node(self) -> Result<Option<&'a Node>, Need> {
        let cached = self.facts.observed.node.as_deref();
        let claim_names_one = self.facts.claim().is_some_and(|claim| claim.node_name.is_some());
        if cached.is_none() && claim_names_one { self.live_node() } else { Ok(cached) }
    }

    pub fn open_roll(self) -> Option<Roll> {
        self.facts.observed.node.as_ref()?.open_roll()
    }

    pub fn pods(self) -> Result<&'a [Pod], Need> {
        self.facts.observed.pods.as_deref().ok_or(Need::Pods)
    }

    pub fn budgets(self) -> Result<&'a [Budget], Need> {
        let need = if self.goes_by_watched_budgets() { Need::WatchedBudgets } else { Need::Budgets };
        self.facts.observed.budgets.as_deref().ok_or(need)
    }

    /// Asks for the owners of these pods, if a label is to name them and they lack it.
    pub fn require_owners(self, mut pods: impl Iterator<Item = &'a Pod>) -> Result<(), Need> {
        let Some(label) = &self.policy.owner_label else { return Ok(()) };
        let is_known = self.facts.observed.owners.is_some() || pods.all(|pod| pod.labels.contains_key(label));
        if is_known { Ok(()) } else { Err(Need::Owners) }
    }

    pub fn owner_of(self, pod: &'a Pod) -> Option<&'a str> {
        let own = pod.labels.get(self.policy.owner_label.as_ref()?);
        own.or_else(|| self.facts.observed.owners.as_ref()?.get(&pod.namespace)).map(String::as_str)
    }

    /// Since when this chain has seen as many pods on the Node as there are now.
    pub fn pods_unchanged_since(self) -> Timestamp {
        let count = self.facts.observed.pods.as_ref().map(Vec::len);
        self.facts.task.memory.pods.filter(|seen| Some(seen.count) == count).map_or(self.now, |seen| seen.since)
    }

    /// A claim may be held for weeks, so another look at it costs one call. A force or a command needs live answers.
    pub fn goes_by_watched_budgets(self) -> bool {
        let is_only_held = |claim: &Claim| claim.is_held() && self.policy.force.rule(claim).after == After::Off;
        self.facts.order.is_none() && self.facts.claim().is_some_and(is_only_held)
    }

    pub fn identity(self) -> Result<&'a Identity, Need> {
        self.facts.observed.identity.as_ref().ok_or(Need::Identity)
    }

    pub fn all_claims(self) -> Result<&'a [Arc<Claim>], Need> {
        self.facts.observed.claims.as_deref().ok_or(Need::Claims)
    }

    /// When pods and volumes stop holding the Node: Karpenter's annotation, or else `terminationGracePeriod` after the
    /// claim's deletion.
    pub fn deadline(self) -> Option<Timestamp> {
        match self.facts.claim() {
            Some(claim) => claim.deadline(),
            None => self.facts.observed.node.as_ref()?.meta.time(Annotation::Deadline),
        }
    }

    pub fn or_deadline(self, time: Timestamp) -> Timestamp {
        self.deadline().map_or(time, |deadline| time.min(deadline))
    }

    /// A Node has nowhere to keep conditions, so without a claim its waits all count from this.
    pub fn cordoned_at(self) -> Timestamp {
        let recorded = self.facts.observed.node.as_ref().and_then(|node| node.meta.time(Annotation::CordonedAt));
        recorded.unwrap_or(self.now).whole()
    }

    /// When this chain first saw the instance gone.
    pub fn gone_since(self) -> Timestamp {
        self.facts.task.memory.gone_since.map_or(self.now, |since| since.min(self.now))
    }
}
