//! EC2, whose budget we share with Karpenter: batched across claims and rate-limited.

mod limiter;
mod sdk;
mod split;

pub use sdk::{Sdk, caller_account, load_config};

use crate::{
    batch::{Batcher, Call, Shape},
    recent::Recent,
    telemetry::{Dependency, HEALTH, METRICS, metrics::count_call},
    termination::{Class, ClusterName, Code, Fault, Instance, InstanceId, Reason, Sighting, State, secs},
};
use async_trait::async_trait;
use limiter::Limiter;
use parking_lot::Mutex;
use split::isolate;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// 200 is the most values that a filter takes.
const DESCRIBE: Shape =
    Shape { size: 200, linger: Duration::from_millis(5), spacing: Duration::from_millis(120), in_flight: 4 };
const TERMINATE: Shape =
    Shape { size: 1000, linger: Duration::from_millis(20), spacing: Duration::from_millis(250), in_flight: 4 };
/// Few enough that an error's text can name them all.
const LOOK_UP: Shape = Shape { size: 20, ..DESCRIBE };
const ALONE: Shape = Shape { size: 1, linger: Duration::ZERO, spacing: secs(1), in_flight: 1 };
const MAX_PAGES: usize = 1000;

/// None of these is ever empty, which EC2 would read as every instance.
#[derive(Clone, Copy)]
pub enum Query<'a> {
    /// An unknown id just matches nothing.
    Filter(&'a [InstanceId]),
    /// An unknown id fails the call.
    Ids(&'a [InstanceId]),
    Cluster(&'a ClusterName),
}

/// The calls themselves, one request each.
#[async_trait]
pub trait Ec2: Send + Sync {
    /// One page, and the token of the next.
    async fn describe(&self, query: Query<'_>, token: Option<String>)
    -> Result<(Vec<Instance>, Option<String>), Fault>;
    async fn terminate(&self, ids: &[InstanceId], skip_os_shutdown: bool) -> Result<(), Fault>;
    async fn is_protected(&self, id: &InstanceId) -> Result<bool, Fault>;
}

pub struct Cloud {
    limited: Arc<Limited>,
    describes: Batcher<Describes>,
    lookups: Batcher<Lookups>,
    terminates: Batcher<Terminates>,
    skipping: Batcher<Terminates>,
    alone: Batcher<Terminates>,
    terminated: Mutex<Recent<InstanceId, Instance>>,
}

struct Limited {
    ec2: Arc<dyn Ec2>,
    reads: Limiter,
    terminate_calls: Limiter,
    terminate_instances: Limiter,
}

impl Cloud {
    /// `share` is this replica's fraction of the account's default token buckets.
    pub fn new(ec2: Arc<dyn Ec2>, share: f64) -> Self {
        let limited = Arc::new(Limited {
            ec2,
            reads: Limiter::new(100.0 * share, 20.0 * share),
            terminate_calls: Limiter::new(100.0 * share, 5.0 * share),
            terminate_instances: Limiter::new(1000.0 * share, 20.0 * share),
        });
        let lane =
            |skip_os_shutdown, shape| Batcher::new(Terminates { limited: limited.clone(), skip_os_shutdown }, shape);
        Self {
            describes: Batcher::new(Describes(limited.clone()), DESCRIBE),
            lookups: Batcher::new(Lookups(limited.clone()), LOOK_UP),
            terminates: lane(false, TERMINATE),
            skipping: lane(true, TERMINATE),
            alone: lane(false, ALONE),
            terminated: Mutex::default(),
            limited,
        }
    }

    pub async fn sight(&self, id: &InstanceId) -> Result<Sighting, Fault> {
        if let Some(instance) = self.terminated.lock().get(id) {
            return Ok(Sighting::Seen(instance.clone()));
        }
        // A filter is silent about an instance in a disrupted zone; only a lookup by id tells that from "not found".
        let sighting = match self.describes.submit(id.clone()).await? {
            Some(instance) => Sighting::Seen(instance),
            None => self.lookups.submit(id.clone()).await?,
        };
        if let Some(instance) = sighting.instance().filter(|instance| instance.state == State::Terminated) {
            self.terminated.lock().insert(id.clone(), instance.clone());
        }
        Ok(sighting)
    }

    /// Those of `ids` that a filter shows.
    pub async fn visible(&self, ids: &[InstanceId]) -> Result<Vec<Instance>, Fault> {
        let found = futures::future::try_join_all(ids.iter().map(|id| self.describes.submit(id.clone()))).await?;
        Ok(found.into_iter().flatten().collect())
    }

    pub async fn instances_of(&self, cluster: &ClusterName) -> Result<Vec<Instance>, Fault> {
        self.limited.reads.take().await;
        let instances = self.limited.describe(Query::Cluster(cluster)).await?;
        Ok(instances.into_values().filter(|instance| instance.is_karpenters_in(cluster)).collect())
    }

    pub async fn terminate(&self, id: &InstanceId, skip_os_shutdown: bool, alone: bool) -> Result<(), Fault> {
        if skip_os_shutdown && !alone {
            match self.skipping.submit(id.clone()).await {
                // Types that cannot skip refuse with the code of termination protection. A plain call tells which it is.
                Err(fault) if fault.class == Class::Blocked(Reason::TerminationProtection) => {}
                result => return result,
            }
        }
        if alone { &self.alone } else { &self.terminates }.submit(id.clone()).await
    }

    pub async fn is_protected(&self, id: &InstanceId) -> Result<bool, Fault> {
        self.limited.reads.take().await;
        let result = self.limited.ec2.is_protected(id).await;
        count_call(&METRICS.ec2_calls, "describe_attribute", &result);
        self.limited.reads.observe(result.as_ref().err());
        result
    }

    /// One small call, to learn whether an outage is over when no work would show it.
    pub async fn probe(&self) -> Result<(), Fault> {
        let nobody = "i-00000000000000000".parse().map_err(Fault::permanent)?;
        self.describes.submit(nobody).await.map(drop)
    }
}

impl Limited {
    /// The caller has paid for the first page.
    async fn describe(&self, query: Query<'_>) -> Result<BTreeMap<InstanceId, Instance>, Fault> {
        let (mut found, mut token) = (BTreeMap::new(), None);
        for _ in 0..MAX_PAGES {
            let page = self.ec2.describe(query, token).await;
            count_call(&METRICS.ec2_calls, "describe", &page);
            self.reads.observe(page.as_ref().err());
            // A lookup by id can fail for one zone while EC2 as a whole is well.
            if !matches!(query, Query::Ids(_)) {
                HEALTH.report(Dependency::Ec2, page.as_ref().err());
            }
            let (instances, next) = page?;
            found.extend(instances.into_iter().map(|instance| (instance.id.clone(), instance)));
            token = next.filter(|next| !next.is_empty());
            if token.is_none() {
                return Ok(found);
            }
            self.reads.take().await;
        }
        Err(Fault::unavailable("ec2:DescribeInstances kept answering with a further page"))
    }
}

fn distinct(ids: &[InstanceId]) -> Vec<InstanceId> {
    ids.iter().cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

struct Describes(Arc<Limited>);

#[async_trait]
impl Call for Describes {
    type Item = InstanceId;
    type Reply = Option<Instance>;

    async fn ready(&self) {
        self.0.reads.take().await;
    }

    async fn call(&self, ids: Vec<InstanceId>) -> Vec<Result<Option<Instance>, Fault>> {
        let found = self.0.describe(Query::Filter(&distinct(&ids))).await;
        ids.iter().map(|id| found.as_ref().map(|found| found.get(id).cloned()).map_err(Clone::clone)).collect()
    }
}

struct Lookups(Arc<Limited>);

#[async_trait]
impl Call for Lookups {
    type Item = InstanceId;
    type Reply = Sighting;

    async fn call(&self, ids: Vec<InstanceId>) -> Vec<Result<Sighting, Fault>> {
        let look_up = |group: Vec<InstanceId>| async move {
            self.0.reads.take().await;
            let mut found = self.0.describe(Query::Ids(&group)).await?;
            Ok(group.iter().map(|id| found.remove(id).map_or(Sighting::Omitted, Sighting::Seen)).collect())
        };
        // The filter has just worked, so even a server error here is about some id's zone.
        let results = isolate(&ids, look_up, |fault| fault.code != Code::Throttled).await;
        let absent = |fault: Fault| if fault.code == Code::NotFound { Ok(Sighting::NotFound) } else { Err(fault) };
        results.into_iter().map(|result| result.or_else(absent)).collect()
    }
}

struct Terminates {
    limited: Arc<Limited>,
    skip_os_shutdown: bool,
}

#[async_trait]
impl Call for Terminates {
    type Item = InstanceId;
    type Reply = ();

    async fn ready(&self) {
        self.limited.terminate_calls.take().await;
    }

    async fn admit(&self, waiting: &[InstanceId]) -> usize {
        self.limited.terminate_instances.take_up_to(waiting.len()).await
    }

    async fn call(&self, ids: Vec<InstanceId>) -> Vec<Result<(), Fault>> {
        let limited = &self.limited;
        let paid = &std::sync::atomic::AtomicBool::new(true);
        let terminate = |group: Vec<InstanceId>| async move {
            if !paid.swap(false, std::sync::atomic::Ordering::Relaxed) {
                limited.terminate_calls.take().await;
                for _ in &group {
                    limited.terminate_instances.take().await;
                }
            }
            let result = limited.ec2.terminate(&group, self.skip_os_shutdown).await;
            count_call(&METRICS.ec2_calls, "terminate", &result);
            limited.terminate_calls.observe(result.as_ref().err());
            if let Some(fault) = result.as_ref().err().filter(|fault| fault.is_outage()) {
                HEALTH.report(Dependency::Ec2, Some(fault));
            }
            result.map(|()| vec![(); group.len()])
        };
        isolate(&ids, terminate, |fault| !fault.is_outage()).await
    }
}
