//! The truth of one run, which replicas see only through faults.

use super::{
    history::History,
    moving::{self, App},
    queue::Queued,
};
use jiff::Timestamp;
use nodeclaim_reaper::{
    cluster::lease::Lease,
    model::{
        Attachment, Budget, Claim, Instance, InstanceId, InstanceState, Meta, Node, Pod, Protection, Reason, Renewal,
        TimeExt, Uid, secs,
    },
    policy::Policy,
    runtime::Clock,
};
use parking_lot::{Mutex, MutexGuard};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Arguments,
    hash::{DefaultHasher, Hash},
    sync::{Arc, LazyLock},
    time::Duration,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

static TRACE: LazyLock<bool> = LazyLock::new(|| std::env::var_os("TRACE").is_some());

pub fn chance(probability: f64) -> bool {
    fastrand::f64() < probability
}

pub fn up_to(seconds: u64) -> Duration {
    Duration::from_millis(fastrand::u64(1..=seconds * 1000))
}

/// How likely each kind of fault is, for each call.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub slow: f64,
    pub refused: f64,
    pub reply_lost: f64,
    pub crash: f64,
    pub conflict: f64,
    pub stale_cache: f64,
    pub stale_read: f64,
    pub terminate_lost: f64,
    pub message_lost: f64,
    pub message_repeated: f64,
    pub message_late: f64,
    /// A watch breaks, and is replaced by a list.
    pub relist: f64,
}

pub struct Machine {
    pub instance: Instance,
    /// The state before the current one, and when it ended.
    pub before: Option<(InstanceState, Timestamp)>,
    /// While EC2 answers "not found" for it.
    pub absent: std::ops::Range<Timestamp>,
    /// Whether a lookup by id then leaves it out, in place of failing.
    pub aged_out: bool,
    pub zone_down_until: Timestamp,
    /// Until when Karpenter holds back because its zone is shifted.
    pub shifted_until: Option<Timestamp>,
    pub protection: Option<Protection>,
    pub denied: bool,
    /// Terminates of it are accepted and have no effect.
    pub immortal: bool,
    /// Whether it belongs to a claim that has not recorded its id yet.
    pub in_mid_launch: bool,
    /// When it lost its tags, and when it got a claim after having none.
    pub untagged_at: Option<Timestamp>,
    pub adopted_at: Option<Timestamp>,
    /// Whether we have been told something that must lead to its end, unless a message is lost.
    pub must_end: bool,
    /// Whether nothing stands in the way of its termination.
    pub untroubled: bool,
    pub terminated_at: Option<Timestamp>,
    /// Whether its claim has been deleted, by anyone.
    pub doomed: bool,
    /// Whether something has happened that entitles us to delete its claim.
    pub cause_given: bool,
    /// The block that it is expected to be left with.
    pub stuck: Option<Reason>,
}

pub struct Tenant {
    pub pod: Pod,
    pub node: String,
    pub instance: InstanceId,
    pub pinned_until: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Party {
    Reaper,
    Karpenter,
}

pub struct World {
    pub clock: Clock,
    pub policy: Policy,
    pub account: &'static str,
    /// Where the ids of its instances start. Those of another account or region repeat them.
    pub first_instance: usize,
    /// From when no replica reaches its API server.
    pub unreachable_from: Timestamp,
    pub faults: Faults,
    /// No fault and no block, beside a healthy Karpenter: we must do nothing at all.
    pub idyll: bool,
    pub stormy: bool,
    /// No message, change or replica is ever lost, so all news must have its effect.
    pub lossless: bool,
    /// No call fails or waits for tokens, so the only trouble is that of single claims or of one replica.
    pub punctual: bool,
    /// Each replica's share of EC2's buckets.
    pub share: Option<f64>,
    /// Whether RBAC lets us watch pods and budgets.
    pub may_watch: bool,
    /// Whether a disrupted zone fails every describe by filter.
    pub zones_fail_filters: bool,
    pub has_karpenter: bool,
    pub karpenter_stays_up: bool,
    /// When the call that is taking effect was sent.
    pub sent_at: Timestamp,
    /// Fixes how long a shutdown takes.
    pub shutdown: Option<Duration>,
    /// How long a list of all claims takes.
    pub listing: Duration,
    pub claims: BTreeMap<String, Claim>,
    pub nodes: BTreeMap<String, Node>,
    pub attachments: BTreeMap<String, Attachment>,
    pub tenants: Vec<Tenant>,
    pub app: Option<App>,
    pub pods_changed: Arc<Notify>,
    /// Recent lists of pods by their version, for a watch to start from.
    pub listed: BTreeMap<String, Vec<Pod>>,
    pub machines: BTreeMap<InstanceId, Machine>,
    pub lease: Option<Renewal>,
    pub fleet_lease: Option<Lease>,
    pub history: History,
    pub messages: BTreeMap<u64, Queued>,
    pub message_ready: Arc<Notify>,
    /// Claims whose record has reached the outcomes queue.
    pub recorded: BTreeSet<Uid>,
    /// For each claim's condition: who wrote it last, and how often that has changed.
    pub authors: BTreeMap<(Uid, Box<str>), (Party, u32)>,
    /// Calls about single instances, which leaves the sweep out.
    pub describes: usize,
    pub terminates: usize,
    /// Not counting Leases, and the watches that fill the cache.
    pub api_calls: usize,
    /// When each pod was first warned of a force.
    pub warned: BTreeMap<Uid, Timestamp>,
    /// The instances whose claims we have begun to roll, and the Nodes that someone else has cordoned.
    pub rolled: BTreeSet<InstanceId>,
    pub cordoned_by_others: BTreeSet<String>,
    pub violation: Option<String>,
    /// Of every effect and its time. Formatting those takes long, so it is kept only where it is wanted.
    pub digest: Option<DefaultHasher>,
    serial: u64,
    pub start: Timestamp,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn new() -> Self {
        let start = Timestamp::constant(1_800_000_000, 0);
        Self(Arc::new(Mutex::new(World {
            clock: Clock::Virtual(start, Instant::now()),
            policy: nodeclaim_reaper::fixtures::policy(),
            account: "111111111111",
            first_instance: 1,
            unreachable_from: Timestamp::MAX,
            faults: Faults::default(),
            idyll: false,
            stormy: true,
            lossless: false,
            punctual: false,
            share: None,
            may_watch: true,
            zones_fail_filters: false,
            has_karpenter: false,
            karpenter_stays_up: true,
            sent_at: start,
            shutdown: None,
            listing: Duration::ZERO,
            claims: BTreeMap::new(),
            nodes: BTreeMap::new(),
            attachments: BTreeMap::new(),
            tenants: vec![],
            app: None,
            pods_changed: Arc::default(),
            listed: BTreeMap::new(),
            machines: BTreeMap::new(),
            lease: None,
            fleet_lease: None,
            history: History::default(),
            messages: BTreeMap::new(),
            message_ready: Arc::default(),
            recorded: BTreeSet::new(),
            authors: BTreeMap::new(),
            describes: 0,
            terminates: 0,
            api_calls: 0,
            warned: BTreeMap::new(),
            rolled: BTreeSet::new(),
            cordoned_by_others: BTreeSet::new(),
            violation: None,
            digest: None,
            serial: 0,
            start,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock()
    }

    pub fn after(&self, delay: Duration, happen: impl FnOnce(&mut World, &Shared) + Send + 'static) {
        let shared = self.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            let world = &mut *shared.lock();
            happen(world, &shared);
            world.pods_changed.notify_waiters();
        });
    }
}

impl World {
    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub fn calm_down(&mut self) {
        (self.faults, self.stormy) = (Faults::default(), false);
        self.note(format_args!("the faults stop"));
    }

    pub fn note(&mut self, what: Arguments) {
        if self.digest.is_none() && !*TRACE {
            return;
        }
        let at = self.now().after(self.start);
        self.digest.iter_mut().for_each(|digest| (at, what.to_string()).hash(digest));
        if *TRACE {
            println!("{:9.3} {} {what}", at.as_secs_f64(), self.policy.key());
        }
    }

    pub fn require(&mut self, holds: bool, otherwise: Arguments) {
        if !holds && self.violation.is_none() {
            self.note(format_args!("VIOLATION {otherwise}"));
            self.violation = Some(otherwise.to_string());
        }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn meta(&mut self, name: &str, finalizers: &[&str], age: Duration) -> Meta {
        Meta {
            name: name.into(),
            uid: format!("uid-{}", self.next_serial()).parse().unwrap(),
            version: String::new(),
            generation: 1,
            created: self.now().minus(age).whole(),
            deleted: None,
            finalizers: finalizers.iter().map(|name| name.to_string()).collect(),
            annotations: BTreeMap::new(),
        }
    }

    /// Stores it, or removes it if it is deleting and nothing holds it. A watch then shows its last stored state.
    pub fn put_claim(&mut self, mut claim: Claim) -> Claim {
        let version = self.next_serial();
        claim.meta.version = version.to_string();
        if claim.meta.deleted.is_some() && claim.meta.finalizers.is_empty() {
            let mut last = self.claims.remove(&claim.meta.name).unwrap();
            last.meta.version = version.to_string();
            self.history.claims.add(version, last, false);
        } else {
            self.claims.insert(claim.meta.name.clone(), claim.clone());
            self.history.claims.add(version, claim.clone(), true);
        }
        claim
    }

    pub fn put_node(&mut self, mut node: Node) -> Node {
        let version = self.next_serial();
        node.meta.version = version.to_string();
        if node.meta.deleted.is_some() && node.meta.finalizers.is_empty() {
            let mut last = self.nodes.remove(&node.meta.name).unwrap();
            last.meta.version = version.to_string();
            self.tenants.retain(|tenant| tenant.node != node.meta.name);
            self.history.nodes.add(version, last, false);
            self.detach(&node.meta.name);
        } else {
            self.nodes.insert(node.meta.name.clone(), node.clone());
            self.history.nodes.add(version, node.clone(), true);
        }
        node
    }

    pub fn delete_claim(&mut self, mut claim: Claim) -> Claim {
        if claim.meta.deleted.is_some() {
            return claim;
        }
        (claim.meta.deleted, claim.meta.generation) = (Some(self.now().whole()), claim.meta.generation + 1);
        claim.instance().and_then(|id| self.machines.get_mut(id)).into_iter().for_each(|machine| machine.doomed = true);
        self.put_claim(claim)
    }

    pub fn delete_node(&mut self, mut node: Node) -> Node {
        if node.meta.deleted.is_some() {
            return node;
        }
        node.meta.deleted = Some(self.now().whole());
        self.put_node(node)
    }

    pub fn claim_of(&self, id: &InstanceId) -> Option<&Claim> {
        self.claims.values().find(|claim| claim.instance() == Some(id))
    }

    pub fn nodes_of(&self, id: &InstanceId) -> Vec<Node> {
        self.nodes.values().filter(|node| node.instance() == Some(id)).cloned().collect()
    }

    pub fn pods_on(&self, node: &str) -> Vec<Pod> {
        let tenants = self.tenants.iter().filter(|tenant| tenant.node == node);
        tenants.map(|tenant| Pod { node: node.into(), ..tenant.pod.clone() }).collect()
    }

    pub fn budgets(&self) -> Vec<Budget> {
        let pinned = self.tenants.iter().filter(|tenant| tenant.pinned_until > self.now());
        pinned.map(|tenant| nodeclaim_reaper::fixtures::budget(&tenant.pod.name)).chain(moving::budget(self)).collect()
    }

    /// The controller-manager may then begin to detach its Node's volume.
    pub fn remove_dead_pod(&mut self, shared: &Shared, pod: &Pod) {
        let node = self.tenants.extract_if(.., |tenant| tenant.pod.uid == pod.uid).last().unwrap().node;
        shared.after(up_to(15), move |world, _| {
            if world.nodes.get(&node).is_some_and(|node| node.out_of_service().is_some()) {
                world.detach(&node);
            }
        });
    }

    pub fn detach(&mut self, node: &str) {
        if let Some(mut attachment) = self.attachments.remove(node) {
            let version = self.next_serial();
            attachment.meta.version = version.to_string();
            self.history.attachments.add(version, attachment, false);
        }
    }

    /// Starts a pod's grace period, at some point of which its kubelet finishes it.
    pub fn stop_pod(&mut self, shared: &Shared, uid: &Uid, grace: Duration) {
        let now = self.now().whole();
        let Some(tenant) = self.tenants.iter_mut().find(|tenant| tenant.pod.uid == *uid) else { return };
        // A shorter one counts from the first deletion.
        let end = tenant.pod.stopping_since.get_or_insert(now).plus(grace).max(now);
        tenant.pod.deleted = Some(tenant.pod.deleted.map_or(end, |deleted| deleted.min(end)));
        let (uid, node) = (uid.clone(), tenant.node.clone());
        shared.after(up_to(grace.as_secs().clamp(1, 8)), move |world, _| {
            world.tenants.retain(|tenant| tenant.pod.uid != uid)
        });
        shared.after(grace.min(secs(8)) + up_to(10), move |world, _| world.detach(&node));
    }
}
