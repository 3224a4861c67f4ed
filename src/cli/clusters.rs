//! `--all-clusters`: a command that only reads, run on every cluster of the file.

use super::output::{count, say};
use crate::{
    fleet::Connector,
    model::{ClusterName, error_chain},
};
use anyhow::ensure;
use futures::{StreamExt, stream};
use serde::Serialize;
use std::ops::Deref;

const AT_ONCE: usize = 16;

// A doc comment here would become each command's help.
#[derive(clap::Args)]
pub struct AllClusters {
    /// Every cluster under [clusters] in the config file
    #[arg(long, conflicts_with = "cluster_name")]
    pub all_clusters: bool,
}

pub struct Clusters {
    /// For the one cluster, or else for what the entries share.
    pub connector: Connector,
    pub entries: Vec<Connector>,
}

/// In JSON it is the item, with its cluster's key where there are several.
#[derive(Serialize)]
pub struct Keyed<T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
    #[serde(flatten)]
    pub item: T,
}

impl<T> Deref for Keyed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item
    }
}

impl<T> Keyed<T> {
    /// Names repeat across clusters.
    pub fn qualified(&self, name: &str) -> String {
        self.cluster.as_ref().map_or(name.into(), |cluster| format!("{cluster}/{name}"))
    }

    /// What goes before a sentence about it.
    pub fn lead(&self) -> String {
        self.cluster.as_ref().map_or(String::new(), |cluster| format!("cluster {cluster}: "))
    }

    pub fn flatten(lists: impl IntoIterator<Item = Keyed<Vec<T>>>) -> Vec<Self> {
        let spread = |Keyed { cluster, item: items }: Keyed<Vec<T>>| {
            items.into_iter().map(move |item| Self { cluster: cluster.clone(), item })
        };
        lists.into_iter().flat_map(spread).collect()
    }
}

/// How many clusters could not be read. Each has been named.
#[must_use]
pub struct Unread(usize);

impl Unread {
    pub fn is_none(&self) -> bool {
        self.0 == 0
    }

    pub fn as_result(&self) -> anyhow::Result<()> {
        ensure!(self.is_none(), "this is incomplete: {} could not be read", count(self.0, "cluster"));
        Ok(())
    }
}

impl Clusters {
    /// Among several, one that fails does not keep the others from being read.
    pub async fn read<T>(
        &self,
        read: impl AsyncFn(&Connector) -> anyhow::Result<T>,
    ) -> anyhow::Result<(Vec<Keyed<T>>, Unread)> {
        if self.entries.is_empty() {
            return Ok((vec![Keyed { cluster: None, item: read(&self.connector).await? }], Unread(0)));
        }
        let read_entry =
            async |entry: &Connector| Keyed { cluster: entry.settings.entry.clone(), item: read(entry).await };
        let results: Vec<_> = stream::iter(&self.entries).map(&read_entry).buffered(AT_ONCE).collect().await;
        let mut found = vec![];
        for result in results {
            let lead = result.lead();
            match result.item {
                Ok(item) => found.push(Keyed { cluster: result.cluster, item }),
                Err(error) => say(format_args!("error: {lead}{}", error_chain(&*error))),
            }
        }
        let unread = Unread(self.entries.len() - found.len());
        Ok((found, unread))
    }
}
