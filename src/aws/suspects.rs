//! One bad id fails a whole TerminateInstances. This plans the calls that find it and let the others through.

use super::wave::{Departure, InWave, split_off_small_waves};
use std::collections::VecDeque;

/// After this many bad ids in a row most are taken to be bad, and halving would double the calls.
const OUTBREAK: usize = 3;
const REMEMBERED_DEPARTURES: usize = 64;

/// The lines are in the order in which they get calls.
pub struct Suspects<T> {
    /// Those that shared a refused call with a larger wave, which is more likely to blame.
    small_waves: VecDeque<T>,
    /// Those of a wave under suspicion that have not been in a call yet.
    latecomers: VecDeque<T>,
    /// Parts of refused calls. The newest goes first, so that a late one does not wait out an outbreak.
    groups: Vec<VecDeque<T>>,
    /// Those that were found bad in an earlier pass.
    repeats: VecDeque<T>,
    bad_in_a_row: usize,
    /// From the waves that were last blamed for a refusal.
    blamed: VecDeque<Departure>,
}

impl<T> Default for Suspects<T> {
    fn default() -> Self {
        Self {
            small_waves: VecDeque::new(),
            latecomers: VecDeque::new(),
            groups: vec![],
            repeats: VecDeque::new(),
            bad_in_a_row: 0,
            blamed: VecDeque::new(),
        }
    }
}

impl<T: InWave> Suspects<T> {
    /// Whether `item` would likely get a batch refused, to the cost of the others in it.
    pub fn suspects_wave_of(&self, item: &T) -> bool {
        self.blamed.iter().any(|blamed| blamed.is_in_wave_of(item.departure()))
    }

    fn blame_waves_of(&mut self, group: &[T]) {
        for departure in group.iter().map(T::departure) {
            if !self.blamed.contains(departure) {
                self.blamed.push_front(departure.clone());
                self.blamed.truncate(REMEMBERED_DEPARTURES);
            }
        }
    }

    pub fn add_latecomer(&mut self, suspect: T) {
        self.latecomers.push_back(suspect);
    }

    pub fn add_group(&mut self, group: Vec<T>) {
        self.groups.push(group.into());
    }

    pub fn add_repeat(&mut self, suspect: T) {
        self.repeats.push_back(suspect);
    }

    /// Keeps only those that still wait, and says whether there are any.
    pub fn retain(&mut self, waits: impl Fn(&T) -> bool) -> bool {
        self.lines().for_each(|line| line.retain(&waits));
        self.groups.retain(|group| !group.is_empty());
        self.lines().any(|line| !line.is_empty())
    }

    fn lines(&mut self) -> impl Iterator<Item = &mut VecDeque<T>> {
        [&mut self.small_waves, &mut self.latecomers]
            .into_iter()
            .chain(self.groups.iter_mut().rev())
            .chain([&mut self.repeats])
    }

    /// At most `most` of them, for the next call.
    pub fn take_next(&mut self, most: usize) -> Vec<T> {
        let were_refused = self.small_waves.is_empty() && self.latecomers.is_empty();
        let most = if were_refused && self.is_outbreak() { 1 } else { most };
        let Some(line) = self.lines().find(|line| !line.is_empty()) else { return vec![] };
        line.drain(..most.min(line.len())).collect()
    }

    pub fn accepted(&mut self) {
        self.bad_in_a_row = 0;
    }

    /// Returns those that the refusal is known to be about, and keeps the rest for further calls.
    pub fn refused(&mut self, mut group: Vec<T>, is_named: impl Fn(&T) -> bool) -> Vec<T> {
        let alone = group.len() == 1;
        let mut others = split_off_small_waves(&mut group);
        self.blame_waves_of(&group);
        let was_split = !others.is_empty();
        let mut bad: Vec<_> = others.extract_if(.., |suspect| is_named(suspect)).collect();
        bad.extend(group.extract_if(.., |suspect| alone || is_named(suspect)));
        self.small_waves.extend(others);
        if !bad.is_empty() {
            self.bad_in_a_row += 1;
        } else if !was_split {
            self.add_group(group.split_off(group.len() / 2));
        }
        self.add_group(group);
        bad
    }

    pub fn is_outbreak(&self) -> bool {
        self.bad_in_a_row >= OUTBREAK
    }

    pub fn take_all(&mut self) -> Vec<T> {
        self.lines().flat_map(std::mem::take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use jiff::Timestamp;

    impl InWave for (i64, Departure) {
        fn departure(&self) -> &Departure {
            &self.1
        }
    }

    /// The calls that it takes to tell 200 ids apart, when a refusal names none. They were deleted `apart` seconds apart.
    fn calls(apart: i64, is_bad: impl Fn(&i64) -> bool) -> usize {
        let (mut suspects, mut calls, mut found) = (Suspects::default(), 0, vec![]);
        let departure = |id| Departure { nodepool: None, began: Timestamp::from_second(id * apart).unwrap() };
        suspects.add_group((0..200).map(|id| (id, departure(id))).collect());
        while suspects.retain(|_| true) {
            let group = suspects.take_next(1000);
            calls += 1;
            if group.iter().any(|(id, _)| is_bad(id)) {
                found.extend(suspects.refused(group, |_| false).into_iter().map(|(id, _)| id));
            } else {
                suspects.accepted();
            }
        }
        found.sort();
        assert_eq!(found, (0..200).filter(is_bad).collect::<Vec<_>>());
        calls
    }

    #[test]
    fn one_bad_id_takes_two_calls_a_halving_and_all_bad_about_one_each() {
        for apart in [0, 60] {
            assert!((0..200).all(|bad| calls(apart, |id| *id == bad) <= 17));
            assert!(calls(apart, |_| true) <= 210);
            assert!(calls(apart, |id| *id < 3) <= 25);
        }
    }
}
