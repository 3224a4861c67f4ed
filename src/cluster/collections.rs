//! The real API server's lists and watches of whole collections.

use super::{
    Api, Cache, Changes, Collection, Kube, PodChange,
    client::{ATTACHMENTS, BUDGETS, CLAIMS, Call, NODES, PODS, Selection},
    stream::Detail,
};
use crate::model::{Attachment, Budget, Claim, Fault, Node};
use async_trait::async_trait;
use futures::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::time::Duration;
use tokio::time::sleep;

/// A kind that is listed whole.
pub trait Listed: DeserializeOwned + Send + 'static {
    const PATH: &str;
}

impl Listed for Claim {
    const PATH: &str = CLAIMS;
}

impl Listed for Node {
    const PATH: &str = NODES;
}

impl Listed for Attachment {
    const PATH: &str = ATTACHMENTS;
}

impl Listed for Budget {
    const PATH: &str = BUDGETS;
}

impl Kube {
    /// Lists once, for a command that should fail where `run` would wait.
    pub async fn load(&self, cache: &Cache) -> Result<(), Fault> {
        cache.load(self.claims().await?);
        cache.load(self.nodes().await?);
        cache.load::<Attachment>(self.list(Call::LIST, ATTACHMENTS, Selection::All).await?);
        Ok(())
    }

    /// An absent CRD has no objects, and no version.
    fn unless_absent(&self, version: Result<String, Fault>) -> Result<String, Fault> {
        version.or_else(|fault| if self.is_absent_crd(&fault) { Ok(String::new()) } else { Err(fault) })
    }
}

#[async_trait]
impl<T: Listed> Collection<T> for Kube {
    async fn list_all(&self, take: &mut (dyn FnMut(T) + Send)) -> Result<String, Fault> {
        self.unless_absent(self.for_each(Call::FILL_CACHE, T::PATH, Selection::All, take).await)
    }

    async fn latest_version(&self) -> Result<String, Fault> {
        let nothing = Selection::Field("metadata.name", "nodeclaim-reaper-no-such-object");
        self.unless_absent(self.for_each(Call::CHECK_CACHE, T::PATH, nothing, drop::<Value>).await)
    }

    async fn watch_from(&self, version: &str, lasts: Duration) -> Result<Changes<T>, Fault> {
        match self.open_watch(T::PATH, Selection::All, version, lasts, Detail::Whole).await {
            Err(fault) if self.is_absent_crd(&fault) => {
                Ok(stream::once(sleep(lasts)).filter_map(|()| async { None }).boxed())
            }
            opened => opened,
        }
    }
}

#[async_trait]
impl Collection<PodChange> for Kube {
    /// Only the changes from now on matter, so no pod is listed.
    async fn list_all(&self, _: &mut (dyn FnMut(PodChange) + Send)) -> Result<String, Fault> {
        Collection::<PodChange>::latest_version(self).await
    }

    async fn latest_version(&self) -> Result<String, Fault> {
        let page = self.get::<Value>(Call::CHECK_CACHE, &format!("{PODS}?limit=1")).await?.unwrap_or_default();
        let version = page["metadata"]["resourceVersion"].as_str().map(Into::into);
        version.ok_or_else(|| Fault::unavailable("a list of pods has no resourceVersion"))
    }

    async fn watch_from(&self, version: &str, lasts: Duration) -> Result<Changes<PodChange>, Fault> {
        self.open_watch(PODS, Selection::All, version, lasts, Detail::Metadata).await
    }
}
