//! A teardown must not be aimed at a cluster that is at work.

use super::{Args, instances::Remains};
use crate::{
    aws::Region,
    cli::output::{UNCHANGED, count, say},
    cluster::{Api, Kube, NoKubeconfig, errors::is_answer},
    fleet::{Cluster, Connector},
    model::{Fault, Kind, Renewal, TimeExt, is_karpenters_profile, mins, printable, secs},
    policy::{Identity, Refusal, answered},
};
use anyhow::Context;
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
    pub kube: Option<&'a Kube>,
    pub connector: &'a Connector,
    pub region: &'a Region,
    pub args: &'a Args,
}

impl Guards<'_> {
    pub async fn check(&self) -> anyhow::Result<()> {
        if self.args.even_if_live {
            return Ok(());
        }
        let verdict = if self.args.no_cluster {
            let verdict = match self.refuse_what_eks_runs().await {
                Ok(()) => self.refuse_what_the_kubeconfig_reaches(self.kubeconfigs_cluster().await?).await,
                refusal => refusal,
            };
            verdict.map_err(|refusal| refusal.or("pass --even-if-live to end the instances undrained"))
        } else {
            self.refuse_beside_karpenter(self.kube.context("there is no cluster to read")?).await
        };
        verdict.context(UNCHANGED)
    }

    /// With another cluster's kubeconfig, every instance would end undrained, and that cluster's objects would go.
    pub fn check_identity(&self, identity: &Identity, remains: &Remains) -> anyhow::Result<()> {
        let ends_instances = !remains.instances.is_empty();
        let removes_more = self.args.all || !remains.claims.is_empty();
        if ends_instances && !identity.is_confirmed() || removes_more && identity.may_be_elsewhere() {
            let doubt = identity.doubt(&self.cluster.policy);
            let way_on = format!("{}. If the cluster has gone, pass --no-cluster", doubt.way_on);
            return Err(Refusal { way_on, ..doubt }).context(UNCHANGED);
        }
        Ok(())
    }

    async fn refuse_beside_karpenter(&self, kube: &Kube) -> Result<(), Refusal> {
        if answered("whether Karpenter is running", self.karpenter_runs(kube).await)? {
            let cause = "Karpenter is running and would launch replacements";
            return Err(Refusal::new(cause, "Uninstall it or scale it to zero first"));
        }
        Ok(())
    }

    /// Karpenter does not give up its Lease, so only its expiry shows that it has stopped.
    async fn karpenter_runs(&self, kube: &Kube) -> Result<bool, Fault> {
        let (name, began) = (&self.connector.settings.karpenter.karpenter_lease, Timestamp::now());
        let (mut first, mut has_said) = (None, false);
        loop {
            let now = Timestamp::now();
            let margin = if first.is_some() { FAILOVER } else { Duration::ZERO };
            let is_held = |lease: &Renewal| now <= lease.at.plus(lease.lasts + margin);
            let lease = match kube.freshest_lease(name).await? {
                Some(lease) if is_held(&lease) => lease,
                Some(_) => return Ok(false),
                // Its leader election may be off.
                None => return kube.has_karpenter_pod().await,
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

    async fn refuse_what_eks_runs(&self) -> Result<(), Refusal> {
        let name = &self.cluster.policy.cluster;
        match answered(&format!("whether EKS still has cluster {name}"), self.region.eks_cluster(name).await)? {
            Some(cluster) if !cluster.is_defunct() => Err(Refusal::new(
                format!("EKS says that cluster {name} is {}", cluster.status),
                "Leave out --no-cluster",
            )),
            Some(_) | None => Ok(()),
        }
    }

    /// `None` where there is no kubeconfig. One that cannot be used might have shown the cluster at work.
    async fn kubeconfigs_cluster(&self) -> anyhow::Result<Option<Kube>> {
        // EKS has been asked, and it has no API server to name.
        if self.connector.settings.access.eks {
            return Ok(None);
        }
        match self.connector.kube().await {
            Ok(kube) => Ok(Some(kube)),
            Err(error) if error.is::<NoKubeconfig>() => Ok(None),
            Err(error) => Err(error.context(format!(
                "{UNCHANGED}: the kubeconfig may show the cluster at work. Mend it, or set KUBECONFIG=/dev/null"
            ))),
        }
    }

    async fn refuse_what_the_kubeconfig_reaches(&self, kube: Option<Kube>) -> Result<(), Refusal> {
        let Some(kube) = kube else { return Ok(()) };
        let question = format!("whether the cluster at {} is this one, and at work", kube.server);
        let claims: Vec<_> = match kube.claims().await {
            // Silence is what the operator has told us to expect.
            Err(fault) if !is_answer(&fault) => {
                say(format_args!("The kubeconfig's cluster at {} shows no claims: {fault}", kube.server));
                return Ok(());
            }
            claims => answered(&question, claims)?.into_iter().map(Arc::new).collect(),
        };
        let instances = answered(&question, self.cluster.ec2.instances_of(&self.cluster.policy.cluster).await)?;
        let claimed = instances.iter().filter(|one| one.state.is_alive() && one.is_claimed(&claims, Timestamp::now()));
        let sign = match claimed.count() {
            0 => match answered(&question, self.profile_at_stake(&kube).await)? {
                Some(profile) => format!("the instance profile {}", printable(&profile)),
                None => return Ok(()),
            },
            claimed => format!("claims on {}", count(claimed, "instance")),
        };
        if answered(&question, self.karpenter_runs(&kube).await)? {
            return Err(Refusal::new(
                format!("the cluster at {} is reachable and has {sign}, and its Karpenter is running", kube.server),
                "Stop Karpenter and leave out --no-cluster",
            ));
        }
        Ok(())
    }

    /// A cluster with no claim is known by its profiles, which Karpenter names after it.
    async fn profile_at_stake(&self, kube: &Kube) -> Result<Option<String>, Fault> {
        let classes = if self.args.all { kube.karpenter_objects(Kind::NodeClass).await? } else { vec![] };
        let is_ours = |profile: &&str| is_karpenters_profile(profile, self.cluster.policy.cluster.as_str());
        Ok(classes.iter().filter_map(|class| class.own_profile()).find(is_ours).map(Into::into))
    }
}
