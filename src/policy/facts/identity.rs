//! Whether the credentials, the region, the kubeconfig and the cluster name describe one cluster.

use super::{config::Policy, refusal::Refusal};
use crate::model::{Claim, Description, Fault, Instance, InstanceId, Node, Provider};
use std::sync::Arc;

/// One match is enough, and a cluster with none among this many Nodes and claims has none.
const SAMPLE_SIZE: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    /// A claim or Node matches a visible instance with this cluster's tag.
    Matched,
    /// EKS names this API server as the cluster's, or there is no API server that could be another's.
    Vouched,
    /// Nothing ties the API server to the cluster's instances. An account does not, since it may hold many clusters.
    Unconfirmed {
        account_id_matches: bool,
        eks: EksDoubt,
    },
    Wrong(Mismatch),
}

/// Why EKS does not vouch for the API server.
#[derive(Clone, Debug, PartialEq)]
pub enum EksDoubt {
    /// It has no cluster of that name, which is also true of a self-managed one.
    NoSuchCluster,
    AnotherServer,
    Unanswered(Fault),
}

/// Positive evidence of a wrong setting.
#[derive(Clone, Debug, PartialEq)]
pub enum Mismatch {
    Cluster { instance: InstanceId, owner: String },
    Region { zone: String },
    Account { node: String },
}

impl Identity {
    /// Whether "has no claim" can be believed. With another cluster's kubeconfig, it is true of every instance.
    pub fn is_confirmed(&self) -> bool {
        matches!(self, Self::Matched | Self::Vouched)
    }

    /// Whether EC2's "not found" can be believed.
    pub fn is_right_account(&self) -> bool {
        self.is_confirmed() || *self == Self::Unconfirmed { account_id_matches: true, eks: EksDoubt::NoSuchCluster }
    }

    /// Whether a cluster of this name may be at work behind another API server.
    pub fn may_be_elsewhere(&self) -> bool {
        !self.is_confirmed() && !matches!(self, Self::Unconfirmed { eks: EksDoubt::NoSuchCluster, .. })
    }

    pub fn mismatch(&self) -> Option<&Mismatch> {
        if let Self::Wrong(mismatch) = self { Some(mismatch) } else { None }
    }

    pub fn doubt(&self, policy: &Policy) -> Refusal {
        let (cluster, region) = (&policy.cluster, &policy.region);
        let unmatched = format!("no claim or Node matches a visible instance of cluster {cluster} in {region}");
        match self {
            Self::Wrong(Mismatch::Cluster { instance, owner }) => Refusal::new(
                format!(
                    "this kubeconfig's cluster runs on instances tagged for cluster {owner} (such as {instance}), \
                     not {cluster}"
                ),
                "Check --cluster-name and the kubeconfig",
            ),
            Self::Wrong(Mismatch::Region { zone }) => Refusal::new(
                format!("this kubeconfig's cluster runs in zone {zone}, but the AWS region is {region}"),
                "Check AWS_REGION and the kubeconfig",
            ),
            Self::Wrong(Mismatch::Account { node }) => Refusal::new(
                format!(
                    "Node {node} is Ready, yet these credentials see no instance of cluster {cluster} behind any Node \
                     or claim in {region}"
                ),
                "Check the AWS account and the kubeconfig",
            ),
            Self::Unconfirmed { eks: EksDoubt::AnotherServer, .. } => Refusal::new(
                format!("{unmatched}, and EKS names another API server for that cluster"),
                "Check the kubeconfig, or set --eks to use that server",
            ),
            Self::Unconfirmed { eks: EksDoubt::Unanswered(fault), .. } => {
                let refusal = Refusal::unanswered("whether EKS names this API server", fault);
                Refusal { cause: format!("{unmatched}, and we {}", refusal.cause), ..refusal }
            }
            Self::Unconfirmed { account_id_matches: false, .. } => Refusal::new(
                format!("{unmatched}, and EKS has no such cluster, so the AWS account or the kubeconfig may be wrong"),
                "Check both, and state the account with --account-id",
            ),
            Self::Unconfirmed { .. } | Self::Matched | Self::Vouched => Refusal::new(
                format!("{unmatched}, and EKS has no such cluster, so this may be another cluster's kubeconfig"),
                "Check the kubeconfig, or wait until one of its Nodes runs on EC2",
            ),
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

    /// `descriptions` are those of `instances`. `None` where they say nothing either way.
    pub fn judge(
        &self,
        descriptions: &[Result<Description, Fault>],
        policy: &Policy,
    ) -> Result<Option<Identity>, Fault> {
        let visible: Vec<&Instance> = descriptions.iter().flatten().filter_map(Description::instance).collect();
        if visible.iter().any(|instance| instance.is_in(&policy.cluster)) {
            return Ok(Some(Identity::Matched));
        }
        // One zone's failure does not matter to a match, but without one it could be hiding it.
        if let Some(fault) = descriptions.iter().find_map(|description| description.as_ref().err()) {
            return Err(fault.clone());
        }
        Ok(self.mismatch(&visible, policy).map(Identity::Wrong))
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
