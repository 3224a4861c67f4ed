//! How old the facts behind an action may be when its call is sent.

use super::Action;
use crate::{
    model::{InstanceState, TimeExt, secs},
    policy::facts::{Facts, ReadAt},
};
use jiff::Timestamp;
use std::time::Duration;

/// No call may rest on a read that is over 5 s old. The rest is for the call's way out.
const FRESH_FOR: Duration = Duration::from_millis(4500);
/// What is older is read again along with what has expired, or it would expire during that read.
const WORTH_KEEPING: Duration = secs(2);

impl Facts {
    /// The time by which `actions` must be sent, if they rest on something that can stop being true.
    pub fn send_by(&self, actions: &[Action]) -> Option<Timestamp> {
        if !actions.iter().any(|action| self.needs_fresh_evidence(action)) {
            return None;
        }
        let ReadAt { cache, claim, nodes, pods } = self.observed.read_at;
        let heartbeat = self.observed.heartbeat.map(|heartbeat| heartbeat.read_at);
        let oldest = [self.described_at(), cache, claim, nodes, pods, heartbeat].into_iter().flatten().min()?;
        Some(oldest.plus(FRESH_FOR))
    }

    /// Makes `decide` ask again for whatever has aged.
    pub fn forget_old_evidence(&mut self, now: Timestamp) {
        let is_old = |at: Timestamp| now.after(at) > WORTH_KEEPING;
        if self.described_at().is_some_and(is_old) {
            self.observed.description = None;
        }
        if self.observed.read_at.cache.take_if(|at| is_old(*at)).is_some() {
            self.observed.claims = None;
        }
        if self.observed.read_at.pods.is_some_and(is_old) {
            self.observed.forget_pods();
        }
        self.observed.heartbeat.take_if(|heartbeat| is_old(heartbeat.read_at));
        self.observed.read_at.claim.take_if(|at| is_old(*at));
        self.observed.read_at.nodes.take_if(|at| is_old(*at));
    }

    fn needs_fresh_evidence(&self, action: &Action) -> bool {
        match action {
            // A claim's deletion cannot be undone, but an orphan can get a claim.
            Action::Cordon(..) | Action::DeleteNode(_) | Action::Evict(_) | Action::DeletePods(..) => {
                self.is_live_and_claimless()
            }
            // "Not found" can be withdrawn, and `terminated` cannot.
            Action::ReleaseNode(_) | Action::ReleaseClaim => !self.is_terminated(),
            // It follows the taint, which a running kubelet's pods do not outlast either.
            Action::RemoveDeadPods(_) => false,
            // A turn can be relied on only for so long.
            Action::BeginRoll(_) => true,
            other => other.is_irreversible(),
        }
    }

    pub(crate) fn is_live_and_claimless(&self) -> bool {
        self.observed.claim.is_none() && !self.is_terminated()
    }

    pub(crate) fn is_terminated(&self) -> bool {
        self.instance().is_some_and(|instance| instance.state == InstanceState::Terminated)
    }

    /// `terminated` is final, so it never ages.
    fn described_at(&self) -> Option<Timestamp> {
        self.observed.description.as_ref().filter(|_| !self.is_terminated()).map(|(_, at)| *at)
    }
}
