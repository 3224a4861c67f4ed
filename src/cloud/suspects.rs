//! One bad id fails a whole TerminateInstances. This plans the calls that find it and let the others through.

use std::collections::VecDeque;

/// After this many bad ids in a row most are taken to be bad, and halving would double the calls.
const OUTBREAK: usize = 3;

pub struct Suspects<T> {
    /// Parts of refused calls. The newest goes first, so that a late one does not wait out an outbreak.
    groups: Vec<VecDeque<T>>,
    /// Those that were found bad in an earlier pass.
    repeats: VecDeque<T>,
    bad_in_a_row: usize,
}

impl<T> Default for Suspects<T> {
    fn default() -> Self {
        Self { groups: vec![], repeats: VecDeque::new(), bad_in_a_row: 0 }
    }
}

impl<T> Suspects<T> {
    pub fn add_group(&mut self, group: Vec<T>) {
        self.groups.push(group.into());
    }

    pub fn add_repeat(&mut self, suspect: T) {
        self.repeats.push_back(suspect);
    }

    /// Keeps only those that still wait, and says whether there are any.
    pub fn retain(&mut self, waits: impl Fn(&T) -> bool) -> bool {
        self.groups.iter_mut().chain([&mut self.repeats]).for_each(|group| group.retain(&waits));
        self.groups.retain(|group| !group.is_empty());
        !self.groups.is_empty() || !self.repeats.is_empty()
    }

    /// At most `most` of them, for the next call.
    pub fn take_next(&mut self, most: usize) -> Vec<T> {
        let most = if self.is_outbreak() { 1 } else { most };
        let group = self.groups.last_mut().unwrap_or(&mut self.repeats);
        group.drain(..most.min(group.len())).collect()
    }

    pub fn accepted(&mut self) {
        self.bad_in_a_row = 0;
    }

    /// Returns those that the refusal is known to be about, and keeps the rest for further calls.
    pub fn refused(&mut self, group: Vec<T>, is_named: impl Fn(&T) -> bool) -> Vec<T> {
        let alone = group.len() == 1;
        let (bad, mut rest): (Vec<_>, Vec<_>) = group.into_iter().partition(|suspect| alone || is_named(suspect));
        if bad.is_empty() {
            self.add_group(rest.split_off(rest.len() / 2));
        } else {
            self.bad_in_a_row += 1;
        }
        self.add_group(rest);
        bad
    }

    pub fn is_outbreak(&self) -> bool {
        self.bad_in_a_row >= OUTBREAK
    }

    pub fn take_all(&mut self) -> Vec<T> {
        self.groups.drain(..).flatten().chain(self.repeats.drain(..)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The calls that it takes to tell 200 ids apart, when a refusal names none.
    fn calls(is_bad: impl Fn(&usize) -> bool) -> usize {
        let (mut suspects, mut calls, mut found) = (Suspects::default(), 0, vec![]);
        suspects.add_group((0..200).collect());
        while suspects.retain(|_| true) {
            let group = suspects.take_next(1000);
            calls += 1;
            if group.iter().any(&is_bad) {
                found.extend(suspects.refused(group, |_| false));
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
        assert!((0..200).all(|bad| calls(|id| *id == bad) <= 17));
        assert!(calls(|_| true) <= 210);
        assert!(calls(|id| *id < 3) <= 25);
    }
}
