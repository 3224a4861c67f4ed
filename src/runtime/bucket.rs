//! A token bucket.

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use std::{num::NonZeroU32, time::Duration};
use tokio::time::{Instant, sleep, sleep_until};

/// Tokio's clock, so that the limit also holds in virtual time.
struct Elapsed(Instant);

impl Clock for Elapsed {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

/// The lock is fair, so tokens go to callers in the order in which they asked.
pub struct Bucket(tokio::sync::Mutex<RateLimiter<NotKeyed, InMemoryState, Elapsed, NoOpMiddleware<Duration>>>);

impl Bucket {
    pub fn new(size: f64, per_second: f64) -> Self {
        let quota = Quota::with_period(Duration::from_secs_f64(1.0 / per_second))
            .unwrap_or(Quota::per_second(NonZeroU32::MAX))
            .allow_burst(NonZeroU32::new(size as u32).unwrap_or(NonZeroU32::MIN));
        Self(RateLimiter::direct_with_clock(quota, Elapsed(Instant::now())).into())
    }

    /// Never ahead of one who is waiting.
    pub fn try_take(&self) -> bool {
        self.0.try_lock().is_ok_and(|bucket| bucket.check().is_ok())
    }

    /// The next caller waits for as long as the result is kept.
    pub async fn take(&self, not_before: impl Fn() -> Option<Instant>) -> impl Sized {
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
