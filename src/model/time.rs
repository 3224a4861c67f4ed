//! Time arithmetic that cannot panic on a timestamp from outside.

use super::printable;
use jiff::Timestamp;
use std::time::Duration;

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn mins(count: u64) -> Duration {
    secs(count * 60)
}

pub trait TimeExt: Sized {
    fn plus(self, span: Duration) -> Timestamp;
    fn minus(self, span: Duration) -> Timestamp;
    /// How long after `earlier` this is, or zero.
    fn after(self, earlier: Timestamp) -> Duration;
    /// Rounded down to the second, as Kubernetes stores it.
    fn whole(self) -> Timestamp;

    /// When `span` has surely passed since a moment that was rounded down to this one.
    fn surely_plus(self, span: Duration) -> Timestamp {
        self.plus(span).plus(secs(1))
    }
}

impl TimeExt for Timestamp {
    fn plus(self, span: Duration) -> Timestamp {
        self.checked_add(span).unwrap_or(Timestamp::MAX)
    }

    fn minus(self, span: Duration) -> Timestamp {
        self.checked_sub(span).unwrap_or(Timestamp::MIN)
    }

    fn after(self, earlier: Timestamp) -> Duration {
        self.duration_since(earlier).try_into().unwrap_or_default()
    }

    fn whole(self) -> Timestamp {
        Timestamp::from_second(self.as_second()).unwrap_or(self)
    }
}

/// Reads RFC 3339. People write the last day of 9999 for "never", and it is just beyond the parser's range.
pub fn read_time(text: &str) -> Option<Timestamp> {
    text.parse().ok().or_else(|| text.starts_with("9999-12-3").then_some(Timestamp::MAX.whole()))
}

/// Reads Go's durations, and the other ways in which people write one.
pub fn read_duration(text: &str) -> Option<Duration> {
    // The parser panics at the very edge of its range, which short numbers cannot reach.
    let short = text.len() <= 64
        && text.split(|c: char| !c.is_ascii_digit() && !c.is_whitespace()).all(|digits| digits.len() <= 10);
    // Lower case, or `5M` would mean five months.
    short.then(|| humantime::parse_duration(&text.trim().to_lowercase()).ok())?
}

/// Reads exactly what Go does, if that is above zero.
pub(super) fn read_go_duration(text: &str) -> Option<Duration> {
    let is_of_a_number = |c: char| c.is_ascii_digit() || c == '.';
    let (mut rest, mut seconds) = (text.strip_prefix('+').unwrap_or(text), 0.0);
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c| !is_of_a_number(c))?);
        let (unit, after) = after.split_at(after.find(is_of_a_number).unwrap_or(after.len()));
        let units = [
            ("ns", 1e-9),
            ("us", 1e-6),
            ("µs", 1e-6),
            ("μs", 1e-6),
            ("ms", 1e-3),
            ("s", 1.0),
            ("m", 60.0),
            ("h", 3600.0),
        ];
        seconds += number.parse::<f64>().ok()? * units.into_iter().find(|(name, _)| *name == unit)?.1;
        rest = after;
    }
    // Go counts nanoseconds in 63 bits.
    Duration::try_from_secs_f64(seconds).ok().filter(|span| !span.is_zero() && span.as_nanos() <= i64::MAX as u128)
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match read_duration(text) {
        Some(span) if span <= mins(90 * 24 * 60) => Ok(span),
        Some(_) => Err(format!("\"{}\" is longer than 90 days", printable(text))),
        None => Err(format!("\"{}\" is not a duration with a unit, such as 90s, 5m or 1h30m", printable(text))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gos_durations_are_read_as_go_reads_them() {
        assert_eq!(
            ["90s", "1h30m", "+.5h", "1.h"].map(read_go_duration),
            [90, 5400, 1800, 3600].map(|count| Some(secs(count)))
        );
        assert_eq!(
            ["7d", "1H", " 1h", "1h 30m", "60", "0s", "-1s", "h", "", "9999999h"].map(read_go_duration),
            [None; 10]
        );
    }

    #[test]
    fn durations_read_as_people_write_them_and_never_panic() {
        assert_eq!(
            ["90s", "1h30m", " 1H 30M ", "1.5h", "0"].map(read_duration),
            [90, 5400, 5400, 5400, 0].map(|count| Some(secs(count)))
        );
        assert_eq!(
            ["60", "-1s", "", "18446744073709551615s1000ms", "1844674407 3709551615s1000ms"].map(read_duration),
            [None; 5]
        );
    }
}
