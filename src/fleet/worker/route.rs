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

pub type Assigned = (Arc<Worker>, Task);

pub enum Route {
    /// None, for an event about somebody else's instance.
    Tasks(Vec<Assigned>),
    Post(Arc<Worker>, Box<Post>),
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
            Self::Post(worker, _) => &worker.cluster.telemetry,
            Self::PutBack(Waiting::Unserved { member, .. }) => &member.telemetry,
            Self::PutBack(_) | Self::Ignore | Self::DeadLetter(_) => return None,
        };
        Some(telemetry.metrics.clone())
    }
}

/// With the kind of message that it is counted as.
pub fn route(members: &[Arc<Member>], body: &[u8], source: &Source, now: Timestamp) -> (&'static str, Route) {
    let (recipient, body) = message::open(body);
    let (kind, mut place) = (body.kind(), None);
    match &recipient {
        Recipient::Cluster(key) => match members.iter().find(|member| member.key.as_str() == key) {
            Some(member) if matches!(body, Body::Task(_) | Body::Post(_)) => {
                return (kind, to_member(member, body, source, now));
            }
            Some(_) => {}
            None if members.iter().all(|member| member.is_listed) && !matches!(body, Body::Malformed(_)) => {
                return ("foreign", Route::PutBack(Waiting::UnknownCluster(key.clone())));
            }
            None if members.iter().all(|member| member.is_listed) => {}
            None => {
                let why = format!("the message is from cluster {key}'s fleet. Each cluster needs its own queue");
                return ("foreign", Route::DeadLetter(why));
            }
        },
        Recipient::AnyIn { account, region } => place = Some((account.as_str(), region.as_str())),
        Recipient::Nobody => {}
    }
    let route = match body {
        Body::News(hints) => to_owners(members.iter().filter(|member| member.may_be_in(place)), &hints),
        Body::Newer(version) => Route::PutBack(Waiting::NewerRelease(version)),
        Body::Malformed(why) => Route::DeadLetter(why),
        Body::Task(_) | Body::Post(_) | Body::Lifecycle | Body::Other => Route::Ignore,
    };
    (kind, route)
}

fn to_member(member: &Arc<Member>, body: Body, source: &Source, now: Timestamp) -> Route {
    let unserved = |is_owed| Route::PutBack(Waiting::Unserved { member: member.clone(), is_owed });
    // `observe` sends nothing to a shared queue, so what is there belongs to a replica that acts.
    let may_take = |worker: &Arc<Worker>| worker.cluster.policy.mode != Mode::Observe || source.is_private();
    match (member.served_by().filter(may_take), body) {
        (Some(worker), Body::Task(task)) => {
            Route::Tasks(vec![(worker.clone(), task.capped(now, &worker.cluster.policy))])
        }
        (Some(worker), Body::Post(post)) => Route::Post(worker, post),
        (None, Body::Task(task)) if is_replaced(&task, now) => Route::Ignore,
        (None, Body::Task(task)) => unserved(is_irreplaceable(&task.hint) || matches!(task.hint, Hint::Follow { .. })),
        _ => unserved(true),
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
