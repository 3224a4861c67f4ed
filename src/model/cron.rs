//! The schedule of a NodePool's budget: cron in UTC, with a duration.

use super::TimeExt;
use croner::{
    CivilDateTime, Cron, CronDateTime, CronError, Resolution, Weekday,
    parser::{CronParser, Seconds},
};
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::Offset};
use std::{cmp::Ordering, time::Duration};

/// A schedule whose spells still follow one another after this many counts as having no end.
const MOST_SPELLS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Schedule {
    cron: Cron,
    lasts: Duration,
}

impl Schedule {
    pub fn new(pattern: &str, lasts: Duration) -> Option<Self> {
        if !is_in_karpenters_dialect(pattern) {
            return None;
        }
        let parser = CronParser::builder().seconds(Seconds::Disallowed).sloppy_ranges(true).build();
        Some(Self { cron: parser.parse(&pattern.replace("@midnight", "@daily")).ok()?, lasts })
    }

    /// When it ends, if it is active.
    pub fn active_until(&self, now: Timestamp) -> Option<Timestamp> {
        // Karpenter takes one that never fires, such as on 30 February, to have fired at the start of time.
        if self.cron.find_previous_occurrence(&Utc(now.whole()), true).is_err() {
            return Some(Timestamp::MAX);
        }
        let mut end = self.end_of_spell_at(now)?;
        for _ in 0..MOST_SPELLS {
            let Some(later) = self.end_of_spell_at(end) else { return Some(end) };
            end = later;
        }
        Some(Timestamp::MAX)
    }

    fn end_of_spell_at(&self, time: Timestamp) -> Option<Timestamp> {
        let Utc(began) = self.cron.find_previous_occurrence(&Utc(time.whole()), true).ok()?;
        Some(began.plus(self.lasts)).filter(|end| time < *end)
    }
}

/// It knows no `L`, `W` or `#`. Its week runs from Sunday as 0 to Saturday, so `7` and `sat-sun` are invalid.
fn is_in_karpenters_dialect(pattern: &str) -> bool {
    let pattern = pattern.to_ascii_lowercase();
    let [_, _, days, _, weekdays] = pattern.split_whitespace().collect::<Vec<_>>()[..] else { return true };
    let mut ranges = weekdays.split(',').map(|part| part.split_once('/').map_or(part, |(range, _step)| range));
    let is_past_saturday = |range: &str| range.contains('7') || (range.ends_with("-sun") && range != "sun-sun");
    !days.contains(['l', 'w']) && !weekdays.contains(['l', '#', '+']) && !ranges.any(is_past_saturday)
}

/// `croner` has its own support only for another major version of `jiff`.
#[derive(Clone)]
struct Utc(Timestamp);

impl CronDateTime for Utc {
    fn to_civil(&self) -> CivilDateTime {
        let time = Offset::UTC.to_datetime(self.0);
        let [month, day, hour, minute, second] =
            [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(|part| part as u32);
        CivilDateTime::new(
            croner::CivilDate::from_parts_unchecked(time.year().into(), month, day),
            croner::CivilTime::from_parts_unchecked(hour, minute, second),
        )
    }

    fn civil_weekday(&self) -> Weekday {
        Weekday::from_days_from_sunday(Offset::UTC.to_datetime(self.0).weekday().to_sunday_zero_offset() as u32)
    }

    fn resolve_civil(&self, time: CivilDateTime) -> Result<Resolution<Self>, CronError> {
        let [month, day, hour, minute, second] =
            [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(|part| part as i8);
        let time = DateTime::new(time.year() as i16, month, day, hour, minute, second, 0);
        let time = time.and_then(|time| Offset::UTC.to_timestamp(time)).map_err(|_| CronError::InvalidTime)?;
        Ok(Resolution::Single(Self(time)))
    }

    fn checked_add_seconds(&self, seconds: i64) -> Option<Self> {
        self.0.checked_add(SignedDuration::from_secs(seconds)).ok().map(Self)
    }

    fn cmp_instant(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::mins;

    #[test]
    fn it_is_active_from_each_hit_for_its_duration() {
        // 8 January 2027 is a Friday.
        for (pattern, minutes, now, until) in [
            ("0 9 * * mon-fri", 480, "2027-01-08T08:59:59Z", None),
            ("0 9 * * mon-fri", 480, "2027-01-08T09:00:00Z", Some("2027-01-08T17:00:00Z")),
            ("0 9 * * 1-5", 480, "2027-01-08T17:00:00Z", None),
            ("0 9 * * mon-fri", 480, "2027-01-09T10:00:00Z", None),
            ("0 0 * * mon-fri", 1440, "2027-01-05T10:00:00Z", Some("2027-01-09T00:00:00Z")),
            ("@midnight", 60, "2027-01-08T00:30:00Z", Some("2027-01-08T01:00:00Z")),
            ("5/20 * * * ?", 5, "2027-01-08T00:46:00Z", Some("2027-01-08T00:50:00Z")),
            ("0 0 29 2 *", 60, "2027-01-08T00:30:00Z", None),
        ] {
            let found = Schedule::new(pattern, mins(minutes)).unwrap().active_until(now.parse().unwrap());
            assert_eq!(found, until.map(|until| until.parse().unwrap()), "{pattern} at {now}");
        }
        for pattern in ["* * * * *", "0 0 30 2 *"] {
            let always = Schedule::new(pattern, mins(1)).unwrap();
            assert_eq!(always.active_until("2027-01-08T00:30:10Z".parse().unwrap()), Some(Timestamp::MAX));
        }
    }

    #[test]
    fn what_karpenter_refuses_is_invalid() {
        let weekdays =
            ["SAT-SUN", "mon-sun", "fri-mon", "6-7", "6-0", "7", "5L", "5#2"].map(|days| format!("0 0 * * {days}"));
        for pattern in
            weekdays.iter().map(String::as_str).chain(["0 25 * * *", "0 22-2 * * *", "0 0 L * *", "0 0 1W * *"])
        {
            assert!(Schedule::new(pattern, mins(1)).is_none(), "{pattern}");
        }
        for pattern in ["0 0 * * sat,sun", "0 0 * * sun-thu", "7 7 7 jul wed", "0 0 * * */7"] {
            assert!(Schedule::new(pattern, mins(1)).is_some(), "{pattern}");
        }
    }
}
