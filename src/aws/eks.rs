//! Whether EKS has a cluster.

use super::{Region, account::ask};
use crate::model::{ClusterName, Fault, if_found, printable};

#[derive(Clone)]
pub struct EksCluster {
    /// Such as `ACTIVE` or `DELETING`.
    pub status: String,
    pub endpoint: Option<String>,
    /// PEM in base64, as a kubeconfig has it.
    pub certificate_authority: Option<String>,
}

impl EksCluster {
    /// Whether its API server is at that host.
    pub fn is_at(&self, server: &str) -> bool {
        let host = self.endpoint.as_deref().map(|url| url.trim_start_matches("https://").trim_end_matches('/'));
        host.is_some_and(|host| host.eq_ignore_ascii_case(server.trim_end_matches(":443")))
    }

    /// One that is being updated serves its pods all the same.
    pub fn is_at_work(&self) -> bool {
        ["ACTIVE", "UPDATING"].contains(&self.status.as_str())
    }
}

impl Region {
    /// `None` does not mean that it is dead: it may be self-managed.
    pub async fn eks_cluster(&self, name: &ClusterName) -> Result<Option<EksCluster>, Fault> {
        // EKS would call a name that it cannot have a bad request.
        if name.as_str().contains('.') || name.as_str().starts_with(['-', '_']) {
            return Ok(None);
        }
        let call = self.eks.describe_cluster().name(name.as_str()).send();
        let Some(answer) = if_found(ask("eks:DescribeCluster", call).await)? else { return Ok(None) };
        let cluster = answer.cluster;
        let status = cluster.as_ref().and_then(|cluster| cluster.status());
        let status = status.ok_or_else(|| Fault::unavailable("eks:DescribeCluster answered with no status"))?;
        Ok(Some(EksCluster {
            status: printable(status.as_str()),
            certificate_authority: cluster.as_ref().and_then(|cluster| cluster.certificate_authority()?.data.clone()),
            endpoint: cluster.and_then(|cluster| cluster.endpoint),
        }))
    }
}
