//! The weekly hours in which something may begin, such as `Mon-Fri 22:00-06:00 Europe/Berlin`.

use super::{TimeExt, mins, printable};
use jiff::{
    Timestamp, ToSpan,
    civil::{Date, DateTime},
    tz::{AmbiguousOffset, TimeZone, TimeZoneDatabase},
};
use std::{fmt, ops::Range, str::FromStr, time::Duration};

const EXAMPLE: &str = "Mon-Fri 22:00-06:00 Europe/Berlin";
const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MINUTES_A_DAY: i64 = 24 * 60;
/// A change of daylight time can spoil one week's opening, and not the next one's too.
const DAYS_AHEAD: i64 = 22;
const MOST_WINDOWS: usize = 32;

/// Open while any of them is. With none, it is always open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Windows(Vec<Window>);

#[derive(Clone, Debug, PartialEq)]
struct Window {
    text: String,
    /// Whether it opens on that day, from Monday.
    days: [bool; 7],
    /// On the wall clock, counted from the midnight before it opens.
    minutes: Range<i64>,
    zone: TimeZone,
}

impl Windows {
    pub fn is_open(&self, now: Timestamp) -> bool {
        self.next_room_for(Duration::ZERO, now) == Some(now)
    }

    /// The first time, at `from` or later, from which it stays open for more than `span`.
    pub fn next_room_for(&self, span: Duration, from: Timestamp) -> Option<Timestamp> {
        if self.0.is_empty() {
            return Some(from);
        }
        let mut openings: Vec<_> = self.0.iter().flat_map(|window| window.openings_around(from)).collect();
        openings.sort_by_key(|opening| opening.start);
        let mut open = from..from;
        for opening in openings {
            open = if opening.start <= open.end { open.start..open.end.max(opening.end) } else { opening };
            if open.start.plus(span) < open.end {
                return Some(open.start);
            }
        }
        None
    }

    /// Whether it is ever open for that long, with a minute in which to begin.
    pub fn ever_holds(&self, span: Duration) -> bool {
        self.next_room_for(span + mins(1) - Duration::from_secs(1), Timestamp::constant(1_800_000_000, 0)).is_some()
    }
}

impl Window {
    fn openings_around(&self, time: Timestamp) -> impl Iterator<Item = Range<Timestamp>> {
        let today = self.zone.to_datetime(time).date();
        (-1..DAYS_AHEAD).filter_map(move |offset| self.opening_on(today.checked_add(offset.days()).ok()?))
    }

    fn opening_on(&self, day: Date) -> Option<Range<Timestamp>> {
        let at = |minutes: i64| self.first_moment_of(DateTime::from(day).checked_add(minutes.minutes()).ok()?);
        let opens = self.days[day.weekday().to_monday_zero_offset() as usize];
        Some(at(self.minutes.start)?..at(self.minutes.end)?).filter(|opening| opens && !opening.is_empty())
    }

    /// When the wall clock first shows that time, or jumps past it.
    fn first_moment_of(&self, time: DateTime) -> Option<Timestamp> {
        let moments = self.zone.to_ambiguous_timestamp(time);
        match moments.offset() {
            AmbiguousOffset::Gap { .. } => Some(self.zone.following(moments.earlier().ok()?).next()?.timestamp()),
            AmbiguousOffset::Fold { .. } | AmbiguousOffset::Unambiguous { .. } => moments.earlier().ok(),
        }
    }
}

/// Several are separated by semicolons. An empty text, or `always`, is no limit.
impl FromStr for Windows {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("always") {
            return Ok(Self::default());
        }
        let parts: Vec<_> = text.split([';', '\n']).map(str::trim).filter(|part| !part.is_empty()).collect();
        if parts.len() > MOST_WINDOWS {
            return Err(format!("there are more than {MOST_WINDOWS} windows"));
        }
        let read = |part: &str| {
            read_window(part).map_err(|why| printable(&format!("{why}. A window is written as \"{EXAMPLE}\"")))
        };
        parts.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Windows {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.iter().map(|window| window.text.as_str()).collect::<Vec<_>>().join("; "))
    }
}

fn read_window(text: &str) -> Result<Window, String> {
    let spaced = text.replace(['–', '—'], "-").split_whitespace().collect::<Vec<_>>().join(" ");
    let tight = spaced.replace(" -", "-").replace("- ", "-").replace(" ,", ",").replace(", ", ",");
    let mut words = tight.split(' ').peekable();
    let is_hours = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit());
    let days = words.next_if(|word| !is_hours(word)).map_or(Ok([true; 7]), read_days)?;
    let minutes = words.next_if(is_hours).map_or(Ok(0..MINUTES_A_DAY), read_hours)?;
    let zone = words.next().map_or(Ok(TimeZone::UTC), read_zone)?;
    match words.next() {
        Some(word) => Err(format!("\"{word}\" follows the time zone")),
        None => Ok(Window { text: printable(&spaced), days, minutes, zone }),
    }
}

fn read_days(text: &str) -> Result<[bool; 7], String> {
    if text.eq_ignore_ascii_case("daily") {
        return Ok([true; 7]);
    }
    let read = |name: &str| {
        let found = DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(&name.to_lowercase()));
        found.ok_or_else(|| format!("\"{name}\" is not a day"))
    };
    let mut days = [false; 7];
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (read(first)?, read(last)?);
        (0..=(last + 7 - first) % 7).for_each(|offset| days[(first + offset) % 7] = true);
    }
    Ok(days)
}

fn read_hours(text: &str) -> Result<Range<i64>, String> {
    let read = |time: &str| {
        let (hour, minute) = time.split_once(':').filter(|(_, minute)| minute.len() == 2)?;
        let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok().filter(|minute| *minute < 60)?);
        Some(i64::from(hour) * 60 + i64::from(minute)).filter(|minutes| *minutes <= MINUTES_A_DAY)
    };
    match text.split_once('-').and_then(|(start, end)| read(start).zip(read(end))) {
        Some((start, end)) if start == end => Err(format!("\"{text}\" ends as it begins. A whole day is 00:00-24:00")),
        Some((start, end)) if start < end => Ok(start..end),
        Some((start, end)) if start < MINUTES_A_DAY => Ok(start..end + MINUTES_A_DAY),
        Some(_) | None => Err(format!("\"{text}\" is not a span of time on the 24-hour clock")),
    }
}

fn read_zone(name: &str) -> Result<TimeZone, String> {
    let zone = TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown());
    zone.ok_or_else(|| format!("\"{name}\" is not a time zone"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(windows: &str, span: Duration, from: &str) -> String {
        windows.parse::<Windows>().unwrap().next_room_for(span, from.parse().unwrap()).unwrap().to_string()
    }

    fn is_open(windows: &str, time: &str) -> bool {
        windows.parse::<Windows>().unwrap().is_open(time.parse().unwrap())
    }

    #[test]
    fn the_days_are_those_on_which_it_opens() {
        // 8 January 2027 is a Friday.
        for (time, expected) in [
            ("2027-01-08T21:59:59+01", false),
            ("2027-01-08T22:00:00+01", true),
            ("2027-01-09T00:00:00+01", true),
            ("2027-01-09T05:59:59+01", true),
            ("2027-01-09T06:00:00+01", false),
            ("2027-01-09T23:00:00+01", false),
            ("2027-01-11T01:00:00+01", false),
        ] {
            assert_eq!(is_open(EXAMPLE, time), expected, "{time}");
        }
    }

    #[test]
    fn a_span_must_end_before_it_closes_and_may_cross_into_a_window_that_touches_it() {
        assert_eq!(next(EXAMPLE, mins(5), "2027-01-09T04:54:59Z"), "2027-01-09T04:54:59Z");
        assert_eq!(next(EXAMPLE, mins(5), "2027-01-09T04:55:00Z"), "2027-01-11T21:00:00Z");
        assert_eq!(next("Sat,Sun", mins(60), "2027-01-09T23:30:00Z"), "2027-01-09T23:30:00Z");
        assert_eq!(next("9:00-9:03; Sun 9:00-10:00", mins(5), "2027-01-08T09:00:00Z"), "2027-01-10T09:00:00Z");
        let short: Windows = "9:00-9:05".parse().unwrap();
        assert_eq!([mins(4), mins(5)].map(|span| short.ever_holds(span)), [true, false]);
    }

    #[test]
    fn it_follows_the_wall_clock_through_both_changes_of_daylight_time() {
        // On 28 March 2027, Berlin's clocks jump from 2:00 to 3:00, at 1:00 UTC.
        assert_eq!(next("2:30-4:00 Europe/Berlin", mins(0), "2027-03-28T00:00:00Z"), "2027-03-28T01:00:00Z");
        assert!(!is_open("22:00-2:30 Europe/Berlin", "2027-03-28T01:00:00Z"));
        assert_eq!(next("Sun 2:00-3:00 Europe/Berlin", mins(0), "2027-03-22T00:00:00Z"), "2027-04-04T00:00:00Z");
        assert_eq!(next("1:00-4:00 Europe/Berlin", mins(150), "2027-03-28T00:00:00Z"), "2027-03-28T23:00:00Z");
        // On 31 October they go back from 3:00 to 2:00, at 1:00 UTC.
        assert_eq!(next("2:00-3:00 Europe/Berlin", mins(110), "2027-10-30T12:00:00Z"), "2027-10-31T00:00:00Z");
        let around_six = ["2027-10-31T04:59:59Z", "2027-10-31T05:00:00Z"];
        assert_eq!(around_six.map(|time| is_open("Sat 22:00-6:00 Europe/Berlin", time)), [true, false]);
    }

    #[test]
    fn it_is_read_as_people_type_it() {
        let parts = |text: &str| read_window(text).map(|window| (window.days, window.minutes, window.zone));
        for (typed, clean) in [
            ("mon-fri 22:00-6:00 europe/berlin", EXAMPLE),
            ("Monday – Friday\t22:00 - 06:00  Europe/Berlin", EXAMPLE),
            ("SAT, sun 9:00-17:00", "Sat-Sun 09:00-17:00 UTC"),
            ("Fri-Mon", "Mon,Fri,Sat,Sun 00:00-24:00"),
            ("tues,thurs 20:00-0:00 America/Port-au-Prince", "Tue,Thu 20:00-24:00 America/Port-au-Prince"),
            ("daily 1:00-2:00", "1:00-2:00"),
        ] {
            assert_eq!(parts(typed).unwrap(), parts(clean).unwrap(), "{typed}");
        }
        for text in
            ["nights", "Mo-Fr", "9-17", "9:00", "9:00-9:00", "9:00-25:00", "Mon 9:00-5:00pm", "Mon 1:00-2:00 PST"]
        {
            assert!(text.parse::<Windows>().unwrap_err().contains(EXAMPLE), "{text}");
        }
    }
}
