//! Supervises one replica's tasks and stops them.

use super::{Connector, Stop, http, http::Shown, hub, single, tasks::Tasks};
use anyhow::Context;
use std::{future::pending, net::SocketAddr, pin::pin};
use tokio::net::TcpListener;
use tokio_util::{either::Either, task::TaskTracker};
use tracing::info;

#[derive(Default)]
pub(super) struct Replica {
    pub stop: Stop,
    /// These end with the process.
    pub services: Tasks,
    /// These get time to finish.
    pub workers: Tasks,
    /// So do the leaders of many clusters, which come and go with their connections.
    pub leaders: TaskTracker,
}

/// With no `entries` it serves the cluster of `connector`.
pub async fn run(
    connector: &Connector,
    entries: Vec<Connector>,
    interrupted: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut interrupted = pin!(interrupted);
    let mut replica = Replica::default();
    let start = async {
        if entries.is_empty() {
            single::start(&mut replica, connector).await.map(Either::Left)
        } else {
            hub::start(&mut replica, connector, entries).await.map(|()| Either::Right(pending()))
        }
    };
    let account_check = tokio::select! {
        started = start => started?,
        () = &mut interrupted => return Ok(()),
    };
    let health = &connector.telemetry.health;
    let supervise = async {
        tokio::join!(replica.services.supervise(health), replica.workers.supervise(health));
        pending().await
    };
    let result = tokio::select! {
        () = interrupted => Ok(()),
        Err(mismatch) = account_check => Err(mismatch),
        never = supervise => never,
    };
    info!("stopping");
    replica.leaders.close();
    replica.stop.carry_out(async { _ = tokio::join!(replica.workers.finish(), replica.leaders.wait()) }).await;
    result
}

impl Replica {
    pub async fn listen(&mut self, connector: &Connector, shown: Shown) -> anyhow::Result<SocketAddr> {
        let addresses = &connector.settings.replica.listen.0[..];
        let listener = TcpListener::bind(addresses).await.with_context(|| format!("cannot listen on {addresses:?}"))?;
        let address = listener.local_addr()?;
        self.services.spawn("http", axum::serve(listener, http::routes(shown)).into_future());
        Ok(address)
    }
}

pub(super) fn name() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "replica".into());
    format!("{host}_{}_{:08x}", std::process::id(), fastrand::u32(..))
}
