//! The cluster's budgets, which are watched only while they hold up a drain.

use super::{Call, Kube, Seen, Selection, client::BUDGETS, demand::Demand, wire::BudgetObject};
use crate::{
    model::{Budget, Code, Fault, mins},
    runtime::Outage,
};
use futures::StreamExt;
use parking_lot::RwLock;
use std::{collections::BTreeMap, time::Duration};
use tokio::{
    sync::{Notify, futures::Notified},
    time::{Instant, sleep, sleep_until},
};
use tracing::debug;

/// Longer than any delay between two passes.
const LINGER: Duration = mins(20);
const WATCH: Duration = mins(1);
/// How long a refusal by RBAC is believed.
pub const ASK_AGAIN_AFTER: Duration = mins(5);

/// By namespace, and then by name.
type ByName = BTreeMap<String, BTreeMap<String, Budget>>;

pub struct WatchedBudgets {
    /// `None` while no watch keeps them current.
    budgets: RwLock<Option<ByName>>,
    changed: Notify,
    pub demand: Demand,
}

impl Default for WatchedBudgets {
    fn default() -> Self {
        Self { budgets: RwLock::default(), changed: Notify::new(), demand: Demand::lingering(LINGER) }
    }
}

impl WatchedBudgets {
    pub fn is_current(&self) -> bool {
        self.budgets.read().is_some()
    }

    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// `None` unless they are current.
    pub fn of_namespace(&self, namespace: &str) -> Option<Vec<Budget>> {
        Some(self.budgets.read().as_ref()?.get(namespace).into_iter().flat_map(BTreeMap::values).cloned().collect())
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<Budget> {
        self.budgets.read().as_ref()?.get(namespace)?.get(name).cloned()
    }

    pub fn load(&self, budgets: Vec<Budget>) {
        let mut all = ByName::new();
        for budget in budgets {
            all.entry(budget.namespace.clone()).or_default().insert(budget.name.clone(), budget);
        }
        *self.budgets.write() = Some(all);
        self.changed.notify_waiters();
    }

    pub fn forget(&self) {
        *self.budgets.write() = None;
        self.changed.notify_waiters();
    }

    fn replace(&self, (namespace, name): (String, String), budget: Option<Budget>) {
        if let Some(all) = &mut *self.budgets.write() {
            let budgets = all.entry(namespace.clone()).or_default();
            budgets.remove(&name);
            budgets.extend(budget.map(|budget| (name, budget)));
            if budgets.is_empty() {
                all.remove(&namespace);
            }
        }
        self.changed.notify_waiters();
    }
}

impl Kube {
    /// Drains work without this, so its failure is not the replica's. Never returns.
    pub(super) async fn watch_budgets(&self, watched: &WatchedBudgets) {
        let mut outage = Outage::default();
        loop {
            watched.demand.until_wanted().await;
            let result = self.follow_budgets(watched, &mut outage).await;
            watched.forget();
            let Err(fault) = result else { continue };
            debug!(%fault, "cannot watch the budgets");
            if fault.code == Code::Denied { sleep(ASK_AGAIN_AFTER).await } else { outage.pause(&fault).await }
        }
    }

    /// Returns once they are no longer wanted.
    async fn follow_budgets(&self, watched: &WatchedBudgets, outage: &mut Outage) -> Result<(), Fault> {
        let mut listed = vec![];
        let take = |budget: BudgetObject| listed.extend(budget.read());
        let mut version = self.for_each(Call::FILL_CACHE, BUDGETS, Selection::All, take).await?;
        let mut listed = Some(listed);
        while watched.demand.is_wanted() {
            let started = Instant::now();
            let mut changes = self.open_counted_watch::<BudgetObject>(BUDGETS, Selection::All, &version, WATCH).await?;
            // Only now is it known that RBAC lets us keep them current.
            listed.take().into_iter().for_each(|listed| watched.load(listed));
            while let Some(seen) = changes.next().await {
                version = match seen? {
                    Seen::Applied(budget) => {
                        let version = budget.version();
                        watched.replace(budget.key(), budget.read());
                        version
                    }
                    Seen::Deleted(budget) => {
                        watched.replace(budget.key(), None);
                        budget.version()
                    }
                    Seen::Bookmark(version) => version,
                };
            }
            outage.end();
            // A server that is shutting down ends each watch at once.
            sleep_until(started + Duration::from_secs(1)).await;
        }
        Ok(())
    }
}
