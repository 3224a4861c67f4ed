//! AWS credentials and errors, and EC2. We share EC2's budget with Karpenter, so calls are batched and rate-limited.

mod describe;
pub mod errors;
mod limited;
mod limiter;
mod sdk;
mod suspects;
mod terminate;
mod wave;

pub use sdk::{Sdk, caller, load_config};
pub use terminate::{Guard, OsShutdown, Target};
pub use wave::Departure;

use crate::{
    model::{Class, ClusterName, Description, Fault, Instance, InstanceId, InstanceState, Protection, mins, secs},
    policy::Attempt,
    runtime::{
        Recent,
        batch::{Batcher, Shape, waited_too_long},
    },
    telemetry::Telemetry,
};
use async_trait::async_trait;
use describe::{Described, Describes, Wanted};
use futures::future::join_all;
use limited::{Limited, nobody};
use parking_lot::Mutex;
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use terminate::Terminator;
use tokio::time::{Instant, timeout};

/// 200 is the most values that a filter takes. The tokens run out before the calls in flight do, even if each hangs.
const DESCRIBE: Shape =
    Shape { size: 200, linger: Duration::from_millis(5), spacing: Duration::from_millis(120), in_flight: 64 };
const DESCRIBE_TROUBLED: Shape = Shape { spacing: secs(2), ..DESCRIBE };
const LONGEST_TOKEN_WAIT: Duration = mins(2);

/// None of these is ever empty, which EC2 would read as every instance.
#[derive(Clone, Copy)]
pub enum Query<'a> {
    /// An unknown id just matches nothing.
    Filter(&'a [InstanceId]),
    /// An unknown id fails the call, or is left out.
    Ids(&'a [InstanceId]),
    Cluster(&'a ClusterName),
}

/// The calls themselves, one request each.
#[async_trait]
pub trait Ec2Api: Send + Sync {
    /// One page, and the token of the next.
    async fn describe(&self, query: Query<'_>, token: Option<String>)
    -> Result<(Vec<Instance>, Option<String>), Fault>;
    /// Answers `Fault::stale` in place of sending the request after `send_by`.
    async fn terminate(&self, ids: &[InstanceId], os_shutdown: OsShutdown, send_by: Instant) -> Result<(), Fault>;
    async fn has(&self, id: &InstanceId, protection: Protection) -> Result<bool, Fault>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Prompt,
    /// Another look at something that is blocked or failing. These share few calls, to leave the tokens to others.
    Troubled,
}

pub struct Ec2 {
    limited: Arc<Limited>,
    prompt: Batcher<Describes>,
    troubled: Batcher<Describes>,
    plain: Terminator,
    skipping: Option<Terminator>,
    terminated: Mutex<Recent<InstanceId, Instance>>,
}

impl Ec2 {
    /// `share` is this replica's fraction of the account's default token buckets.
    pub fn new(api: Arc<dyn Ec2Api>, share: f64, os_shutdown: OsShutdown, telemetry: Telemetry) -> Self {
        let limited = Arc::new(Limited::new(api, share, telemetry));
        Self {
            prompt: Batcher::new(Describes(limited.clone()), DESCRIBE),
            troubled: Batcher::new(Describes(limited.clone()), DESCRIBE_TROUBLED),
            plain: Terminator::new(limited.clone(), OsShutdown::Graceful),
            skipping: (os_shutdown == OsShutdown::Skipped).then(|| Terminator::new(limited.clone(), os_shutdown)),
            terminated: Mutex::default(),
            limited,
        }
    }

    pub async fn describe(&self, id: &InstanceId, zone: Option<&str>, urgency: Urgency) -> Result<Described, Fault> {
        if let Some(instance) = self.terminated.lock().get(id) {
            return Ok((Description::Found(instance.clone()), Instant::now()));
        }
        let batches = if urgency == Urgency::Prompt { &self.prompt } else { &self.troubled };
        let (description, asked_at) = batches.submit(Wanted { id: id.clone(), zone: zone.map(Into::into) }).await?;
        if let Some(instance) = description.instance().filter(|instance| instance.state == InstanceState::Terminated) {
            self.terminated.lock().insert(id.clone(), instance.clone());
        }
        Ok((description, asked_at))
    }

    /// The description of each instance, given with its zone.
    pub async fn describe_all(&self, instances: &[(&InstanceId, Option<&str>)]) -> Vec<Result<Description, Fault>> {
        let descriptions = join_all(instances.iter().map(|(id, zone)| self.describe(id, *zone, Urgency::Prompt))).await;
        descriptions.into_iter().map(|described| described.map(|(description, _)| description)).collect()
    }

    pub async fn instances_of(&self, cluster: &ClusterName) -> Result<Vec<Instance>, Fault> {
        self.limited.reads.take().await;
        let instances = self.limited.filter(Query::Cluster(cluster)).await?;
        Ok(instances.into_values().filter(|instance| instance.is_karpenters_in(cluster)).collect())
    }

    /// A refused call ends no instance, so each is paid for once however many calls carry it.
    pub async fn terminate(&self, target: &Target, guard: &mut dyn Guard) -> Result<(), Fault> {
        let attempt = target.attempt;
        let tokens = &self.limited.terminate_instances;
        match attempt {
            Attempt::First => in_time(tokens.take()).await?,
            Attempt::AfterNoEffect | Attempt::AfterRefusal => in_time(tokens.take_spare()).await?,
        }
        if let Some(skipping) = self.skipping.as_ref().filter(|_| attempt != Attempt::AfterRefusal) {
            match skipping.terminate(target, guard).await {
                // Types that cannot skip refuse with the code of termination protection. A plain call tells which it is.
                Err(Fault { class: Class::Protected(_), .. }) => {}
                result => return result,
            }
        }
        self.plain.terminate(target, guard).await
    }

    pub async fn protection(&self, id: &InstanceId) -> Result<Option<Protection>, Fault> {
        for protection in [Protection::Termination, Protection::Stop] {
            if in_time(self.limited.has(id, protection)).await?? {
                return Ok(Some(protection));
            }
        }
        Ok(None)
    }

    /// One small call, to learn whether an outage is over when no work would show it.
    pub async fn probe(&self) -> Result<(), Fault> {
        self.limited.reads.take().await;
        self.limited.filter(Query::Filter(&[nobody()?])).await.map(drop)
    }
}

async fn in_time<T>(wait: impl Future<Output = T>) -> Result<T, Fault> {
    timeout(LONGEST_TOKEN_WAIT, wait).await.map_err(|_| waited_too_long())
}

fn distinct<'a>(ids: impl Iterator<Item = &'a InstanceId>) -> Vec<InstanceId> {
    ids.cloned().collect::<BTreeSet<_>>().into_iter().collect()
}
