//! Gathers and remembers the evidence that the credentials, the region, the kubeconfig and the cluster name belong
//! together.

use super::Cluster;
use crate::{
    aws::{Ec2, Region},
    cluster::{Cache, Kube},
    model::{Fault, mins, secs},
    policy::{EksDoubt, Identity, Policy, Sample},
    runtime::SharedRead,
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
use tokio::time::sleep;

const UNMATCHED_FOR: Duration = secs(4);
/// An API server keeps its address, and a hub may have many clusters to ask about.
const EKS_ANSWER_LASTS: Duration = mins(1);
/// Each look at a wrong cluster costs calls that the others of its account need.
const LONGEST_PAUSE: Duration = secs(60);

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
    account_id_matches: AtomicBool,
    /// Credentials do not change account, so a match holds for the life of the process.
    matched: AtomicBool,
    last: SharedRead<Identity>,
    eks: SharedRead<Option<EksDoubt>>,
}

impl IdentityCheck {
    pub fn note_account_id(&self, matches: bool) {
        self.account_id_matches.store(matches, Relaxed);
    }

    pub(super) fn note_match(&self) {
        self.matched.store(true, Relaxed);
    }

    pub(super) async fn get(&self, cache: &Cache, ec2: &Ec2, policy: &Policy) -> Result<Identity, Fault> {
        if self.matched.load(Relaxed) {
            return Ok(Identity::Matched);
        }
        self.last.within(UNMATCHED_FOR, self.find(cache, ec2, policy)).await
    }

    async fn find(&self, cache: &Cache, ec2: &Ec2, policy: &Policy) -> Result<Identity, Fault> {
        let sample = Sample::take(cache.nodes.all(), cache.claims.all());
        let descriptions = ec2.describe_all(&sample.instances()).await;
        if let Some(identity) = sample.judge(&descriptions, policy)? {
            self.matched.fetch_or(identity == Identity::Matched, Relaxed);
            return Ok(identity);
        }
        let doubt = self.eks.within(EKS_ANSWER_LASTS, self.ask_witness(policy).boxed()).await;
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
        let mut pause = secs(1);
        loop {
            self.cache.until_current().await;
            let doubt = match self.identity().await {
                Ok(identity) if identity.is_confirmed() => None,
                Ok(identity) => Some(Fault::permanent(identity.doubt(&self.policy).to_string())),
                Err(fault) => Some(fault),
            };
            self.telemetry.health.report(Dependency::Identity, doubt.as_ref());
            if doubt.is_none() {
                return;
            }
            sleep(pause).await;
            let was_free = self.cache.claims.all().is_empty() && self.cache.nodes.all().is_empty();
            pause = if was_free { secs(1) } else { (pause * 2).min(LONGEST_PAUSE) };
        }
    }
}
