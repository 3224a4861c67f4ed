//! AWS credentials and errors, and EC2. We share EC2's budget with Karpenter, so calls are batched and rate-limited.

mod account;
mod describe;
mod eks;
mod eks_token;
mod elastic;
pub mod errors;
mod iam;
mod limited;
mod limiter;
mod prices;
mod region;
mod roles;
mod sdk;
mod suspects;
mod terminate;

pub use account::Account;
pub use eks::EksCluster;
pub use eks_token::EksTokens;
pub use elastic::Share;
pub use iam::Iam;
pub use limited::Buckets;
pub use prices::PriceList;
pub use region::{Instances, Region};
pub use roles::Roles;
pub use sdk::{Sdk, caller, in_region, load_config};
pub use terminate::{Guard, OsShutdown, Target};

use crate::{
    model::{Class, ClusterName, Description, Fault, Instance, InstanceId, InstanceState, Protection, mins},
    policy::Attempt,
    runtime::{
        Bucket, RECHECK, Recent,
        batch::{Batcher, Shape, waited_too_long},
    },
    telemetry::{Dependency, Health, Telemetry},
};
use async_trait::async_trait;
use describe::{Described, Describes, Wanted};
use elastic::Line;
use futures::future::join_all;
use limited::{Limited, nobody};
use parking_lot::Mutex;
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use terminate::Terminator;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

/// 200 is the most values that a filter takes. The tokens run out before the calls in flight do, even if each hangs.
const DESCRIBE: Shape =
    Shape { size: 200, linger: Duration::from_millis(5), spacing: Duration::from_millis(120), in_flight: 64 };
/// How many describes those that can wait get at once, and how many a second after that.
const TROUBLED_CALLS: (f64, f64) = (4.0, 0.5);
/// For tokens and for a call. Telling 200 denied ids apart takes a call each, which is four minutes at the default share.
const LONGEST_WAIT: Duration = mins(5);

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

/// EC2 for one cluster.
pub struct Ec2 {
    limited: Arc<Limited>,
    batches: Arc<Batches>,
    /// Only one instance of a cluster stands in each line for tokens, so that clusters take turns.
    first_turn: Semaphore,
    spare_turn: Semaphore,
}

/// The clusters that have the same credentials and region share these.
struct Batches {
    prompt: Batcher<Describes>,
    troubled: Batcher<Describes>,
    plain: Terminator,
    skipping: Option<Terminator>,
    terminated: Mutex<Recent<InstanceId, Instance>>,
}

impl Ec2 {
    pub fn new(api: Arc<dyn Ec2Api>, buckets: Arc<Buckets>, os_shutdown: OsShutdown, telemetry: Telemetry) -> Self {
        let limited = Arc::new(Limited::new(api, buckets, telemetry));
        let batches = Batches {
            prompt: Batcher::new(Describes(limited.clone(), None), DESCRIBE),
            troubled: Batcher::new(
                Describes(limited.clone(), Some(Bucket::new(TROUBLED_CALLS.0, TROUBLED_CALLS.1))),
                DESCRIBE,
            ),
            plain: Terminator::new(limited.clone(), OsShutdown::Graceful),
            skipping: (os_shutdown == OsShutdown::Skipped).then(|| Terminator::new(limited.clone(), os_shutdown)),
            terminated: Mutex::default(),
        };
        Self::with(limited, Arc::new(batches))
    }

    /// Its calls are batched with ours.
    pub fn for_another_cluster(&self) -> Self {
        Self::with(self.limited.clone(), self.batches.clone())
    }

    fn with(limited: Arc<Limited>, batches: Arc<Batches>) -> Self {
        Self { limited, batches, first_turn: Semaphore::new(1), spare_turn: Semaphore::new(1) }
    }

    pub fn health(&self) -> &Arc<Health> {
        &self.limited.telemetry.health
    }

    pub async fn describe(&self, id: &InstanceId, zone: Option<&str>, urgency: Urgency) -> Result<Described, Fault> {
        if let Some(instance) = self.batches.terminated.lock().get(id) {
            return Ok((Description::Found(instance.clone()), Instant::now()));
        }
        let batches = if urgency == Urgency::Prompt { &self.batches.prompt } else { &self.batches.troubled };
        let (description, asked_at) = batches.submit(Wanted { id: id.clone(), zone: zone.map(Into::into) }).await?;
        if let Some(instance) = description.instance().filter(|instance| instance.state == InstanceState::Terminated) {
            self.batches.terminated.lock().insert(id.clone(), instance.clone());
        }
        Ok((description, asked_at))
    }

    /// The description of each instance, given with its zone.
    pub async fn describe_all(&self, instances: &[(&InstanceId, Option<&str>)]) -> Vec<Result<Description, Fault>> {
        let descriptions = join_all(instances.iter().map(|(id, zone)| self.describe(id, *zone, Urgency::Prompt))).await;
        descriptions.into_iter().map(|described| described.map(|(description, _)| description)).collect()
    }

    pub async fn instances_of(&self, cluster: &ClusterName) -> Result<Vec<Instance>, Fault> {
        let turn = self.limited.buckets.sweeps.lock().await;
        self.limited.buckets.reads.take().await;
        drop(turn);
        let instances = self.limited.filter(Query::Cluster(cluster)).await?;
        Ok(instances.into_values().filter(|instance| instance.is_karpenters_in(cluster)).collect())
    }

    /// A refused call ends no instance, so each is paid for once however many calls carry it.
    pub async fn terminate(&self, target: &Target, guard: &mut dyn Guard) -> Result<(), Fault> {
        let attempt = target.attempt;
        let (line, turn) = match attempt {
            Attempt::First => (Line::First, &self.first_turn),
            Attempt::AfterNoEffect | Attempt::AfterRefusal => (Line::Spare, &self.spare_turn),
        };
        let pay = async {
            let _turn = turn.acquire().await;
            self.limited.buckets.terminate_instances.take(target.allowance, line).await;
        };
        in_time(pay).await?;
        if let Some(skipping) = self.batches.skipping.as_ref().filter(|_| attempt != Attempt::AfterRefusal) {
            match skipping.terminate(target, guard).await {
                // Types that cannot skip refuse with the code of termination protection. A plain call tells which it is.
                Err(Fault { class: Class::Protected(_), .. }) => {}
                result => return result,
            }
        }
        self.batches.plain.terminate(target, guard).await
    }

    pub async fn protection(&self, id: &InstanceId) -> Result<Option<Protection>, Fault> {
        for protection in [Protection::Termination, Protection::Stop] {
            if in_time(self.limited.has(id, protection)).await?? {
                return Ok(Some(protection));
            }
        }
        Ok(None)
    }

    /// Small calls, to learn whether an outage is over when no work would show it. Never returns.
    pub async fn probe_while_down(self) {
        loop {
            if let (false, Ok(nobody)) = (self.health().is_up(Dependency::Ec2), nobody()) {
                self.limited.buckets.reads.take().await;
                let _ = self.limited.filter(Query::Filter(&[nobody])).await;
            }
            sleep(RECHECK).await;
        }
    }
}

async fn in_time<T>(wait: impl Future<Output = T>) -> Result<T, Fault> {
    timeout(LONGEST_WAIT, wait).await.map_err(|_| waited_too_long())
}

fn distinct<'a>(ids: impl Iterator<Item = &'a InstanceId>) -> Vec<InstanceId> {
    ids.cloned().collect::<BTreeSet<_>>().into_iter().collect()
}
