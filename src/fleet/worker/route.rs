//! Which cluster a message is for, and what becomes of it where that cluster cannot take it now.

use super::{Member, Source, Worker};
use crate::{
    message::{self, Body, Recipient},
    model::{Hint, InstanceState, Post, Task},
    policy::{Mode, is_irreplaceable, is_replaced},
    telemetry::Metrics,
};
use jiff::Timestamp;
use std::sync::Arc;

pub enum Clusters {
    One(Arc<Worker>),
    Many(Vec<Arc<Member>>),
}

pub type Assigned = (Arc<Worker>, Task);

pub enum Route {
    /// None, for an event about somebody else's instance.
    Tasks(Vec<Assigned>),
    Post(Arc<Worker>, Box<Post>),
    /// An event, while the only cluster cannot tell whether it is its own.
    OnceCurrent(Arc<Worker>),
    PutBack(Waiting),
    Ignore,
    DeadLetter(String),
}

/// What a message is put back for.
pub enum Waiting {
    NewerRelease(u64),
    /// A replica that has this key in its list.
    UnknownCluster(String),
    /// A replica that reaches the cluster. `is_owed` where no resync or sweep would make up for the message.
    Unserved {
        member: Arc<Member>,
        is_owed: bool,
    },
    /// An event that may be of these clusters. `known` is the part of it that is surely of others.
    Owner {
        candidates: Vec<Arc<Member>>,
        known: Vec<Assigned>,
        is_urgent: bool,
    },
}

impl Route {
    /// Those of the one cluster that it goes to, if there is one.
    pub fn metrics(&self) -> Option<Arc<Metrics>> {
        let telemetry = match self {
            Self::Tasks(tasks) => &tasks.first()?.0.cluster.telemetry,
            Self::Post(worker, _) | Self::OnceCurrent(worker) => &worker.cluster.telemetry,
            Self::PutBack(Waiting::Unserved { member, .. }) => &member.telemetry,
            Self::PutBack(_) | Self::Ignore | Self::DeadLetter(_) => return None,
        };
        Some(telemetry.metrics.clone())
    }
}

impl Clusters {
    pub fn is_any_served(&self) -> bool {
        match self {
            Self::One(worker) => worker.cluster.cache.is_current(),
            Self::Many(members) => members.iter().any(|member| member.served_by().is_some()),
        }
    }

    /// With the kind of message that it is counted as.
    pub fn route(&self, body: &[u8], source: &Source, now: Timestamp) -> (&'static str, Route) {
        match self {
            Self::One(worker) => {
                let body = message::parse(body, worker.cluster.policy.key());
                (body.kind(), to(worker, body))
            }
            Self::Many(members) => among(members, message::open(body), source, now),
        }
    }
}

fn to(worker: &Arc<Worker>, body: Body) -> Route {
    match body {
        Body::Task(task) => {
            Route::Tasks(vec![(worker.clone(), task.capped(worker.cluster.clock.now(), worker.longest_chain))])
        }
        Body::News(hints) if worker.cluster.cache.is_current() => {
            Route::Tasks(hints.iter().filter_map(|hint| if_its_own(worker, hint)).collect())
        }
        Body::News(_) => Route::OnceCurrent(worker.clone()),
        Body::Post(post) => Route::Post(worker.clone(), post),
        body => for_no_cluster(body),
    }
}

fn for_no_cluster(body: Body) -> Route {
    match body {
        Body::Newer(version) => Route::PutBack(Waiting::NewerRelease(version)),
        Body::Foreign(cluster) => Route::DeadLetter(format!(
            "the message is from cluster {cluster}'s fleet. Each cluster needs its own queue"
        )),
        Body::Malformed(why) => Route::DeadLetter(why),
        Body::Task(_) | Body::Post(_) | Body::News(_) => Route::Tasks(vec![]),
        Body::Lifecycle | Body::Other => Route::Ignore,
    }
}

fn among(
    members: &[Arc<Member>],
    (recipient, body): (Recipient, Body),
    source: &Source,
    now: Timestamp,
) -> (&'static str, Route) {
    let kind = body.kind();
    match (recipient, body) {
        (Recipient::Cluster(key), body @ (Body::Task(_) | Body::Post(_))) => {
            match members.iter().find(|member| member.key.as_str() == key) {
                Some(member) => (kind, to_member(member, body, source, now)),
                None => ("foreign", Route::PutBack(Waiting::UnknownCluster(key))),
            }
        }
        (Recipient::AnyIn { account, region }, Body::News(hints)) => {
            (kind, to_owners(members.iter().filter(|member| member.may_be_in(&account, &region)), &hints))
        }
        (_, body) => (kind, for_no_cluster(body)),
    }
}

fn to_member(member: &Arc<Member>, body: Body, source: &Source, now: Timestamp) -> Route {
    let unserved = |is_owed| Route::PutBack(Waiting::Unserved { member: member.clone(), is_owed });
    // `observe` sends nothing to a shared queue, so what is there belongs to a replica that acts.
    let may_take = |worker: &Arc<Worker>| worker.cluster.policy.mode != Mode::Observe || source.is_private();
    match (member.served_by().filter(may_take), body) {
        (Some(worker), body) => to(&worker, body),
        (None, Body::Task(task)) if is_replaced(&task, now) => Route::Ignore,
        (None, Body::Task(task)) => unserved(is_irreplaceable(&task.hint) || matches!(task.hint, Hint::Follow { .. })),
        (None, _) => unserved(true),
    }
}

fn to_owners<'a>(there: impl Iterator<Item = &'a Arc<Member>>, hints: &[Hint]) -> Route {
    let (mut workers, mut candidates) = (vec![], vec![]);
    for member in there {
        match member.served_by() {
            Some(worker) => workers.push(worker),
            None if member.may_come_back() => candidates.push(member.clone()),
            None => {}
        }
    }
    let (mut known, mut has_stray) = (vec![], false);
    for hint in hints {
        let before = known.len();
        known.extend(workers.iter().filter_map(|worker| if_its_own(worker, hint)));
        let is_a_launch =
            matches!(hint, Hint::StateChange { state: InstanceState::Pending | InstanceState::Running, .. });
        has_stray |= known.len() == before && !is_a_launch;
    }
    if has_stray && !candidates.is_empty() {
        let is_urgent = hints.iter().any(|hint| matches!(hint, Hint::Warning { .. }));
        Route::PutBack(Waiting::Owner { candidates, known, is_urgent })
    } else {
        Route::Tasks(known)
    }
}

/// The queue gets the whole account's events.
fn if_its_own(worker: &Arc<Worker>, hint: &Hint) -> Option<Assigned> {
    let facts = worker.cluster.locate(Task::of_event(hint.clone(), worker.cluster.clock.now()));
    (facts.claim().is_some() || facts.nodes().any(|node| node.is_terminating())).then(|| (worker.clone(), facts.task))
}
