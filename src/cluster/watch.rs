//! Fills the cache from the API server.

use super::{
    Api, Cache, Kube,
    cache::Cached,
    client::{ATTACHMENTS, CLAIMS, NODES, PAGE_SIZE},
};
use crate::{
    classify,
    queue::schedule::Outage,
    telemetry::{Dependency, HEALTH, METRICS, metrics::count_call},
    termination::{Attachment, Claim, Fault, Node, secs},
    text::chain,
};
use futures::StreamExt;
use kube::{
    Resource,
    core::{ClusterResourceScope, ObjectMeta},
    runtime::watcher::{self, Event, watcher},
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use std::{borrow::Cow, collections::BTreeSet, fmt::Debug, sync::Arc, time::Duration};
use tokio::time::timeout;

const PAGE_TIMEOUT: Duration = secs(20);
/// A watch that has silently died is replaced after this long.
const WATCH_SECONDS: u32 = 30;

/// What kube's watcher needs of an object, beside our own reading of it.
#[derive(Clone, Debug)]
struct Watched<T>(T, ObjectMeta);

impl<'de, T: Cached + DeserializeOwned> Deserialize<'de> for Watched<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = T::deserialize(deserializer)?;
        let meta = ObjectMeta { resource_version: Some(object.meta().version.clone()), ..Default::default() };
        Ok(Self(object, meta))
    }
}

impl<T> Resource for Watched<T> {
    /// The collection's path, which is all that a watch uses.
    type DynamicType = &'static str;
    type Scope = ClusterResourceScope;

    fn url_path(path: &&'static str, _: Option<&str>) -> String {
        (*path).into()
    }

    fn kind<'a>(path: &'a &'static str) -> Cow<'a, str> {
        Self::plural(path)
    }

    fn group<'a>(path: &'a &'static str) -> Cow<'a, str> {
        path.strip_prefix("/apis/").and_then(|rest| rest.split('/').next()).unwrap_or_default().into()
    }

    fn version<'a>(_: &'a &'static str) -> Cow<'a, str> {
        "v1".into()
    }

    fn plural<'a>(path: &'a &'static str) -> Cow<'a, str> {
        path.rsplit('/').next().unwrap_or_default().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.1
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.1
    }
}

impl Kube {
    /// Lists once, for a command that should fail where `run` would wait.
    pub async fn load(&self, cache: &Cache) -> Result<(), Fault> {
        cache.load(self.claims().await?);
        cache.load(self.nodes().await?);
        cache.load::<Attachment>(self.list("list", ATTACHMENTS, None).await?);
        Ok(())
    }

    /// Never returns.
    pub async fn watch(&self, cache: &Cache) {
        tokio::join!(
            self.keep_current::<Claim>(cache, CLAIMS),
            self.keep_current::<Node>(cache, NODES),
            self.keep_current::<Attachment>(cache, ATTACHMENTS),
        );
    }

    /// Every failure ends in a new list, because only its end tells us that we are current again.
    async fn keep_current<T: Cached + DeserializeOwned + Clone + Debug>(&self, cache: &Cache, path: &'static str) {
        let mut outage = Outage::default();
        loop {
            let Err(fault) = self.follow::<T>(cache, path, &mut outage).await;
            T::store(cache).set_current(false);
            let fault = Fault { message: format!("watching {path}: {fault}"), ..fault };
            HEALTH.report(Dependency::Cache, Some(&fault));
            count_call::<()>(&METRICS.api_calls, "watch", &Err(fault.clone()));
            outage.pause(&fault).await;
        }
    }

    async fn follow<T: Cached + DeserializeOwned + Clone + Debug>(
        &self,
        cache: &Cache,
        path: &'static str,
        outage: &mut Outage,
    ) -> Result<std::convert::Infallible, Fault> {
        let api = kube::Api::<Watched<T>>::all_with(self.client.clone(), &path);
        let mut events = watcher(api, watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS)).boxed();
        let mut listing = Some(BTreeSet::new());
        loop {
            let event = match listing {
                Some(_) => timeout(PAGE_TIMEOUT, events.next()).await.ok().flatten(),
                None => events.next().await,
            };
            match event.ok_or_else(|| Fault::unavailable("the API server did not answer in time"))?.map_err(fault_of)? {
                Event::Init => listing = Some(BTreeSet::new()),
                Event::InitApply(Watched(object, _)) => {
                    listing.get_or_insert_default().insert(object.meta().name.clone());
                    cache.apply(object);
                }
                Event::InitDone => {
                    cache.retain::<T>(&listing.take().unwrap_or_default());
                    count_call(&METRICS.api_calls, "watch", &Ok(()));
                    if cache.is_current() {
                        HEALTH.report(Dependency::Cache, None);
                    }
                }
                Event::Apply(Watched(object, _)) => {
                    outage.end();
                    cache.apply(object);
                }
                Event::Delete(Watched(object, _)) => cache.remove(Arc::new(object)),
            }
        }
    }
}

fn fault_of(error: watcher::Error) -> Fault {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => classify::kubernetes(&error),
        WatchError(status) => classify::kubernetes(&kube::Error::Api(status)),
        NoResourceVersion => Fault::unavailable(chain(&error)),
    }
}
