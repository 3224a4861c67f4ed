//! Gathers the requests of concurrent callers into few calls. A call starts after every request in it was made.

use crate::model::{Fault, secs};
use async_trait::async_trait;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::{Instant, timeout, timeout_at},
};

const BACKLOG: usize = 1024;
const LONGEST_WAIT: Duration = secs(60);

#[derive(Clone, Copy)]
pub struct Shape {
    pub size: usize,
    /// How long a request waits for company.
    pub linger: Duration,
    /// The least time between two calls that are not full.
    pub spacing: Duration,
    pub in_flight: usize,
}

#[async_trait]
pub trait Call: Send + Sync + 'static {
    type Item: Send + Sync + 'static;
    type Reply: Send + 'static;

    /// Waits until a call may be made. Requests keep gathering meanwhile.
    async fn ready(&self) {}

    /// How many of the waiting items go into this call; at least one.
    fn admit(&self, waiting: &[Self::Item]) -> usize {
        waiting.len()
    }

    /// There is a caller for each item, in order.
    async fn call(&self, items: Vec<Self::Item>, callers: Vec<Caller<Self::Reply>>);
}

/// Whoever waits for the reply to one item.
pub struct Caller<R>(oneshot::Sender<Result<R, Fault>>);

impl<R> Caller<R> {
    pub fn new() -> (Self, impl Future<Output = Result<R, Fault>>) {
        let (reply, replied) = oneshot::channel();
        (Self(reply), async { replied.await.unwrap_or_else(|_| Err(Fault::unavailable("the call was abandoned"))) })
    }

    pub fn reply(self, result: Result<R, Fault>) {
        let _ = self.0.send(result);
    }

    /// It has moved on, and must not have its request made behind its back.
    pub fn has_gone(&self) -> bool {
        self.0.is_closed()
    }
}

pub fn reply_each<R>(callers: Vec<Caller<R>>, results: impl IntoIterator<Item = Result<R, Fault>>) {
    callers.into_iter().zip(results).for_each(|(caller, result)| caller.reply(result));
}

pub fn waited_too_long() -> Fault {
    Fault::unavailable("the call waited too long for its turn under the rate limit")
}

type Request<C> = (<C as Call>::Item, Caller<<C as Call>::Reply>);

pub struct Batcher<C: Call>(mpsc::Sender<Request<C>>);

impl<C: Call> Batcher<C> {
    pub fn new(call: C, shape: Shape) -> Self {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        tokio::spawn(gather(Arc::new(call), receiver, shape));
        Self(sender)
    }

    pub async fn submit(&self, item: C::Item) -> Result<C::Reply, Fault> {
        timeout(LONGEST_WAIT, self.submit_unhurried(item)).await.unwrap_or_else(|_| Err(waited_too_long()))
    }

    /// For a caller that has a timeout of its own.
    pub async fn submit_unhurried(&self, item: C::Item) -> Result<C::Reply, Fault> {
        let (caller, reply) = Caller::new();
        let _ = self.0.send((item, caller)).await;
        reply.await
    }
}

async fn gather<C: Call>(call: Arc<C>, mut requests: mpsc::Receiver<Request<C>>, shape: Shape) {
    let slots = Arc::new(Semaphore::new(shape.in_flight));
    let mut waiting = vec![];
    let mut not_before = Instant::now();
    while !waiting.is_empty() || requests.recv_many(&mut waiting, shape.size).await > 0 {
        let due = not_before.max(Instant::now() + shape.linger);
        let Ok(slot) = slots.clone().acquire_owned().await else { return };
        while let room @ 1.. = shape.size - waiting.len()
            && Instant::now() < due
            && let Ok(1..) = timeout_at(due, requests.recv_many(&mut waiting, room)).await
        {}
        call.ready().await;
        let room = shape.size - waiting.len();
        waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()).take(room));
        let (mut items, mut callers): (Vec<_>, Vec<_>) =
            waiting.drain(..).filter(|(_, caller)| !caller.has_gone()).unzip();
        if items.is_empty() {
            continue;
        }
        let count = call.admit(&items).clamp(1, items.len());
        waiting.extend(items.drain(count..).zip(callers.drain(count..)));
        not_before = Instant::now() + shape.spacing;
        let call = call.clone();
        tokio::spawn(async move {
            call.call(items, callers).await;
            drop(slot);
        });
    }
}
