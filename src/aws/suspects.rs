//! One bad id fails a whole TerminateInstances. This plans the calls that find it and let the others through.
//!
//! What makes EC2 refuse one instance tends to hold for its whole NodePool. So each NodePool is searched by itself, and
//! they take turns.

use std::collections::VecDeque;

/// At this score most ids are taken to be bad, and halving would double the calls.
const OUTBREAK: usize = 3;

pub trait Suspect {
    fn nodepool(&self) -> &str;
}

/// The NodePool whose turn it is comes first.
pub struct Suspects<T>(VecDeque<Pool<T>>);

/// Its lines are in the order in which they get calls.
struct Pool<T> {
    name: String,
    /// Those that have not been refused among their own NodePool yet.
    untried: VecDeque<T>,
    /// Parts of refused calls. The newest goes first, so that a late one does not wait out an outbreak.
    groups: Vec<VecDeque<T>>,
    /// Those that were found bad in an earlier pass.
    repeats: VecDeque<T>,
    /// A bad id raises it and an accepted call lowers it. One well claim thus does not end an outbreak.
    score: usize,
}

impl<T> Default for Suspects<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Pool<T> {
    fn lines(&mut self) -> impl Iterator<Item = &mut VecDeque<T>> {
        [&mut self.untried].into_iter().chain(self.groups.iter_mut().rev()).chain([&mut self.repeats])
    }
}

impl<T: Suspect> Suspects<T> {
    fn pool(&mut self, name: &str) -> &mut Pool<T> {
        let place = self.0.iter().position(|pool| pool.name == name).unwrap_or_else(|| {
            let (untried, groups, repeats) = Default::default();
            self.0.push_front(Pool { name: name.into(), untried, groups, repeats, score: 0 });
            0
        });
        &mut self.0[place]
    }

    /// Whether an instance of that NodePool would likely get a batch refused, to the cost of the others in it.
    pub fn has_any_of(&self, nodepool: &str) -> bool {
        self.0.iter().any(|pool| pool.name == nodepool)
    }

    pub fn add_untried(&mut self, suspect: T) {
        self.pool(suspect.nodepool()).untried.push_back(suspect);
    }

    pub fn add_repeat(&mut self, suspect: T) {
        self.pool(suspect.nodepool()).repeats.push_back(suspect);
    }

    /// Keeps only those that still wait, and says whether there are any.
    pub fn retain(&mut self, waits: impl Fn(&T) -> bool) -> bool {
        self.0.retain_mut(|pool| {
            pool.lines().for_each(|line| line.retain(&waits));
            pool.groups.retain(|group| !group.is_empty());
            pool.lines().any(|line| !line.is_empty())
        });
        !self.0.is_empty()
    }

    /// At most `most` of one NodePool, for the next call.
    pub fn take_next(&mut self, most: usize) -> Vec<T> {
        let Some(mut pool) = self.0.pop_front() else { return vec![] };
        let most = if pool.untried.is_empty() && pool.score >= OUTBREAK { 1 } else { most };
        let line = pool.lines().find(|line| !line.is_empty());
        let taken = line.map_or(vec![], |line| line.drain(..most.min(line.len())).collect());
        self.0.push_back(pool);
        taken
    }

    pub fn accepted(&mut self, nodepool: &str) {
        self.0
            .iter_mut()
            .filter(|pool| pool.name == nodepool)
            .for_each(|pool| pool.score = pool.score.saturating_sub(1));
    }

    /// Returns those that the refusal is known to be about, and keeps the rest for further calls.
    pub fn refused(&mut self, mut group: Vec<T>, is_named: impl Fn(&T) -> bool) -> Vec<T> {
        let Some(nodepool) = group.first().map(|first| first.nodepool().to_owned()) else { return vec![] };
        let (is_alone, is_mixed) = (group.len() == 1, group.iter().any(|suspect| suspect.nodepool() != nodepool));
        let bad: Vec<_> = group.extract_if(.., |suspect| is_alone || is_named(suspect)).collect();
        if is_mixed {
            group.into_iter().for_each(|suspect| self.add_untried(suspect));
            return bad;
        }
        let pool = self.pool(&nodepool);
        if bad.is_empty() {
            pool.groups.push(group.split_off(group.len() / 2).into());
        } else {
            pool.score = (pool.score + 1).min(OUTBREAK + 1);
        }
        pool.groups.push(group.into());
        bad
    }

    /// All of the NodePools in which most are taken to be bad.
    pub fn take_outbreaks(&mut self) -> Vec<T> {
        let outbreaks = self.0.iter_mut().filter(|pool| pool.score >= OUTBREAK);
        outbreaks.flat_map(Pool::lines).flat_map(std::mem::take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Suspect for (u32, &str) {
        fn nodepool(&self) -> &str {
            self.1
        }
    }

    /// The call by which each of 200 ids had its answer, when a refusal names none.
    fn answered_by(nodepool: fn(u32) -> &'static str, is_bad: impl Fn(&u32) -> bool) -> Vec<usize> {
        let (mut suspects, mut calls, mut answered) = (Suspects::default(), 1, vec![0; 200]);
        assert!(suspects.refused((0..200).map(|id| (id, nodepool(id))).collect(), |_| false).is_empty());
        while suspects.retain(|_| true) {
            let mut group = suspects.take_next(1000);
            calls += 1;
            if group.iter().any(|(id, _)| is_bad(id)) {
                group = suspects.refused(group, |_| false);
                assert!(group.iter().all(|(id, _)| is_bad(id)));
            } else {
                suspects.accepted(group[0].1);
            }
            group.iter().for_each(|(id, _)| answered[*id as usize] = calls);
        }
        assert!(!answered.contains(&0));
        answered
    }

    #[test]
    fn one_bad_id_takes_two_calls_a_halving_and_all_bad_about_one_each() {
        let calls = |is_bad: &dyn Fn(&u32) -> bool| answered_by(|_| "default", is_bad).into_iter().max().unwrap();
        assert!((0..200).all(|bad| calls(&|id| *id == bad) <= 17));
        assert!(calls(&|_| true) <= 210);
        assert!(calls(&|id| *id < 3) <= 25);
    }

    #[test]
    fn a_well_nodepool_waits_for_one_call_of_a_bad_one_at_most() {
        assert!(answered_by(|id| if id == 100 { "well" } else { "bad" }, |id| *id != 100)[100] <= 3);
    }
}
