//! Which of the passes that are due runs now.
//!
//! A claim has one pass at a time. Events go before new work, and that goes before repeats. A pass that is waiting for
//! a slow call makes room for another, up to twice `concurrency` in all.

use crate::model::{Task, secs};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::Duration,
};
use tokio::{sync::oneshot, time::timeout};

/// A pass that takes longer is waiting for a webhook or for tokens.
const SLOW: Duration = secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Message,
    /// It may be the very message that is already waiting, which a merge would delete.
    Redelivery,
    /// A watch, a timer or a command. It sends no message, so it cannot stand for one.
    WakeUp,
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// A message that is already waiting will do the same work.
    Merged,
    /// Holding one more repeat would keep fresh messages from being received.
    Full,
    Stopping,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Event,
    New,
    Repeat,
}

impl Rank {
    fn of(task: &Task) -> Self {
        match (task.repeat, task.hint.is_event()) {
            (true, _) => Self::Repeat,
            (false, true) => Self::Event,
            (false, false) => Self::New,
        }
    }

    /// How much of the room this rank and those below it may fill. So no backlog keeps a higher one waiting.
    fn share_of(self, room: usize) -> usize {
        match self {
            Self::Event => room,
            Self::New => (room * 3 / 4).max(1),
            Self::Repeat => room.div_ceil(2),
        }
    }
}

/// A place in the line: by rank, and then by arrival.
type Place = (Rank, u64);

struct Waiting {
    key: String,
    task: Task,
    origin: Origin,
    go: oneshot::Sender<()>,
}

#[derive(Default)]
struct Line {
    waiting: BTreeMap<Place, Waiting>,
    /// How many passes of each rank are running.
    running: [usize; 3],
    /// Their keys.
    busy: BTreeSet<String>,
    slow: usize,
    arrivals: u64,
}

pub struct Turns {
    concurrency: usize,
    line: Mutex<Line>,
}

/// A place in the line, and then the right to run. Dropping it gives either up.
pub struct Turn<'a> {
    turns: &'a Turns,
    place: Place,
    key: String,
    go: oneshot::Receiver<()>,
    is_slow: bool,
}

impl Turns {
    pub fn new(concurrency: usize) -> Self {
        Self { concurrency, line: Mutex::default() }
    }

    /// An empty key is for an object that the cache does not know, which has nothing to take turns over.
    pub fn join(&self, key: String, task: &Task, origin: Origin) -> Result<Turn<'_>, Refusal> {
        let (rank, line) = (Rank::of(task), &mut *self.line.lock());
        let covers = |other: &Waiting| other.key == key && other.origin != Origin::WakeUp && other.task.covers(task);
        if origin == Origin::Message && line.waiting.values().any(covers) {
            return Err(Refusal::Merged);
        }
        let repeats = line.waiting.range((Rank::Repeat, 0)..).count() + line.running_from(Rank::Repeat);
        if rank == Rank::Repeat && origin != Origin::WakeUp && repeats >= 2 * self.concurrency {
            return Err(Refusal::Full);
        }
        line.arrivals += 1;
        let (place, (go, gone)) = ((rank, line.arrivals), oneshot::channel());
        line.waiting.insert(place, Waiting { key: key.clone(), task: task.clone(), origin, go });
        line.start_what_fits(self.concurrency);
        Ok(Turn { turns: self, place, key, go: gone, is_slow: false })
    }
}

impl Line {
    fn running_from(&self, rank: Rank) -> usize {
        self.running[rank as usize..].iter().sum()
    }

    fn start_what_fits(&mut self, concurrency: usize) {
        let room = concurrency + self.slow.min(concurrency);
        while let Some((place, next)) = self.first_that_fits(room).and_then(|place| self.waiting.remove_entry(&place)) {
            self.busy.insert(next.key);
            self.running[place.0 as usize] += 1;
            let _ = next.go.send(());
        }
    }

    fn first_that_fits(&self, room: usize) -> Option<Place> {
        let ranks = [Rank::Event, Rank::New, Rank::Repeat].into_iter();
        let lowest = ranks.take_while(|rank| self.running_from(*rank) < rank.share_of(room)).last()?;
        let is_free = |key: &String| key.is_empty() || !self.busy.contains(key);
        self.waiting.range(..=(lowest, u64::MAX)).find(|(_, waiting)| is_free(&waiting.key)).map(|(place, _)| *place)
    }
}

impl Turn<'_> {
    pub async fn until_it_comes(&mut self) {
        let _ = (&mut self.go).await;
    }

    pub async fn run<T>(mut self, pass: impl Future<Output = T>) -> T {
        let mut pass = pin!(pass);
        if let Ok(result) = timeout(SLOW, &mut pass).await {
            return result;
        }
        self.make_room();
        pass.await
    }

    fn make_room(&mut self) {
        let mut line = self.turns.line.lock();
        (self.is_slow, line.slow) = (true, line.slow + 1);
        line.start_what_fits(self.turns.concurrency);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut line = self.turns.line.lock();
        let has_begun = line.waiting.remove(&self.place).is_none();
        if has_begun {
            line.busy.remove(&self.key);
            line.running[self.place.0 as usize] -= 1;
        }
        line.slow -= usize::from(self.is_slow);
        line.start_what_fits(self.turns.concurrency);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Hint, InstanceState};
    use futures::FutureExt;
    use jiff::Timestamp;

    fn task(rank: Rank) -> Task {
        let instance = "i-00000001".parse().unwrap();
        let hint = match rank {
            Rank::Event => Hint::StateChange { instance, state: InstanceState::Terminated, at: None },
            Rank::New | Rank::Repeat => Hint::Orphan { instance },
        };
        Task { repeat: rank == Rank::Repeat, ..Task::until(hint, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH) }
    }

    fn join<'a>(turns: &'a Turns, key: &str, rank: Rank) -> Turn<'a> {
        turns.join(key.into(), &task(rank), Origin::Redelivery).unwrap()
    }

    fn has_come(turn: &mut Turn) -> bool {
        turn.until_it_comes().now_or_never().is_some()
    }

    #[test]
    fn a_message_merges_into_another_that_waits_but_not_into_itself_or_a_wake_up() {
        let turns = Turns::new(4);
        let join = |origin| turns.join("a".into(), &task(Rank::New), origin);
        let _running_and_woken = [join(Origin::Message), join(Origin::WakeUp)];
        let _waiting = join(Origin::Message).unwrap();
        assert_eq!(join(Origin::Message).err(), Some(Refusal::Merged));
        assert!(join(Origin::Redelivery).is_ok() && join(Origin::WakeUp).is_ok());
    }

    #[test]
    fn a_key_has_one_pass_at_a_time_and_an_event_goes_first() {
        let turns = Turns::new(8);
        let [first, mut repeat, mut event] = [Rank::New, Rank::Repeat, Rank::Event].map(|rank| join(&turns, "a", rank));
        assert!(!has_come(&mut event) && has_come(&mut join(&turns, "b", Rank::Repeat)));
        drop(first);
        assert!(has_come(&mut event) && !has_come(&mut repeat));
        drop(event);
        assert!(has_come(&mut repeat));
    }

    #[test]
    fn a_backlog_of_slow_repeats_leaves_room_for_new_work_and_that_for_events() {
        let turns = Turns::new(4);
        let fill = |rank: Rank| {
            let mut line: Vec<_> = (0..8).map(|nth| join(&turns, &format!("{}{nth}", rank as u8), rank)).collect();
            let started = line.iter_mut().filter_map(|turn| has_come(turn).then(|| turn.make_room())).count();
            (started, line)
        };
        let filled = [Rank::Repeat, Rank::New, Rank::Event].map(fill);
        assert_eq!(filled.each_ref().map(|(started, _)| *started), [4, 2, 2]);
        assert_eq!(turns.join("z".into(), &task(Rank::Repeat), Origin::Message).err(), Some(Refusal::Full));
    }
}
