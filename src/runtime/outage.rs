//! Paces a call or a loop that has no message to redeliver, such as a send, a watch or a receive.

use crate::{
    model::{Fault, secs},
    policy::{Pace, jittered},
};
use backoff::{ExponentialBackoff, backoff::Backoff, future::retry};
use futures::TryFutureExt;
use std::time::Duration;
use tokio::time::sleep;

/// How soon something that is away or unsettled is looked at again. A replica is of no use until it notices the change.
pub const RECHECK: Duration = secs(5);
/// How long an answer is believed that seldom changes, such as a namespace's owner or a missing permission.
pub const BELIEVED_FOR: Duration = secs(300);

pub struct Outage(ExponentialBackoff);

impl Default for Outage {
    fn default() -> Self {
        Self::up_to(RECHECK)
    }
}

impl Outage {
    pub fn up_to(longest_pause: Duration) -> Self {
        Self(Pace::new(secs(1), longest_pause).intervals())
    }

    pub async fn pause(&mut self, fault: &Fault) {
        sleep(self.next_backoff().max(fault.retry_after).unwrap_or_default()).await;
    }

    pub fn end(&mut self) {
        self.reset();
    }

    /// Repeats the attempt until it works, or until it fails with a fault that `may_pass` rejects.
    pub async fn wait_out<T, F: Future<Output = Result<T, Fault>>>(
        self,
        may_pass: impl Fn(&Fault) -> bool,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T, Fault> {
        let sort = |fault: Fault| match fault.retry_after {
            _ if !may_pass(&fault) => backoff::Error::permanent(fault),
            retry_after => {
                backoff::Error::Transient { err: fault, retry_after: retry_after.map(|after| after.max(secs(1))) }
            }
        };
        retry(self, || attempt().map_err(sort)).await
    }
}

impl Backoff for Outage {
    fn next_backoff(&mut self) -> Option<Duration> {
        self.0.next_backoff().map(|pause| jittered(pause, fastrand::f64()))
    }

    fn reset(&mut self) {
        self.0.reset();
    }
}
