//! One message, from its body to its acknowledgement.

use super::{
    Consumer, Source,
    route::{Assigned, Route, route},
};
use crate::{
    fleet::scheduler::Origin,
    model::{Class, Fate, Fault, Hint, printable},
    queue::{Delivery, Message, RECEIVE_LIMIT, Receipt, VISIBILITY},
    runtime::{Outage, RECHECK},
};
use futures::{StreamExt, TryStreamExt, stream};
use std::{convert::Infallible, time::Duration};
use tokio::time::{Instant, sleep};
use tracing::{debug, error, warn};

impl Consumer {
    /// `room_left` is how many more messages the replica can hold.
    pub(super) async fn handle(&self, source: &Source, delivery: Delivery, room_left: usize) {
        let Delivery { message, receipt, is_redelivery, weight } = delivery;
        let (kind, route) = route(&self.members, &message.body, source, self.clock.now());
        let metrics = route.metrics().unwrap_or_else(|| self.telemetry.metrics.clone());
        let act = async {
            let tasks = match route {
                Route::Tasks(tasks) => tasks,
                Route::Post(worker, post) => return worker.post(&post).await,
                Route::PutBack(waiting) => return self.put_back(source, message, waiting).await,
                Route::Ignore => return Ok(Fate::Ignored),
                Route::DeadLetter(why) => return self.dead_letter(source, message.body, why).await,
            };
            // A pass may take minutes, and has no use for the body.
            drop((message, weight));
            self.work_on(tasks, if is_redelivery { Origin::Redelivery } else { Origin::Message }, room_left).await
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

    async fn work_on(&self, tasks: Vec<Assigned>, origin: Origin, room_left: usize) -> Result<Fate, Fault> {
        let [(worker, task)] = match <[Assigned; 1]>::try_from(tasks) {
            Ok(one) => one,
            Err(none) if none.is_empty() => return Ok(Fate::NotOurs),
            Err(many) => return self.fan_out(many).await.map(|()| Fate::Done),
        };
        let takes_anothers_room = room_left < self.kept_for_others() && worker.tasks_held() >= self.share();
        // A Spot warning has two minutes.
        if takes_anothers_room && !matches!(task.hint, Hint::Warning { .. }) {
            return worker.defer(&task).await;
        }
        Box::pin(worker.run(task, origin)).await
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
    let started = Instant::now();
    let may_pass = |fault: &Fault| fault.class == Class::Retryable && started.elapsed() < RECHECK;
    Outage::default()
        .wait_out(may_pass, || if fate == Fate::Returned { receipt.release() } else { receipt.ack() })
        .await
}

async fn leave_for_redrive(fault: &Fault) -> Fate {
    error!(%fault, "a queue refused what we sent, so the message stays for its own queue's redrive");
    sleep(VISIBILITY).await;
    Fate::Returned
}
