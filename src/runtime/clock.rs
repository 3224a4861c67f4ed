//! The time of day, which the simulation replaces with Tokio's virtual time.

use crate::model::TimeExt;
use jiff::Timestamp;
use tokio::time::Instant;

#[derive(Clone, Copy)]
pub enum Clock {
    System,
    /// What time it was at that instant.
    Virtual(Timestamp, Instant),
}

impl Clock {
    pub fn now(self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Virtual(epoch, start) => epoch + start.elapsed(),
        }
    }

    pub fn time_of(self, past: Instant) -> Timestamp {
        self.now().minus(past.elapsed())
    }

    /// A time that has passed becomes now.
    pub fn instant_of(self, time: Timestamp) -> Instant {
        Instant::now() + time.after(self.now())
    }
}
