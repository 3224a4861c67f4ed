//! One life of one replica, and what befalls its calls.

use super::world::{Shared, World, chance, up_to};
use jiff::Timestamp;
use nodeclaim_reaper::{
    fleet::Stop,
    model::{Class, Code, Fault, InstanceId, TimeExt, secs},
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, future::pending, ops::Range, sync::Arc, time::Duration};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// What a replica can lose while its Lease calls still pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Api,
    Watch,
    Ec2,
    Queue,
    /// Sends alone. Losing the queue loses these too.
    Sending,
}

/// The trouble of one replica alone.
#[derive(Clone, Debug, Default)]
pub struct Plight {
    pub lost: Option<(Service, Range<Timestamp>)>,
    /// Meanwhile nothing leaves the process, and what was on its way to it waits.
    pub frozen: Range<Timestamp>,
    /// When it gets SIGTERM.
    pub stops_after: Option<Duration>,
    pub killed_after: Option<Duration>,
}

#[derive(Default)]
pub struct Life {
    /// When EC2 last showed it each instance.
    pub described: BTreeMap<InstanceId, Timestamp>,
    pub abandoned_at: Option<Timestamp>,
}

/// It implements each trait through which the production code reaches outside.
#[derive(Clone)]
pub struct Line {
    pub world: Shared,
    pub crashed: CancellationToken,
    pub stop: Stop,
    pub life: Arc<Mutex<Life>>,
    /// Whether its user takes this cluster for another.
    pub is_mistaken: bool,
    plight: Plight,
}

impl Line {
    pub fn new(world: Shared, plight: Plight) -> Self {
        Self {
            world,
            crashed: Default::default(),
            stop: Stop::default(),
            life: Arc::default(),
            is_mistaken: false,
            plight,
        }
    }

    /// The same life of the same replica, toward another cluster.
    pub fn toward(&self, world: Shared, plight: Plight) -> Self {
        Self { crashed: self.crashed.clone(), stop: self.stop.clone(), ..Self::new(world, plight) }
    }

    fn is_unreachable(&self) -> bool {
        let world = self.world.lock();
        world.unreachable_from != Timestamp::MAX && world.now() >= world.unreachable_from
    }

    pub fn has_lost(&self, service: Service) -> bool {
        if matches!(service, Service::Api | Service::Watch) && self.is_unreachable() {
            return true;
        }
        self.plight.lost.as_ref().is_some_and(|(lost, during)| {
            (*lost == service || (*lost, service) == (Service::Queue, Service::Sending))
                && during.contains(&self.world.lock().now())
        })
    }

    /// Waits out a freeze, and says whether there was one. After a crash it never returns.
    pub async fn thaw(&self) -> bool {
        let frozen = &self.plight.frozen;
        let now = Some(&self.world).filter(|_| !frozen.is_empty()).map(|world| world.lock().now());
        let left = now.filter(|now| frozen.contains(now)).map(|now| frozen.end.after(now));
        if let Some(left) = left {
            sleep(left).await;
        }
        if self.crashed.is_cancelled() {
            pending::<()>().await;
        }
        left.is_some()
    }

    async fn travel(&self) {
        let slow = chance(self.world.lock().faults.slow);
        sleep(if slow { up_to(8) } else { Duration::from_millis(fastrand::u64(1..20)) }).await;
    }

    /// A call that the server itself never refuses.
    pub async fn carry_out(&self, service: Service, effect: impl FnOnce(&mut World)) -> Result<(), Fault> {
        self.call(service, |world| {
            effect(world);
            Ok(())
        })
        .await
    }

    /// A call that may be slow or refused, may lose its reply, and may be the last thing that the replica does.
    pub async fn call<T>(
        &self,
        service: Service,
        effect: impl FnOnce(&mut World) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        // Timers cannot be frozen, so a call that one of them starts meanwhile fails unsent.
        let is_cut_off = self.thaw().await || self.has_lost(service);
        let sent_at = self.world.lock().now();
        self.travel().await;
        let faults = self.world.lock().faults;
        if is_cut_off {
            return Err(Fault::unavailable("unreachable"));
        }
        if chance(faults.refused) {
            let throttle = Fault {
                retry_after: chance(0.3).then_some(secs(3)),
                ..Fault::new(Class::Retryable, Code::Throttled, "throttled")
            };
            return Err(if chance(0.5) { throttle } else { Fault::unavailable("refused") });
        }
        let result = {
            let world = &mut *self.world.lock();
            world.sent_at = sent_at;
            world.api_calls += usize::from(service == Service::Api);
            effect(world)
        };
        if chance(faults.crash) {
            self.world.lock().note(format_args!("a replica crashes"));
            self.crashed.cancel();
        }
        self.travel().await;
        self.thaw().await;
        if chance(faults.reply_lost) { Err(Fault::unavailable("no reply")) } else { result }
    }

    /// For Leases and the cache's watches. Those are the commonest calls by far, so they are spared the journey.
    pub async fn call_at_once<T>(&self, effect: impl FnOnce(&mut World) -> Result<T, Fault>) -> Result<T, Fault> {
        let is_cut_off = self.thaw().await || self.is_unreachable();
        let world = &mut *self.world.lock();
        if is_cut_off || chance(world.faults.refused) { Err(Fault::unavailable("refused")) } else { effect(world) }
    }
}
