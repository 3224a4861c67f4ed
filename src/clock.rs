//! The time of day, which the simulation replaces with Tokio's virtual time.

use jiff::Timestamp;

#[derive(Clone, Copy)]
pub enum Clock {
    System,
    #[cfg(test)]
    Virtual(Timestamp, tokio::time::Instant),
}

impl Clock {
    pub fn now(self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            #[cfg(test)]
            Self::Virtual(epoch, start) => epoch + start.elapsed(),
        }
    }
}
