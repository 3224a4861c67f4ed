//! Background tasks that are meant to last as long as the process.

use crate::telemetry::HEALTH;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};

#[derive(Default)]
pub struct Tasks(JoinSet<&'static str>);

impl Tasks {
    pub fn spawn<T>(&mut self, name: &'static str, task: impl Future<Output = T> + Send + 'static) {
        self.0.spawn(async move {
            task.await;
            name
        });
    }

    /// Fails `/healthz` for each task that ends.
    pub async fn supervise(&mut self) {
        while let Some(ended) = self.0.join_next().await {
            HEALTH.task_died(ended.map_or_else(|error| error.to_string(), Into::into));
        }
    }

    pub async fn finish(&mut self) {
        while self.0.join_next().await.is_some() {}
    }
}

/// Starts listening at once, and resolves on SIGTERM or SIGINT.
pub fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
        }
    })
}
