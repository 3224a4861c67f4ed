//! Who gets to run a pass, and when.

use super::room::{Limit, Refusal, Room};
use crate::{
    model::Task,
    policy::{Facts, Policy},
    runtime::{SLOW_PASS, step_aside_when_slow},
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

/// A backlog that is put off comes back at no more than 200 messages a second, and a crowd's at 50.
const DEFER_SPACING: Duration = Duration::from_millis(5);
const CROWD_SPACING: Duration = Duration::from_millis(20);
const OWN_ROOM: usize = 64;
const EVENT_ROOM: usize = 32;
const COMMON_ROOM_PER_SLOT: usize = 3;

/// A pass needs a slot. Repeats may hold half of the slots, and all that is not an event from AWS three quarters, so
/// that a backlog never keeps a new deletion or an event waiting.
pub struct Lanes {
    all: Semaphore,
    not_events: Semaphore,
    repeats: Repeats,
    /// A resync brings a whole crowd at once, along with the next pass of each claim that is moving.
    crowd: Repeats,
    /// As many places again, for slow passes.
    aside: Semaphore,
    subjects: Mutex<BTreeMap<String, Subject>>,
    /// Only among many clusters.
    room: Option<Room>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Event,
    New,
    Repeat,
    Crowd,
}

impl Lane {
    pub fn of(facts: &Facts, policy: &Policy) -> Self {
        match (facts.task.repeat, facts.task.hint.is_event()) {
            (true, false) if facts.is_one_of_a_crowd(policy) => Self::Crowd,
            (true, _) => Self::Repeat,
            (false, true) => Self::Event,
            (false, false) => Self::New,
        }
    }
}

struct Repeats {
    running: Semaphore,
    held: Limit,
}

impl Repeats {
    fn new(running: usize, held: usize, spacing: Duration) -> Self {
        Self { running: Semaphore::new(running.max(1)), held: Limit::new(held, spacing) }
    }
}

#[derive(Default)]
struct Subject {
    is_running: bool,
    ended: Arc<Notify>,
    waiting: Vec<(Task, Origin)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Message,
    /// It may be the very message that is already waiting, which a merge would delete.
    Redelivery,
    /// It sends no successor, so no message may be merged into it.
    FollowUp,
}

/// The right to run the one pass that a subject may have in this replica.
pub struct Turn<'a> {
    lanes: &'a Lanes,
    key: String,
    waiting: Option<(Task, Origin)>,
    is_running: bool,
    slots: Vec<SemaphorePermit<'a>>,
    _held: [Option<SemaphorePermit<'a>>; 2],
}

impl Lanes {
    pub fn new(concurrency: usize) -> Self {
        Self {
            all: Semaphore::new(concurrency),
            not_events: Semaphore::new((concurrency * 3 / 4).max(1)),
            repeats: Repeats::new(concurrency / 2, concurrency * 2, DEFER_SPACING),
            crowd: Repeats::new(concurrency / 16, concurrency, CROWD_SPACING),
            aside: Semaphore::new(concurrency),
            subjects: Mutex::default(),
            room: None,
        }
    }

    /// What a cluster may hold once its own room is full, unless another has taken it.
    pub fn common_room(concurrency: usize) -> Arc<Semaphore> {
        Arc::new(Semaphore::new(concurrency * COMMON_ROOM_PER_SLOT))
    }

    pub fn among_many(concurrency: usize, common: Arc<Semaphore>) -> Self {
        let room = Room { own: Limit::new(OWN_ROOM, DEFER_SPACING), common, for_events: Semaphore::new(EVENT_ROOM) };
        Self { room: Some(room), ..Self::new(concurrency) }
    }

    pub(super) fn most_held(clusters: usize, concurrency: usize) -> usize {
        clusters * (OWN_ROOM + EVENT_ROOM) + concurrency * COMMON_ROOM_PER_SLOT
    }

    pub async fn enter(&self, facts: &Facts, lane: Lane, origin: Origin) -> Result<Turn<'_>, Refusal> {
        let mut turn = self.join(facts, lane, origin)?;
        let lanes: &[&Semaphore] = match lane {
            Lane::Event => &[&self.all],
            Lane::New => &[&self.not_events, &self.all],
            Lane::Repeat => &[&self.repeats.running, &self.not_events, &self.all],
            Lane::Crowd => &[&self.crowd.running, &self.not_events, &self.all],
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

    fn join(&self, facts: &Facts, lane: Lane, origin: Origin) -> Result<Turn<'_>, Refusal> {
        let task = &facts.task;
        let key = match (facts.instance_id(), &facts.observed.claim) {
            (Some(id), _) => id.to_string(),
            (None, claim) => claim.as_ref().map(|claim| claim.meta.uid.to_string()).unwrap_or_default(),
        };
        let mut subjects = self.subjects.lock();
        let covers = |(waiting, its_origin): &(Task, Origin)| {
            origin != Origin::Redelivery && *its_origin != Origin::FollowUp && waiting.covers(task)
        };
        if subjects.get(&key).is_some_and(|subject| subject.waiting.iter().any(covers)) {
            return Err(Refusal::Merged);
        }
        let held = match lane {
            Lane::Event | Lane::New => None,
            Lane::Repeat => Some(self.repeats.held.hold()?),
            Lane::Crowd => Some(self.crowd.held.hold()?),
        };
        let room = self.room.as_ref().filter(|_| origin != Origin::FollowUp);
        let room = room.map(|room| room.take(lane == Lane::Event)).transpose()?;
        let subject = subjects.entry(key.clone()).or_default();
        subject.waiting.push((task.clone(), origin));
        Ok(Turn {
            lanes: self,
            key,
            waiting: Some((task.clone(), origin)),
            is_running: false,
            slots: vec![],
            _held: [held, room],
        })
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
    use crate::{
        model::{Hint, secs},
        policy::Karpenter,
    };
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
        let _waiting = lanes.join(&facts, Lane::New, Origin::Message);
        assert!(matches!(lanes.join(&facts, Lane::New, Origin::Message), Err(Refusal::Merged)));
        assert!(lanes.join(&facts, Lane::New, Origin::Redelivery).is_ok());
    }

    #[test]
    fn a_follow_up_does_not_swallow_the_message_that_is_its_fallback() {
        let (lanes, facts) = (Lanes::new(1), orphan("i-00000001", 0));
        let _waiting = lanes.join(&facts, Lane::New, Origin::FollowUp);
        assert!(lanes.join(&facts, Lane::New, Origin::Message).is_ok());
    }

    #[tokio::test]
    async fn a_crowd_that_fills_its_lane_does_not_put_off_a_claim_that_is_moving() {
        let lanes = Lanes::new(1);
        let join = |instance, lane| lanes.join(&orphan(instance, 0), lane, Origin::Message);
        let _held = join("i-00000001", Lane::Crowd);
        assert!(matches!(join("i-00000002", Lane::Crowd), Err(Refusal::Deferred(_))));
        assert!(join("i-00000003", Lane::Repeat).is_ok());
    }

    #[tokio::test]
    async fn a_burst_that_fills_the_common_room_leaves_another_cluster_its_own() {
        let common = Lanes::common_room(1);
        let [busy, other] = [(); 2].map(|()| Lanes::among_many(1, common.clone()));
        let fill = |lanes| {
            let join = |nth| Lanes::join(lanes, &orphan(&format!("i-{nth:08}"), 0), Lane::New, Origin::Message).ok();
            (0..1000).map_while(join).collect::<Vec<_>>()
        };
        let held = [fill(&busy), fill(&other)];
        assert_eq!(held.each_ref().map(Vec::len), [OWN_ROOM + COMMON_ROOM_PER_SLOT, OWN_ROOM]);
        assert!(other.join(&orphan("i-99999999", 0), Lane::Event, Origin::Message).is_ok());
    }

    #[tokio::test]
    async fn messages_about_two_instances_all_get_their_turn_at_few_slots() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (lanes, mut passes) = (Arc::new(Lanes::new(random.usize(1..5))), JoinSet::new());
            for nth in 0..12 {
                let (lanes, facts) = (lanes.clone(), orphan(&format!("i-0000000{}", random.u8(..2)), nth));
                passes.spawn(async move {
                    lanes
                        .enter(&facts, Lane::New, Origin::Message)
                        .await
                        .ok()
                        .unwrap()
                        .run(tokio::task::yield_now())
                        .await
                });
            }
            assert!(timeout(secs(20), passes.join_all()).await.is_ok(), "seed {seed}");
            assert!(lanes.subjects.lock().is_empty());
        }
    }
}
