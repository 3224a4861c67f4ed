//! The Lease that picks one replica to run the bridge. It saves work and guards nothing: two bridges are harmless.

use super::{
    Kube,
    client::{decode, escaped},
};
use crate::{
    telemetry::{Dependency, HEALTH},
    termination::{Code, Fault, secs},
};
use http::Method;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::Lease,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use serde_json::json;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout_at};

/// With the polls on either side, a dead leader is replaced within 15 s.
const LASTS: Duration = secs(12);
const RENEW_EVERY: Duration = secs(2);
const GIVE_UP_AFTER: Duration = secs(10);
const POLL_EVERY: Duration = secs(1);

pub struct Election {
    kube: Arc<Kube>,
    collection: String,
    name: String,
    me: String,
    /// The version last read and when it first was. Expiry goes by our clock alone.
    seen: Option<(Option<String>, Instant)>,
}

enum Attempt {
    Held { from_crash: bool },
    Taken,
}

impl Election {
    pub fn new(kube: Arc<Kube>, namespace: Option<&str>, name: &str) -> Self {
        let namespace = escaped(namespace.unwrap_or(kube.namespace())).to_string();
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "replica".into());
        let me = format!("{host}_{}_{:08x}", std::process::id(), fastrand::u32(..));
        Self {
            collection: format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"),
            kube,
            name: name.into(),
            me,
            seen: None,
        }
    }

    /// Returns once we lead, saying whether the last leader left without handing over.
    pub async fn win(&mut self) -> bool {
        loop {
            match self.attempt().await {
                Ok(Attempt::Held { from_crash }) => return from_crash,
                Ok(Attempt::Taken) => sleep(POLL_EVERY).await,
                Err(fault) => sleep(fault.retry_after.unwrap_or_default().max(RENEW_EVERY)).await,
            }
        }
    }

    /// Returns once we no longer lead.
    pub async fn hold(&mut self) {
        let mut deadline = Instant::now() + GIVE_UP_AFTER;
        loop {
            sleep(RENEW_EVERY).await;
            match timeout_at(deadline, self.attempt()).await {
                Ok(Ok(Attempt::Held { .. })) => deadline = Instant::now() + GIVE_UP_AFTER,
                Ok(Err(_)) if Instant::now() < deadline => {}
                Err(_) => {
                    return HEALTH.report(
                        Dependency::Lease,
                        Some(&Fault::unavailable("the Lease could not be renewed in time")),
                    );
                }
                Ok(_) => return,
            }
        }
    }

    /// Lets another replica lead at once, if the Lease is ours.
    pub async fn resign(&self) -> Result<(), Fault> {
        // A renewal that was cut short may still land between the read and the write.
        for _ in 0..3 {
            let Some(mut lease) = self.kube.get::<Lease>("lease", &self.path()).await? else { break };
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() != Some(&self.me) {
                break;
            }
            match self.kube.call("lease", Method::PUT, &self.path(), Some(&json!(lease))).await {
                Err(fault) if fault.code == Code::Conflict => {}
                result => return result.map(drop),
            }
        }
        Ok(())
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection, escaped(&self.name))
    }

    async fn attempt(&mut self) -> Result<Attempt, Fault> {
        let result = match self.claim().await {
            Err(fault) if fault.code == Code::Conflict => Ok(Attempt::Taken),
            result => result,
        };
        HEALTH.report(Dependency::Lease, result.as_ref().err());
        result
    }

    async fn claim(&mut self) -> Result<Attempt, Fault> {
        let current = self.kube.get::<Lease>("lease", &self.path()).await?;
        let (method, path) =
            if current.is_some() { (Method::PUT, self.path()) } else { (Method::POST, self.collection.clone()) };
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
        let mut lease = current.unwrap_or(Lease { metadata, spec: None });
        let version = &lease.metadata.resource_version;
        self.seen.take_if(|(seen, _)| seen != version);
        let unchanged_for = self.seen.get_or_insert((version.clone(), Instant::now())).1.elapsed();

        let spec = lease.spec.get_or_insert_default();
        let holder = spec.holder_identity.replace(self.me.clone()).filter(|holder| !holder.is_empty());
        let now = Some(MicroTime(Timestamp::now()));
        if holder.as_ref() != Some(&self.me) {
            if holder.is_some() && unchanged_for < LASTS {
                return Ok(Attempt::Taken);
            }
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LASTS.as_secs() as i32);
        decode::<Lease>(&self.kube.call("lease", method, &path, Some(&json!(lease))).await?)?;
        Ok(Attempt::Held { from_crash: holder.is_some() })
    }
}
