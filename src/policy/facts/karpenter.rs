//! Whether Karpenter is alive, judged from successive reads of its Lease.

use crate::model::{Renewal, TimeExt, secs};
use jiff::Timestamp;
use std::time::Duration;

/// Two reads further apart than this say nothing about the time between them.
const MAX_GAP: Duration = secs(15);

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Karpenter {
    /// No read has succeeded yet.
    #[default]
    Unread,
    /// There has never been a Lease. That proves nothing, since election can be off.
    Unseen,
    Alive,
    Expired,
    /// Expired for `takeover_after`.
    Down,
}

impl Karpenter {
    /// Whether a node that we delete by choice can be expected to get a replacement.
    pub fn replaces_nodes(self) -> bool {
        matches!(self, Self::Alive | Self::Unseen)
    }
}

#[derive(Default)]
pub struct LeaseWatch {
    seen: Option<Renewal>,
    last_expired_read: Option<Timestamp>,
    expired_for: Duration,
}

impl LeaseWatch {
    /// While we cannot reach the API server Karpenter may not either, so that time is not held against it.
    pub fn failed(&mut self) {
        self.last_expired_read = None;
    }

    pub fn read(&mut self, freshest: Option<Renewal>, now: Timestamp, takeover_after: Duration) -> Karpenter {
        // A renewal that we witness counts whatever Karpenter's clock says.
        let renewed = matches!((self.seen, freshest), (Some(old), Some(new)) if new.at > old.at);
        self.seen = freshest.or(self.seen);
        if self.seen.is_none() {
            return Karpenter::Unseen;
        }
        if renewed || freshest.is_some_and(|lease| lease.is_fresh(now)) {
            self.last_expired_read = None;
            self.expired_for = Duration::ZERO;
            return Karpenter::Alive;
        }
        let gap = self.last_expired_read.replace(now).map(|last| now.after(last));
        self.expired_for += gap.filter(|gap| *gap <= MAX_GAP).unwrap_or_default();
        if self.expired_for >= takeover_after { Karpenter::Down } else { Karpenter::Expired }
    }
}
