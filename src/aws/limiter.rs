//! Our share of one of EC2's token buckets, with a brake for when EC2 throttles us anyway.

use crate::{
    model::{Code, Fault, secs},
    runtime::Bucket,
};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::Instant;

/// Calls bunch up on their way to EC2, so refilling exactly as fast as it does would be throttled.
const MARGIN: f64 = 0.95;
/// The part of a bucket that instances in trouble may use. The rest is there at once for the others.
const SPARE: f64 = 0.9;
const FIRST_BRAKE: Duration = Duration::from_millis(500);
const LONGEST_BRAKE: Duration = secs(20);

pub struct Limiter {
    all: Bucket,
    spare: Bucket,
    /// The pause that follows each call, and when the current one ends.
    brake: Mutex<(Duration, Instant)>,
}

impl Limiter {
    pub fn new(size: f64, per_second: f64) -> Self {
        Self {
            all: Bucket::new(size, per_second * MARGIN),
            spare: Bucket::new(size * SPARE, per_second * MARGIN * SPARE),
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

    /// Counts a token that was taken elsewhere, if there is one left to count it against.
    pub fn charge(&self) {
        self.all.try_take();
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
