//! A bucket of TerminateInstances. While nobody else terminates, we may go beyond our share of it.

use super::limiter::Limiter;
use crate::{
    model::{Code, Fault, mins},
    policy::Allowance,
};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::{sync::Notify, time::Instant};

const DEFAULT_SHARE: f64 = 0.2;
/// A throttle shows that someone else is terminating. The largest bucket refills in 50 s.
const YIELD_FOR: Duration = mins(1);

/// This process's fraction of the account's default token buckets.
#[derive(Clone, Copy)]
pub enum Share {
    /// The default fraction, and all of the buckets of TerminateInstances for `Allowance::Whole`.
    Unset,
    AtMost(f64),
}

impl Share {
    pub(super) fn of_bucket(self, size: f64, per_second: f64) -> Limiter {
        let fraction = match self {
            Self::Unset => DEFAULT_SHARE,
            Self::AtMost(fraction) => fraction,
        };
        Limiter::new(size * fraction, per_second * fraction)
    }
}

/// Who is waiting for a token.
#[derive(Clone, Copy)]
pub enum Line {
    First,
    /// Instances in trouble, which leave some tokens to the others.
    Spare,
}

pub struct Elastic {
    share: Limiter,
    whole: Option<Limiter>,
    throttled_at: Mutex<Option<Instant>>,
    throttled: Notify,
}

impl Elastic {
    pub fn new(share: Share, size: f64, per_second: f64) -> Self {
        Self {
            share: share.of_bucket(size, per_second),
            whole: matches!(share, Share::Unset).then(|| Limiter::new(size, per_second)),
            throttled_at: Mutex::new(None),
            throttled: Notify::new(),
        }
    }

    /// A token counts against both limits, so that going from one to the other starts no second burst.
    pub async fn take(&self, allowance: Allowance, line: Line) {
        let from = async |limiter: &Limiter| match line {
            Line::First => limiter.take().await,
            Line::Spare => limiter.take_spare().await,
        };
        let throttled = self.throttled.notified();
        let is_yielding = self.throttled_at.lock().is_some_and(|at| at.elapsed() < YIELD_FOR);
        if let Some(whole) = self.whole.as_ref().filter(|_| allowance == Allowance::Whole && !is_yielding) {
            tokio::select! {
                biased;
                () = throttled => {}
                () = from(whole) => return self.share.charge(),
            }
        }
        from(&self.share).await;
        self.whole.iter().for_each(Limiter::charge);
    }

    /// After a throttle, even those that are already waiting keep to the share.
    pub fn yield_if_throttled(&self, fault: Option<&Fault>) {
        if fault.is_some_and(|fault| fault.code == Code::Throttled) {
            *self.throttled_at.lock() = Some(Instant::now());
            self.throttled.notify_waiters();
        }
    }

    /// As `yield_if_throttled`, and it brakes too.
    pub fn observe(&self, fault: Option<&Fault>) {
        self.yield_if_throttled(fault);
        self.share.observe(fault);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Class, secs};
    use tokio::time::{sleep, timeout};

    /// How many instances may be terminated in the next ten seconds.
    async fn tokens(bucket: &Elastic, allowance: Allowance) -> usize {
        let mut count = 0;
        let take_all = async {
            loop {
                bucket.take(allowance, Line::First).await;
                count += 1;
            }
        };
        let _ = timeout(secs(10), take_all).await;
        count
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_unset_share_is_exceeded_and_only_where_that_is_allowed() {
        for (share, allowance, expected) in [
            (Share::Unset, Allowance::Whole, 1180..=1200),
            (Share::Unset, Allowance::Share, 230..=240),
            (Share::AtMost(0.2), Allowance::Whole, 230..=240),
        ] {
            let count = tokens(&Elastic::new(share, 1000.0, 20.0), allowance).await;
            assert!(expected.contains(&count), "{count} is not in {expected:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_throttle_brings_it_back_to_the_share_at_once_and_for_a_minute() {
        let bucket = Elastic::new(Share::Unset, 1000.0, 20.0);
        tokens(&bucket, Allowance::Whole).await;
        let throttle = async {
            sleep(secs(1) / 100).await;
            bucket.yield_if_throttled(Some(&Fault::new(Class::Retryable, Code::Throttled, "")));
        };
        assert!(tokio::join!(tokens(&bucket, Allowance::Whole), throttle).0 <= 40);
        sleep(YIELD_FOR).await;
        assert!(tokens(&bucket, Allowance::Whole).await > 1000);
    }
}
