//! Every change to the cluster with its version, and the lists and watches that the production cache is filled from.

use super::{
    line::{Line, Service},
    world::{World, chance, up_to},
};
use async_trait::async_trait;
use futures::{StreamExt, stream};
use nodeclaim_reaper::{
    cluster::{Changes, Collection, PodChange, Seen},
    model::{Attachment, Budget, Claim, DENIED, Fault, Node, Pod, Uid, secs},
};
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout_at},
};

pub struct Log<T> {
    /// By version, with whether the object still exists.
    changes: BTreeMap<u64, (T, bool)>,
    grown: Arc<Notify>,
}

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self { changes: BTreeMap::new(), grown: Arc::default() }
    }
}

impl<T> Log<T> {
    pub fn add(&mut self, version: u64, object: T, still_exists: bool) {
        self.changes.insert(version, (object, still_exists));
        self.grown.notify_waiters();
    }
}

#[derive(Default)]
pub struct History {
    pub claims: Log<Claim>,
    pub nodes: Log<Node>,
    pub attachments: Log<Attachment>,
    budgets: Log<Budget>,
    pods: Log<PodChange>,
    /// As the last two logs have them.
    logged_budgets: BTreeMap<Uid, Budget>,
    logged_pods: BTreeMap<Uid, Pod>,
}

impl World {
    /// Tenants are changed in place, and budgets follow from them. So their logs are made by comparing.
    fn log_tenants(&mut self) {
        let budgets: BTreeMap<_, _> = self.budgets().into_iter().map(|budget| (budget.uid.clone(), budget)).collect();
        let before = std::mem::replace(&mut self.history.logged_budgets, budgets.clone());
        let gone = before.iter().filter(|(uid, _)| !budgets.contains_key(uid)).map(|(_, budget)| (budget, false));
        let new = budgets.iter().filter(|(uid, now)| before.get(uid) != Some(now)).map(|(_, budget)| (budget, true));
        for (budget, still_exists) in gone.chain(new) {
            let version = self.next_serial();
            self.history.budgets.add(version, Budget { version: version.to_string(), ..budget.clone() }, still_exists);
        }
        let pods: BTreeMap<_, _> =
            self.tenants.iter().map(|tenant| (tenant.pod.uid.clone(), tenant.pod.clone())).collect();
        let before = std::mem::replace(&mut self.history.logged_pods, pods.clone());
        for uid in before.keys().chain(pods.keys()).filter(|uid| before.get(uid) != pods.get(uid)) {
            let version = self.next_serial();
            let change = PodChange { uid: uid.clone(), version: version.to_string() };
            self.history.pods.add(version, change, pods.contains_key(uid));
        }
    }
}

pub trait Logged: Clone + Send + Sync + 'static {
    /// RBAC may deny the watch of such a kind.
    const IS_TENANTS: bool = false;

    fn log(world: &World) -> &Log<Self>;
    fn all(world: &World) -> Vec<Self>;
}

macro_rules! logged {
    ($kind:ty, $field:ident) => {
        impl Logged for $kind {
            fn log(world: &World) -> &Log<Self> {
                &world.history.$field
            }

            fn all(world: &World) -> Vec<Self> {
                world.$field.values().cloned().collect()
            }
        }
    };
}

logged!(Claim, claims);
logged!(Node, nodes);
logged!(Attachment, attachments);

impl Logged for Budget {
    const IS_TENANTS: bool = true;

    fn log(world: &World) -> &Log<Self> {
        &world.history.budgets
    }

    fn all(world: &World) -> Vec<Self> {
        world.budgets()
    }
}

impl Logged for PodChange {
    const IS_TENANTS: bool = true;

    fn log(world: &World) -> &Log<Self> {
        &world.history.pods
    }

    fn all(_: &World) -> Vec<Self> {
        vec![]
    }
}

impl Line {
    async fn read_collection<R>(&self, read: impl FnOnce(&mut World) -> R) -> Result<R, Fault> {
        if self.has_lost(Service::Watch) {
            return Err(Fault::unavailable("unreachable"));
        }
        self.thaw().await;
        Ok(read(&mut self.world.lock()))
    }

    /// In order, as a watch is, and sometimes far behind. `None` once the server has ended the watch.
    async fn next_change<T: Logged>(&self, after: u64, ends: Instant) -> Result<Option<(Seen<T>, u64)>, Fault> {
        let (grown, tenants_changed) = {
            let world = self.world.lock();
            (T::log(&world).grown.clone(), world.pods_changed.clone())
        };
        loop {
            let (grown, tenants_changed) = (grown.notified(), tenants_changed.notified());
            let read = self.read_collection(|world| {
                if T::IS_TENANTS && T::log(world).changes.range(after + 1..).next().is_none() {
                    world.log_tenants();
                }
                let next =
                    T::log(world).changes.range(after + 1..).next().map(|(version, change)| (*version, change.clone()));
                let openings = world.tenants.iter().map(|tenant| tenant.pinned_until);
                let opening =
                    openings.filter(|at| T::IS_TENANTS && *at > world.now() && *at < world.now() + secs(60)).min();
                (next, opening.map_or(ends, |at| world.clock.instant_of(at).min(ends)), world.faults)
            });
            let read = read.await.ok().filter(|(next, _, faults)| next.is_none() || !chance(faults.relist));
            let Some((next, look_again, faults)) = read else {
                self.world.lock().note(format_args!("a watch breaks"));
                // It dies in silence, and is noticed only once it is overdue.
                sleep_until(ends + secs(5)).await;
                return Err(Fault::unavailable("the watch did not end in time"));
            };
            if let Some((version, (object, still_exists))) = next {
                if chance(faults.stale_cache) {
                    sleep(up_to(20)).await;
                }
                self.thaw().await;
                return Ok(Some((if still_exists { Seen::Applied(object) } else { Seen::Deleted(object) }, version)));
            }
            if Instant::now() >= ends {
                return Ok(None);
            }
            let _ = timeout_at(look_again, if T::IS_TENANTS { tenants_changed } else { grown }).await;
        }
    }
}

#[async_trait]
impl<T: Logged> Collection<T> for Line {
    async fn list_all(&self, take: &mut (dyn FnMut(T) + Send)) -> Result<String, Fault> {
        let (all, version) = self
            .read_collection(|world| {
                world.log_tenants();
                (T::all(world), world.next_serial())
            })
            .await?;
        all.into_iter().for_each(take);
        Ok(version.to_string())
    }

    async fn latest_version(&self) -> Result<String, Fault> {
        self.read_collection(|world| world.next_serial().to_string()).await
    }

    async fn watch_from(&self, version: &str, lasts: Duration) -> Result<Changes<T>, Fault> {
        if T::IS_TENANTS && !self.world.lock().may_watch {
            return Err(Fault::new(DENIED.0, DENIED.1, "cannot watch"));
        }
        let (line, ends) = (self.clone(), Instant::now() + lasts);
        let next = move |after| {
            let line = line.clone();
            async move { line.next_change(after, ends).await }
        };
        Ok(stream::try_unfold(version.parse().unwrap(), next).boxed())
    }
}
