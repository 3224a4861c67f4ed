//! A teardown must not be aimed at a cluster that is at work.

use super::{Args, instances::Remains};
use crate::{
    aws::Region,
    cli::output::{count, say},
    cluster::{Api, Kube, errors::is_answer},
    fleet::{Cluster, Connector},
    model::{Fault, Kind, Renewal, TimeExt, mins, printable, secs},
};
use anyhow::{Context, bail};
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};
use tokio::time::sleep;

/// An uninstall returns before Karpenter's pods have stopped.
const MAY_STILL_RENEW_FOR: Duration = secs(15);
/// A standby takes over a few seconds after the Lease has expired.
const FAILOVER: Duration = secs(10);
const LONGEST_LEASE: Duration = mins(2);

pub struct Guards<'a> {
    pub cluster: &'a Cluster,
    pub connector: &'a Connector,
    pub region: &'a Region,
    pub args: &'a Args,
}

impl Guards<'_> {
    pub async fn check(&self, remains: &Remains) -> anyhow::Result<()> {
        if self.args.even_if_live {
            return Ok(());
        }
        if self.args.no_cluster {
            self.refuse_what_eks_runs().await?;
            return self.refuse_what_the_kubeconfig_reaches(remains).await;
        }
        if self.karpenter_runs(&*self.cluster.api).await.context("cannot tell whether Karpenter is running")? {
            bail!("Karpenter is running and would launch replacements. Uninstall it or scale it to zero first");
        }
        Ok(())
    }

    /// Karpenter does not give up its Lease, so only its expiry shows that it has stopped.
    async fn karpenter_runs(&self, api: &dyn Api) -> Result<bool, Fault> {
        let (name, began) = (&self.connector.settings.karpenter.karpenter_lease, Timestamp::now());
        let (mut first, mut has_said) = (None, false);
        loop {
            let now = Timestamp::now();
            let margin = if first.is_some() { FAILOVER } else { Duration::ZERO };
            let is_held = |lease: &Renewal| now <= lease.at.plus(lease.lasts + margin);
            let Some(lease) = api.freshest_lease(name).await?.filter(is_held) else {
                return Ok(false);
            };
            let is_renewing = lease != *first.get_or_insert(lease) && lease.at > began.plus(MAY_STILL_RENEW_FOR);
            let is_too_long = lease.at.plus(lease.lasts).max(now) > began.plus(LONGEST_LEASE);
            if is_renewing || is_too_long || self.args.dry_run {
                return Ok(true);
            }
            if !std::mem::replace(&mut has_said, true) {
                say("Waiting for Karpenter's Lease to expire.");
            }
            sleep(secs(1)).await;
        }
    }

    async fn refuse_what_eks_runs(&self) -> anyhow::Result<()> {
        let name = &self.cluster.policy.cluster;
        match self.region.eks_cluster(name).await {
            Ok(Some(cluster)) if cluster.is_at_work() => bail!(
                "nothing was changed: EKS says that cluster {name} is {}. Leave out --no-cluster, or pass \
                 --even-if-live to end its instances undrained",
                cluster.status
            ),
            Ok(_) => {}
            Err(fault) => say(format_args!("Whether EKS still has cluster {name} is unknown, so it goes on: {fault}")),
        }
        Ok(())
    }

    async fn refuse_what_the_kubeconfig_reaches(&self, remains: &Remains) -> anyhow::Result<()> {
        let (connector, settings) = (self.connector, &self.connector.settings);
        let kube = match connector.kube().await {
            Ok(kube) => kube,
            Err(usage) if settings.access.context.is_some() || settings.access.kubeconfig.is_some() => {
                return Err(usage);
            }
            Err(_) => return Ok(()),
        };
        let claims: Vec<_> = match kube.claims().await {
            Ok(claims) => claims.into_iter().map(Arc::new).collect(),
            Err(fault) if is_answer(&fault) => bail!(
                "nothing was changed: the cluster at {} is reachable and its claims cannot be read ({fault}). \
             Correct that, or pass --even-if-live to end the instances undrained",
                kube.server
            ),
            Err(fault) => {
                say(format_args!("The kubeconfig's cluster at {} shows no claims: {fault}", kube.server));
                return Ok(());
            }
        };
        let claimed = remains.instances.iter().filter(|instance| instance.is_claimed(&claims)).count();
        let sign = if claimed > 0 {
            format!("claims on {}", count(claimed, "instance"))
        } else if let Some(profile) = self.profile_at_stake(&kube).await {
            format!("the instance profile {}", printable(&profile))
        } else {
            return Ok(());
        };
        let karpenter = match self.karpenter_runs(&kube).await {
            Ok(true) => "is running".into(),
            Ok(false) => return Ok(()),
            Err(fault) => format!("may be running ({fault})"),
        };
        bail!(
            "nothing was changed: the cluster at {} is reachable and has {sign}, and its Karpenter {karpenter}. \
         Stop Karpenter and leave out --no-cluster, or pass --even-if-live to end them undrained",
            kube.server
        )
    }

    /// A cluster with no claim is known by its profiles, which Karpenter names after it.
    async fn profile_at_stake(&self, kube: &Kube) -> Option<String> {
        let classes = kube.karpenter_objects(Kind::NodeClass).await.ok().filter(|_| self.args.all)?;
        let is_ours = |profile: &&str| {
            profile.rsplit_once('_').is_some_and(|(name, _)| name == self.cluster.policy.cluster.as_str())
        };
        classes.iter().filter_map(|class| class.own_profile()).find(is_ours).map(Into::into)
    }
}
