//! Waits for what a pass has said would end its pause.

use super::Scheduler;
use crate::{
    cluster::{Seen, Store, Stored, is_newer},
    model::{Budget, Code, Fault},
    policy::{Awaited, MoveWait, PodWait},
    runtime::Outage,
};
use futures::StreamExt;
use std::future::pending;
use tracing::debug;

/// Each watch is a connection. Further Nodes wait for one to end.
pub const MOST_WATCHED_NODES: usize = 256;

impl Scheduler {
    /// It may never come, so the caller needs a limit of its own.
    pub(super) async fn until_it_comes(&self, awaited: Option<Awaited>) {
        match awaited {
            None | Some(Awaited::Time) => pending().await,
            Some(Awaited::Attachments(wait)) => {
                self.cluster.cache.attachments.until(|attachments| wait.is_over(|name| attachments.named(name))).await
            }
            Some(Awaited::Taint(name)) => {
                self.cluster.cache.nodes.until(|nodes| nodes.named(&name).is_some_and(|node| node.is_tainted())).await
            }
            Some(Awaited::Moves(wait)) => self.watch_moves(&wait).await,
            Some(Awaited::Pods(wait)) => self.until_pods_leave(Some(*wait)).await,
        }
    }

    async fn until_pods_leave(&self, wait: Option<PodWait>) {
        let Some(wait) = wait else { return pending().await };
        // With no watch to be had, the Node is polled.
        if let Err(fault) = self.watch_pods(wait).await {
            debug!(%fault, "cannot watch a Node's pods");
            Outage::default().pause(&fault).await;
        }
    }

    async fn watch_moves(&self, wait: &MoveWait) {
        let cache = &self.cluster.cache;
        cache.budgets.feed.want();
        let has_changed = |budgets: &Store<Budget>| {
            wait.budgets.iter().any(|seen| {
                budgets
                    .named(&seen.name())
                    .is_some_and(|now| is_newer(&*now, seen) && MoveWait::is_ended_by(seen, &now))
            })
        };
        tokio::select! {
            biased;
            () = cache.budgets.until(has_changed) => {}
            () = cache.nodes.until(|nodes| wait.has_its_turn(|name| nodes.named(name))) => {}
            () = self.until_pods_leave(wait.replaced.clone()) => {}
        }
    }

    /// Returns once the wait is over, or the watch is.
    async fn watch_pods(&self, mut wait: PodWait) -> Result<(), Fault> {
        let (cluster, feed) = (&self.cluster, &self.cluster.cache.pods.feed);
        if feed.is_denied() {
            return Err(Fault::permanent("RBAC does not allow it"));
        }
        let _place = self.watched_nodes.acquire().await;
        let opened = cluster.api.watch_pods(&wait.node, &wait.version).await;
        if opened.as_ref().is_err_and(|fault| fault.code == Code::Denied) {
            feed.note_denial("pods");
        }
        let mut changes = opened?;
        while let Some(seen) = changes.next().await {
            let (pod, still_exists) = match seen? {
                Seen::Applied(pod) => (pod, true),
                Seen::Deleted(pod) => (pod, false),
                Seen::Bookmark(_) => continue,
            };
            // A terminate may follow soon, and should not have to wait for its proof.
            cluster.cache.want_proofs();
            if wait.is_ended_by(&pod, still_exists, cluster.clock.now()) {
                return Ok(());
            }
        }
        Err(Fault::unavailable("the watch has ended"))
    }
}
