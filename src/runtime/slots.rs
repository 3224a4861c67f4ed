//! Keeps slow work from filling slots that everything shares.

use std::{pin::pin, time::Duration};
use tokio::{sync::Semaphore, time::sleep};

/// Runs `work` while holding `slot`. Once that has taken `patience`, it trades the slot for a place in `aside`.
pub async fn step_aside_when_slow<T>(
    slot: impl Sized,
    patience: Duration,
    aside: &Semaphore,
    work: impl Future<Output = T>,
) -> T {
    let mut work = pin!(work);
    let place = async {
        sleep(patience).await;
        aside.acquire().await
    };
    let _place = tokio::select! {
        biased;
        result = &mut work => return result,
        place = place => place,
    };
    drop(slot);
    work.await
}
