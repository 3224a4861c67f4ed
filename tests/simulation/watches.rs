//! The watches that a drain opens. They show every change, but may be late, break or be denied.

use super::{
    line::{Line, Service},
    world::{chance, up_to},
};
use futures::{StreamExt, stream};
use nodeclaim_reaper::{
    cluster::{Cache, Changes, Seen},
    model::{Fault, Pod, secs},
};
use std::sync::Arc;
use tokio::time::{sleep, sleep_until};

/// The first difference between `known` and `now`, which is then made to `known`.
fn next_change(known: &mut Vec<Pod>, now: &[Pod]) -> Option<Seen<Pod>> {
    if let Some(changed) = now.iter().find(|pod| !known.contains(pod)) {
        known.retain(|pod| pod.uid != changed.uid);
        known.push(changed.clone());
        return Some(Seen::Applied(changed.clone()));
    }
    let gone = known.iter().position(|pod| !now.contains(pod))?;
    Some(Seen::Deleted(known.remove(gone)))
}

pub fn pod_changes(line: Line, node: String, listed: Vec<Pod>) -> Changes<Pod> {
    let next = |(line, node, mut known): (Line, String, Vec<Pod>)| async move {
        let changed = line.world.lock().pods_changed.clone();
        loop {
            let (notified, pods) = (changed.notified(), line.world.lock().pods_on(&node));
            let Some(seen) = next_change(&mut known, &pods) else {
                notified.await;
                continue;
            };
            let faults = line.world.lock().faults;
            if line.has_lost(Service::Api) || chance(faults.relist) {
                return Err(Fault::unavailable("the watch broke"));
            }
            if chance(faults.stale_cache) {
                sleep(up_to(20)).await;
            }
            line.thaw().await;
            return Ok(Some((seen, (line, node, known))));
        }
    };
    stream::try_unfold((line, node, listed), next).boxed()
}

/// Never returns.
pub async fn budgets(line: Line, cache: Arc<Cache>) {
    let changed = line.world.lock().pods_changed.clone();
    cache.budgets.demand.until_wanted().await;
    while line.world.lock().may_watch {
        let faults = line.world.lock().faults;
        if chance(faults.relist) {
            cache.budgets.forget();
            sleep(up_to(10)).await;
        } else if chance(faults.stale_cache) {
            sleep(up_to(20)).await;
        }
        line.thaw().await;
        let notified = changed.notified();
        let (budgets, next_opening) = {
            let world = line.world.lock();
            let openings = world.tenants.iter().map(|tenant| tenant.pinned_until).filter(|at| *at > world.now());
            let soon = world.now() + secs(3600);
            (world.budgets(), world.clock.instant_of(openings.fold(soon, Ord::min)))
        };
        cache.budgets.load(budgets);
        tokio::select! {
            biased;
            () = notified => {}
            () = sleep_until(next_opening) => {}
        }
    }
    std::future::pending().await
}
