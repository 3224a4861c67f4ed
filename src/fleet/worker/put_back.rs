//! Keeps a message that this replica cannot act on, for half an hour. That is time for a rollout to finish.

use super::{Consumer, Source, route::Waiting};
use crate::{
    model::{Class, Fate, Fault, secs},
    queue::Message,
    telemetry::Dropped,
};
use std::time::Duration;
use tracing::debug;

/// The delay after it has been put back that often, or `None` once its time is up.
fn delay(waiting: &Waiting, put_backs: u32) -> Option<Duration> {
    match (waiting, put_backs) {
        (Waiting::NewerRelease(_), ..60) => Some(secs(30)),
        (Waiting::NewerRelease(_), _) => None,
        // Most are about somebody else's instances, and there is one for each in the account.
        (Waiting::Owner { is_urgent: false, .. }, _) => {
            [5, 25, 90, 180, 300, 600, 600].get(put_backs as usize).copied().map(secs)
        }
        // Another replica may well serve the cluster, and a Spot warning has two minutes.
        (_, ..10) => Some(secs(1)),
        (_, 10..20) => Some(secs(5)),
        (_, 20..78) => Some(secs(30)),
        (_, _) => None,
    }
}

impl Consumer {
    pub(super) async fn put_back(&self, source: &Source, message: Message, waiting: Waiting) -> Result<Fate, Fault> {
        let Some(delay) = delay(&waiting, message.put_backs) else {
            return self.give_up(source, message, waiting).await;
        };
        if let Waiting::Owner { known, .. } = waiting {
            self.fan_out(known).await?;
        }
        let queue = if source.is_private() { &source.queue } else { &self.outbox.work };
        let again = Message { put_backs: message.put_backs + 1, ..message };
        match self.outbox.pass_on(&**queue, &again, delay).await {
            Err(fault) if fault.class == Class::Permanent => self.dead_letter(source, again.body, fault.message).await,
            sent => sent.map(|()| Fate::PutBack),
        }
    }

    async fn give_up(&self, source: &Source, message: Message, waiting: Waiting) -> Result<Fate, Fault> {
        let why = match waiting {
            Waiting::NewerRelease(version) => {
                format!("format version {version} needs a newer release, and none took it")
            }
            Waiting::UnknownCluster(key) => {
                format!("the message is for cluster {key}, which no replica has in its list")
            }
            Waiting::Unserved { member, is_owed: true } => {
                format!("cluster {} could not be served in time", member.key)
            }
            Waiting::Unserved { is_owed: false, .. } => return Ok(Fate::Ignored),
            // Most such events are about somebody else's instances, and would bury the real dead letters.
            Waiting::Owner { candidates, known, .. } => {
                self.fan_out(known).await?;
                for member in candidates {
                    debug!(cluster = %member.key, "gave up on an event that may have been this cluster's");
                    member.telemetry.metrics.count_dropped(Dropped::Expired, 1);
                }
                return Ok(Fate::Ignored);
            }
        };
        self.dead_letter(source, message.body, why).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wait_ends_after_half_an_hour() {
        let stray = Waiting::Owner { candidates: vec![], known: vec![], is_urgent: false };
        for waiting in [stray, Waiting::NewerRelease(3), Waiting::UnknownCluster("green".into())] {
            assert_eq!((0..).map_while(|count| delay(&waiting, count)).sum::<Duration>(), secs(1800));
            assert_eq!(delay(&waiting, u32::MAX), None);
        }
    }
}
