//! Whether EKS has a cluster.

use super::{Region, account::ask};
use crate::model::{ClusterName, Fault, if_found, printable};
use aws_sdk_eks::types::AuthenticationMode;
use base64::{Engine, prelude::BASE64_STANDARD};

#[derive(Clone)]
pub struct EksCluster {
    /// Such as `ACTIVE` or `DELETING`.
    pub status: String,
    pub arn: Option<String>,
    pub endpoint: Option<String>,
    /// Whether its API server turns away some of the internet, or all.
    pub is_private: bool,
    /// Whether only the `aws-auth` ConfigMap can let a role in.
    pub lacks_access_entries: bool,
    /// PEM in base64, as a kubeconfig has it.
    pub certificate_authority: Option<String>,
}

impl EksCluster {
    /// Whether its API server is at that host.
    pub fn is_at(&self, server: &str) -> bool {
        let host = self.endpoint.as_deref().map(|url| url.trim_start_matches("https://").trim_end_matches('/'));
        host.is_some_and(|host| host.eq_ignore_ascii_case(server.trim_end_matches(":443")))
    }

    /// `certificate` is in DER.
    pub fn is_certified_by(&self, certificate: &[u8]) -> bool {
        let pem = self.certificate_authority.as_ref().and_then(|text| BASE64_STANDARD.decode(text).ok());
        let pem: String = String::from_utf8_lossy(&pem.unwrap_or_default()).split_whitespace().collect();
        !certificate.is_empty() && pem.contains(&BASE64_STANDARD.encode(certificate))
    }

    /// Any other status may be that of a cluster at work.
    pub fn is_defunct(&self) -> bool {
        ["DELETING", "FAILED"].contains(&self.status.as_str())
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
        let network = cluster.as_ref().and_then(|cluster| cluster.resources_vpc_config());
        let mode = cluster.as_ref().and_then(|cluster| cluster.access_config()?.authentication_mode());
        Ok(Some(EksCluster {
            arn: cluster.as_ref().and_then(|cluster| cluster.arn.clone()),
            is_private: network.is_some_and(|network| {
                !network.endpoint_public_access
                    || network.public_access_cidrs().iter().any(|range| range != "0.0.0.0/0")
            }),
            lacks_access_entries: mode == Some(&AuthenticationMode::ConfigMap),
            status: printable(status.as_str()),
            certificate_authority: cluster.as_ref().and_then(|cluster| cluster.certificate_authority()?.data.clone()),
            endpoint: cluster.and_then(|cluster| cluster.endpoint),
        }))
    }
}
