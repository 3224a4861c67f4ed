//! Whether the credentials, the region, the kubeconfig and the cluster name describe one cluster.

use super::config::Policy;
use crate::model::{Claim, Description, Fault, Instance, InstanceId, Node, Provider};
use std::sync::Arc;

/// One match is enough, and a cluster with none among this many Nodes and claims has none.
const SAMPLE_SIZE: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    /// A claim or Node matches a visible instance with this cluster's tag.
    Matched,
    Unmatched {
        /// The settings vouch for it: by `--account-id`, or because EKS named the API server.
        account: bool,
        mismatch: Option<Mismatch>,
    },
}

/// Positive evidence of a wrong setting.
#[derive(Clone, Debug, PartialEq)]
pub enum Mismatch {
    Cluster { instance: InstanceId, owner: String },
    Region { zone: String },
    Account { node: String },
}

/// Why an identity is not confirmed.
#[derive(Debug, thiserror::Error)]
#[error("{finding}. {advice}")]
pub struct Doubt {
    pub finding: String,
    pub advice: &'static str,
}

impl Identity {
    /// Whether "not found" and "has no claim" can be believed. The right account does not make up for
    /// evidence of the wrong kubeconfig, with which every instance would be both.
    pub fn is_confirmed(&self) -> bool {
        matches!(self, Self::Matched | Self::Unmatched { account: true, mismatch: None })
    }

    pub fn mismatch(&self) -> Option<&Mismatch> {
        match self {
            Self::Matched => None,
            Self::Unmatched { mismatch, .. } => mismatch.as_ref(),
        }
    }

    pub fn doubt(&self, policy: &Policy) -> Doubt {
        let (cluster, region) = (&policy.cluster, &policy.region);
        match self.mismatch() {
            Some(Mismatch::Cluster { instance, owner }) => Doubt {
                finding: format!(
                    "this kubeconfig's cluster runs on instances tagged for cluster {owner} (such as {instance}), \
                     not {cluster}"
                ),
                advice: "Check --cluster-name and the kubeconfig",
            },
            Some(Mismatch::Region { zone }) => Doubt {
                finding: format!("this kubeconfig's cluster runs in zone {zone}, but the AWS region is {region}"),
                advice: "Check AWS_REGION and the kubeconfig",
            },
            Some(Mismatch::Account { node }) => Doubt {
                finding: format!(
                    "Node {node} is Ready, yet these credentials see no instance of cluster {cluster} behind any Node \
                     or claim in {region}"
                ),
                advice: "Check the AWS account and the kubeconfig",
            },
            None => Doubt {
                finding: format!(
                    "no claim or Node matches a visible instance of cluster {cluster} in {region}, so the AWS account \
                     or the kubeconfig may be wrong"
                ),
                advice: if policy.entry.is_some() {
                    "If both are right, set eks = true in its entry, or wait until it has an instance"
                } else {
                    "If both are right, set --account-id"
                },
            },
        }
    }
}

/// The Nodes and claims whose instances are looked up to settle an identity.
pub struct Sample {
    nodes: Vec<Arc<Node>>,
    claims: Vec<Arc<Claim>>,
}

impl Sample {
    /// Prefers those most likely to be alive.
    pub fn take(mut nodes: Vec<Arc<Node>>, mut claims: Vec<Arc<Claim>>) -> Self {
        nodes.sort_by_key(|node| !node.is_ready());
        nodes.truncate(SAMPLE_SIZE);
        claims.sort_by_key(|claim| claim.is_terminating());
        claims.truncate(SAMPLE_SIZE);
        Self { nodes, claims }
    }

    /// Each with its zone.
    pub fn instances(&self) -> Vec<(&InstanceId, Option<&str>)> {
        self.providers().filter_map(|provider| Some((provider.instance()?, provider.zone()))).collect()
    }

    /// `descriptions` are those of `instances`, and `account` is whether the settings vouch for it.
    pub fn judge(
        &self,
        descriptions: &[Result<Description, Fault>],
        account: bool,
        policy: &Policy,
    ) -> Result<Identity, Fault> {
        let visible: Vec<&Instance> = descriptions.iter().flatten().filter_map(Description::instance).collect();
        if visible.iter().any(|instance| instance.is_in(&policy.cluster)) {
            return Ok(Identity::Matched);
        }
        // One zone's failure does not matter to a match, but without one it could be hiding it.
        if let Some(fault) = descriptions.iter().find_map(|description| description.as_ref().err()) {
            return Err(fault.clone());
        }
        Ok(Identity::Unmatched { account, mismatch: self.mismatch(&visible, policy) })
    }

    fn mismatch(&self, visible: &[&Instance], policy: &Policy) -> Option<Mismatch> {
        for instance in visible {
            if let Some(owner) = instance.other_owner(&policy.cluster) {
                return Some(Mismatch::Cluster { instance: instance.id.clone(), owner });
            }
        }
        if let Some(zone) = self.providers().find_map(|provider| provider.zone_outside(&policy.region)) {
            return Some(Mismatch::Region { zone: zone.into() });
        }
        let node = self.nodes.iter().find(|node| node.is_ready() && lacks_its_instance(node, visible))?;
        Some(Mismatch::Account { node: node.meta.name.clone() })
    }

    fn providers(&self) -> impl Iterator<Item = &Provider> {
        let of_nodes = self.nodes.iter().map(|node| &node.provider);
        of_nodes.chain(self.claims.iter().map(|claim| &claim.provider))
    }
}

fn lacks_its_instance(node: &Node, visible: &[&Instance]) -> bool {
    match &node.provider {
        Provider::Ec2 { instance: id, .. } => visible.iter().all(|instance| instance.id != *id),
        // Fargate and hybrid Nodes have no instance. Any other provider means another kind of cluster.
        Provider::Invalid(text) => !text.starts_with("aws://") && !text.starts_with("eks-hybrid://"),
        Provider::Unset => true,
    }
}
