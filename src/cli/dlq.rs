//! `dlq list` and `dlq replay`.

use super::{
    output::{Output, count, say},
    signals::interruption,
};
use crate::{
    fleet::{Connector, Opened},
    message::{self, Body},
    model::{Fault, printable, secs},
    queue::{Address, Delivery, Message, VISIBILITY},
    settings::Usage,
};
use anyhow::{Context, bail};
use futures::{FutureExt, future::join_all};
use serde::Serialize;
use std::time::Duration;
use tokio::time::Instant;

pub const EXAMPLES: &str = "Examples:
  nodeclaim-reaper dlq list --cluster-name prod --queue nodeclaim-reaper-prod

  # Once the cause is fixed
  nodeclaim-reaper dlq replay --cluster-name prod --queue nodeclaim-reaper-prod";

const SHOWN_CHARS: usize = 60;
/// What one command holds at most. It is often run in the fleet's own pod.
const MAX_LISTED: usize = 2000;
const MAX_BYTES: usize = 32 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show dead letters, leaving them where they are
    #[command(after_help = EXAMPLES)]
    List {
        #[command(flatten)]
        limit: Limit,
        #[command(flatten)]
        output: Output,
    },
    /// Move dead letters back to the work queue. One that is still bad comes back
    #[command(after_help = EXAMPLES)]
    Replay {
        #[command(flatten)]
        limit: Limit,
    },
}

#[derive(clap::Args)]
pub struct Limit {
    /// The most messages to take from each dead-letter queue
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=MAX_LISTED as i64))]
    limit: u16,
}

#[derive(Serialize)]
struct Row {
    queue: String,
    reason: String,
    /// Bytes that are not UTF-8 show as U+FFFD. The message itself keeps them.
    body: String,
}

pub async fn run(connector: &Connector, command: Command) -> anyhow::Result<()> {
    let (work, events) = (connector.work_queue().await?, connector.events_queue().await?);
    // Besides where we put bad messages, each broker has a place of its own for those delivered too often.
    let mut stores: Vec<Opened> = connector.dead_letter_queue(&[&work, &events]).await?.into_iter().collect();
    for redrive in [&work, &events].into_iter().filter_map(|source| source.as_ref()?.redrive.clone()) {
        if stores.iter().all(|store| !store.address.is_same_queue(&redrive)) {
            stores.extend(connector.store(Some(redrive)).await?);
        }
    }
    if stores.is_empty() {
        bail!(Usage("there is no dead-letter queue. Give --dead-letter, or a --queue that has one".into()));
    }

    match command {
        Command::List { limit, output } => {
            let (mut rows, mut result) = (vec![], Ok(()));
            for store in &stores {
                let list = async |held: &[Delivery]| {
                    rows.extend(held.iter().map(|delivery| Row::of(&delivery.message, store)));
                    give_back(held).await
                };
                result = go_through(store, limit.limit.into(), list).await;
                if result.is_err() {
                    break;
                }
            }
            let shown = |body: &str| {
                printable(&body.split_whitespace().collect::<Vec<_>>().join(" ")).chars().take(SHOWN_CHARS).collect()
            };
            output.list(&rows, "No dead letters.", ["BYTES", "REASON", "BODY"], |row| {
                [row.body.len().to_string(), row.reason.clone(), shown(&row.body)]
            })?;
            // One that could not be given back is at least shown.
            result
        }
        Command::Replay { limit } => {
            let target = work.or(events).ok_or_else(|| Usage("replay needs --queue or --events to send to".into()))?;
            for store in &stores {
                replay(store, &target, limit.limit.into()).await?;
            }
            Ok(())
        }
    }
}

impl Row {
    fn of(message: &Message, store: &Opened) -> Self {
        let by_reading = || {
            let Body::Malformed(why) = message::open(&message.body).1 else { return None };
            Some(why)
        };
        let reason = message
            .reason
            .clone()
            .or_else(by_reading)
            .unwrap_or("the broker moved it here after too many deliveries".into());
        Self { queue: store.address.to_string(), reason, body: String::from_utf8_lossy(&message.body).into() }
    }
}

/// Meets no message twice. On SQS all are held before any is settled. RabbitMQ keeps its order, so there each is
/// settled at once, until as many have been met as it had.
async fn go_through(
    store: &Opened,
    limit: usize,
    mut settle: impl AsyncFnMut(&[Delivery]) -> Result<(), Fault>,
) -> anyhow::Result<()> {
    let cannot_read = || format!("cannot read {}", store.address);
    let depth = match store.address {
        Address::Amqp(_) => Some(store.queue.depth().await.with_context(cannot_read)? as usize),
        Address::Sqs(_) => None,
    };
    let (mut held, mut extended, mut met, mut bytes) = (Vec::<Delivery>::new(), Instant::now(), 0, 0);
    // RabbitMQ 3 drops a letter that is held when we exit, so a signal is heeded only between letters.
    let mut interrupted = Box::pin(interruption()?);
    while depth != Some(met) {
        if (&mut interrupted).now_or_never().is_some() {
            let _ = give_back(&held).await;
            bail!("interrupted");
        }
        if met >= limit || bytes >= MAX_BYTES {
            let bound = if met >= limit { format!("--limit {limit}") } else { format!("{} MiB", MAX_BYTES >> 20) };
            say(format_args!("Stopped at {bound}; {} may hold more.", store.address));
            break;
        }
        let deliveries = match store.queue.receive(secs(1)).await {
            Ok(deliveries) if deliveries.is_empty() => break,
            Ok(deliveries) => deliveries,
            Err(fault) => {
                let _ = give_back(&held).await;
                return Err(fault).with_context(cannot_read);
            }
        };
        met += deliveries.len();
        bytes += deliveries.iter().map(|delivery| delivery.message.body.len()).sum::<usize>();
        held.extend(deliveries.into_iter().map(|delivery| Delivery { weight: None, ..delivery }));
        if depth.is_some() {
            settle(&std::mem::take(&mut held)).await.with_context(cannot_read)?;
        } else if extended.elapsed() > VISIBILITY / 3 {
            join_all(held.iter().map(|delivery| delivery.receipt.extend())).await;
            extended = Instant::now();
        }
    }
    // On SQS, one that cannot be given back reappears by itself.
    let _ = give_back(&held.split_off(limit.min(held.len()))).await;
    let _ = settle(&held).await;
    Ok(())
}

async fn give_back(held: &[Delivery]) -> Result<(), Fault> {
    join_all(held.iter().map(|delivery| delivery.receipt.release())).await.into_iter().collect()
}

async fn replay(store: &Opened, target: &Opened, limit: usize) -> anyhow::Result<()> {
    let move_one = async |Delivery { message, receipt, .. }: &Delivery| {
        if let Err(fault) = target.queue.send(message.body.clone().into(), Duration::ZERO).await {
            return receipt.release().await.and(Err(fault));
        }
        receipt.ack().await
    };
    let mut results = vec![];
    let move_all = async |held: &[Delivery]| {
        results.extend(join_all(held.iter().map(&move_one)).await);
        Ok(())
    };
    go_through(store, limit, move_all).await?;
    let faults: Vec<&Fault> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    say(format_args!(
        "Moved {} from {} to {}.",
        count(results.len() - faults.len(), "message"),
        store.address,
        target.address
    ));
    match faults.first() {
        Some(fault) => bail!("{} stayed in {}: {fault}", count(faults.len(), "message"), store.address),
        None => Ok(()),
    }
}
