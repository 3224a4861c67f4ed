//! Claims, Nodes and VolumeAttachments as the watches last showed them. It may lag, and decisions allow for that.

use super::{budgets::WatchedBudgets, freshness::Freshness};
use crate::{
    model::{Annotation, Attachment, Claim, Fault, InstanceId, Meta, Node, Uid, mins, secs},
    runtime::Recent,
    telemetry::{Dropped, Metrics},
};
use parking_lot::{Mutex, RwLock};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, timeout},
};

const CHANGE_BACKLOG: usize = 20_000;
const CATCH_UP_TIMEOUT: std::time::Duration = secs(20);

/// What the bridge hears of. `None` is an object that did not, or does not, exist.
pub enum Change {
    Claim(Option<Arc<Claim>>, Option<Arc<Claim>>),
    Node(Option<Arc<Node>>, Option<Arc<Node>>),
}

pub trait Cached: Sized + Send + Sync + 'static {
    fn meta(&self) -> &Meta;
    /// What it is looked up by, besides its name.
    fn key(&self) -> Option<&str>;
    fn store(cache: &Cache) -> &Store<Self>;
    fn change(old: Option<Arc<Self>>, new: Option<Arc<Self>>) -> Option<Change>;
}

impl Cached for Claim {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn key(&self) -> Option<&str> {
        self.instance().map(InstanceId::as_str)
    }

    fn store(cache: &Cache) -> &Store<Self> {
        &cache.claims
    }

    fn change(old: Option<Arc<Self>>, new: Option<Arc<Self>>) -> Option<Change> {
        Some(Change::Claim(old, new))
    }
}

impl Cached for Node {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn key(&self) -> Option<&str> {
        self.instance().map(InstanceId::as_str)
    }

    fn store(cache: &Cache) -> &Store<Self> {
        &cache.nodes
    }

    fn change(old: Option<Arc<Self>>, new: Option<Arc<Self>>) -> Option<Change> {
        Some(Change::Node(old, new))
    }
}

impl Cached for Attachment {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn key(&self) -> Option<&str> {
        Some(&self.node)
    }

    fn store(cache: &Cache) -> &Store<Self> {
        &cache.attachments
    }

    fn change(_: Option<Arc<Self>>, _: Option<Arc<Self>>) -> Option<Change> {
        None
    }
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
    current: AtomicBool,
    changed: Notify,
    pub freshness: Freshness,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self {
            objects: RwLock::default(),
            current: false.into(),
            changed: Notify::new(),
            freshness: Freshness::default(),
        }
    }
}

pub fn is_newer<T: Cached>(this: &T, than: &T) -> bool {
    let version = |object: &T| object.meta().version.parse::<u64>().ok();
    this.meta().uid == than.meta().uid && version(this) > version(than)
}

impl<T: Cached> Store<T> {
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
        if let Some(entry) = self.objects.write().0.get_mut(&object.meta().name)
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

    /// False from a watch's failure until its next complete list.
    pub fn set_current(&self, current: bool) {
        self.current.store(current, Relaxed);
    }

    fn replace(&self, name: &str, new: Option<&Arc<T>>) -> Option<Arc<T>> {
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

pub struct Cache {
    pub claims: Store<Claim>,
    pub nodes: Store<Node>,
    pub attachments: Store<Attachment>,
    pub budgets: WatchedBudgets,
    /// A UID never returns, so late messages about these need no live read.
    vanished: Mutex<Recent<Uid>>,
    /// Claims whose record this replica has sent, and which therefore need no following.
    recorded: Mutex<Recent<Uid>>,
    changes: OnceLock<mpsc::Sender<Change>>,
    overflowed: AtomicBool,
    metrics: Arc<Metrics>,
}

impl Cache {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            claims: Store::default(),
            nodes: Store::default(),
            attachments: Store::default(),
            budgets: WatchedBudgets::default(),
            vanished: Mutex::default(),
            recorded: Mutex::default(),
            changes: OnceLock::new(),
            overflowed: false.into(),
            metrics,
        }
    }

    pub fn is_current(&self) -> bool {
        [&self.claims.current, &self.nodes.current, &self.attachments.current]
            .iter()
            .all(|current| current.load(Relaxed))
    }

    /// For when its watches have ended for good.
    pub fn abandon(&self) {
        self.claims.set_current(false);
        self.nodes.set_current(false);
        self.attachments.set_current(false);
    }

    pub async fn until_current(&self) {
        while !self.is_current() {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }

    /// Has the watches prove for a while that they are caught up.
    pub fn want_proofs(&self) {
        self.claims.freshness.demand.want();
        self.nodes.freshness.demand.want();
    }

    /// Waits until every change to a claim or Node from before `since` is here, and says up to when that holds.
    pub async fn until_caught_up(&self, since: Instant) -> Result<Instant, Fault> {
        let both = futures::future::join(self.claims.freshness.reach(since), self.nodes.freshness.reach(since));
        let late = |_| Fault::unavailable("the watches of claims and Nodes have not caught up with the API server");
        timeout(CATCH_UP_TIMEOUT, both).await.map(|(claims, nodes)| claims.min(nodes)).map_err(late)
    }

    /// For a cluster that is gone, in which nothing will change.
    pub fn freeze(&self) {
        let for_good = Instant::now() + mins(365 * 24 * 60);
        self.claims.freshness.advance(for_good);
        self.nodes.freshness.advance(for_good);
    }

    /// Whether a change has been dropped since this was last asked.
    pub fn take_overflow(&self) -> bool {
        self.overflowed.swap(false, Relaxed)
    }

    pub fn terminating(&self) -> Vec<Arc<Claim>> {
        self.claims.all().into_iter().filter(|claim| claim.is_terminating()).collect()
    }

    pub fn has_vanished(&self, uid: &Uid) -> bool {
        self.vanished.lock().get(uid).is_some()
    }

    pub fn note_recorded(&self, uid: Uid) {
        self.recorded.lock().insert(uid, ());
    }

    pub fn is_recorded(&self, uid: &Uid) -> bool {
        self.recorded.lock().get(uid).is_some()
    }

    /// For the one bridge of this process.
    pub fn subscribe(&self) -> mpsc::Receiver<Change> {
        let (sender, receiver) = mpsc::channel(CHANGE_BACKLOG);
        self.changes.get_or_init(|| sender);
        receiver
    }

    pub fn apply<T: Cached>(&self, object: T) {
        let new = Arc::new(object);
        let mut old = T::store(self).replace(&new.meta().name, Some(&new));
        if let Some(namesake) = old.take_if(|old| old.meta().uid != new.meta().uid) {
            self.vanish(namesake);
        }
        let marks = |object: &T| {
            let meta = object.meta();
            (meta.deleted, meta.time(Annotation::Deadline), meta.annotation(Annotation::Maintenance).map(str::to_owned))
        };
        if old.as_deref().map(marks).unwrap_or_default() != marks(&new) {
            self.announce(T::change(old, Some(new)));
        }
    }

    /// `last` is the object as it was when it went.
    pub fn remove<T: Cached>(&self, last: Arc<T>) {
        T::store(self).replace(&last.meta().name, None);
        self.vanish(last);
    }

    /// Ends a complete list, in which exactly `listed` were seen.
    pub fn retain<T: Cached>(&self, listed: &BTreeSet<String>) {
        let store = T::store(self);
        store
            .all()
            .into_iter()
            .filter(|object| !listed.contains(&object.meta().name))
            .for_each(|object| self.remove(object));
        store.set_current(true);
    }

    pub fn load<T: Cached>(&self, objects: Vec<T>) {
        let listed = objects.iter().map(|object| object.meta().name.clone()).collect();
        objects.into_iter().for_each(|object| self.apply(object));
        self.retain::<T>(&listed);
    }

    fn vanish<T: Cached>(&self, last: Arc<T>) {
        let change = T::change(Some(last), None);
        if let Some(Change::Claim(Some(claim), _)) = &change {
            self.vanished.lock().insert(claim.meta.uid.clone(), ());
        }
        self.announce(change);
    }

    /// A change that does not fit is dropped, and the bridge resyncs to find what it meant.
    fn announce(&self, change: Option<Change>) {
        if let (Some(change), Some(sender)) = (change, self.changes.get())
            && sender.try_send(change).is_err()
        {
            self.overflowed.store(true, Relaxed);
            self.metrics.count_dropped(Dropped::Change, 1);
        }
    }
}
