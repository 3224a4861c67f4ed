//! Delivers a post to the webhook. It takes no turn of the scheduler, so a dead endpoint holds up no termination.

use super::Worker;
use crate::{
    model::{Class, Fate, Fault, Post, TimeExt},
    policy::{Pace, Wait, is_worth_posting},
    telemetry::Dropped,
};
use tracing::{error, warn};

impl Worker {
    pub(super) async fn post(&self, post: &Post) -> Result<Fate, Fault> {
        let (cluster, metrics) = (&self.cluster, &self.cluster.telemetry.metrics);
        // During a rolling update, another replica may have the webhook that this one lacks.
        let result = match &cluster.webhook {
            Some(webhook) => webhook.try_post(post, cluster.policy.key()).await,
            None => None,
        };
        result.iter().for_each(|result| metrics.count_post(result));
        let fault = match result {
            Some(Ok(())) => return Ok(Fate::Done),
            Some(Err(fault)) => Some(fault),
            None => None,
        };
        let now = cluster.clock.now();
        let why = fault.as_ref().map(|fault| fault.message.as_str());
        if !is_worth_posting(post, now) || fault.as_ref().is_some_and(|fault| fault.class == Class::Permanent) {
            error!(id = post.id, fault = why, "gave up on a post to the webhook");
            metrics.count_dropped(Dropped::Post, 1);
            return Ok(Fate::Ignored);
        }
        if why.is_some() {
            warn!(id = post.id, fault = why, "a post to the webhook will be tried again");
        }
        let at_least = fault.and_then(|fault| fault.retry_after).unwrap_or_default();
        self.outbox
            .send_post(cluster, post, Pace::SLOW.after(now.after(post.time), fastrand::f64()).max(at_least))
            .await?;
        metrics.redeliveries.with_label_values(&[<&str>::from(Wait::Webhook)]).inc();
        Ok(Fate::Retry)
    }
}
