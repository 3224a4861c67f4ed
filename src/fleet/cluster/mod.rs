//! All that belongs to one cluster: its settings, its clients, and what this process has learned about it.

mod identity;
mod karpenter;
mod owners;
mod zonal_shifts;

pub use identity::Witness;

use crate::{
    aws::Ec2,
    cluster::{Api, Cache, Workloads, Writer, is_newer, lease::LeaseStore},
    message,
    model::{Claim, Fault, Instance, ObjectRef, Post, Restraints, ZonalShifts, secs},
    policy::{Identity, KubeEvent, Policy, Survey},
    queue::Queue,
    runtime::{Clock, SharedRead},
    telemetry::Telemetry,
    webhook::Webhook,
};
use identity::IdentityCheck;
use karpenter::KarpenterWatch;
use owners::KnownOwners;
use parking_lot::Mutex;
use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::Duration,
};
use tokio::{sync::Semaphore, time::Instant};
use zonal_shifts::KnownShifts;

/// Each Node may always have one eviction in flight, and all Nodes together this many more.
const FURTHER_EVICTIONS: usize = 32;
/// When launches fail, claims come by the thousand. They share one survey for this long.
const CLAIMLESS_LASTS: Duration = secs(10);

pub struct Cluster {
    pub policy: Policy,
    pub clock: Clock,
    pub telemetry: Telemetry,
    pub api: Arc<dyn Api>,
    pub cache: Arc<Cache>,
    pub ec2: Ec2,
    /// Where the record of each finished termination goes.
    pub outcomes: Option<Arc<dyn Queue>>,
    /// Where posts wait for the webhook, which is the work queue.
    pub posts: Option<Arc<dyn Queue>>,
    pub webhook: Option<Arc<Webhook>>,
    /// The fleet's Lease. A command has none.
    pub lease: Option<Arc<dyn LeaseStore>>,
    pub(super) is_led_here: AtomicBool,
    /// How many claims show that a budget or `do-not-disrupt` holds them.
    pub(super) held_claims: AtomicUsize,
    /// The ids of the leader's own posts that this replica knows to have been made.
    pub(super) posted: Mutex<BTreeSet<String>>,
    pub(super) known_owners: KnownOwners,
    pub(super) workloads: Workloads,
    pub identity_check: IdentityCheck,
    pub(super) karpenter: KarpenterWatch,
    pub(super) known_shifts: KnownShifts,
    pub(super) further_evictions: Semaphore,
    pub(super) restraints: SharedRead<Result<Arc<Restraints>, Fault>>,
    unseen_claims: SharedRead<Arc<[Arc<Claim>]>>,
    claimless: SharedRead<Arc<[Instance]>>,
}

impl Cluster {
    pub fn new(
        policy: Policy,
        clock: Clock,
        telemetry: Telemetry,
        api: Arc<dyn Api>,
        cache: Arc<Cache>,
        ec2: Ec2,
    ) -> Self {
        Self {
            policy,
            clock,
            telemetry,
            api,
            cache,
            ec2,
            outcomes: None,
            posts: None,
            webhook: None,
            lease: None,
            is_led_here: false.into(),
            held_claims: 0.into(),
            posted: Mutex::default(),
            known_owners: KnownOwners::default(),
            workloads: Workloads::default(),
            identity_check: IdentityCheck::default(),
            karpenter: KarpenterWatch::default(),
            known_shifts: KnownShifts::default(),
            further_evictions: Semaphore::new(FURTHER_EVICTIONS),
            restraints: SharedRead::default(),
            unseen_claims: SharedRead::default(),
            claimless: SharedRead::default(),
        }
    }

    pub async fn identity(&self) -> Result<Identity, Fault> {
        self.identity_check.get(&self.cache, &self.ec2, &self.policy).await
    }

    pub async fn zonal_shifts(&self) -> Result<ZonalShifts, Fault> {
        self.known_shifts.get(&*self.api, self.clock).await
    }

    pub fn writer(&self, send_by: Option<Instant>) -> Writer<'_> {
        let now = self.clock.now();
        Writer { api: &*self.api, cache: &self.cache, further_evictions: &self.further_evictions, now, send_by }
    }

    pub async fn notify_tenants(&self, events: &[(ObjectRef, KubeEvent)]) -> Result<(), Fault> {
        self.writer(None).notify_all(events).await
    }

    pub(super) async fn queue_post(&self, post: &Post) -> Result<(), Fault> {
        let queue = self.posts.as_ref().ok_or_else(|| Fault::permanent("there is no queue for posts"))?;
        queue.send(message::encode_post(post, self.policy.key()).into(), Duration::ZERO).await
    }

    /// A consistent list.
    pub async fn fresh_claims(&self) -> Result<Vec<Arc<Claim>>, Fault> {
        Ok(self.api.claims().await?.into_iter().map(Arc::new).collect())
    }

    /// Those of a consistent list, begun after this is asked, that the cache lacks or has an older version of.
    pub(super) async fn claims_unseen_by_the_watch(&self) -> Result<Arc<[Arc<Claim>]>, Fault> {
        let is_unseen = |listed: &Arc<Claim>| {
            let cached = self.cache.latest(listed);
            cached.is_none_or(|cached| is_newer(&**listed, &cached))
        };
        let list = async { Ok(self.fresh_claims().await?.into_iter().filter(is_unseen).collect()) };
        self.unseen_claims.within(Duration::ZERO, list).await
    }

    pub(super) async fn claimless(&self, is_ordered: bool) -> Result<Arc<[Instance]>, Fault> {
        // A command has just ended some of them.
        let age = if is_ordered { Duration::ZERO } else { CLAIMLESS_LASTS };
        self.claimless.within(age, async { Ok(self.survey().await?.claimless.into()) }).await
    }

    pub async fn survey(&self) -> Result<Survey, Fault> {
        let instances = self.ec2.instances_of(&self.policy.cluster).await?;
        let claims = self.fresh_claims().await?;
        Ok(Survey::take(&instances, &claims, &self.policy, self.clock.now()))
    }
}
