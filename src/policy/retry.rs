//! When things are tried again. `chance` is a random number from 0 to 1, which spreads retries out.
//!
//! `backoff` gives the intervals. The jitter is ours, because its own overshoots the maximum and cannot be seeded.

use crate::model::secs;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff};
use std::time::Duration;

/// The delays, in seconds, that every queue delivers exactly. RabbitMQ rounds others up to one of these.
pub const RUNGS: [u64; 13] = [1, 2, 3, 5, 6, 10, 15, 20, 30, 45, 60, 300, 900];
const JITTER: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// Things that usually take seconds.
    Quick,
    /// Things that a person or another controller must change.
    Blocked,
    /// Things whose end an event announces, or that someone else is seeing to.
    Slow,
    /// Things that end soon and unannounced, such as a shutdown with no event source.
    Poll,
    /// Things that are not due yet.
    Idle,
    /// Things that are left to a watch and to the resync.
    Parked,
}

impl Pace {
    /// The first interval and the longest.
    fn bounds(self) -> (Duration, Duration) {
        match self {
            Self::Quick => (secs(1), secs(15)),
            Self::Blocked => (secs(5), secs(30)),
            Self::Slow => (secs(5), secs(60)),
            Self::Poll => (secs(5), secs(5)),
            Self::Idle => (secs(60), secs(60)),
            Self::Parked => (secs(900), secs(900)),
        }
    }
}

/// The inputs of the redelivery schedule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delay {
    pub pace: Pace,
    /// How long the step has lasted. Coming from the cluster, it survives a resync.
    pub lasted: Duration,
    /// When something is known to change.
    pub at_most: Option<Duration>,
    /// A service's retry-after.
    pub at_least: Option<Duration>,
}

impl Delay {
    pub fn paced(pace: Pace, lasted: Duration) -> Self {
        Self { pace, lasted, at_most: None, at_least: None }
    }
}

/// It never gives up.
pub fn doubling(first: Duration, longest: Duration) -> ExponentialBackoff {
    ExponentialBackoffBuilder::new()
        .with_initial_interval(first)
        .with_max_interval(longest)
        .with_multiplier(2.0)
        .with_randomization_factor(0.0)
        .with_max_elapsed_time(None)
        .build()
}

pub fn jittered(interval: Duration, chance: f64) -> Duration {
    interval.mul_f64(1.0 - JITTER * chance)
}

/// The interval that a chain retrying from the start of the step would have reached by now.
fn interval(pace: Pace, lasted: Duration) -> Duration {
    let (first, last) = pace.bounds();
    let mut intervals = doubling(first, last);
    let mut spent = Duration::ZERO;
    while let Some(interval) = intervals.next_backoff().filter(|interval| *interval < last) {
        // Jitter has shortened the earlier waits, which must not hold the chain on one interval.
        spent += jittered(interval, 1.0);
        if spent > lasted {
            return interval;
        }
    }
    last
}

/// Whole seconds, as SQS counts them.
pub fn redelivery(delay: Delay, chance: f64) -> Duration {
    let mut seconds = jittered(interval(delay.pace, delay.lasted), chance).as_secs_f64().round() as u64;
    if let Some(limit) = delay.at_most.map(whole_seconds).filter(|limit| *limit <= rung_above(seconds)) {
        // Early is harmless, since the next pass waits out the rest. Late would miss a deadline.
        seconds = RUNGS.into_iter().rfind(|rung| *rung <= limit).unwrap_or(1);
    }
    secs(seconds.max(delay.at_least.map_or(0, whole_seconds)))
}

pub fn whole_seconds(delay: Duration) -> u64 {
    delay.as_secs().saturating_add(u64::from(delay.subsec_nanos() > 0))
}

pub fn rung_above(seconds: u64) -> u64 {
    RUNGS.into_iter().find(|rung| *rung >= seconds).unwrap_or(RUNGS[RUNGS.len() - 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_shutdown_backs_off_from_5_to_60_seconds() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut lasted, mut delays) = (Duration::ZERO, vec![]);
            while delays.len() < 7 {
                let delay = redelivery(Delay::paced(Pace::Slow, lasted), random.f64());
                delays.push(delay.as_secs());
                lasted += delay;
            }
            let expected = [5..=5, 9..=10, 18..=20, 36..=40, 54..=60, 54..=60, 54..=60];
            assert!(
                expected.iter().zip(&delays).all(|(range, delay)| range.contains(delay)),
                "seed {seed}: {delays:?}"
            );
        }
    }

    #[test]
    fn polling_stays_at_5_seconds() {
        assert_eq!(redelivery(Delay::paced(Pace::Poll, secs(86_400)), 0.99), secs(5));
    }

    #[test]
    fn a_deadline_is_never_overshot_even_on_rabbitmq() {
        for limit in 1..100 {
            let delay =
                redelivery(Delay { at_most: Some(secs(limit)), ..Delay::paced(Pace::Slow, Duration::MAX) }, 0.5);
            assert!(rung_above(delay.as_secs()) <= limit, "{delay:?} for {limit}");
        }
    }

    #[test]
    fn a_retry_after_wins() {
        let delay = Delay { pace: Pace::Quick, lasted: secs(0), at_most: Some(secs(2)), at_least: Some(secs(120)) };
        assert_eq!(redelivery(delay, 0.5), secs(120));
    }
}
