//! Batches TerminateInstances. An id goes into a call only while its caller waits and its evidence is fresh.

use super::{
    LONGEST_WAIT, distinct,
    elastic::Line,
    limited::Limited,
    suspects::{Suspect, Suspects},
};
use crate::{
    model::{Class, Fault, InstanceId, Protection, secs},
    policy::{Allowance, Attempt},
    runtime::batch::{Batcher, Call, Caller, Shape, waited_too_long},
};
use async_trait::async_trait;
use parking_lot::Mutex;
use std::{future::pending, sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

const BATCH: Shape =
    Shape { size: 1000, linger: Duration::from_millis(20), spacing: Duration::from_millis(250), in_flight: 4 };
/// Evidence with less time left than this is read again before it joins a batch, or along with the rest of one.
const NEARLY_STALE: Duration = Duration::from_millis(1500);
/// How long those that are ready wait for those that are still being checked.
const WAIT_FOR_STRAGGLERS: Duration = secs(1);
const LONGEST_CHECK: Duration = secs(20);
const CHECK_POLL: Duration = Duration::from_millis(25);

/// The caller's reasons for a terminate.
#[async_trait]
pub trait Guard: Send {
    /// When they become too old to act on.
    fn send_by(&self) -> Instant;
    /// Reads them again, and says whether they still hold.
    async fn recheck(&mut self) -> bool;
}

/// Whether TerminateInstances lets the operating system shut down first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OsShutdown {
    Graceful,
    Skipped,
}

/// An instance to terminate, with what decides whose call it shares.
pub struct Target {
    pub id: InstanceId,
    pub attempt: Attempt,
    pub allowance: Allowance,
    /// With its cluster, since a call may carry those of several.
    pub nodepool: String,
}

/// What the caller and the call that carries its id share.
struct Request {
    id: InstanceId,
    nodepool: String,
    send_by: Mutex<Instant>,
    recheck: Notify,
}

type Waiting = (Arc<Request>, Caller<()>);

impl Suspect for Waiting {
    fn nodepool(&self) -> &str {
        &self.0.nodepool
    }
}

/// Makes the calls that have one value of `SkipOsShutdown`.
pub struct Terminator {
    sender: Arc<Sender>,
    batches: Batcher<Batches>,
    _search: AbortOnDropHandle<()>,
}

struct Sender {
    limited: Arc<Limited>,
    os_shutdown: OsShutdown,
    suspects: Mutex<Suspects<Waiting>>,
    has_suspects: Notify,
    /// A call is paid for before its ids are known, so that goes by the latest id to come.
    allowance: Mutex<Allowance>,
    /// What the last refusal was for, if it was for protection.
    protection: Mutex<Option<Protection>>,
}

impl Terminator {
    pub fn new(limited: Arc<Limited>, os_shutdown: OsShutdown) -> Self {
        let sender = Arc::new(Sender {
            limited,
            os_shutdown,
            suspects: Mutex::default(),
            has_suspects: Notify::new(),
            allowance: Mutex::new(Allowance::Share),
            protection: Mutex::new(None),
        });
        let search = AbortOnDropHandle::new(tokio::spawn(sender.clone().search()));
        Self { batches: Batcher::new(Batches(sender.clone()), BATCH), sender, _search: search }
    }

    /// Answers `Fault::stale` where the guard withdraws.
    pub async fn terminate(&self, target: &Target, guard: &mut dyn Guard) -> Result<(), Fault> {
        let (id, attempt) = (&target.id, target.attempt);
        let is_nearly_stale = guard.send_by() < Instant::now() + NEARLY_STALE;
        if is_nearly_stale && attempt != Attempt::AfterRefusal && !guard.recheck().await {
            return Err(Fault::stale());
        }
        *self.sender.allowance.lock() = target.allowance;
        let request = Arc::new(Request {
            id: id.clone(),
            nodepool: target.nodepool.clone(),
            send_by: guard.send_by().into(),
            recheck: Notify::new(),
        });
        let until_withdrawn = async {
            loop {
                request.recheck.notified().await;
                *request.send_by.lock() = Instant::now();
                if !guard.recheck().await || guard.send_by() <= Instant::now() {
                    return;
                }
                *request.send_by.lock() = guard.send_by();
            }
        };
        // Side by side, since one that was left unpolled could hold the turn at a bucket that another waits for.
        tokio::select! {
            biased;
            answer = timeout(LONGEST_WAIT, self.submit(request.clone(), attempt)) => answer.unwrap_or_else(|_| Err(waited_too_long())),
            protection = self.sender.find_protection(id) => Err(Fault::protected(protection)),
            () = until_withdrawn => Err(Fault::stale()),
        }
    }

    async fn submit(&self, request: Arc<Request>, attempt: Attempt) -> Result<(), Fault> {
        let (caller, answer) = Caller::new();
        let waiting = (request, caller);
        if attempt == Attempt::AfterRefusal {
            self.sender.suspects.lock().add_repeat(waiting);
        } else if self.sender.suspects.lock().has_any_of(waiting.nodepool()) {
            self.sender.suspects.lock().add_untried(waiting);
        } else {
            return self.batches.submit_unhurried(waiting.0).await;
        }
        self.sender.has_suspects.notify_one();
        answer.await
    }
}

struct Batches(Arc<Sender>);

#[async_trait]
impl Call for Batches {
    type Item = Arc<Request>;
    type Reply = ();

    async fn ready(&self) {
        self.0.pay_for_call(Line::First).await;
    }

    async fn call(&self, requests: Vec<Arc<Request>>, callers: Vec<Caller<()>>) {
        self.0.send(requests.into_iter().zip(callers).collect()).await;
    }
}

impl Sender {
    async fn pay_for_call(&self, line: Line) {
        let allowance = *self.allowance.lock();
        self.limited.buckets.terminate_calls.take(allowance, line).await;
    }

    /// Works through the suspects, one call at a time and on spare tokens. Never returns.
    async fn search(self: Arc<Self>) {
        let waits = |(_, caller): &Waiting| !caller.has_gone();
        loop {
            while !self.suspects.lock().retain(waits) {
                self.has_suspects.notified().await;
            }
            self.pay_for_call(Line::Spare).await;
            let group = {
                let mut suspects = self.suspects.lock();
                suspects.retain(waits);
                suspects.take_next(BATCH.size)
            };
            let nodepool = group.first().map(|first| first.nodepool().to_owned()).unwrap_or_default();
            if self.send(group).await {
                self.suspects.lock().accepted(&nodepool);
                *self.protection.lock() = None;
            }
        }
    }

    /// Makes one call, which is paid for, and says whether EC2 accepted it.
    async fn send(&self, mut group: Vec<Waiting>) -> bool {
        let stragglers = confirm(&mut group).await;
        let Some(send_by) = group.iter().map(|(request, _)| *request.send_by.lock()).min() else {
            reply(stragglers, &Err(Fault::stale()));
            return false;
        };
        stragglers.into_iter().for_each(|straggler| self.suspects.lock().add_untried(straggler));
        let ids = distinct(group.iter().map(|(request, _)| &request.id));
        let result = self.limited.terminate(&ids, self.os_shutdown, send_by).await;
        match &result {
            // Splitting after a throttle or an outage would only add load.
            Err(fault) if !fault.is_outage() && fault.class != Class::Stale => reply(self.blame(group, fault), &result),
            _ => reply(group, &result),
        }
        self.has_suspects.notify_one();
        result.is_ok()
    }

    /// Those of a refused group that get the refusal as their answer.
    fn blame(&self, group: Vec<Waiting>, fault: &Fault) -> Vec<Waiting> {
        let protection = if let Class::Protected(protection) = fault.class { Some(protection) } else { None };
        *self.protection.lock() = protection;
        let mut suspects = self.suspects.lock();
        let mut bad = suspects.refused(group, |(request, _)| fault.about.contains(&request.id));
        // A plain call follows this refusal, and that is quicker than finding each type that cannot skip.
        if self.os_shutdown == OsShutdown::Skipped && protection.is_some() {
            bad.extend(suspects.take_outbreaks());
        }
        bad
    }

    /// A refusal names one protected instance, and reads have four times the tokens. So while EC2 is refusing for
    /// protection, an id that has to wait reads its own attribute. Resolves only if that is set.
    async fn find_protection(&self, id: &InstanceId) -> Protection {
        loop {
            sleep(secs(1)).await;
            let Some(protection) = *self.protection.lock() else { continue };
            return if self.limited.has(id, protection).await == Ok(true) { protection } else { pending().await };
        }
    }
}

/// Leaves in `group` those that may be sent now, and returns those whose check is still under way.
async fn confirm(group: &mut Vec<Waiting>) -> Vec<Waiting> {
    let is_fresh = |(request, _): &Waiting| *request.send_by.lock() > Instant::now() + 4 * CHECK_POLL;
    let (mut end, mut asked) = (Instant::now() + LONGEST_CHECK, false);
    loop {
        group.retain(|(_, caller)| !caller.has_gone());
        if group.iter().all(is_fresh) || Instant::now() >= end {
            return group.extract_if(.., |waiting| !is_fresh(waiting)).collect();
        }
        if !std::mem::replace(&mut asked, true) {
            let aging = group.iter().filter(|(request, _)| *request.send_by.lock() < Instant::now() + NEARLY_STALE);
            aging.for_each(|(request, _)| request.recheck.notify_one());
        } else if group.iter().any(is_fresh) {
            end = end.min(Instant::now() + WAIT_FOR_STRAGGLERS);
        }
        sleep(CHECK_POLL).await;
    }
}

fn reply(group: Vec<Waiting>, result: &Result<(), Fault>) {
    group.into_iter().for_each(|(_, caller)| caller.reply(result.clone()));
}
