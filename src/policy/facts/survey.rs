//! Compares all of a cluster's instances with all of its claims.

use super::{config::Policy, identity::Identity};
use crate::model::{Claim, Hint, Instance, InstanceId, InstanceState, Provider, TimeExt};
use jiff::Timestamp;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

pub struct Survey {
    /// Oldest first.
    pub orphans: Vec<Instance>,
    /// Instances that would be orphans, but that a claim in mid-launch may be theirs.
    pub undecided: Vec<Instance>,
    /// Claims that are not deleting although their instance looks dead. A worker confirms each.
    pub dead_claims: Vec<Hint>,
    /// Instances with no claim that are on their way out, such as orphans that an earlier run terminated.
    pub shutting_down: Vec<InstanceId>,
    /// All that have not ended and have no claim, whatever their age.
    pub claimless: Vec<Instance>,
    /// Karpenter instances of this cluster that are alive.
    pub alive: usize,
    limit: usize,
}

impl Survey {
    /// `claims` must have been listed after `instances`, or a launch in between would look like a leak.
    pub fn take(instances: &[Instance], claims: &[Arc<Claim>], policy: &Policy, now: Timestamp) -> Self {
        let ours = || instances.iter().filter(|instance| instance.is_karpenters_in(&policy.cluster));
        let claimed: HashSet<_> = claims.iter().filter_map(|claim| claim.instance()).collect();
        let unnamed: Vec<_> = claims.iter().filter(|claim| claim.instance().is_none()).cloned().collect();
        let is_old = |instance: &Instance| now.after(instance.launched.unwrap_or(now)) >= policy.orphan_min_age;
        let claimless: Vec<_> = ours()
            .filter(|instance| instance.state != InstanceState::Terminated && !claimed.contains(&instance.id))
            .filter(|instance| !instance.is_claimed(&unnamed, now))
            .cloned()
            .collect();
        let (undecided, mut orphans): (Vec<_>, Vec<_>) = (claimless.iter())
            .filter(|instance| instance.state.is_alive() && is_old(instance))
            .cloned()
            .partition(|instance| instance.may_be_launching_for(&unnamed, now));
        orphans.sort_by(|a, b| (a.launched, &a.id).cmp(&(b.launched, &b.id)));

        let states: HashMap<_, _> = ours().map(|instance| (&instance.id, instance.state)).collect();
        let dead_claims = claims.iter().filter(|claim| claim.is_ec2 && !claim.is_terminating()).filter_map(|claim| {
            let instance = claim.instance()?.clone();
            // A terminated instance loses its tags, and so drops out of the list.
            let state = states.get(&instance).copied().unwrap_or(InstanceState::Terminated);
            let dead = !state.is_alive() || policy.delete_stopped && !state.runs_pods();
            dead.then_some(Hint::StateChange { instance, state, at: None })
        });
        let is_going =
            |instance: &&Instance| instance.state == InstanceState::ShuttingDown && !claimed.contains(&instance.id);
        let shutting_down = ours().filter(is_going).map(|instance| instance.id.clone()).collect();
        let alive = ours().filter(|instance| instance.state.is_alive()).count();
        let limit = policy.max_orphans.unwrap_or((alive / 5).max(5));
        Self { orphans, undecided, dead_claims: dead_claims.collect(), shutting_down, claimless, alive, limit }
    }

    /// Why no orphan may be ended, if none may.
    pub fn refusal(&self, identity: &Identity, policy: &Policy) -> Option<String> {
        if identity.is_confirmed() { self.implausible() } else { Some(identity.doubt(policy).to_string()) }
    }

    /// What the fleet's workers should look at.
    pub fn hints(&self, identity: &Identity, policy: &Policy) -> Vec<Hint> {
        let mut hints = vec![];
        if identity.mismatch().is_none() {
            hints.extend(self.dead_claims.iter().cloned());
        }
        if policy.terminate_orphans && self.refusal(identity, policy).is_none() {
            hints.extend(self.orphans.iter().map(|orphan| Hint::Orphan { instance: orphan.id.clone() }));
        }
        hints
    }

    /// So many leaks at once more likely mean the wrong cluster, or claims lost in a restore.
    pub fn implausible(&self) -> Option<String> {
        let (count, alive, limit) = (self.orphans.len(), self.alive, self.limit);
        (count > limit).then(|| {
            format!(
                "{count} of {alive} instances look orphaned, over the limit of {limit}, so none is terminated. \
                 Check the kubeconfig and --cluster-name; if they really are leaks, raise --max-orphans"
            )
        })
    }
}

impl Instance {
    /// A claim that has no usable provider id still protects the instance that is tagged with its name.
    pub fn is_claimed(&self, claims: &[Arc<Claim>], now: Timestamp) -> bool {
        claims.iter().filter(|claim| !claim.has_lost_track(now)).any(|claim| match &claim.provider {
            Provider::Ec2 { instance, .. } => *instance == self.id,
            Provider::Invalid(text) if text.contains(self.id.as_str()) => true,
            Provider::Unset | Provider::Invalid(_) => self.claim_name.as_ref() == Some(&claim.meta.name),
        })
    }

    /// The tag with the claim's name comes only once the Node has registered. Until then, any claim of its NodePool
    /// that has no provider id yet may be its own.
    pub fn may_be_launching_for(&self, claims: &[Arc<Claim>], now: Timestamp) -> bool {
        let is_launching = |claim: &Arc<Claim>| {
            claim.provider == Provider::Unset && !claim.has_lost_track(now) && self.is_of_nodepool_of(claim)
        };
        self.claim_name.is_none() && claims.iter().any(is_launching)
    }

    pub(crate) fn is_of_nodepool_of(&self, claim: &Claim) -> bool {
        self.nodepool.as_deref().unwrap_or_default() == claim.nodepool.as_deref().unwrap_or_default()
    }
}
