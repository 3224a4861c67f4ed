//! The zones in which Karpenter holds back on purpose. It announces each shift once, in an Event that expires.

use super::{TimeExt, mins};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, time::Duration};

/// The longest that AWS lets a shift be set for. It ends one whose clearing we missed.
const LONGEST_SHIFT: Duration = mins(72 * 60);
/// Far more than a region has.
const MAX_ZONES: usize = 32;

/// The latest news of each zone. Its JSON is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ZonalShifts(BTreeMap<String, Shift>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shift {
    pub at: Timestamp,
    pub active: bool,
}

impl ZonalShifts {
    pub fn learn(&mut self, news: impl IntoIterator<Item = (String, Shift)>, now: Timestamp) {
        self.0.retain(|_, shift| now.after(shift.at) < LONGEST_SHIFT);
        for (zone, shift) in news.into_iter().filter(|(_, shift)| now.after(shift.at) < LONGEST_SHIFT) {
            if self.0.len() < MAX_ZONES || self.0.contains_key(&zone) {
                let known = self.0.entry(zone).or_insert(shift);
                *known = shift.max(*known);
            }
        }
    }

    pub fn merge(&mut self, other: Self, now: Timestamp) {
        self.learn(other.0, now);
    }

    /// `blocked_since` is what the claim itself remembers, which counts where there is no news of the zone.
    pub fn is_active(&self, zone: &str, blocked_since: Option<Timestamp>, now: Timestamp) -> bool {
        let began = match self.0.get(zone) {
            Some(shift) => shift.active.then_some(shift.at),
            None => blocked_since,
        };
        began.is_some_and(|began| now.after(began) < LONGEST_SHIFT)
    }
}
