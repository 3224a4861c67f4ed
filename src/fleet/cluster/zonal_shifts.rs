//! What this process knows of zonal shifts, from Karpenter's Events and from other replicas.

use crate::{
    cluster::Api,
    model::{Code, Fault, ZonalShifts},
    runtime::{Clock, RECHECK},
};
use jiff::Timestamp;
use tokio::time::Instant;
use tracing::warn;

#[derive(Default)]
pub struct KnownShifts {
    shifts: parking_lot::Mutex<ZonalShifts>,
    read_at: tokio::sync::Mutex<Option<Instant>>,
}

impl KnownShifts {
    /// What the Events say now, with what was known before.
    pub async fn get(&self, api: &dyn Api, clock: Clock) -> Result<ZonalShifts, Fault> {
        let mut read_at = self.read_at.lock().await;
        if read_at.is_none_or(|at| at.elapsed() > RECHECK) {
            match api.zonal_shifts().await {
                Ok(news) => self.shifts.lock().learn(news, clock.now()),
                // A fleet that is upgraded with its old RBAC keeps working.
                Err(fault) if fault.code == Code::Denied && read_at.is_some() => {}
                Err(fault) if fault.code == Code::Denied => {
                    warn!(%fault, "cannot list Events, so zonal shifts are not seen")
                }
                Err(fault) => return Err(fault),
            }
            *read_at = Some(Instant::now());
        }
        Ok(self.shifts.lock().clone())
    }

    /// Adds what other replicas have seen, and returns all that is known.
    pub fn merge(&self, seen: ZonalShifts, now: Timestamp) -> ZonalShifts {
        let mut shifts = self.shifts.lock();
        shifts.merge(seen, now);
        shifts.clone()
    }
}
