//! Our share of one of EC2's token buckets, with a brake for when EC2 throttles us anyway.

use crate::termination::{Code, Fault, secs};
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

pub struct Limiter {
    bucket: RateLimiter<NotKeyed, InMemoryState, Elapsed, NoOpMiddleware<Duration>>,
    /// The pause that follows each call, and when the current one ends.
    brake: Mutex<(Duration, Instant)>,
}

impl Limiter {
    pub fn new(size: f64, per_second: f64) -> Self {
        let quota = Quota::with_period(Duration::from_secs_f64(1.0 / (per_second * MARGIN)))
            .unwrap_or(Quota::per_second(NonZeroU32::MAX))
            .allow_burst(NonZeroU32::new(size as u32).unwrap_or(NonZeroU32::MIN));
        let now = Instant::now();
        Self { bucket: RateLimiter::direct_with_clock(quota, Elapsed(now)), brake: Mutex::new((Duration::ZERO, now)) }
    }

    pub async fn take(&self) {
        loop {
            let braked_until = self.brake.lock().1;
            if braked_until > Instant::now() {
                sleep_until(braked_until).await;
            } else if let Err(empty) = self.bucket.check() {
                sleep(empty.wait_time_from(self.bucket.clock().now())).await;
            } else {
                return;
            }
        }
    }

    /// Waits for one token, and takes as many more as are there.
    pub async fn take_up_to(&self, wanted: usize) -> usize {
        self.take().await;
        1 + (1..wanted).take_while(|_| self.bucket.check().is_ok()).count()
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
