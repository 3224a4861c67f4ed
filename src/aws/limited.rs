//! The calls to EC2, counted and reported, and the buckets that pay for them.

use super::{
    Ec2Api, OsShutdown, Query,
    elastic::{Elastic, Share},
    limiter::Limiter,
};
use crate::{
    model::{Code, Fault, Instance, InstanceId, Protection, secs},
    runtime::BELIEVED_FOR,
    telemetry::{Dependency, Ec2Call, Telemetry},
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::Instant;

const MAX_PAGES: usize = 1000;
/// How long lookups by id stand in for a filter that has failed.
const AVOID_FILTER_FOR: Duration = secs(10);

pub type Found = BTreeMap<InstanceId, Instance>;

/// Our share of the rate limits of one account in one region.
pub struct Buckets {
    pub(super) reads: Limiter,
    pub(super) terminate_calls: Elastic,
    pub(super) terminate_instances: Elastic,
    /// The sweeps of many clusters start together, and only one at a time stands in the line for reads.
    pub(super) sweeps: tokio::sync::Mutex<()>,
}

impl Buckets {
    pub fn new(share: Share) -> Arc<Self> {
        Arc::new(Self {
            reads: share.of_bucket(100.0, 20.0),
            terminate_calls: Elastic::new(share, 100.0, 5.0),
            terminate_instances: Elastic::new(share, 1000.0, 20.0),
            sweeps: Default::default(),
        })
    }
}

pub struct Limited {
    api: Arc<dyn Ec2Api>,
    pub telemetry: Telemetry,
    pub buckets: Arc<Buckets>,
    /// When a filter last failed although a lookup by id worked, as happens while a zone is disrupted.
    filter_failed_alone: Mutex<Option<Instant>>,
    attributes_denied: Mutex<Option<(Fault, Instant)>>,
}

/// The id of no instance.
pub fn nobody() -> Result<InstanceId, Fault> {
    "i-00000000000000000".parse().map_err(Fault::permanent)
}

impl Limited {
    pub fn new(api: Arc<dyn Ec2Api>, buckets: Arc<Buckets>, telemetry: Telemetry) -> Self {
        Self { api, telemetry, buckets, filter_failed_alone: Mutex::new(None), attributes_denied: Mutex::new(None) }
    }

    pub fn only_ids_work(&self) -> bool {
        self.filter_failed_alone.lock().is_some_and(|at| at.elapsed() < AVOID_FILTER_FOR)
    }

    /// Describes by a filter, which tells whether EC2 as a whole is well. The caller has paid for the first page.
    pub async fn filter(&self, query: Query<'_>) -> Result<Found, Fault> {
        let found = self.describe(query).await;
        let failed_alone = match &found {
            Err(fault) if fault.code == Code::Unavailable => self.answers_by_id().await,
            _ => false,
        };
        *self.filter_failed_alone.lock() = failed_alone.then(Instant::now);
        self.telemetry.health.report(Dependency::Ec2, found.as_ref().err().filter(|_| !failed_alone));
        found
    }

    async fn answers_by_id(&self) -> bool {
        let Ok(nobody) = nobody() else { return false };
        self.buckets.reads.take().await;
        self.describe(Query::Ids(&[nobody])).await.err().is_none_or(|fault| !fault.is_outage())
    }

    /// The caller has paid for the first page.
    pub async fn describe(&self, query: Query<'_>) -> Result<Found, Fault> {
        let (mut found, mut token) = (BTreeMap::new(), None);
        for _ in 0..MAX_PAGES {
            let page = self.api.describe(query, token).await;
            self.telemetry.metrics.count_ec2_call(Ec2Call::Describe, &page);
            self.buckets.reads.observe(page.as_ref().err());
            let (instances, next) = page?;
            found.extend(instances.into_iter().map(|instance| (instance.id.clone(), instance)));
            token = next.filter(|next| !next.is_empty());
            if token.is_none() {
                return Ok(found);
            }
            self.buckets.reads.take().await;
        }
        Err(Fault::unavailable("ec2:DescribeInstances kept answering with a further page"))
    }

    /// The caller has paid for the call and for each instance.
    pub async fn terminate(&self, ids: &[InstanceId], os_shutdown: OsShutdown, send_by: Instant) -> Result<(), Fault> {
        let result = self.api.terminate(ids, os_shutdown, send_by).await;
        self.telemetry.metrics.count_ec2_call(Ec2Call::Terminate, &result);
        self.buckets.terminate_calls.observe(result.as_ref().err());
        self.buckets.terminate_instances.yield_if_throttled(result.as_ref().err());
        if let Some(fault) = result.as_ref().err().filter(|fault| fault.is_outage()) {
            self.telemetry.health.report(Dependency::Ec2, Some(fault));
        }
        result
    }

    pub async fn has(&self, id: &InstanceId, protection: Protection) -> Result<bool, Fault> {
        // Reading attributes is not allowed by default, and each denied call is a line in CloudTrail.
        if let Some((denial, _)) = self.attributes_denied.lock().clone().filter(|(_, at)| at.elapsed() < BELIEVED_FOR) {
            return Err(denial);
        }
        self.buckets.reads.take_spare().await;
        let result = self.api.has(id, protection).await;
        if let Some(denial) = result.as_ref().err().filter(|fault| fault.code == Code::Denied) {
            *self.attributes_denied.lock() = Some((denial.clone(), Instant::now()));
        }
        self.telemetry.metrics.count_ec2_call(Ec2Call::DescribeAttribute, &result);
        self.buckets.reads.observe(result.as_ref().err());
        result
    }
}
