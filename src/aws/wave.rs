//! Instances that began to go together. What makes EC2 refuse one of them is likely to hold for the others.

use crate::model::secs;
use jiff::Timestamp;
use std::time::Duration;

/// Deletions in one NodePool that are no further apart than this are of one wave.
const GAP: Duration = secs(2);

/// What places an instance in a wave.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Departure {
    /// With its cluster, since a call may carry those of several.
    pub nodepool: Option<String>,
    pub began: Timestamp,
}

impl Departure {
    pub fn is_in_wave_of(&self, other: &Self) -> bool {
        self.nodepool == other.nodepool && self.began.duration_since(other.began).unsigned_abs() <= GAP
    }
}

pub trait InWave {
    fn departure(&self) -> &Departure;
}

/// Leaves the largest waves in `group`, as many as make up half of it, and returns the others.
pub fn split_off_small_waves<T: InWave>(group: &mut Vec<T>) -> Vec<T> {
    let half = group.len().div_ceil(2);
    group.sort_by(|a, b| a.departure().cmp(b.departure()));
    let mut waves: Vec<Vec<T>> = vec![];
    for item in group.drain(..) {
        let follows =
            |wave: &&mut Vec<T>| wave.last().is_some_and(|last| item.departure().is_in_wave_of(last.departure()));
        match waves.last_mut().filter(follows) {
            Some(wave) => wave.push(item),
            None => waves.push(vec![item]),
        }
    }
    waves.sort_by_key(|wave| std::cmp::Reverse(wave.len()));
    let mut small = vec![];
    for wave in waves {
        if group.len() < half { group.extend(wave) } else { small.extend(wave) }
    }
    small
}
