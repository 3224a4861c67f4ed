//! The two ways to an API server: a kubeconfig, and EKS.

use super::{Kube, NoKubeconfig, kubeconfig, login};
use crate::{
    aws::{EksCluster, EksTokens},
    model::{error_chain, secs},
    telemetry::Telemetry,
};
use anyhow::{Context, anyhow};
use kube::{Client, Config, config::KubeConfigOptions};
use serde_json::json;
use std::path::Path;
use tokio::task::spawn_blocking;

impl Kube {
    pub async fn connect(setting: Option<&Path>, context: Option<&str>, telemetry: Telemetry) -> anyhow::Result<Self> {
        let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
        let load = async {
            let file = kubeconfig::read(setting)?;
            let context = options.context.clone().or(file.current_context.clone());
            anyhow::Ok((Config::from_custom_kubeconfig(file, &options).await.map_err(kubeconfig::unusable)?, context))
        };
        let (config, context) = match load.await {
            // A context that was asked for is missing, and not merely left out.
            Err(error) if context.is_some() => return Err(anyhow!(error.to_string())),
            // A kubeconfig that was asked for or is broken must not fall back to the cluster we run in.
            Err(error) if error.is::<NoKubeconfig>() && kubeconfig::named_files(setting).is_empty() => {
                (Config::incluster().map_err(|_| error)?, None)
            }
            loaded => loaded?,
        };
        Self::with(config, context, None, telemetry)
            .await
            .map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))
    }

    pub async fn connect_to_eks(cluster: &EksCluster, tokens: EksTokens, telemetry: Telemetry) -> anyhow::Result<Self> {
        let (server, authority) = (cluster.endpoint.as_ref().zip(cluster.certificate_authority.as_ref()))
            .with_context(|| format!("EKS has no endpoint for it yet, and calls it {}", cluster.status))?;
        let file = serde_json::from_value(json!({
            "clusters": [{"name": "eks", "cluster": {"server": server, "certificate-authority-data": authority}}],
            "contexts": [{"name": "eks", "context": {"cluster": "eks"}}],
            "current-context": "eks",
        }))?;
        let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        Self::with(config, cluster.arn.clone(), Some(tokens), telemetry).await
    }

    async fn with(
        mut config: Config,
        context: Option<String>,
        tokens: Option<EksTokens>,
        telemetry: Telemetry,
    ) -> anyhow::Result<Self> {
        config.default_retry = false;
        config.connect_timeout = Some(secs(5));
        let url = &config.cluster_url;
        let port = url.port().map_or(String::new(), |port| format!(":{port}"));
        let server = format!("{}{port}", url.host().unwrap_or_default());
        let authorities = config.root_cert.clone().unwrap_or_default();
        config.auth_info.exec.as_mut().map(login::limit).transpose()?;
        let in_words = |error| anyhow!(login::failure(&error).unwrap_or_else(|| error_chain(&error)));
        // An exec plugin blocks its thread.
        let client = spawn_blocking(move || Client::try_from(config).map_err(in_words)).await??;
        let mut kube = Self::new(client, server, tokens, telemetry);
        (kube.context, kube.authorities) = (context, authorities);
        Ok(kube)
    }

    /// A pod and a tunnel reach the API server at another address, but under the cluster's own authority.
    pub fn is_of(&self, cluster: &EksCluster) -> bool {
        let has_its_authority = self.authorities.iter().all(|certificate| cluster.is_certified_by(certificate));
        cluster.is_at(&self.server) || !self.authorities.is_empty() && has_its_authority
    }
}
