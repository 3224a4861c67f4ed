//! The watch of one Node's pods. It shows every change, but may be late or break.

use super::{
    line::{Line, Service},
    world::{chance, up_to},
};
use futures::{StreamExt, stream};
use nodeclaim_reaper::{
    cluster::{Changes, Seen},
    model::{Fault, Pod},
};
use tokio::time::sleep;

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
