//! The way to one cluster: its account, its connection, and a new one where that fails.
//!
//! What is wrong with one of a hub's clusters stays with that one. What is wrong with the only cluster ends the process.

use super::accounts::Accounts;
use crate::{
    aws::Ec2,
    cluster::{Cache, Kube},
    fleet::{
        cluster::Cluster,
        connector::Connector,
        serve::{Shared, serve},
        worker::Member,
    },
    model::{Fault, error_chain, secs},
    policy::{Mode, Policy},
    queue::Queue,
    runtime::{Clock, Outage, RECHECK},
    settings::Usage,
    telemetry::Dependency,
    webhook::{Webhook, WebhookUrl},
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{sync::Notify, time::sleep};
use tracing::{Instrument, error_span, info, warn};

/// How seldom a hub tries a cluster that is away, and asks whether it has gone.
pub const WHILE_AWAY: Duration = secs(30);

/// One client for each URL, whose limit on calls then holds for all clusters together.
type Webhooks = BTreeMap<WebhookUrl, Arc<Webhook>>;
type Outcomes = Option<Arc<dyn Queue>>;

pub struct Entry {
    pub connector: Arc<Connector>,
    pub policy: Policy,
    pub member: Arc<Member>,
    pub webhook: Option<Arc<Webhook>>,
    pub kube: Mutex<Option<Arc<Kube>>>,
    /// EKS has named another API server, as after the cluster was made anew.
    pub moved: Notify,
    /// For the only cluster: whether STS has confirmed `--account-id`.
    account_id_matches: Arc<AtomicBool>,
}

impl Entry {
    pub async fn only(fleet: &Arc<Connector>) -> anyhow::Result<Arc<Self>> {
        let entry = Self::new(fleet.clone(), fleet.policy()?, &mut Webhooks::new());
        let kube = Arc::new(fleet.kube().await?);
        *entry.kube.lock() = Some(kube);
        fleet.telemetry.health.starting(Dependency::Ec2);
        Ok(entry)
    }

    pub fn listed(fleet: &Connector, connectors: Vec<Connector>) -> Result<Vec<Arc<Self>>, Usage> {
        let mut webhooks = Webhooks::new();
        let entry = |connector: Connector| {
            let key = connector.settings.entry.as_ref().unwrap_or(connector.settings.cluster()?);
            let policy = connector.policy().map_err(|why| Usage(format!("cluster {key}: {why}")))?;
            connector.telemetry.health.rely_on(fleet.telemetry.health.clone());
            connector.telemetry.health.starting(Dependency::Identity);
            Ok(Self::new(Arc::new(connector), policy, &mut webhooks))
        };
        connectors.into_iter().map(entry).collect()
    }

    fn new(connector: Arc<Connector>, policy: Policy, webhooks: &mut Webhooks) -> Arc<Self> {
        let member = Arc::new(Member::new(&policy, connector.telemetry.clone()));
        if let Some(account) = connector.settings.access.account() {
            member.account.get_or_init(|| account.into());
        }
        connector.telemetry.health.starting(Dependency::Cache);
        let url = connector.settings.escalation.webhook.clone().filter(|_| policy.mode != Mode::Observe);
        let webhook =
            url.map(|url| Arc::clone(webhooks.entry(url.clone()).or_insert_with(|| Arc::new(Webhook::new(url)))));
        let (kube, moved, account_id_matches) = Default::default();
        Arc::new(Self { connector, policy, member, webhook, kube, moved, account_id_matches })
    }

    pub fn served_through(&self) -> Option<Arc<Kube>> {
        self.member.served_by().and(self.kube.lock().clone())
    }

    /// Fails if the only cluster's `--account-id` is wrong. `false` means that STS has not answered.
    pub async fn check_account(&self) -> anyhow::Result<bool> {
        if self.member.is_listed || self.account_id_matches.load(Relaxed) {
            return Ok(true);
        }
        match self.connector.check_account().await {
            Ok(matches) => self.account_id_matches.store(matches, Relaxed),
            Err(error) if error.is::<Fault>() => {
                warn!(%error, "cannot check --account-id yet");
                return Ok(false);
            }
            Err(mismatch) => return Err(mismatch),
        }
        Ok(true)
    }

    pub async fn until_account_is_checked(&self) -> anyhow::Result<()> {
        while !self.check_account().await? {
            sleep(RECHECK).await;
        }
        Ok(())
    }

    /// Never returns.
    pub async fn run(self: Arc<Self>, shared: Arc<Shared>, accounts: Arc<Accounts>, outcomes: Outcomes) {
        let only_cluster = self.kube.lock().clone();
        if let Some(kube) = only_cluster {
            let ec2 = self.connector.ec2();
            tokio::join!(
                ec2.for_another_cluster().probe_while_down(),
                serve(self.cluster(kube, ec2, outcomes), &shared)
            );
            return;
        }
        let listed = async {
            let account = self.until_it_works(Dependency::Ec2, || self.connector.account()).await;
            self.member.account.get_or_init(|| account.clone());
            let ec2 = accounts.ec2(&self.connector, &account, &self.policy.region);
            self.member.telemetry.health.rely_on(ec2.health().clone());
            tokio::join!(self.stay_connected(&shared, &ec2, outcomes), self.look_out_for_departure(&ec2, &account));
        };
        listed.instrument(error_span!("cluster", cluster = %self.member.key)).await;
    }

    async fn until_it_works<T, F>(&self, dependency: Dependency, attempt: impl Fn() -> F) -> T
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let mut outage = Outage::up_to(WHILE_AWAY);
        loop {
            let result = attempt().await.map_err(|error| Fault::unavailable(error_chain(&*error)));
            self.member.telemetry.health.report(dependency, result.as_ref().err());
            match result {
                Ok(value) => return value,
                Err(fault) => outage.pause(&fault).await,
            }
        }
    }

    async fn stay_connected(&self, shared: &Shared, ec2: &Ec2, outcomes: Outcomes) {
        loop {
            let connect = || async { Ok((self.kubeconfig().await, Arc::new(self.connector.kube().await?))) };
            let (kubeconfig, kube) = self.until_it_works(Dependency::Kubernetes, connect).await;
            *self.kube.lock() = Some(kube.clone());
            info!(server = kube.server, "connected");
            tokio::select! {
                () = serve(self.cluster(kube, ec2.for_another_cluster(), outcomes.clone()), shared) => {}
                () = self.moved.notified() => info!("EKS names another API server, so we connect anew"),
                () = self.until_outdated(kubeconfig) => info!("its kubeconfig has changed, so we connect anew"),
            }
            *self.kube.lock() = None;
        }
    }

    async fn kubeconfig(&self) -> Option<Vec<u8>> {
        tokio::fs::read(self.connector.settings.access.kubeconfig.as_ref()?).await.ok()
    }

    /// A connection that works is kept, whatever the file says by now.
    async fn until_outdated(&self, kubeconfig: Option<Vec<u8>>) {
        let needed = [Dependency::Kubernetes, Dependency::Cache, Dependency::Identity];
        while needed.iter().all(|needed| self.member.telemetry.health.is_up(*needed))
            || self.kubeconfig().await == kubeconfig
        {
            sleep(RECHECK).await;
        }
    }

    fn cluster(&self, kube: Arc<Kube>, ec2: Ec2, outcomes: Outcomes) -> Cluster {
        let telemetry = self.member.telemetry.clone();
        let cache = Arc::new(Cache::new(telemetry.metrics.clone()));
        // A post is read among those of other clusters.
        let policy = self.policy.clone().aimed_at(kube.context.clone());
        let mut cluster = Cluster::new(policy, Clock::System, telemetry, kube.clone(), cache, ec2);
        (cluster.outcomes, cluster.webhook) = (outcomes, self.webhook.clone());
        cluster.identity_check.witness = self.connector.witness(&kube);
        cluster.identity_check.account_id_matches = self.account_id_matches.clone();
        cluster.lease = Some(Arc::new(self.connector.fleet_lease(kube)));
        cluster
    }
}
