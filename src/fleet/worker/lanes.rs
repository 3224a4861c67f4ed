//! Who gets to run a pass, and when.

use crate::{
    model::{Task, secs},
    policy::Facts,
    runtime::{SLOW_PASS, step_aside_when_slow},
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::{
    sync::{Notify, Semaphore, SemaphorePermit},
    time::Instant,
};

/// A backlog that is put off comes back at no more than 200 messages a second.
const DEFER_SPACING: Duration = Duration::from_millis(5);
const LONGEST_DEFERRAL: Duration = secs(60);

/// A pass needs a slot. Repeats may hold half of the slots, and all that is not an event from AWS three quarters, so
/// that a backlog never keeps a new deletion or an event waiting.
pub struct Lanes {
    all: Semaphore,
    not_events: Semaphore,
    repeats: Semaphore,
    /// As many places again, for slow passes.
    aside: Semaphore,
    /// Repeats that may be held at once, running or waiting.
    held_repeats: Semaphore,
    deferred_until: Mutex<Instant>,
    subjects: Mutex<BTreeMap<String, Subject>>,
}

#[derive(Default)]
struct Subject {
    is_running: bool,
    ended: Arc<Notify>,
    waiting: Vec<Task>,
}

pub enum Refusal {
    /// A message that is already waiting will do the same work.
    Merged,
    /// Holding it would keep fresh messages from being received.
    Deferred(Duration),
}

/// The right to run the one pass that a subject may have in this replica.
pub struct Turn<'a> {
    lanes: &'a Lanes,
    key: String,
    waiting: Option<Task>,
    is_running: bool,
    slots: Vec<SemaphorePermit<'a>>,
    _held: Option<SemaphorePermit<'a>>,
}

impl Lanes {
    pub fn new(concurrency: usize) -> Self {
        Self {
            all: Semaphore::new(concurrency),
            not_events: Semaphore::new((concurrency * 3 / 4).max(1)),
            repeats: Semaphore::new((concurrency / 2).max(1)),
            aside: Semaphore::new(concurrency),
            held_repeats: Semaphore::new(concurrency * 2),
            deferred_until: Mutex::new(Instant::now()),
            subjects: Mutex::default(),
        }
    }

    pub async fn enter(&self, facts: &Facts, is_redelivery: bool) -> Result<Turn<'_>, Refusal> {
        let task = &facts.task;
        let mut turn = self.join(facts, is_redelivery)?;
        let lanes: &[&Semaphore] = if task.repeat {
            &[&self.repeats, &self.not_events, &self.all]
        } else if task.hint.is_event() {
            &[&self.all]
        } else {
            &[&self.not_events, &self.all]
        };
        // Neither is held while waiting for the other. An event could otherwise wait for its claim behind a repeat
        // that is waiting for a slot, and the slots could fill with messages that wait behind slow passes.
        loop {
            for lane in lanes {
                turn.slots.extend(lane.acquire().await);
            }
            let Some(ended) = turn.start_unless_running() else { break };
            turn.slots.clear();
            ended.await;
        }
        turn.stop_waiting();
        Ok(turn)
    }

    fn join(&self, facts: &Facts, is_redelivery: bool) -> Result<Turn<'_>, Refusal> {
        let task = &facts.task;
        let key = match (facts.instance_id(), &facts.observed.claim) {
            (Some(id), _) => id.to_string(),
            (None, claim) => claim.as_ref().map(|claim| claim.meta.uid.to_string()).unwrap_or_default(),
        };
        let mut subjects = self.subjects.lock();
        // What waits may be this very message, which a merge would delete.
        let covers = |waiting: &Task| !is_redelivery && waiting.covers(task);
        if subjects.get(&key).is_some_and(|subject| subject.waiting.iter().any(covers)) {
            return Err(Refusal::Merged);
        }
        let held = task.repeat.then(|| self.held_repeats.try_acquire().map_err(|_| self.defer())).transpose()?;
        let subject = subjects.entry(key.clone()).or_default();
        subject.waiting.push(task.clone());
        Ok(Turn { lanes: self, key, waiting: Some(task.clone()), is_running: false, slots: vec![], _held: held })
    }

    fn defer(&self) -> Refusal {
        let (mut until, now) = (self.deferred_until.lock(), Instant::now());
        *until = (*until + DEFER_SPACING).clamp(now + secs(1), now + LONGEST_DEFERRAL);
        Refusal::Deferred(*until - now)
    }
}

impl Turn<'_> {
    pub async fn run<T>(mut self, pass: impl Future<Output = T>) -> T {
        step_aside_when_slow(std::mem::take(&mut self.slots), SLOW_PASS, &self.lanes.aside, pass).await
    }

    /// Otherwise gives the end of the running pass. A fair lock would not do: three messages can hand it and one
    /// slot round for ever, with none holding both.
    fn start_unless_running(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let mut subjects = self.lanes.subjects.lock();
        // Objects that the cache does not know have nothing to take turns over.
        let subject = subjects.get_mut(&self.key).filter(|_| !self.key.is_empty())?;
        if subject.is_running {
            return Some(subject.ended.clone().notified_owned());
        }
        subject.is_running = true;
        self.is_running = true;
        None
    }

    fn stop_waiting(&mut self) {
        if let (Some(task), Some(subject)) = (self.waiting.take(), self.lanes.subjects.lock().get_mut(&self.key))
            && let Some(position) = subject.waiting.iter().position(|waiting| *waiting == task)
        {
            subject.waiting.swap_remove(position);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.stop_waiting();
        let mut subjects = self.lanes.subjects.lock();
        let Some(subject) = subjects.get_mut(&self.key) else { return };
        if self.is_running {
            subject.is_running = false;
            subject.ended.notify_waiters();
        }
        if subject.waiting.is_empty() && !subject.is_running {
            subjects.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Hint, policy::Karpenter};
    use jiff::Timestamp;
    use tokio::{task::JoinSet, time::timeout};

    fn orphan(instance: &str, expires: i64) -> Facts {
        let hint = Hint::Orphan { instance: instance.parse().unwrap() };
        Facts::new(
            Task::until(hint, Timestamp::UNIX_EPOCH, Timestamp::from_second(expires).unwrap()),
            Karpenter::Unread,
        )
    }

    #[test]
    fn a_message_that_is_delivered_again_while_it_waits_is_not_merged_into_itself() {
        let (lanes, facts) = (Lanes::new(1), orphan("i-00000001", 0));
        let _waiting = lanes.join(&facts, false);
        assert!(matches!(lanes.join(&facts, false), Err(Refusal::Merged)));
        assert!(lanes.join(&facts, true).is_ok());
    }

    #[tokio::test]
    async fn messages_about_two_instances_all_get_their_turn_at_few_slots() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (lanes, mut passes) = (Arc::new(Lanes::new(random.usize(1..5))), JoinSet::new());
            for nth in 0..12 {
                let (lanes, facts) = (lanes.clone(), orphan(&format!("i-0000000{}", random.u8(..2)), nth));
                passes.spawn(async move {
                    lanes.enter(&facts, false).await.ok().unwrap().run(tokio::task::yield_now()).await
                });
            }
            assert!(timeout(secs(20), passes.join_all()).await.is_ok(), "seed {seed}");
            assert!(lanes.subjects.lock().is_empty());
        }
    }
}
