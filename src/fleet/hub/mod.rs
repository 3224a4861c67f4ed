//! Starts a replica that serves many clusters. What is wrong with one of them stays with that one.

mod accounts;
mod gone;
mod serve;

use super::{
    Connector, Consumer, Lanes, Member, Outbox, Spread, Stop,
    http::{Clusters, Shown},
    leader::export_depths,
    queues::Queues,
    replica::{self, Replica},
};
use crate::{
    cluster::lease::QueueNames, policy::Mode, queue::Queue, runtime::Clock, settings::Usage, telemetry::Dependency,
    webhook::Webhook,
};
use accounts::Accounts;
use serve::Entry;
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, error_span, info};

/// What the clusters of one replica share.
struct Hub {
    name: String,
    queue_names: QueueNames,
    outbox: Arc<Outbox>,
    /// For the clusters in `observe`, whose tasks must not reach a replica that acts.
    private_outbox: Arc<Outbox>,
    outcomes: Option<Arc<dyn Queue>>,
    accounts: Accounts,
    common_room: Arc<Semaphore>,
    spread: Arc<Spread>,
    leaders: TaskTracker,
    stop: Stop,
}

pub async fn start(replica: &mut Replica, fleet: &Connector, connectors: Vec<Connector>) -> anyhow::Result<()> {
    let entries = entries(fleet, connectors)?;
    let registry_of =
        |entry: &Arc<Entry>| Ok((entry.member.clone(), entry.member.telemetry.metrics.registry(&entry.policy)?));
    let clusters = Clusters::Many(entries.iter().map(registry_of).collect::<prometheus::Result<_>>()?);
    let (telemetry, concurrency) = (&fleet.telemetry, fleet.settings.replica.concurrency);
    telemetry.health.starting(Dependency::Queue);
    let shown = Shown { telemetry: telemetry.clone(), registry: telemetry.metrics.registry_of_the_fleet()?, clusters };
    let listen = replica.listen(fleet, shown).await?;
    info!(version = env!("CARGO_PKG_VERSION"), clusters = entries.len(), %listen, "starting");

    let mut queues = Queues::open(fleet).await?;
    let (gauged, metrics) = (queues.gauged(), telemetry.metrics.clone());
    replica.services.spawn("depths", async move { export_depths(&gauged, &metrics).await });
    if entries.iter().all(|entry| entry.policy.mode == Mode::Observe) {
        let entries = entries.clone();
        queues.keep_off_shared(
            fleet,
            Arc::new(move || entries.iter().filter_map(|entry| entry.served_through()).collect()),
        )?;
    }
    let hub = Arc::new(Hub {
        name: replica::name(),
        queue_names: fleet.queue_names()?,
        outbox: Outbox::new(queues.work.clone()),
        private_outbox: Outbox::new(queues.add_private()),
        outcomes: queues.outcomes.take(),
        accounts: Accounts::new(telemetry.metrics.clone()),
        common_room: Lanes::common_room(concurrency),
        spread: Arc::default(),
        leaders: replica.leaders.clone(),
        stop: replica.stop.clone(),
    });

    let members = entries.iter().map(|entry| entry.member.clone()).collect();
    let consumer = Consumer::for_many(
        members,
        hub.outbox.clone(),
        telemetry.clone(),
        Clock::System,
        concurrency,
        hub.stop.clone(),
    );
    for source in queues.sources {
        replica.workers.spawn("worker", consumer.clone().consume(source));
    }
    for entry in entries {
        let (hub, span) = (hub.clone(), error_span!("cluster", cluster = %entry.member.key));
        replica.services.spawn("cluster", async move { entry.serve(&hub).await }.instrument(span));
    }
    Ok(())
}

fn entries(fleet: &Connector, connectors: Vec<Connector>) -> Result<Vec<Arc<Entry>>, Usage> {
    let (mut entries, mut webhooks) = (vec![], BTreeMap::new());
    for connector in connectors {
        let Connector { settings, telemetry, .. } = &connector;
        let key = settings.entry.as_ref().unwrap_or(settings.cluster()?);
        let policy = connector.policy().map_err(|why| Usage(format!("cluster {key}: {why}")))?;
        let member = Member::new(key.clone(), &policy.region, telemetry.clone());
        if let Some(account) = settings.access.account() {
            member.account.get_or_init(|| account.into());
        }
        telemetry.health.rely_on(fleet.telemetry.health.clone());
        telemetry.health.starting(Dependency::Cache);
        telemetry.health.starting(Dependency::Identity);
        // One client for each URL, whose limit on calls then holds for all clusters together.
        let url = settings.escalation.webhook.clone().filter(|_| policy.mode != Mode::Observe);
        let webhook =
            url.map(|url| Arc::clone(webhooks.entry(url.clone()).or_insert_with(|| Arc::new(Webhook::new(url)))));
        entries.push(Arc::new(Entry::new(connector, policy, member, webhook)));
    }
    Ok(entries)
}
