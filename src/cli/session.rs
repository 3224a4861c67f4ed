//! What the operator commands share: the fleet's own engine, with no fleet around it.

use super::{
    output::{aligned, say},
    queues::Queues,
};
use crate::{
    clock::Clock,
    cloud::{self, Cloud, Sdk},
    cluster::{Api, Cache, Kube, NoCluster},
    settings::{Settings, Usage},
    termination::{Claim, InstanceId, Mode, Node, Policy},
    text::printable,
    worker::Engine,
};
use anyhow::{Context, bail};
use aws_config::SdkConfig;
use std::{
    io::{IsTerminal, Write},
    sync::Arc,
};

pub fn region(aws: &SdkConfig) -> Result<&str, Usage> {
    aws.region()
        .map(AsRef::as_ref)
        .ok_or_else(|| Usage("no AWS region is set. Set AWS_REGION, or a region in the AWS profile".into()))
}

pub async fn connect(settings: &Settings) -> Result<Kube, Usage> {
    Kube::connect(settings.kubeconfig.as_deref(), settings.context.as_deref())
        .await
        .map_err(|error| Usage(error.to_string()))
}

/// Whether an account was given and matches. A `Usage` is a mismatch; a `Fault` is no answer.
pub async fn check_account(aws: &SdkConfig, expected: Option<&str>) -> anyhow::Result<bool> {
    let Some(expected) = expected else { return Ok(false) };
    let actual = cloud::caller_account(aws).await?;
    if actual != expected {
        bail!(Usage(format!("the AWS credentials are for account {actual}, but --account-id is {expected}")));
    }
    Ok(true)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    End,
    Teardown { cluster: bool },
}

pub struct Session {
    pub engine: Engine,
    pub kube: Option<Arc<Kube>>,
    aws: SdkConfig,
}

/// The objects that a name on the command line leads to.
pub struct Subject {
    pub claim: Option<Arc<Claim>>,
    pub node: Option<Arc<Node>>,
    pub instance: Option<InstanceId>,
}

impl Session {
    pub async fn open(settings: &Settings, purpose: Purpose) -> anyhow::Result<Self> {
        settings.cluster()?;
        let aws = cloud::load_config().await;
        let mut policy =
            Policy { event_source: false, terminate_orphans: true, mode: Mode::Own, ..settings.policy(region(&aws)?)? };
        match purpose {
            Purpose::Read => (policy.mode, policy.explain_only) = (Mode::Assist, true),
            Purpose::End => {}
            Purpose::Teardown { .. } => policy.orphan_min_age = Default::default(),
        }
        let (cache, mut kube) = (Arc::new(Cache::default()), None);
        if purpose != (Purpose::Teardown { cluster: false }) {
            let mut client = connect(settings).await?;
            client.crd_is_optional = matches!(purpose, Purpose::Teardown { .. });
            client.load(&cache).await.with_context(|| format!("cannot read the cluster at {}", client.server))?;
            kube = Some(Arc::new(client));
        }
        match (kube.clone(), cache.clone()) {
            (None, cache) => cache.freeze(),
            (Some(_), _) if purpose == Purpose::Read => {}
            (Some(kube), cache) => drop(tokio::spawn(async move { kube.watch(&cache).await })),
        }
        let api = kube.clone().map_or(Arc::new(NoCluster) as Arc<dyn Api>, |kube| kube);
        let mut engine =
            Engine::new(policy, Clock::System, api, cache, Cloud::new(Arc::new(Sdk::new(&aws)), settings.ec2_share));
        engine.account_confirmed = check_account(&aws, settings.account_id.as_deref()).await?.into();
        if purpose != Purpose::Read {
            engine.outcomes = Queues { settings, aws: &aws }.outcomes().await?.map(|opened| opened.queue);
        }
        Ok(Self { engine, kube, aws })
    }

    /// A claim, a Node or an instance id, with or without kubectl's `kind/` in front.
    pub fn find(&self, name: &str) -> anyhow::Result<Subject> {
        let (cache, name) = (&self.engine.cache, name.trim());
        let (kind, bare) = name.rsplit_once('/').unwrap_or(("", name));
        let claim = cache.claims.named(bare).filter(|_| !matches!(kind, "node" | "nodes" | "no"));
        let node = cache.nodes.named(bare).filter(|_| claim.is_none() && !kind.starts_with("nodeclaim"));
        let instance = match (&claim, &node) {
            (Some(claim), _) => claim.instance().cloned(),
            (None, Some(node)) => node.instance().cloned(),
            (None, None) => Some(bare.parse().ok().with_context(|| {
                format!("no NodeClaim or Node is named \"{}\", and it is not an instance id", printable(name))
            })?),
        };
        let key = instance.as_ref().map_or("", InstanceId::as_str);
        let (claim, node) =
            (claim.or_else(|| cache.claims.keyed(key).pop()), node.or_else(|| cache.nodes.keyed(key).pop()));
        Ok(Subject { claim, node, instance })
    }

    /// Shows where the command is aimed, and has the operator agree.
    pub async fn confirm(&self, intent: &str, yes: bool) -> anyhow::Result<()> {
        let account = cloud::caller_account(&self.aws).await.context("cannot tell which AWS account this is")?;
        let Policy { cluster, region, .. } = &self.engine.policy;
        let server = self.kube.as_ref().map_or("none (going by tags alone)", |kube| &kube.server);
        say(aligned(&format!("Account:\t{account}\nRegion:\t{region}\nCluster:\t{cluster}\nAPI server:\t{server}\n"))
            + intent);
        if yes {
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            bail!(Usage("there is no terminal to confirm on, so nothing was changed. Pass --yes to go ahead".into()));
        }
        let _ = write!(std::io::stderr(), "Type the cluster's name to go ahead: ");
        let typed = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()?;
        if typed.unwrap_or_default().trim() != cluster.as_str() {
            bail!("that is not \"{cluster}\", so nothing was changed");
        }
        Ok(())
    }
}
