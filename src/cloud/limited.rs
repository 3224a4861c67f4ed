//! The calls to EC2, counted and reported, and the buckets that pay for them.

use super::{Ec2, Query, limiter::Limiter};
use crate::{
    telemetry::{Dependency, HEALTH, METRICS, metrics::count_call},
    termination::{Code, Fault, Instance, InstanceId, Protection, secs},
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::Instant;

const MAX_PAGES: usize = 1000;
/// How long lookups by id stand in for a filter that has failed.
const AVOID_FILTER_FOR: Duration = secs(10);

pub type Found = BTreeMap<InstanceId, Instance>;

pub struct Limited {
    ec2: Arc<dyn Ec2>,
    pub reads: Limiter,
    pub terminate_calls: Limiter,
    pub terminate_instances: Limiter,
    /// When a filter last failed although a lookup by id worked, as happens while a zone is disrupted.
    filter_failed_alone: Mutex<Option<Instant>>,
}

/// The id of no instance.
pub fn nobody() -> Result<InstanceId, Fault> {
    "i-00000000000000000".parse().map_err(Fault::permanent)
}

impl Limited {
    pub fn new(ec2: Arc<dyn Ec2>, share: f64) -> Self {
        Self {
            ec2,
            reads: Limiter::new(100.0 * share, 20.0 * share),
            terminate_calls: Limiter::new(100.0 * share, 5.0 * share),
            terminate_instances: Limiter::new(1000.0 * share, 20.0 * share),
            filter_failed_alone: Mutex::new(None),
        }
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
        HEALTH.report(Dependency::Ec2, found.as_ref().err().filter(|_| !failed_alone));
        found
    }

    async fn answers_by_id(&self) -> bool {
        let Ok(nobody) = nobody() else { return false };
        self.reads.take().await;
        self.describe(Query::Ids(&[nobody])).await.err().is_none_or(|fault| !fault.is_outage())
    }

    /// The caller has paid for the first page.
    pub async fn describe(&self, query: Query<'_>) -> Result<Found, Fault> {
        let (mut found, mut token) = (BTreeMap::new(), None);
        for _ in 0..MAX_PAGES {
            let page = self.ec2.describe(query, token).await;
            count_call(&METRICS.ec2_calls, "describe", &page);
            self.reads.observe(page.as_ref().err());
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

    /// The caller has paid for the call and for each instance.
    pub async fn terminate(&self, ids: &[InstanceId], skip_os_shutdown: bool, send_by: Instant) -> Result<(), Fault> {
        let result = self.ec2.terminate(ids, skip_os_shutdown, send_by).await;
        count_call(&METRICS.ec2_calls, "terminate", &result);
        self.terminate_calls.observe(result.as_ref().err());
        if let Some(fault) = result.as_ref().err().filter(|fault| fault.is_outage()) {
            HEALTH.report(Dependency::Ec2, Some(fault));
        }
        result
    }

    pub async fn has(&self, id: &InstanceId, protection: Protection) -> Result<bool, Fault> {
        self.reads.take_spare().await;
        let result = self.ec2.has(id, protection).await;
        count_call(&METRICS.ec2_calls, "describe_attribute", &result);
        self.reads.observe(result.as_ref().err());
        result
    }
}
