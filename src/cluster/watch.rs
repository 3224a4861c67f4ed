//! Keeps the cache current, and on demand proves that it is caught up.
//!
//! There are two proofs. A change that is newer than a consistent read shows that all before the read has come. In a
//! quiet cluster, so does a short watch that the server ends with nothing to report.

use super::{Api, Cache, Collection, PodChange, Seen, cache::Cached, feed::Feed};
use crate::{
    model::{Attachment, Budget, Claim, Code, Fault, Node, secs},
    runtime::{Outage, RECHECK},
    telemetry::{Dependency, Health},
};
use futures::StreamExt;
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

/// Short enough that a leader whose watch has silently died is replaced within 30 s.
const WATCH: Duration = secs(10);
const PROVING_WATCH: Duration = secs(1);

/// Never returns.
pub async fn watch(api: &dyn Api, cache: &Cache, health: &Health) {
    tokio::join!(
        watch_claims_and_nodes(api, cache, health),
        Watch::<Attachment> { collection: api, cache, health }.keep_current(),
        Watch::<Budget> { collection: api, cache, health }.keep_current(),
        Watch::<PodChange> { collection: api, cache, health }.keep_current(),
    );
}

/// Never returns.
pub async fn watch_claims_and_nodes(api: &dyn Api, cache: &Cache, health: &Health) {
    tokio::join!(
        Watch::<Claim> { collection: api, cache, health }.keep_current(),
        Watch::<Node> { collection: api, cache, health }.keep_current(),
    );
}

/// Where in the cache the objects of one kind go.
trait Watched: Sized + Send + 'static {
    const RESOURCE: &str;

    fn feed(cache: &Cache) -> &Feed;
    /// Returns its name and version.
    fn note(self, cache: &Cache, still_exists: bool) -> (String, String);
    /// Ends a complete list.
    fn retain(cache: &Cache, listed: &BTreeSet<String>);
}

impl<T: Cached> Watched for T {
    const RESOURCE: &str = T::RESOURCE;

    fn feed(cache: &Cache) -> &Feed {
        &T::store(cache).feed
    }

    fn note(self, cache: &Cache, still_exists: bool) -> (String, String) {
        let noted = (self.name(), self.version().to_owned());
        if still_exists {
            cache.apply(self)
        } else {
            cache.remove(Arc::new(self))
        }
        noted
    }

    fn retain(cache: &Cache, listed: &BTreeSet<String>) {
        cache.retain::<T>(listed);
        T::store(cache).changed.notify_waiters();
    }
}

impl Watched for PodChange {
    const RESOURCE: &str = "pods";

    fn feed(cache: &Cache) -> &Feed {
        &cache.pods.feed
    }

    fn note(self, cache: &Cache, _: bool) -> (String, String) {
        cache.pods.note(self.uid);
        (String::new(), self.version)
    }

    fn retain(_: &Cache, _: &BTreeSet<String>) {}
}

struct Watch<'a, T> {
    collection: &'a dyn Collection<T>,
    cache: &'a Cache,
    health: &'a Health,
}

impl<T: Watched> Watch<'_, T> {
    /// Every failure ends in a new list, because only its end tells us that we are current again.
    async fn keep_current(self) {
        let (feed, mut outage) = (T::feed(self.cache), Outage::default());
        loop {
            if let Some(demand) = &feed.on_demand {
                demand.until_wanted().await;
            }
            if feed.is_denied() {
                sleep(RECHECK).await;
                continue;
            }
            let followed = self.follow(&mut outage).await;
            feed.set_current(false);
            let Err(fault) = followed else { continue };
            let fault = Fault { message: format!("watching {}: {fault}", T::RESOURCE), ..fault };
            match feed.on_demand {
                None => self.health.report(Dependency::Cache, Some(&fault)),
                // Drains work without it, so its failure is not the replica's.
                Some(_) if fault.code == Code::Denied => feed.note_denial(T::RESOURCE),
                Some(_) => debug!(%fault, "a watch has failed"),
            }
            outage.pause(&fault).await;
        }
    }

    /// Returns once the watch is no longer wanted.
    async fn follow(&self, outage: &mut Outage) -> Result<(), Fault> {
        let (feed, mut version) = (T::feed(self.cache), self.relist().await?);
        while feed.is_wanted() {
            let started = Instant::now();
            if feed.proofs.is_wanted() {
                let latest = self.collection.latest_version().await?;
                self.watch_once(&mut version, Some((latest, started))).await?;
            } else {
                tokio::select! {
                    biased;
                    () = feed.proofs.until_wanted() => continue,
                    watched = self.watch_once(&mut version, None) => watched?,
                }
            }
            outage.end();
            // A server that is shutting down ends each watch at once.
            sleep_until(started + PROVING_WATCH).await;
        }
        Ok(())
    }

    /// Returns the version to watch from.
    async fn relist(&self) -> Result<String, Fault> {
        let (started, mut listed) = (Instant::now(), BTreeSet::new());
        let version =
            self.collection.list_all(&mut |object| _ = listed.insert(object.note(self.cache, true).0)).await?;
        T::retain(self.cache, &listed);
        T::feed(self.cache).advance(started);
        if self.cache.is_current() {
            self.health.report(Dependency::Cache, None);
        }
        Ok(version)
    }

    /// `latest` is a version to prove the cache against, and when it was asked for.
    async fn watch_once(&self, version: &mut String, latest: Option<(String, Instant)>) -> Result<(), Fault> {
        let lasts = if latest.is_some() { PROVING_WATCH } else { WATCH };
        let (feed, opened, mut quiet) = (T::feed(self.cache), Instant::now(), true);
        let mut changes = self.collection.watch_from(version, lasts).await?;
        let answered = Instant::now();
        loop {
            if let Some((latest, asked_at)) = &latest
                && has_reached(version, latest)
            {
                feed.advance(*asked_at);
            }
            let Some(seen) = changes.next().await.transpose()? else { break };
            quiet &= matches!(seen, Seen::Bookmark(_));
            *version = match seen {
                Seen::Applied(object) => object.note(self.cache, true).1,
                Seen::Deleted(object) => object.note(self.cache, false).1,
                Seen::Bookmark(version) => version,
            };
        }
        // One that was slow to open and then closed at once has shown nothing.
        if quiet && opened.elapsed() >= lasts && answered.elapsed() >= lasts / 2 {
            feed.advance(opened + lasts);
        }
        Ok(())
    }
}

fn has_reached(version: &str, latest: &str) -> bool {
    matches!((version.parse::<u64>(), latest.parse()), (Ok(version), Ok(latest)) if version >= latest)
}
