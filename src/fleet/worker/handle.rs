//! One message, from its body to its acknowledgement.

use super::{
    Consumer, Source, Worker,
    follow_up::FollowUp,
    lanes::Origin,
    receive::LEAVE_TO_OTHERS,
    route::{Assigned, Route},
    task::Handled,
};
use crate::{
    model::{Class, Fate, Fault, printable},
    queue::{Delivery, Message, RECEIVE_LIMIT, Receipt, VISIBILITY},
    runtime::Outage,
};
use futures::{StreamExt, TryStreamExt, stream};
use std::{convert::Infallible, time::Duration};
use tokio::time::{sleep, timeout};
use tracing::{debug, error, warn};

const SETTLE_ATTEMPTS: usize = 3;

impl Consumer {
    pub(super) async fn handle(&self, source: &Source, delivery: Delivery) -> Option<FollowUp> {
        let Delivery { message, receipt, is_redelivery, weight } = delivery;
        let (kind, route) = self.clusters.route(&message.body, source, self.clock.now());
        let metrics = route.metrics().unwrap_or_else(|| self.telemetry.metrics.clone());
        let mut follow_up = None;
        let act = async {
            let tasks = match route {
                Route::Tasks(tasks) => tasks,
                Route::OnceCurrent(worker) => match self.news_once_current(&worker, source, &message).await {
                    Some(tasks) => tasks,
                    None => return Ok(Fate::Returned),
                },
                Route::Post(worker, post) => return worker.post(&post).await,
                Route::PutBack(waiting) => return self.put_back(source, message, waiting).await,
                Route::Ignore => return Ok(Fate::Ignored),
                Route::DeadLetter(why) => return self.dead_letter(source, message.body, why).await,
            };
            // A pass may take minutes, and has no use for the body.
            drop((message, weight));
            let fate;
            (fate, follow_up) = self.work_on(tasks, is_redelivery).await?;
            Ok(fate)
        };
        let act_or_leave = async {
            match act.await {
                Ok(fate) => fate,
                Err(fault) => leave_for_redrive(&fault).await,
            }
        };
        let fate = tokio::select! {
            biased;
            fate = act_or_leave => fate,
            () = self.stop.abandon.cancelled() => Fate::Returned,
            never = self.keep_hidden(&*receipt) => match never {},
        };
        metrics.messages.with_label_values(&[kind, fate.into()]).inc();
        if let Err(fault) = settle(&*receipt, fate).await {
            warn!(%fault, "cannot settle a message; it will be delivered again");
        }
        follow_up
    }

    async fn keep_hidden(&self, receipt: &dyn Receipt) -> Infallible {
        loop {
            sleep(VISIBILITY / 3).await;
            if !self.outbox.is_stuck()
                && let Err(fault) = receipt.extend().await
            {
                debug!(%fault, "cannot extend a message; it may be handled twice");
            }
        }
    }

    /// It reads the body again afterwards, since that is smaller to hold than its hints.
    async fn news_once_current(&self, worker: &Worker, source: &Source, message: &Message) -> Option<Vec<Assigned>> {
        let until_current = self.stop.drain.run_until_cancelled(worker.cluster.cache.until_current());
        let Ok(Some(())) = timeout(LEAVE_TO_OTHERS, until_current).await else { return None };
        let (_, Route::Tasks(tasks)) = self.clusters.route(&message.body, source, self.clock.now()) else {
            return None;
        };
        Some(tasks)
    }

    async fn work_on(&self, tasks: Vec<Assigned>, is_redelivery: bool) -> Result<Handled, Fault> {
        let origin = if is_redelivery { Origin::Redelivery } else { Origin::Message };
        match <[Assigned; 1]>::try_from(tasks) {
            Ok([(worker, task)]) => worker.run(task, origin).await,
            Err(none) if none.is_empty() => Ok((Fate::NotOurs, None)),
            Err(many) => self.fan_out(many).await.map(|()| (Fate::Done, None)),
        }
    }

    /// Gives each a message of its own.
    pub(super) async fn fan_out(&self, tasks: Vec<Assigned>) -> Result<(), Fault> {
        let send =
            |(worker, task): Assigned| async move { worker.outbox.send(&worker.cluster, &task, Duration::ZERO).await };
        stream::iter(tasks).map(send).buffer_unordered(RECEIVE_LIMIT).try_collect().await
    }

    pub(super) async fn dead_letter(&self, source: &Source, body: Vec<u8>, reason: String) -> Result<Fate, Fault> {
        let Some(dead_letters) = &source.dead_letters else {
            error!(
                reason,
                body = printable(&String::from_utf8_lossy(&body)),
                "dropped a bad message, since there is no dead-letter queue"
            );
            return Ok(Fate::Dropped);
        };
        error!(reason, "dead-lettering a bad message");
        let message = Message { body, reason: Some(reason), put_backs: 0 };
        self.outbox.pass_on(&**dead_letters, &message, Duration::ZERO).await.map(|()| Fate::DeadLettered)
    }
}

async fn settle(receipt: &dyn Receipt, fate: Fate) -> Result<(), Fault> {
    let (mut outage, mut attempts) = (Outage::default(), 0);
    loop {
        attempts += 1;
        let result = if fate == Fate::Returned { receipt.release().await } else { receipt.ack().await };
        match result {
            Err(fault) if attempts < SETTLE_ATTEMPTS && fault.class == Class::Retryable => outage.pause(&fault).await,
            result => return result,
        }
    }
}

async fn leave_for_redrive(fault: &Fault) -> Fate {
    error!(%fault, "a queue refused what we sent, so the message stays for its own queue's redrive");
    sleep(VISIBILITY).await;
    Fate::Returned
}
