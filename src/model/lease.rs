//! The last renewal of a Lease.

use super::TimeExt;
use jiff::Timestamp;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Renewal {
    pub at: Timestamp,
    pub lasts: Duration,
}

impl Renewal {
    pub fn is_fresh(self, now: Timestamp) -> bool {
        now <= self.at.plus(self.lasts)
    }
}
