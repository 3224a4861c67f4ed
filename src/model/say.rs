//! A tenant's say in when a force comes: two annotations, on a pod or on its namespace.

use super::{Windows, printable, read_time, shortened};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use std::{collections::BTreeMap, time::Duration};

const NOT_BEFORE: &str = "nodeclaim-reaper/not-before";
const WINDOW: &str = "nodeclaim-reaper/window";
const LONGEST: usize = 2000;

/// The values as they are written.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Say {
    pub not_before: Option<String>,
    pub window: Option<String>,
}

/// What can be read of a `Say`.
#[derive(Default)]
pub struct Wish {
    pub not_before: Option<Timestamp>,
    pub window: Option<Windows>,
    /// Why each of the other values is ignored.
    pub ignored: Vec<String>,
}

impl Say {
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        let value = |key| annotations.get(key).map(|value| shortened(value.trim(), LONGEST));
        Self { not_before: value(NOT_BEFORE), window: value(WINDOW) }
    }

    /// `grace` is how long a force takes.
    pub fn read(&self, grace: Duration) -> Wish {
        let mut wish = Wish::default();
        match self.not_before.as_deref().map(read_not_before) {
            Some(Err(why)) => wish.ignored.push(printable(&format!("{NOT_BEFORE} is ignored: {why}"))),
            time => wish.not_before = time.and_then(Result::ok),
        }
        match self.window.as_deref().map(|text| read_window(text, grace)) {
            Some(Err(why)) => wish.ignored.push(printable(&format!("{WINDOW} is ignored: {why}"))),
            window => wish.window = window.and_then(Result::ok),
        }
        wish
    }
}

/// A date, or a time with no offset, is in UTC.
fn read_not_before(text: &str) -> Result<Timestamp, String> {
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let why = || format!("\"{}\" is not a time like 2027-01-05T08:00:00Z", shortened(text, 64));
    read_time(text).or_else(in_utc).ok_or_else(why)
}

fn read_window(text: &str, grace: Duration) -> Result<Windows, String> {
    let window: Windows = text.parse()?;
    let why = || format!("it is too short for a force, which takes {}", humantime::format_duration(grace));
    window.ever_holds(grace).then_some(window).ok_or_else(why)
}
