//! The objects of one kind, as a watch last showed them.

use super::feed::Feed;
use crate::model::{Attachment, Budget, Claim, InstanceId, Node, Uid};
use parking_lot::RwLock;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use tokio::sync::Notify;

pub trait Stored: Send + Sync + 'static {
    /// With its namespace, if it has one.
    fn name(&self) -> String;
    fn uid(&self) -> &Uid;
    fn version(&self) -> &str;
    /// What it is looked up by, besides its name.
    fn key(&self) -> Option<&str>;
}

macro_rules! stored_by_meta {
    ($kind:ty, $key:expr) => {
        impl Stored for $kind {
            fn name(&self) -> String {
                self.meta.name.clone()
            }

            fn uid(&self) -> &Uid {
                &self.meta.uid
            }

            fn version(&self) -> &str {
                &self.meta.version
            }

            fn key(&self) -> Option<&str> {
                let key: fn(&Self) -> Option<&str> = $key;
                key(self)
            }
        }
    };
}

stored_by_meta!(Claim, |claim| claim.instance().map(InstanceId::as_str));
stored_by_meta!(Node, |node| node.instance().map(InstanceId::as_str));
stored_by_meta!(Attachment, |attachment| Some(&attachment.node));

impl Stored for Budget {
    fn name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    fn uid(&self) -> &Uid {
        &self.uid
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn key(&self) -> Option<&str> {
        Some(&self.namespace)
    }
}

pub fn is_newer<T: Stored>(this: &T, than: &T) -> bool {
    let version = |object: &T| object.version().parse::<u64>().ok();
    this.uid() == than.uid() && version(this) > version(than)
}

struct Entry<T> {
    /// Changes are told from this one.
    watched: Arc<T>,
    /// Ahead of `watched` after a write of ours, which saves the next pass a conflict.
    latest: Arc<T>,
}

/// Pairs of key and name.
type Index = BTreeSet<(String, String)>;

pub struct Store<T> {
    objects: RwLock<(BTreeMap<String, Entry<T>>, Index)>,
    pub changed: Notify,
    pub feed: Feed,
}

impl<T: Stored> Store<T> {
    pub(super) fn new(feed: Feed) -> Self {
        Self { objects: RwLock::default(), changed: Notify::new(), feed }
    }

    pub fn named(&self, name: &str) -> Option<Arc<T>> {
        self.objects.read().0.get(name).map(|entry| entry.latest.clone())
    }

    pub fn keyed(&self, key: &str) -> Vec<Arc<T>> {
        let (objects, index) = &*self.objects.read();
        let names = index.range((key.to_owned(), String::new())..).take_while(|(found, _)| found == key);
        names.filter_map(|(_, name)| Some(objects.get(name)?.latest.clone())).collect()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.objects.read().0.values().map(|entry| entry.latest.clone()).collect()
    }

    pub fn write_through(&self, object: &Arc<T>) {
        if let Some(entry) = self.objects.write().0.get_mut(&object.name())
            && is_newer(&**object, &entry.latest)
        {
            entry.latest = object.clone();
        }
    }

    /// Asks `holds` now and after each change.
    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(self) {
                return;
            }
            changed.await;
        }
    }

    /// Returns what the watch showed under that name before.
    pub(super) fn replace(&self, name: &str, new: Option<&Arc<T>>) -> Option<Arc<T>> {
        let (objects, index) = &mut *self.objects.write();
        let old = objects.remove(name);
        if let Some(key) = old.as_ref().and_then(|old| old.watched.key()) {
            index.remove(&(key.into(), name.into()));
        }
        if let Some(new) = new {
            index.extend(new.key().map(|key| (key.into(), name.into())));
            let ahead = old.as_ref().map(|old| &old.latest).filter(|latest| is_newer(&***latest, new));
            objects.insert(name.into(), Entry { watched: new.clone(), latest: ahead.unwrap_or(new).clone() });
        }
        self.changed.notify_waiters();
        old.map(|old| old.watched)
    }
}
