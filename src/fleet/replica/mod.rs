//! Starts one replica, supervises its tasks and stops them. A replica with one cluster is a hub of one.

mod accounts;
mod entry;
mod gone;
mod http;
mod observer_queue;
mod queues;
mod tasks;

use super::{connector::Connector, leader::export_depths, outbox::Outbox, serve::Shared, stop::Stop};
use crate::{policy::Mode, runtime::Clock, telemetry::Dependency};
use accounts::Accounts;
use anyhow::Context;
use entry::Entry;
use futures::future::try_join_all;
use queues::Queues;
use std::{future::pending, pin::pin, sync::Arc};
use tasks::Tasks;
use tokio::net::TcpListener;
use tracing::info;

#[derive(Default)]
struct Replica {
    stop: Stop,
    /// These end with the process.
    services: Tasks,
    /// These get time to finish.
    consumers: Tasks,
}

/// With nothing `listed` it serves the cluster of `fleet`.
pub async fn run(
    fleet: Connector,
    listed: Vec<Connector>,
    interrupted: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (fleet, mut interrupted, mut replica) = (Arc::new(fleet), pin!(interrupted), Replica::default());
    let entries = tokio::select! {
        started = replica.start(&fleet, listed) => started?,
        () = &mut interrupted => return Ok(()),
    };
    let health = &fleet.telemetry.health;
    let supervise = async {
        tokio::join!(replica.services.supervise(health), replica.consumers.supervise(health));
        pending().await
    };
    let result = tokio::select! {
        () = interrupted => Ok(()),
        Err(mismatch) = try_join_all(entries.iter().map(|entry| entry.until_account_is_checked())) => Err(mismatch),
        never = supervise => never,
    };
    info!("stopping");
    replica.stop.carry_out(replica.consumers.finish()).await;
    result
}

impl Replica {
    async fn start(&mut self, fleet: &Arc<Connector>, listed: Vec<Connector>) -> anyhow::Result<Vec<Arc<Entry>>> {
        let (telemetry, is_hub) = (&fleet.telemetry, !listed.is_empty());
        let entries = if is_hub { Entry::listed(fleet, listed)? } else { vec![Entry::only(fleet).await?] };
        telemetry.health.starting(Dependency::Queue);
        self.listen(fleet, &entries).await?;
        try_join_all(entries.iter().map(|entry| entry.check_account())).await?;

        let mut queues = Queues::open(fleet).await?;
        let mut gauged = queues.gauged();
        // The queues belong to none of a hub's clusters, and so to none of its leaders.
        if is_hub {
            let (gauged, metrics) = (std::mem::take(&mut gauged), telemetry.metrics.clone());
            self.services.spawn("depths", async move { export_depths(&gauged, &metrics).await });
        }
        if entries.iter().all(|entry| entry.policy.mode == Mode::Observe) {
            let entries = entries.clone();
            queues.keep_off_shared(
                fleet,
                Arc::new(move || entries.iter().filter_map(|entry| entry.served_through()).collect()),
            )?;
        }
        let shared = Arc::new(Shared {
            members: entries.iter().map(|entry| entry.member.clone()).collect(),
            name: name(),
            queue_names: fleet.queue_names()?,
            outbox: Outbox::new(queues.work.clone()),
            private_outbox: Outbox::new(queues.add_private()),
            gauged,
            spread: Arc::default(),
            stop: self.stop.clone(),
        });
        let consumer = shared.consumer(telemetry.clone(), Clock::System, fleet.settings.replica.concurrency);
        for source in queues.sources {
            self.consumers.spawn("worker", consumer.clone().consume(source));
        }
        let accounts = Arc::new(Accounts::new(telemetry.metrics.clone()));
        for entry in &entries {
            self.services
                .spawn("cluster", entry.clone().run(shared.clone(), accounts.clone(), queues.outcomes.clone()));
        }
        Ok(entries)
    }

    async fn listen(&mut self, fleet: &Connector, entries: &[Arc<Entry>]) -> anyhow::Result<()> {
        let routes = http::routes(&fleet.telemetry, entries)?;
        let addresses = &fleet.settings.replica.listen.0[..];
        let listener = TcpListener::bind(addresses).await.with_context(|| format!("cannot listen on {addresses:?}"))?;
        let only = entries.iter().map(|entry| &entry.policy).find(|policy| policy.entry.is_none());
        info!(
            version = env!("CARGO_PKG_VERSION"),
            clusters = entries.len(),
            cluster = only.map(|policy| policy.cluster.as_str()),
            mode = only.map(|policy| policy.mode.to_string()),
            region = only.map(|policy| policy.region.as_str()),
            listen = %listener.local_addr()?,
            "starting"
        );
        self.services.spawn("http", axum::serve(listener, routes).into_future());
        Ok(())
    }
}

fn name() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "replica".into());
    format!("{host}_{}_{:08x}", std::process::id(), fastrand::u32(..))
}
