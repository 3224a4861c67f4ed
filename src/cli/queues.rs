//! Opens the queues that the settings name, with their defaults.

use crate::{
    cluster::lease::QueueNames,
    queue::{Address, Amqp, AmqpAddress, Queue, Sqs, Topology},
    settings::{Settings, Usage},
    termination::{Class, Fault},
};
use aws_config::SdkConfig;
use std::sync::Arc;

pub struct Opened {
    pub address: Address,
    pub queue: Arc<dyn Queue>,
    /// Where the broker itself puts a message that is delivered too often.
    pub redrive: Option<Address>,
}

pub struct Queues<'a> {
    pub settings: &'a Settings,
    pub aws: &'a SdkConfig,
}

/// An error that names the queue, and that is a `Usage` unless waiting may help.
pub type Opening<T> = anyhow::Result<Option<T>>;

impl Queues<'_> {
    pub async fn work(&self) -> Opening<Opened> {
        self.open(self.settings.queue.clone(), "", Topology::Work).await
    }

    pub async fn events(&self) -> Opening<Opened> {
        self.open(self.settings.events.clone().map(Address::Sqs), "", Topology::Store).await
    }

    pub async fn outcomes(&self) -> Opening<Opened> {
        self.open(self.settings.outcomes.clone(), ".outcomes", Topology::Store).await
    }

    /// The setting, or else the first redrive target of `sources`.
    pub async fn dead_letters(&self, sources: &[&Option<Opened>]) -> Opening<Opened> {
        let redrive = || sources.iter().find_map(|source| source.as_ref()?.redrive.clone());
        self.store(self.settings.dead_letter.clone().or_else(redrive)).await
    }

    pub async fn store(&self, address: Option<Address>) -> Opening<Opened> {
        self.open(address, ".dead", Topology::Store).await
    }

    /// As they stand on the Lease.
    pub fn names(&self) -> Result<QueueNames, Usage> {
        let work = self.settings.queue.clone().map(|address| self.with_default_name(address, "")).transpose()?;
        let events = self.settings.events.clone().map(Address::Sqs);
        Ok(QueueNames { queue: work.map(|work| work.to_string()), events: events.map(|events| events.to_string()) })
    }

    fn with_default_name(&self, mut address: Address, suffix: &str) -> Result<Address, Usage> {
        if let Address::Amqp(AmqpAddress { queue: queue @ None, .. }) = &mut address {
            *queue = Some(match &self.settings.queue {
                Some(Address::Amqp(AmqpAddress { queue: Some(work), .. })) => format!("{work}{suffix}"),
                _ => format!("nodeclaim-reaper.{}{suffix}", self.settings.cluster()?),
            });
        }
        Ok(address)
    }

    async fn open(&self, address: Option<Address>, suffix: &str, topology: Topology) -> Opening<Opened> {
        let Some(address) = address else { return Ok(None) };
        let address = self.with_default_name(address, suffix)?;
        match self.connect(&address, topology).await {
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

    async fn connect(&self, address: &Address, topology: Topology) -> Result<(Arc<dyn Queue>, Option<Address>), Fault> {
        match address {
            Address::Sqs(address) => {
                let queue = Sqs::open(self.aws, address).await?;
                let redrive = queue.redrive().map(|(target, _)| Address::Sqs(target));
                Ok((Arc::new(queue), redrive))
            }
            Address::Amqp(AmqpAddress { broker, queue }) => {
                let (name, is_work) = (queue.as_deref().unwrap_or_default(), topology == Topology::Work);
                let dead =
                    Address::Amqp(AmqpAddress { broker: broker.clone(), queue: Some(Amqp::dead_letter_name(name)) });
                Ok((Arc::new(Amqp::open(broker, name, topology).await?), is_work.then_some(dead)))
            }
        }
    }
}
