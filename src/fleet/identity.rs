//! Gathers and remembers the evidence that the credentials, the region, the kubeconfig and the cluster name belong
//! together.

use crate::{
    aws::Ec2,
    cluster::Cache,
    model::{Fault, secs},
    policy::{Identity, Policy, Sample},
};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};
use tokio::{sync::Mutex, time::Instant};

const UNMATCHED_FOR: Duration = secs(4);

#[derive(Default)]
pub struct IdentityCheck {
    account_confirmed: AtomicBool,
    /// Credentials do not change account, so a match holds for the life of the process.
    matched: AtomicBool,
    last: Mutex<Option<(Identity, Instant)>>,
}

impl IdentityCheck {
    /// `--account-id` matches the credentials.
    pub fn confirm_account(&self) {
        self.account_confirmed.store(true, Relaxed);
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
        let identity = sample.judge(&descriptions, self.account_confirmed.load(Relaxed), policy)?;
        if identity == Identity::Matched {
            self.note_match();
        }
        *last = Some((identity.clone(), Instant::now()));
        Ok(identity)
    }
}
