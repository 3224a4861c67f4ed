//! The two ways to an API server: a kubeconfig, and EKS.

use super::Kube;
use crate::{
    aws::{EksCluster, EksTokens},
    model::{error_chain, secs},
    telemetry::Telemetry,
};
use anyhow::{Context, anyhow};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use serde_json::json;
use std::path::Path;
use tokio::task::spawn_blocking;

/// What a kubeconfig's context calls its cluster, and the arguments of its exec plugin.
#[derive(Default)]
pub struct Names {
    pub cluster: String,
    pub login: Vec<String>,
}

impl Kube {
    pub async fn connect(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
        telemetry: Telemetry,
    ) -> anyhow::Result<Self> {
        let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
        // A kubeconfig that was asked for and does not load must not fall back to the cluster we run in.
        let asked = context.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty());
        let config = match kubeconfig.map(Kubeconfig::read_from) {
            Some(Ok(file)) => Config::from_custom_kubeconfig(file, &options).await,
            Some(Err(error)) => Err(error),
            None => match Config::from_kubeconfig(&options).await {
                Err(error) if !asked => Config::incluster().map_err(|_| error),
                result => result,
            },
        };
        let config = config.map_err(|error| match error {
            // The parser's own message quotes the file, which holds tokens.
            KubeconfigError::Parse(_) => anyhow!("the kubeconfig is not valid; `kubectl config view` shows where"),
            error => anyhow!("cannot load the kubeconfig: {}", error_chain(&error)),
        })?;
        Self::with(config, None, telemetry).await.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))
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
        Self::with(config, Some(tokens), telemetry).await
    }

    async fn with(mut config: Config, tokens: Option<EksTokens>, telemetry: Telemetry) -> anyhow::Result<Self> {
        config.default_retry = false;
        config.connect_timeout = Some(secs(5));
        let url = &config.cluster_url;
        let port = url.port().map_or(String::new(), |port| format!(":{port}"));
        let server = format!("{}{port}", url.host().unwrap_or_default());
        // An exec plugin blocks its thread, and may be waiting for a login in a browser.
        let client =
            spawn_blocking(|| Client::try_from(config).map_err(|error| anyhow!(error_chain(&error)))).await??;
        Ok(Self::new(client, server, tokens, telemetry))
    }

    /// Empty where there is no such context, as in a pod.
    pub fn names_in_kubeconfig(kubeconfig: Option<&Path>, context: Option<&str>) -> Names {
        let file = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from).unwrap_or_default();
        let wanted = context.or(file.current_context.as_deref());
        let named = file.contexts.into_iter().find(|named| Some(&*named.name) == wanted);
        let Some(context) = named.and_then(|named| named.context) else { return Names::default() };
        let user = file.auth_infos.into_iter().find(|user| Some(&user.name) == context.user.as_ref());
        Names { cluster: context.cluster, login: user.and_then(|user| user.auth_info?.exec?.args).unwrap_or_default() }
    }

    /// The name of each context of the kubeconfig, and of its cluster. One that does not load has none.
    pub fn contexts(kubeconfig: Option<&Path>) -> Vec<(String, String)> {
        let file = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from).unwrap_or_default();
        file.contexts.into_iter().filter_map(|named| Some((named.name, named.context?.cluster))).collect()
    }
}
