//! The two stages of a shutdown.

use crate::model::secs;
use std::{pin::pin, time::Duration};
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Together, well inside the 20 s that a shutdown may take.
const FINISH_WITHIN: Duration = secs(12);
pub const RETURN_WITHIN: Duration = secs(4);

#[derive(Clone, Default)]
pub struct Stop {
    /// Start nothing more.
    pub drain: CancellationToken,
    /// Give back what is still running.
    pub abandon: CancellationToken,
    /// Work that comes and goes, and that a stop waits for.
    pub tasks: TaskTracker,
}

impl Stop {
    /// `ended` resolves once all that listen to this have ended.
    pub async fn carry_out(&self, ended: impl Future<Output = ()>) {
        let mut ended = pin!(async { tokio::join!(ended, self.tasks.wait()) });
        self.tasks.close();
        self.drain.cancel();
        if timeout(FINISH_WITHIN, &mut ended).await.is_err() {
            self.abandon.cancel();
            let _ = timeout(RETURN_WITHIN, ended).await;
        }
    }
}
