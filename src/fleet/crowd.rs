//! Whether tenants hold so many claims that each must be looked at seldom and cheaply.

use crate::{cluster::Cache, model::secs};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::{sync::Semaphore, time::Instant};

const MOST_POLLED: usize = 250;
const COUNT_EVERY: Duration = secs(2);
/// Where the API server cannot list from its cache, each read scans every pod.
const READS_AT_ONCE: usize = 2;

pub struct Crowd {
    /// More held claims than this are a crowd.
    pub most_polled: usize,
    last_count: Mutex<Option<(usize, Instant)>>,
    /// A resync brings them all at once, and a new deletion's reads must not wait behind theirs.
    pub(super) reads: Semaphore,
}

impl Default for Crowd {
    fn default() -> Self {
        Self { most_polled: MOST_POLLED, last_count: Mutex::new(None), reads: Semaphore::new(READS_AT_ONCE) }
    }
}

impl Crowd {
    /// Never while the budgets are not watched, since only polling would then see one open.
    pub(super) fn is_there(&self, cache: &Cache) -> bool {
        let mut last_count = self.last_count.lock();
        last_count.take_if(|(_, at)| at.elapsed() >= COUNT_EVERY);
        let (held, _) = *last_count.get_or_insert_with(|| {
            let reasons = cache.terminating().into_iter().filter_map(|claim| claim.conditions.block_reason());
            (reasons.filter(|reason| reason.is_tenants_choice()).count(), Instant::now())
        });
        if held > self.most_polled {
            cache.budgets.demand.want();
        }
        held > self.most_polled && cache.budgets.is_current()
    }
}
