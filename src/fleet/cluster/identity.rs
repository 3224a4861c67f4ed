//! Gathers and remembers the evidence that the credentials, the region, the kubeconfig and the cluster name belong
//! together.

use super::Cluster;
use crate::{
    aws::{Ec2, Region},
    cluster::{Cache, Kube},
    model::{Fault, mins},
    policy::{EksDoubt, Identity, Policy, Sample},
    runtime::{Outage, RECHECK, SharedRead},
    telemetry::Dependency,
};
use futures::FutureExt;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

/// How often EKS is asked at most, and a wrong cluster is looked at. Both cost calls that the account's other clusters need.
const SELDOM: Duration = mins(1);

/// What can confirm a cluster that has no instance to match.
#[derive(Default)]
pub enum Witness {
    #[default]
    None,
    /// The API server's address came from EKS, or there is no API server.
    Settings,
    Eks(Box<Region>, Arc<Kube>),
}

#[derive(Default)]
pub struct IdentityCheck {
    pub witness: Witness,
    /// A replica may learn that only after it has started.
    pub account_id_matches: Arc<AtomicBool>,
    /// Credentials do not change account, so a match holds for the life of the process.
    matched: AtomicBool,
    last: SharedRead<Identity>,
    eks: SharedRead<Option<EksDoubt>>,
}

impl IdentityCheck {
    pub fn note_account_id(&self, matches: bool) {
        self.account_id_matches.store(matches, Relaxed);
    }

    pub fn note_match(&self) {
        self.matched.store(true, Relaxed);
    }

    pub(super) async fn get(&self, cache: &Cache, ec2: &Ec2, policy: &Policy) -> Result<Identity, Fault> {
        if self.matched.load(Relaxed) {
            return Ok(Identity::Matched);
        }
        self.last.within(RECHECK, self.find(cache, ec2, policy)).await
    }

    async fn find(&self, cache: &Cache, ec2: &Ec2, policy: &Policy) -> Result<Identity, Fault> {
        let sample = Sample::take(cache.nodes.all(), cache.claims.all());
        let descriptions = ec2.describe_all(&sample.instances()).await;
        if let Some(identity) = sample.judge(&descriptions, policy)? {
            self.matched.fetch_or(identity == Identity::Matched, Relaxed);
            return Ok(identity);
        }
        let doubt = self.eks.within(SELDOM, self.ask_witness(policy).boxed()).await;
        Ok(match doubt.unwrap_or_else(|fault| Some(EksDoubt::Unanswered(fault))) {
            Some(eks) => Identity::Unconfirmed { account_id_matches: self.account_id_matches.load(Relaxed), eks },
            None => Identity::Vouched,
        })
    }

    async fn ask_witness(&self, policy: &Policy) -> Result<Option<EksDoubt>, Fault> {
        match &self.witness {
            Witness::None => Err(Fault::permanent("EKS was not asked")),
            Witness::Settings => Ok(None),
            Witness::Eks(region, kube) => Ok(match region.eks_cluster(&policy.cluster).await? {
                Some(cluster) => (!kube.is_of(&cluster)).then_some(EksDoubt::AnotherServer),
                None => Some(EksDoubt::NoSuchCluster),
            }),
        }
    }
}

impl Cluster {
    /// One of many clusters is left alone until then, since its kubeconfig may be another's.
    pub async fn until_confirmed(&self) {
        let mut outage = Outage::up_to(SELDOM);
        loop {
            self.cache.until_current().await;
            let doubt = match self.identity().await {
                Ok(identity) if identity.is_confirmed() => None,
                Ok(identity) => Some(Fault::permanent(identity.doubt(&self.policy).to_string())),
                Err(fault) => Some(fault),
            };
            self.telemetry.health.report(Dependency::Identity, doubt.as_ref());
            let Some(doubt) = doubt else { return };
            // With nothing to describe, a look is free.
            if self.cache.claims.all().is_empty() && self.cache.nodes.all().is_empty() {
                outage.end();
            }
            outage.pause(&doubt).await;
        }
    }
}
