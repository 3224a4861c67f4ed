//! Paces a loop that has no message to redeliver, such as a watch or a receive.

use crate::{model::Fault, policy::outage_pause};
use tokio::time::{Instant, sleep};

#[derive(Default)]
pub struct Outage {
    began: Option<Instant>,
}

impl Outage {
    pub async fn pause(&mut self, fault: &Fault) {
        let lasted = self.began.get_or_insert_with(Instant::now).elapsed();
        sleep(outage_pause(lasted, fastrand::f64()).max(fault.retry_after.unwrap_or_default())).await;
    }

    pub fn end(&mut self) {
        self.began = None;
    }
}
