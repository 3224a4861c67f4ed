//! Opens the clients and the queues that the settings name, with their defaults.

use super::cluster::Witness;
use crate::{
    aws::{self, Account, Buckets, Ec2, EksCluster, EksTokens, Roles, Sdk},
    cluster::{
        Kube, NoKubeconfig,
        lease::{KubeLease, QueueNames},
    },
    model::{Class, Fault},
    policy::Policy,
    queue::{Address, Amqp, AmqpAddress, Queue, Sqs, Topology},
    settings::{Settings, Usage},
    telemetry::{Health, Telemetry},
};
use anyhow::{Context, bail};
use aws_config::SdkConfig;
use std::sync::Arc;

pub struct Connector {
    pub settings: Settings,
    /// In the cluster's region, and with its role.
    pub aws: SdkConfig,
    /// The process's own credentials, for the queues.
    pub own_aws: SdkConfig,
    pub telemetry: Telemetry,
    roles: Roles,
}

pub struct Opened {
    pub address: Address,
    pub queue: Arc<dyn Queue>,
    /// Where the broker itself puts a message that is delivered too often.
    pub redrive: Option<Address>,
}

/// An error that names the queue, and that is a `Usage` unless waiting may help.
type Opening<T> = anyhow::Result<Option<T>>;

impl Connector {
    pub async fn new(settings: Settings, telemetry: Telemetry) -> Self {
        let own = aws::load_config(settings.queue_region.as_deref()).await;
        Self::with_credentials(own, Roles::default(), settings, telemetry).await
    }

    /// Looking for an AWS region or credentials can take seconds.
    pub fn without_aws(settings: Settings) -> Self {
        let none = SdkConfig::builder().build();
        Self { settings, aws: none.clone(), own_aws: none, telemetry: Telemetry::default(), roles: Roles::default() }
    }

    /// For an entry of `[clusters]`.
    pub async fn for_entry(&self, settings: Settings) -> Self {
        let health = Health::of(settings.entry.as_ref().map(ToString::to_string).unwrap_or_default());
        let telemetry = Telemetry { health: Arc::new(health), ..Telemetry::default() };
        Self::with_credentials(self.own_aws.clone(), self.roles.clone(), settings, telemetry).await
    }

    async fn with_credentials(own_aws: SdkConfig, roles: Roles, settings: Settings, telemetry: Telemetry) -> Self {
        let access = &settings.access;
        let in_its_region =
            |aws: &SdkConfig| access.region.as_ref().map_or(aws.clone(), |name| aws::in_region(aws, name));
        let mut aws = in_its_region(&own_aws);
        if let Some(role) = access.role_arn.as_ref().filter(|_| aws.credentials_provider().is_some()) {
            let home = if own_aws.region().is_some() { &own_aws } else { &aws };
            aws = in_its_region(&roles.assume(home, role, access.external_id.as_deref()).await);
        }
        Self { settings, aws, own_aws, telemetry, roles }
    }

    pub fn region(&self) -> Result<&str, Usage> {
        let region = self.aws.region().map(AsRef::as_ref);
        region.ok_or_else(|| Usage("no AWS region is set. Set AWS_REGION, or a region in the AWS profile".into()))
    }

    pub fn policy(&self) -> Result<Policy, Usage> {
        self.settings.cluster()?;
        self.settings.policy(self.region()?)
    }

    pub async fn kube(&self) -> anyhow::Result<Kube> {
        let (access, telemetry) = (&self.settings.access, self.telemetry.clone());
        if !access.eks {
            let kube = Kube::connect(access.kubeconfig.as_deref(), access.context.as_deref(), telemetry).await;
            return kube
                .map_err(|error| if error.is::<NoKubeconfig>() { error } else { Usage(error.to_string()).into() });
        }
        let (name, region) = (self.settings.cluster()?, self.region()?);
        let cluster = self.eks_cluster().await?.with_context(|| format!("EKS has no cluster {name} in {region}"))?;
        Kube::connect_to_eks(&cluster, EksTokens::new(&self.aws, name.clone()), telemetry).await
    }

    pub async fn eks_cluster(&self) -> anyhow::Result<Option<EksCluster>> {
        Ok(Account::new(&self.aws).region(self.region()?).eks_cluster(self.settings.cluster()?).await?)
    }

    pub fn witness(&self, kube: &Arc<Kube>) -> Witness {
        match self.region() {
            _ if self.settings.access.eks => Witness::Settings,
            Ok(region) => Witness::Eks(Box::new(Account::new(&self.aws).region(region)), kube.clone()),
            Err(_) => Witness::None,
        }
    }

    pub fn fleet_lease(&self, kube: Arc<Kube>) -> KubeLease {
        let fleet = &self.settings.fleet;
        KubeLease::new(kube, fleet.lease_namespace.as_deref(), &fleet.lease_name)
    }

    pub fn ec2(&self) -> Ec2 {
        self.ec2_within(Buckets::new(self.settings.ending.share()), self.telemetry.clone())
    }

    pub fn ec2_within(&self, buckets: Arc<Buckets>, telemetry: Telemetry) -> Ec2 {
        Ec2::new(Arc::new(Sdk::new(&self.aws)), buckets, self.settings.ending.os_shutdown(), telemetry)
    }

    /// Whether an account was given and matches. A `Usage` is a mismatch; a `Fault` is no answer.
    pub async fn check_account(&self) -> anyhow::Result<bool> {
        if self.settings.access.account_id.is_none() {
            return Ok(false);
        }
        self.account().await.map(|_| true)
    }

    /// That of the credentials, unless `account_id` contradicts it.
    pub async fn account(&self) -> anyhow::Result<String> {
        let actual = aws::caller(&self.aws).await?.account;
        if let Some(expected) = self.settings.access.account_id.as_ref().filter(|expected| **expected != actual) {
            bail!(Usage(format!("the AWS credentials are for account {actual}, but --account-id is {expected}")));
        }
        Ok(actual)
    }

    pub async fn work_queue(&self) -> Opening<Opened> {
        self.open(self.settings.queues.queue.clone(), "", Topology::Work).await
    }

    pub async fn events_queue(&self) -> Opening<Opened> {
        self.open(self.settings.queues.events.clone().map(Address::Sqs), "", Topology::Store).await
    }

    pub async fn outcomes_queue(&self) -> Opening<Opened> {
        self.open(self.settings.records.outcomes.clone(), ".outcomes", Topology::Store).await
    }

    /// The setting, or else the first redrive target of `sources`.
    pub async fn dead_letter_queue(&self, sources: &[&Option<Opened>]) -> Opening<Opened> {
        let redrive = || sources.iter().find_map(|source| source.as_ref()?.redrive.clone());
        self.store(self.settings.queues.dead_letter.clone().or_else(redrive)).await
    }

    pub async fn store(&self, address: Option<Address>) -> Opening<Opened> {
        self.open(address, ".dead", Topology::Store).await
    }

    /// As they stand on the Lease.
    pub fn queue_names(&self) -> Result<QueueNames, Usage> {
        let work = self.settings.queues.queue.clone().map(|address| self.with_default_name(address, "")).transpose()?;
        let events = self.settings.queues.events.clone().map(Address::Sqs);
        Ok(QueueNames { queue: work.map(|work| work.to_string()), events: events.map(|events| events.to_string()) })
    }

    fn with_default_name(&self, mut address: Address, suffix: &str) -> Result<Address, Usage> {
        if let Address::Amqp(AmqpAddress { queue: queue @ None, .. }) = &mut address {
            *queue = Some(match &self.settings.queues.queue {
                Some(Address::Amqp(AmqpAddress { queue: Some(work), .. })) => format!("{work}{suffix}"),
                _ if self.settings.has_entries => format!("nodeclaim-reaper{suffix}"),
                _ => format!("nodeclaim-reaper.{}{suffix}", self.settings.cluster()?),
            });
        }
        Ok(address)
    }

    async fn open(&self, address: Option<Address>, suffix: &str, topology: Topology) -> Opening<Opened> {
        let Some(address) = address else { return Ok(None) };
        let address = self.with_default_name(address, suffix)?;
        match self.open_address(&address, topology).await {
            Ok((queue, redrive)) => Ok(Some(Opened { address, queue, redrive })),
            Err(fault) => {
                let message = format!("cannot open {address}: {fault}");
                Err(if fault.class == Class::Retryable {
                    Fault { message, ..fault }.into()
                } else {
                    Usage(message).into()
                })
            }
        }
    }

    async fn open_address(
        &self,
        address: &Address,
        topology: Topology,
    ) -> Result<(Arc<dyn Queue>, Option<Address>), Fault> {
        match address {
            Address::Sqs(address) => {
                let queue = Sqs::open(&self.own_aws, address, &self.telemetry.metrics).await?;
                let redrive = queue.redrive().map(|(target, _)| Address::Sqs(target));
                Ok((Arc::new(queue), redrive))
            }
            Address::Amqp(AmqpAddress { broker, queue }) => {
                let (name, is_work) = (queue.as_deref().unwrap_or_default(), topology == Topology::Work);
                let dead =
                    Address::Amqp(AmqpAddress { broker: broker.clone(), queue: Some(Amqp::dead_letter_name(name)) });
                Ok((
                    Arc::new(Amqp::open(broker, name, topology, &self.telemetry.metrics).await?),
                    is_work.then_some(dead),
                ))
            }
        }
    }
}
