//! Whether the credentials, the region, the kubeconfig and the cluster name describe one cluster.

use super::{InstanceId, Policy, Reason};

#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    /// A claim or Node matches a visible instance with this cluster's tag.
    Matched,
    Unmatched {
        /// `--account-id` matches the credentials.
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

    /// Why it is in doubt, and what to check.
    pub fn doubt(&self, policy: &Policy) -> String {
        let (cluster, region) = (&policy.cluster, &policy.region);
        match self.mismatch() {
            Some(Mismatch::Cluster { instance, owner }) => format!(
                "this kubeconfig's cluster runs on instances tagged for cluster {owner} (such as {instance}), \
                 not {cluster}. Check --cluster-name and the kubeconfig"
            ),
            Some(Mismatch::Region { zone }) => format!(
                "this kubeconfig's cluster runs in zone {zone}, but the AWS region is {region}. \
                 Check AWS_REGION and the kubeconfig"
            ),
            Some(Mismatch::Account { node }) => format!(
                "Node {node} is Ready, yet these credentials see no instance of cluster {cluster} behind any Node \
                 or claim in {region}. Check the AWS account and the kubeconfig"
            ),
            None => format!(
                "no claim or Node matches a visible instance of cluster {cluster} in {region}, so the AWS account \
                 or the kubeconfig may be wrong. If both are right, set --account-id"
            ),
        }
    }
}

impl Mismatch {
    pub(super) fn reason(&self) -> Reason {
        match self {
            Self::Cluster { .. } => Reason::NotOwned,
            Self::Region { .. } => Reason::WrongRegion,
            Self::Account { .. } => Reason::InstanceNotVisible,
        }
    }
}
