//! Fills the cache from the API server, and on demand proves that it is caught up.
//!
//! There are two proofs. A change that is newer than a consistent read shows that all before the read has come. In a
//! quiet cluster, so does a short watch that the server ends with nothing to report.

use super::{
    Api, Cache, Kube, Seen,
    cache::Cached,
    client::{ATTACHMENTS, CLAIMS, Call, NODES, Selection},
};
use crate::{
    model::{Attachment, Claim, Fault, Node, secs},
    runtime::Outage,
    telemetry::{ApiCall, Dependency},
};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until};

/// Short enough that a leader whose watch has silently died is replaced within 30 s.
const WATCH: Duration = secs(10);
const PROVING_WATCH: Duration = secs(1);

impl Kube {
    /// Lists once, for a command that should fail where `run` would wait.
    pub async fn load(&self, cache: &Cache) -> Result<(), Fault> {
        cache.load(self.claims().await?);
        cache.load(self.nodes().await?);
        cache.load::<Attachment>(self.list(Call::LIST, ATTACHMENTS, Selection::All).await?);
        Ok(())
    }

    /// Never returns.
    pub async fn watch(&self, cache: &Cache) {
        tokio::join!(
            self.keep_current::<Claim>(cache, CLAIMS),
            self.keep_current::<Node>(cache, NODES),
            self.keep_current::<Attachment>(cache, ATTACHMENTS),
            self.watch_budgets(&cache.budgets),
        );
    }

    /// Every failure ends in a new list, because only its end tells us that we are current again.
    async fn keep_current<T: Cached + DeserializeOwned>(&self, cache: &Cache, path: &str) {
        let mut outage = Outage::default();
        loop {
            let Err(fault) = self.follow::<T>(cache, path, &mut outage).await;
            T::store(cache).set_current(false);
            let fault = Fault { message: format!("watching {path}: {fault}"), ..fault };
            self.telemetry.health.report(Dependency::Cache, Some(&fault));
            outage.pause(&fault).await;
        }
    }

    async fn follow<T: Cached + DeserializeOwned>(
        &self,
        cache: &Cache,
        path: &str,
        outage: &mut Outage,
    ) -> Result<Infallible, Fault> {
        let mut version = self.relist::<T>(cache, path).await?;
        let freshness = &T::store(cache).freshness;
        loop {
            let started = Instant::now();
            let watched = if freshness.demand.is_wanted() {
                let latest = self.latest_version(path).await?;
                self.watch_once::<T>(cache, path, &mut version, Some((latest, started))).await
            } else {
                tokio::select! {
                    watched = self.watch_once::<T>(cache, path, &mut version, None) => watched,
                    () = freshness.demand.until_wanted() => continue,
                }
            };
            self.telemetry.metrics.count_api_call(ApiCall::Watch, &watched);
            watched?;
            outage.end();
            // A server that is shutting down ends each watch at once.
            sleep_until(started + PROVING_WATCH).await;
        }
    }

    /// Returns the version to watch from.
    async fn relist<T: Cached + DeserializeOwned>(&self, cache: &Cache, path: &str) -> Result<String, Fault> {
        let (started, mut listed) = (Instant::now(), BTreeSet::new());
        let apply = |object: T| {
            listed.insert(object.meta().name.clone());
            cache.apply(object);
        };
        let version = self.for_each(Call::FILL_CACHE, path, Selection::All, apply).await;
        if version.as_ref().err().is_none_or(|fault| self.is_absent_crd(fault)) {
            cache.retain::<T>(&listed);
            T::store(cache).freshness.advance(started);
        }
        if version.is_ok() && cache.is_current() {
            self.telemetry.health.report(Dependency::Cache, None);
        }
        version
    }

    /// A consistent list of nothing, for its version alone.
    async fn latest_version(&self, path: &str) -> Result<String, Fault> {
        let nothing = Selection::Field("metadata.name", "nodeclaim-reaper-no-such-object");
        self.for_each(Call::CHECK_CACHE, path, nothing, drop::<Value>).await
    }

    /// `latest` is a version to prove the cache against, and when it was asked for.
    async fn watch_once<T: Cached + DeserializeOwned>(
        &self,
        cache: &Cache,
        path: &str,
        version: &mut String,
        latest: Option<(String, Instant)>,
    ) -> Result<(), Fault> {
        let lasts = if latest.is_some() { PROVING_WATCH } else { WATCH };
        let freshness = &T::store(cache).freshness;
        let (opened, mut quiet) = (Instant::now(), true);
        let mut changes = self.open_watch::<T>(path, Selection::All, version, lasts).await?;
        let answered = Instant::now();
        loop {
            if let Some((latest, asked_at)) = &latest
                && has_reached(version, latest)
            {
                freshness.advance(*asked_at);
            }
            let Some(seen) = changes.next().await.transpose()? else { break };
            quiet &= matches!(seen, Seen::Bookmark(_));
            *version = apply(cache, seen);
        }
        // One that was slow to open and then closed at once has shown nothing.
        if quiet && opened.elapsed() >= lasts && answered.elapsed() >= lasts / 2 {
            freshness.advance(opened + lasts);
        }
        Ok(())
    }
}

/// Returns the version of the event.
fn apply<T: Cached>(cache: &Cache, seen: Seen<T>) -> String {
    match seen {
        Seen::Applied(object) => {
            let version = object.meta().version.clone();
            cache.apply(object);
            version
        }
        Seen::Deleted(object) => {
            let version = object.meta().version.clone();
            cache.remove(Arc::new(object));
            version
        }
        Seen::Bookmark(version) => version,
    }
}

fn has_reached(version: &str, latest: &str) -> bool {
    matches!((version.parse::<u64>(), latest.parse()), (Ok(version), Ok(latest)) if version >= latest)
}
