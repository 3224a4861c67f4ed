//! The cluster as the watches last showed it. It may lag, and decisions allow for that.

use super::{
    changed_pods::ChangedPods,
    feed::Feed,
    store::{Store, Stored},
};
use crate::{
    model::{Annotation, Attachment, Budget, Claim, Fault, Meta, Move, Node, NodePool, Uid, mins, secs},
    runtime::Recent,
    telemetry::{Dropped, Metrics},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use std::{
    collections::BTreeSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

const CHANGE_BACKLOG: usize = 20_000;
const CATCH_UP_TIMEOUT: std::time::Duration = secs(20);

/// What the bridge hears of. `None` is an object that did not, or does not, exist.
pub enum Change {
    Claim(Option<Arc<Claim>>, Option<Arc<Claim>>),
    Node(Option<Arc<Node>>, Option<Arc<Node>>),
}

impl Change {
    /// Whether the object has gone, or has changed in what says when it must go.
    fn is_news(&self) -> bool {
        let marks = |meta: &Meta| {
            (meta.deleted, meta.time(Annotation::Deadline), meta.annotation(Annotation::Maintenance).map(str::to_owned))
        };
        let (old, new) = match self {
            Self::Claim(old, new) => (old.as_ref().map(|old| &old.meta), new.as_ref().map(|new| &new.meta)),
            Self::Node(old, new) => (old.as_ref().map(|old| &old.meta), new.as_ref().map(|new| &new.meta)),
        };
        new.is_none_or(|new| old.map(marks).unwrap_or_default() != marks(new))
    }
}

pub trait Cached: Stored + Sized {
    /// As RBAC names it.
    const RESOURCE: &str;

    fn store(cache: &Cache) -> &Store<Self>;

    fn change(_old: Option<Arc<Self>>, _new: Option<Arc<Self>>) -> Option<Change> {
        None
    }
}

impl Cached for Claim {
    const RESOURCE: &str = "nodeclaims";

    fn store(cache: &Cache) -> &Store<Self> {
        &cache.claims
    }

    fn change(old: Option<Arc<Self>>, new: Option<Arc<Self>>) -> Option<Change> {
        Some(Change::Claim(old, new))
    }
}

impl Cached for Node {
    const RESOURCE: &str = "nodes";

    fn store(cache: &Cache) -> &Store<Self> {
        &cache.nodes
    }

    fn change(old: Option<Arc<Self>>, new: Option<Arc<Self>>) -> Option<Change> {
        Some(Change::Node(old, new))
    }
}

impl Cached for Attachment {
    const RESOURCE: &str = "volumeattachments";

    fn store(cache: &Cache) -> &Store<Self> {
        &cache.attachments
    }
}

impl Cached for Budget {
    const RESOURCE: &str = "poddisruptionbudgets";

    fn store(cache: &Cache) -> &Store<Self> {
        &cache.budgets
    }
}

pub struct Cache {
    pub claims: Store<Claim>,
    pub nodes: Store<Node>,
    pub attachments: Store<Attachment>,
    /// These two are watched only while pods hold a claim.
    pub budgets: Store<Budget>,
    pub pods: ChangedPods,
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
            claims: Store::new(Feed::always()),
            nodes: Store::new(Feed::always()),
            attachments: Store::new(Feed::always()),
            budgets: Store::new(Feed::on_demand()),
            pods: ChangedPods::default(),
            vanished: Mutex::default(),
            recorded: Mutex::default(),
            changes: OnceLock::new(),
            overflowed: false.into(),
            metrics,
        }
    }

    pub fn is_current(&self) -> bool {
        self.needed().iter().all(|feed| feed.is_current())
    }

    fn needed(&self) -> [&Feed; 3] {
        [&self.claims.feed, &self.nodes.feed, &self.attachments.feed]
    }

    /// For when its watches have ended for good.
    pub fn abandon(&self) {
        self.needed().into_iter().chain([&self.budgets.feed]).for_each(|feed| feed.set_current(false));
    }

    pub async fn until_current(&self) {
        while !self.is_current() {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }

    /// Has the watches prove for a while that they are caught up.
    pub fn want_proofs(&self) {
        self.claims.feed.proofs.want();
        self.nodes.feed.proofs.want();
    }

    /// Waits until every change to a claim or Node from before `since` is here, and says up to when that holds.
    pub async fn until_caught_up(&self, since: Instant) -> Result<Instant, Fault> {
        let both = futures::future::join(self.claims.feed.reach(since), self.nodes.feed.reach(since));
        let late = |_| Fault::unavailable("the watches of claims and Nodes have not caught up with the API server");
        timeout(CATCH_UP_TIMEOUT, both).await.map(|(claims, nodes)| claims.min(nodes)).map_err(late)
    }

    /// For a cluster that is gone, in which nothing will change.
    pub fn freeze(&self) {
        let for_good = Instant::now() + mins(365 * 24 * 60);
        self.claims.feed.advance(for_good);
        self.nodes.feed.advance(for_good);
    }

    /// Whether a change has been dropped since this was last asked.
    pub fn take_overflow(&self) -> bool {
        self.overflowed.swap(false, Relaxed)
    }

    pub fn terminating(&self) -> Vec<Arc<Claim>> {
        self.claims.all().into_iter().filter(|claim| claim.is_terminating()).collect()
    }

    /// The claim as it is now. One that has reused its name is another.
    pub fn latest(&self, claim: &Claim) -> Option<Arc<Claim>> {
        self.claims.named(&claim.meta.name).filter(|now| now.meta.uid == claim.meta.uid)
    }

    pub fn node_of(&self, claim: &Claim) -> Option<Arc<Node>> {
        let node = self.nodes.named(claim.node_name.as_ref()?)?;
        (node.instance() == claim.instance()).then_some(node)
    }

    /// The pool, with how its budgets are used now.
    pub fn with_usage(&self, pool: &NodePool, claims: &[Arc<Claim>], now: Timestamp) -> NodePool {
        let mut pool = NodePool { usage: Default::default(), ..pool.clone() };
        for claim in claims.iter().filter(|claim| claim.nodepool.as_ref() == Some(&pool.name)) {
            pool.usage.add(claim, self.node_of(claim).as_deref(), now);
        }
        pool
    }

    /// All that the Nodes list, each with its Node's name.
    pub fn moves(&self) -> Vec<(String, Move)> {
        let of_node = |node: Arc<Node>| node.moves().into_iter().map(move |one| (node.meta.name.clone(), one));
        self.nodes.all().into_iter().flat_map(of_node).collect()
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
        let mut old = T::store(self).replace(&new.name(), Some(&new));
        if let Some(namesake) = old.take_if(|old| old.uid() != new.uid()) {
            self.vanish(namesake);
        }
        self.announce(T::change(old, Some(new)));
    }

    /// `last` is the object as it was when it went.
    pub fn remove<T: Cached>(&self, last: Arc<T>) {
        T::store(self).replace(&last.name(), None);
        self.vanish(last);
    }

    /// Ends a complete list, in which exactly `listed` were seen.
    pub fn retain<T: Cached>(&self, listed: &BTreeSet<String>) {
        let store = T::store(self);
        store
            .all()
            .into_iter()
            .filter(|object| !listed.contains(&object.name()))
            .for_each(|object| self.remove(object));
        store.feed.set_current(true);
    }

    pub fn load<T: Cached>(&self, objects: Vec<T>) {
        let listed = objects.iter().map(|object| object.name()).collect();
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
        if let (Some(change), Some(sender)) = (change.filter(Change::is_news), self.changes.get())
            && sender.try_send(change).is_err()
        {
            self.overflowed.store(true, Relaxed);
            self.metrics.count_dropped(Dropped::Change, 1);
        }
    }
}
