//! Opens the clients and the queues that the settings name, with their defaults.

use crate::{
    aws::{self, Ec2, Sdk},
    cluster::{
        Kube,
        lease::{KubeLease, QueueNames},
    },
    model::{Class, Fault},
    policy::Policy,
    queue::{Address, Amqp, AmqpAddress, Queue, Sqs, Topology},
    settings::{Settings, Usage},
    telemetry::Telemetry,
};
use anyhow::bail;
use aws_config::SdkConfig;
use std::sync::Arc;

pub struct Connector {
    pub settings: Settings,
    pub aws: SdkConfig,
    pub telemetry: Telemetry,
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
        Self { settings, aws: aws::load_config().await, telemetry }
    }

    pub fn region(&self) -> Result<&str, Usage> {
        let region = self.aws.region().map(AsRef::as_ref);
        region.ok_or_else(|| Usage("no AWS region is set. Set AWS_REGION, or a region in the AWS profile".into()))
    }

    pub fn policy(&self) -> Result<Policy, Usage> {
        self.settings.cluster()?;
        self.settings.policy(self.region()?)
    }

    pub async fn kube(&self) -> Result<Kube, Usage> {
        self.settings.access.connect(self.telemetry.clone()).await
    }

    pub fn fleet_lease(&self, kube: Arc<Kube>) -> KubeLease {
        let fleet = &self.settings.fleet;
        KubeLease::new(kube, fleet.lease_namespace.as_deref(), &fleet.lease_name)
    }

    pub fn ec2(&self) -> Ec2 {
        let ending = &self.settings.ending;
        Ec2::new(Arc::new(Sdk::new(&self.aws)), ending.ec2_share, ending.os_shutdown(), self.telemetry.clone())
    }

    /// Whether an account was given and matches. A `Usage` is a mismatch; a `Fault` is no answer.
    pub async fn check_account(&self) -> anyhow::Result<bool> {
        let Some(expected) = &self.settings.access.account_id else { return Ok(false) };
        let actual = aws::caller(&self.aws).await?.account;
        if actual != *expected {
            bail!(Usage(format!("the AWS credentials are for account {actual}, but --account-id is {expected}")));
        }
        Ok(true)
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
                let queue = Sqs::open(&self.aws, address, &self.telemetry.metrics).await?;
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
