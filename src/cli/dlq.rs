//! `dlq list` and `dlq replay`.

use super::{
    output::{Output, count, say},
    queues::{MAX_LISTED, Opened, Queues},
};
use crate::{
    cloud,
    event::{self, Message},
    queue::{Delivery, Letter, VISIBILITY},
    settings::{Settings, Usage},
    termination::{Fault, secs},
    text::printable,
};
use anyhow::{Context, bail};
use futures::future::join_all;
use serde::Serialize;
use std::time::Duration;
use tokio::time::Instant;

pub const EXAMPLES: &str = "Examples:
  nodeclaim-reaper dlq list --cluster-name prod --queue nodeclaim-reaper-prod

  # Once the cause is fixed
  nodeclaim-reaper dlq replay --cluster-name prod --queue nodeclaim-reaper-prod";

const SHOWN_CHARS: usize = 60;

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

pub async fn run(settings: Settings, command: Command) -> anyhow::Result<()> {
    let aws = cloud::load_config().await;
    let queues = Queues { settings: &settings, aws: &aws };
    let (work, events) = (queues.work().await?, queues.events().await?);
    // Besides where we put bad messages, each broker has a place of its own for those delivered too often.
    let mut stores: Vec<Opened> = queues.dead_letters(&[&work, &events]).await?.into_iter().collect();
    for redrive in [&work, &events].into_iter().filter_map(|source| source.as_ref()?.redrive.clone()) {
        if stores.iter().all(|store| !store.address.is_same_queue(&redrive)) {
            stores.extend(queues.store(Some(redrive)).await?);
        }
    }
    if stores.is_empty() {
        bail!(Usage("there is no dead-letter queue. Give --dead-letter, or a --queue that has one".into()));
    }

    match command {
        Command::List { limit, output } => {
            let mut rows = vec![];
            for store in &stores {
                let held = take(store, limit.limit.into()).await?;
                rows.extend(held.iter().map(|delivery| Row::of(&delivery.letter, store, &settings)));
                give_back(&held).await;
            }
            let shown = |body: &str| {
                printable(&body.split_whitespace().collect::<Vec<_>>().join(" ")).chars().take(SHOWN_CHARS).collect()
            };
            output.list(&rows, "No dead letters.", ["BYTES", "REASON", "BODY"], |row| {
                [row.body.len().to_string(), row.reason.clone(), shown(&row.body)]
            })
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
    fn of(letter: &Letter, store: &Opened, settings: &Settings) -> Self {
        let by_reading = || match event::parse(&letter.body, settings.cluster().ok()?) {
            Message::Malformed(why) => Some(why),
            _ => None,
        };
        let reason = letter
            .reason
            .clone()
            .or_else(by_reading)
            .unwrap_or("the broker moved it here after too many deliveries".into());
        Self { queue: store.address.to_string(), reason, body: String::from_utf8_lossy(&letter.body).into() }
    }
}

/// All are held before any is given back or replayed, so that none is met twice.
async fn take(store: &Opened, limit: usize) -> anyhow::Result<Vec<Delivery>> {
    let (mut held, mut extended) = (Vec::<Delivery>::new(), Instant::now());
    while held.len() < limit {
        match store.queue.receive(secs(1)).await {
            Ok(deliveries) if deliveries.is_empty() => return Ok(held),
            Ok(deliveries) => held.extend(deliveries),
            Err(fault) => {
                give_back(&held).await;
                return Err(fault).with_context(|| format!("cannot read {}", store.address));
            }
        }
        if extended.elapsed() > VISIBILITY / 3 {
            join_all(held.iter().map(|delivery| delivery.receipt.extend())).await;
            extended = Instant::now();
        }
    }
    give_back(&held.split_off(limit)).await;
    say(format_args!("Stopped at --limit {limit}; {} may hold more.", store.address));
    Ok(held)
}

/// One that cannot be given back reappears by itself.
async fn give_back(held: &[Delivery]) {
    join_all(held.iter().map(|delivery| delivery.receipt.release())).await;
}

async fn replay(store: &Opened, target: &Opened, limit: usize) -> anyhow::Result<()> {
    let held = take(store, limit).await?;
    let moves = held.iter().map(|Delivery { letter, receipt }| async {
        if let Err(fault) = target.queue.send(letter.body.clone().into(), Duration::ZERO).await {
            return receipt.release().await.and(Err(fault));
        }
        receipt.ack().await
    });
    let faults: Vec<Fault> = join_all(moves).await.into_iter().filter_map(Result::err).collect();
    say(format_args!(
        "Moved {} from {} to {}.",
        count(held.len() - faults.len(), "message"),
        store.address,
        target.address
    ));
    match faults.first() {
        Some(fault) => bail!("{} stayed in {}: {fault}", count(faults.len(), "message"), store.address),
        None => Ok(()),
    }
}
