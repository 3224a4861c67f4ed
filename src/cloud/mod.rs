//! EC2, whose budget we share with Karpenter: batched across claims and rate-limited.

mod limited;
mod limiter;
mod sdk;
mod sight;
mod suspects;
mod terminate;
mod wave;

pub use sdk::{Sdk, caller_account, load_config};
pub use terminate::{Guard, Target};
pub use wave::Departure;

use crate::{
    batch::{Batcher, Shape, waited_too_long},
    recent::Recent,
    termination::{Attempt, Class, ClusterName, Fault, Instance, InstanceId, Protection, Sighting, State, mins, secs},
};
use async_trait::async_trait;
use futures::future::join_all;
use limited::{Limited, nobody};
use parking_lot::Mutex;
use sight::{Sighted, Sightings, Wanted};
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
pub trait Ec2: Send + Sync {
    /// One page, and the token of the next.
    async fn describe(&self, query: Query<'_>, token: Option<String>)
    -> Result<(Vec<Instance>, Option<String>), Fault>;
    /// Answers `Fault::stale` in place of sending the request after `send_by`.
    async fn terminate(&self, ids: &[InstanceId], skip_os_shutdown: bool, send_by: Instant) -> Result<(), Fault>;
    async fn has(&self, id: &InstanceId, protection: Protection) -> Result<bool, Fault>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Prompt,
    /// Another look at something that is blocked or failing. These share few calls, to leave the tokens to others.
    Troubled,
}

pub struct Cloud {
    limited: Arc<Limited>,
    prompt: Batcher<Sightings>,
    troubled: Batcher<Sightings>,
    plain: Terminator,
    skipping: Option<Terminator>,
    terminated: Mutex<Recent<InstanceId, Instance>>,
}

impl Cloud {
    /// `share` is this replica's fraction of the account's default token buckets.
    pub fn new(ec2: Arc<dyn Ec2>, share: f64) -> Self {
        let limited = Arc::new(Limited::new(ec2, share));
        Self {
            prompt: Batcher::new(Sightings(limited.clone()), DESCRIBE),
            troubled: Batcher::new(Sightings(limited.clone()), DESCRIBE_TROUBLED),
            plain: Terminator::new(limited.clone(), false),
            skipping: None,
            terminated: Mutex::default(),
            limited,
        }
    }

    pub fn skipping_os_shutdown(self) -> Self {
        Self { skipping: Some(Terminator::new(self.limited.clone(), true)), ..self }
    }

    pub async fn sight(&self, id: &InstanceId, zone: Option<&str>, urgency: Urgency) -> Result<Sighted, Fault> {
        if let Some(instance) = self.terminated.lock().get(id) {
            return Ok((Sighting::Seen(instance.clone()), Instant::now()));
        }
        let batches = if urgency == Urgency::Prompt { &self.prompt } else { &self.troubled };
        let (sighting, asked_at) = batches.submit(Wanted { id: id.clone(), zone: zone.map(Into::into) }).await?;
        if let Some(instance) = sighting.instance().filter(|instance| instance.state == State::Terminated) {
            self.terminated.lock().insert(id.clone(), instance.clone());
        }
        Ok((sighting, asked_at))
    }

    /// The sighting of each instance, given with its zone.
    pub async fn sight_all(&self, instances: &[(&InstanceId, Option<&str>)]) -> Vec<Result<Sighting, Fault>> {
        let sightings = join_all(instances.iter().map(|(id, zone)| self.sight(id, *zone, Urgency::Prompt))).await;
        sightings.into_iter().map(|sighted| sighted.map(|(sighting, _)| sighting)).collect()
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
