//! What the operator commands share: a cluster to run passes on, with no fleet around it.

use super::{
    aim,
    output::{aligned, say},
    selection::Name,
};
use crate::{
    aws,
    cluster::{Api, Cache, Kube, NoCluster, watch},
    fleet::{Cluster, Connector, Witness},
    model::{Claim, Fault, InstanceId, Node},
    policy::{Mode, Policy, answered},
    runtime::Clock,
    settings::Usage,
};
use anyhow::{Context, bail};
use aws_config::SdkConfig;
use std::{
    io::{IsTerminal, Write},
    sync::Arc,
    time::Duration,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    /// It only reads too, and keeps its cache current.
    Watch,
    End,
    /// Karpenter drives each termination.
    Roll,
    Teardown,
    TeardownWithoutCluster,
}

pub struct Session {
    pub cluster: Arc<Cluster>,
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
    pub async fn open(connector: &Connector, purpose: Purpose) -> anyhow::Result<Self> {
        let mut policy = Policy {
            mode: if purpose == Purpose::Roll { Mode::Assist } else { Mode::Own },
            event_source: false,
            terminate_orphans: true,
            has_webhook: false,
            ..connector.policy()?
        };
        if matches!(purpose, Purpose::Teardown | Purpose::TeardownWithoutCluster) {
            policy.orphan_min_age = Duration::ZERO;
            // No Node will be left to move a pod to.
            (policy.moving.cluster.is_on, policy.moving.nodepools) = (false, [].into());
        }
        let cache = Arc::new(Cache::new(connector.telemetry.metrics.clone()));
        let kube = match purpose {
            Purpose::Read | Purpose::Watch | Purpose::End | Purpose::Roll | Purpose::Teardown => {
                Some(fill(&cache, connector, purpose).await?)
            }
            Purpose::TeardownWithoutCluster => {
                cache.freeze();
                None
            }
        };
        policy.aim = aim::of(connector, kube.as_deref());
        let api: Arc<dyn Api> = match &kube {
            Some(kube) => kube.clone(),
            None => Arc::new(NoCluster),
        };
        let mut cluster = Cluster::new(policy, Clock::System, connector.telemetry.clone(), api, cache, connector.ec2());
        let only_reads = matches!(purpose, Purpose::Read | Purpose::Watch);
        let account_id_matches = match connector.check_account().await {
            Ok(matches) => matches,
            // A reader goes on with what the cluster can tell, and meets the same failure at EC2.
            Err(error) if only_reads && error.is::<Fault>() => false,
            Err(error) => return Err(error),
        };
        cluster.identity_check.note_account_id(account_id_matches);
        cluster.identity_check.witness = match &kube {
            Some(kube) => connector.witness(kube),
            None if account_id_matches => Witness::Settings,
            None => Witness::None,
        };
        if !only_reads {
            cluster.outcomes = connector.outcomes_queue().await?.map(|opened| opened.queue);
        }
        Ok(Self { cluster: Arc::new(cluster), kube, aws: connector.aws.clone() })
    }

    pub fn kube(&self) -> anyhow::Result<&Kube> {
        self.kube.as_deref().context("there is no cluster to read")
    }

    pub fn find(&self, name: &str) -> anyhow::Result<Subject> {
        let (cache, name) = (&self.cluster.cache, Name::new(name));
        let claim = cache.claims.named(name.bare).filter(|_| name.may_be_claim());
        let node = cache.nodes.named(name.bare).filter(|_| claim.is_none() && name.may_be_node());
        let instance = match (&claim, &node) {
            (Some(claim), _) => claim.instance().cloned(),
            (None, Some(node)) => node.instance().cloned(),
            (None, None) => Some(name.bare.parse().ok().with_context(|| name.unknown())?),
        };
        let key = instance.as_ref().map_or("", InstanceId::as_str);
        let claim = claim.or_else(|| cache.claims.keyed(key).pop());
        let node = node.or_else(|| cache.nodes.keyed(key).pop());
        Ok(Subject { claim, node, instance })
    }

    /// Shows where the command is aimed, and has the operator agree. Answers who that is, if AWS says.
    pub async fn confirm(&self, intent: &str, yes: bool) -> anyhow::Result<Option<String>> {
        let caller = answered("which AWS account this is", aws::caller(&self.aws).await)?;
        let account = caller.account;
        let Policy { cluster, region, .. } = &self.cluster.policy;
        let server = self.kube.as_ref().map_or("none (going by tags alone)", |kube| &kube.server);
        say(aligned(&format!("Account:\t{account}\nRegion:\t{region}\nCluster:\t{cluster}\nAPI server:\t{server}\n"))
            + intent);
        if yes {
            return Ok(caller.arn);
        }
        if !std::io::stdin().is_terminal() {
            bail!(Usage("there is no terminal to confirm on, so nothing was changed. Pass --yes to go ahead".into()));
        }
        let _ = write!(std::io::stderr(), "Type the cluster's name to go ahead: ");
        let typed = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()?;
        if typed.unwrap_or_default().trim() != cluster.as_str() {
            bail!("that is not \"{cluster}\", so nothing was changed");
        }
        Ok(caller.arn)
    }
}

/// Lists once, and for a command that acts or follows goes on watching.
async fn fill(cache: &Arc<Cache>, connector: &Connector, purpose: Purpose) -> anyhow::Result<Arc<Kube>> {
    let mut kube = connector.kube().await?;
    kube.crd_is_optional = purpose == Purpose::Teardown;
    kube.load(cache).await.with_context(|| format!("cannot read the cluster at {}", kube.server))?;
    let kube = Arc::new(kube);
    if purpose != Purpose::Read {
        let (kube, cache) = (kube.clone(), cache.clone());
        let health = connector.telemetry.health.clone();
        tokio::spawn(async move { watch(&*kube, &cache, &health).await });
    }
    Ok(kube)
}
