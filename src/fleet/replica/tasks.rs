//! Background tasks that are meant to last as long as the process.

use crate::telemetry::Health;
use tokio::task::JoinSet;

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
    pub async fn supervise(&mut self, health: &Health) {
        while let Some(ended) = self.0.join_next().await {
            health.task_died(ended.map_or_else(|error| error.to_string(), Into::into));
        }
    }

    pub async fn finish(&mut self) {
        while self.0.join_next().await.is_some() {}
    }
}
