//! Our share of one of EC2's token buckets, with a brake for when EC2 throttles us anyway.

use crate::model::{Code, Fault, secs};
use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use parking_lot::Mutex;
use std::{num::NonZeroU32, time::Duration};
use tokio::time::{Instant, sleep, sleep_until};

/// Calls bunch up on their way to EC2, so refilling exactly as fast as it does would be throttled.
const MARGIN: f64 = 0.95;
/// The part of a bucket that instances in trouble may use. The rest is there at once for the others.
const SPARE: f64 = 0.85;
const FIRST_BRAKE: Duration = Duration::from_millis(500);
const LONGEST_BRAKE: Duration = secs(20);

/// Tokio's clock, so that the limit also holds in virtual time.
struct Elapsed(Instant);

impl Clock for Elapsed {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

/// The lock is fair, so tokens go to callers in the order in which they asked.
struct Bucket(tokio::sync::Mutex<RateLimiter<NotKeyed, InMemoryState, Elapsed, NoOpMiddleware<Duration>>>);

impl Bucket {
    fn new(size: f64, per_second: f64) -> Self {
        let quota = Quota::with_period(Duration::from_secs_f64(1.0 / (per_second * MARGIN)))
            .unwrap_or(Quota::per_second(NonZeroU32::MAX))
            .allow_burst(NonZeroU32::new(size as u32).unwrap_or(NonZeroU32::MIN));
        Self(RateLimiter::direct_with_clock(quota, Elapsed(Instant::now())).into())
    }

    /// The next caller waits for as long as the result is kept.
    async fn take(&self, not_before: impl Fn() -> Option<Instant>) -> impl Sized {
        let bucket = self.0.lock().await;
        loop {
            if let Some(start) = not_before().filter(|start| *start > Instant::now()) {
                sleep_until(start).await;
            } else if let Err(empty) = bucket.check() {
                sleep(empty.wait_time_from(bucket.clock().now())).await;
            } else {
                return bucket;
            }
        }
    }
}

pub struct Limiter {
    all: Bucket,
    spare: Bucket,
    /// The pause that follows each call, and when the current one ends.
    brake: Mutex<(Duration, Instant)>,
}

impl Limiter {
    pub fn new(size: f64, per_second: f64) -> Self {
        Self {
            all: Bucket::new(size, per_second),
            spare: Bucket::new(size * SPARE, per_second * SPARE),
            brake: Mutex::new((Duration::ZERO, Instant::now())),
        }
    }

    pub async fn take(&self) {
        self.all.take(|| Some(self.brake.lock().1)).await;
    }

    /// For a call about instances in trouble.
    pub async fn take_spare(&self) {
        // Only one of them at a time stands in the line that the others wait in.
        let _turn = self.spare.take(|| None).await;
        self.take().await;
    }

    /// A throttle doubles the pause between calls, and a success halves it.
    pub fn observe(&self, fault: Option<&Fault>) {
        let (pause, until) = &mut *self.brake.lock();
        match fault {
            Some(fault) if fault.code == Code::Throttled => *pause = (*pause * 2).clamp(FIRST_BRAKE, LONGEST_BRAKE),
            Some(_) => return,
            None if *pause > FIRST_BRAKE => *pause /= 2,
            None => return *pause = Duration::ZERO,
        }
        let retry_after = fault.and_then(|fault| fault.retry_after).unwrap_or_default();
        *until = (*until).max(Instant::now() + retry_after.max(*pause));
    }
}
