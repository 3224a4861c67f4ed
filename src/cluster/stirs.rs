//! For `--watch`: word of changes to the kinds that no cache holds.

use super::{
    Call, Kube, Seen, Selection,
    client::{BUDGETS, CLAIMS, NODE_POOLS, NODES, PODS},
    errors::is_not_served,
    stream::Detail,
};
use crate::{
    model::{Code, Fault, secs},
    runtime::Outage,
};
use futures::{TryStreamExt, future::try_join_all};
use serde::Deserialize;
use serde_json::Value;
use std::{collections::BTreeMap, convert::Infallible, time::Duration};
use tokio::time::{Instant, sleep_until};

const WATCH: Duration = secs(60);
/// A server that is shutting down ends each watch at once.
const BETWEEN_WATCHES: Duration = secs(1);

pub enum Stir {
    /// On that Node.
    Pod(String),
    /// A budget or a NodePool has changed, or a change may have been missed.
    Anything,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    generation: i64,
    resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    disruptions_allowed: i64,
}

/// Of each budget or NodePool that has changed: its generation, and whether it allows an eviction.
#[derive(Default)]
struct Known(BTreeMap<String, (i64, bool)>);

impl Known {
    /// Their status changes with every pod or Node, and that is seldom news.
    fn is_news(&mut self, Object { metadata, status, .. }: &Object, still_exists: bool) -> bool {
        let (before, now) = (self.0.remove(&metadata.uid), (metadata.generation, status.disruptions_allowed > 0));
        self.0.extend(still_exists.then(|| (metadata.uid.clone(), now)));
        !still_exists || before != Some(now)
    }
}

impl Kube {
    /// Returns only if RBAC refuses a watch that `--watch` needs. Each watch begins with a `Stir::Anything`.
    pub async fn report_stirs(&self, of_nodepools: bool, stirred: &impl Fn(Stir)) -> Result<(), Fault> {
        for path in [CLAIMS, NODES] {
            match self
                .open_watch::<Value>(path, Selection::Field("metadata.name", "none"), "", WATCH, Detail::Metadata)
                .await
            {
                Err(fault) if fault.code == Code::Denied => return Err(fault),
                Ok(_) | Err(_) => {}
            }
        }
        let paths = [PODS, BUDGETS].into_iter().chain(of_nodepools.then_some(NODE_POOLS));
        try_join_all(paths.map(|path| self.keep_reporting(path, stirred))).await.map(drop)
    }

    async fn keep_reporting(&self, path: &str, stirred: &impl Fn(Stir)) -> Result<(), Fault> {
        let mut outage = Outage::default();
        loop {
            let Err(fault) = self.report_until_broken(path, stirred, &mut outage).await;
            match fault.code {
                // The right to read NodePools is optional.
                _ if path == NODE_POOLS && (fault.code == Code::Denied || is_not_served(&fault)) => return Ok(()),
                Code::Denied => return Err(fault),
                _ => stirred(Stir::Anything),
            }
            outage.pause(&fault).await;
        }
    }

    async fn report_until_broken(
        &self,
        path: &str,
        stirred: &impl Fn(Stir),
        outage: &mut Outage,
    ) -> Result<Infallible, Fault> {
        let page: Value =
            super::decode(&self.call(Call::LIST, http::Method::GET, &format!("{path}?limit=1"), None).await?)?;
        let mut version = page["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned();
        let mut known = Known::default();
        stirred(Stir::Anything);
        loop {
            let (opened, mut changes) =
                (Instant::now(), self.open_watch(path, Selection::All, &version, WATCH, Detail::Whole).await?);
            while let Some(seen) = changes.try_next().await? {
                let (object, still_exists): (Object, _) = match seen {
                    Seen::Applied(object) => (object, true),
                    Seen::Deleted(object) => (object, false),
                    Seen::Bookmark(bookmark) => {
                        version = bookmark;
                        continue;
                    }
                };
                if path == PODS {
                    stirred(Stir::Pod(object.spec.node_name));
                } else if known.is_news(&object, still_exists) {
                    stirred(Stir::Anything);
                }
                version = object.metadata.resource_version;
            }
            outage.end();
            sleep_until(opened + BETWEEN_WATCHES).await;
        }
    }
}
