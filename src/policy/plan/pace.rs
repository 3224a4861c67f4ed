//! Delays that grow for as long as nothing changes. `chance` is a random number from 0 to 1, which spreads them out.
//!
//! `backoff` gives the intervals. The jitter is ours, because its own overshoots the maximum and cannot be seeded.

use crate::model::secs;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff};
use std::time::Duration;

/// The delays, in seconds, that every queue delivers exactly. RabbitMQ rounds others up to one of these.
pub const RUNGS: [u64; 13] = [1, 2, 3, 5, 6, 10, 15, 20, 30, 45, 60, 300, 900];
const JITTER: f64 = 0.1;

/// A delay that doubles from `first` to `longest`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

impl Pace {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// It never gives up.
    pub fn intervals(self) -> ExponentialBackoff {
        ExponentialBackoffBuilder::new()
            .with_initial_interval(self.first)
            .with_max_interval(self.longest)
            .with_multiplier(2.0)
            .with_randomization_factor(0.0)
            .with_max_elapsed_time(None)
            .build()
    }

    /// The delay that retries have reached after a wait has `lasted` that long, in whole seconds as SQS counts them.
    /// That time comes from the cluster, so the delay survives a resync.
    pub fn after(self, lasted: Duration, chance: f64) -> Duration {
        let (mut intervals, mut spent) = (self.intervals(), Duration::ZERO);
        let reached = std::iter::from_fn(|| intervals.next_backoff()).find(|interval| {
            // Jitter has shortened the earlier waits, which must not hold the chain on one interval.
            spent += jittered(*interval, 1.0);
            spent > lasted || *interval >= self.longest
        });
        secs(jittered(reached.unwrap_or(self.longest), chance).as_secs_f64().round() as u64)
    }
}

pub fn jittered(interval: Duration, chance: f64) -> Duration {
    interval.mul_f64(1.0 - JITTER * chance)
}

pub fn whole_seconds(delay: Duration) -> u64 {
    delay.as_secs().saturating_add(u64::from(delay.subsec_nanos() > 0))
}

pub fn rung_above(seconds: u64) -> u64 {
    RUNGS.into_iter().find(|rung| *rung >= seconds).unwrap_or(RUNGS[RUNGS.len() - 1])
}

/// A delay that no queue delivers later than `limit`, if `delay` could be. Early is harmless, since the next pass waits
/// out the rest.
pub fn shortened_to(limit: Duration, delay: Duration) -> Option<Duration> {
    let limit = Some(whole_seconds(limit)).filter(|limit| *limit <= rung_above(delay.as_secs()))?;
    Some(secs(RUNGS.into_iter().rfind(|rung| *rung <= limit).unwrap_or(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_doubles_from_its_first_to_its_longest() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut lasted, mut delays) = (Duration::ZERO, vec![]);
            while delays.len() < 7 {
                let delay = Pace::new(secs(5), secs(60)).after(lasted, random.f64());
                delays.push(delay.as_secs());
                lasted += delay;
            }
            let expected = [5..=5, 9..=10, 18..=20, 36..=40, 54..=60, 54..=60, 54..=60];
            assert!(
                expected.iter().zip(&delays).all(|(range, delay)| range.contains(delay)),
                "seed {seed}: {delays:?}"
            );
        }
        assert_eq!(Pace::new(secs(5), secs(5)).after(secs(86_400), 0.99), secs(5));
    }

    #[test]
    fn a_deadline_is_never_overshot_even_on_rabbitmq() {
        for limit in 1..100 {
            let delay = shortened_to(secs(limit), secs(57)).unwrap_or(secs(57));
            assert!(rung_above(delay.as_secs()) <= limit, "{delay:?} for {limit}");
        }
    }
}
