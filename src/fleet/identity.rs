//! Gathers and remembers the evidence that the credentials, the region, the kubeconfig and the cluster name belong
//! together.

use super::Cluster;
use crate::{
    aws::Ec2,
    cluster::Cache,
    model::{Fault, secs},
    policy::{Identity, Policy, Sample},
    telemetry::Dependency,
};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

const UNMATCHED_FOR: Duration = secs(4);
/// Each look at a wrong cluster costs calls that the others of its account need.
const LONGEST_PAUSE: Duration = secs(60);

#[derive(Default)]
pub struct IdentityCheck {
    vouched_for: AtomicBool,
    /// Credentials do not change account, so a match holds for the life of the process.
    matched: AtomicBool,
    last: Mutex<Option<(Identity, Instant)>>,
}

impl IdentityCheck {
    /// For where the settings say enough without a matching instance.
    pub fn vouch(&self) {
        self.vouched_for.store(true, Relaxed);
    }

    pub(super) fn note_match(&self) {
        self.matched.store(true, Relaxed);
    }

    pub(super) async fn get(&self, cache: &Cache, ec2: &Ec2, policy: &Policy) -> Result<Identity, Fault> {
        let mut last = self.last.lock().await;
        if self.matched.load(Relaxed) {
            return Ok(Identity::Matched);
        }
        if let Some((identity, at)) = &*last
            && at.elapsed() < UNMATCHED_FOR
        {
            return Ok(identity.clone());
        }
        let sample = Sample::take(cache.nodes.all(), cache.claims.all());
        let descriptions = ec2.describe_all(&sample.instances()).await;
        let identity = sample.judge(&descriptions, self.vouched_for.load(Relaxed), policy)?;
        if identity == Identity::Matched {
            self.note_match();
        }
        *last = Some((identity.clone(), Instant::now()));
        Ok(identity)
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
