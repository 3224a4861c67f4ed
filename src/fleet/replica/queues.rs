//! The queues of one replica.

use super::observer_queue::{ObserverQueue, Reachable};
use crate::{
    fleet::{connector::Connector, leader::Gauged, worker::Source},
    model::Fault,
    queue::{Memory, Queue},
    runtime::Outage,
    telemetry::Dependency,
};
use std::sync::Arc;

pub struct Queues {
    pub work: Arc<dyn Queue>,
    pub sources: Vec<Source>,
    pub outcomes: Option<Arc<dyn Queue>>,
}

impl Queues {
    /// Waits out an outage. A queue that does not exist or refuses us is a configuration error.
    pub async fn open(connector: &Connector) -> anyhow::Result<Self> {
        let mut outage = Outage::default();
        loop {
            let fault = match Self::try_open(connector).await {
                Ok(queues) => return Ok(queues),
                Err(error) => error.downcast::<Fault>()?,
            };
            connector.telemetry.health.report(Dependency::Queue, Some(&fault));
            outage.pause(&fault).await;
        }
    }

    async fn try_open(connector: &Connector) -> anyhow::Result<Self> {
        let (work, events) = (connector.work_queue().await?, connector.events_queue().await?);
        let dead_letters = connector.dead_letter_queue(&[&work, &events]).await?.map(|opened| opened.queue);
        let work = match work {
            Some(opened) => opened.queue,
            None => Arc::new(Memory::default()),
        };
        let source =
            |queue, dependency| Source { queue, dead_letters: dead_letters.clone(), dependency: Some(dependency) };
        let mut sources = vec![source(work.clone(), Dependency::Queue)];
        sources.extend(events.map(|opened| source(opened.queue, Dependency::Events)));
        Ok(Self { work, sources, outcomes: connector.outcomes_queue().await?.map(|opened| opened.queue) })
    }

    fn dead_letters(&self) -> Option<Arc<dyn Queue>> {
        self.sources.iter().find_map(|source| source.dead_letters.clone())
    }

    pub fn gauged(&self) -> Gauged {
        [("work", self.work.clone())]
            .into_iter()
            .chain(self.dead_letters().map(|queue| ("dead_letter", queue)))
            .collect()
    }

    /// A further queue, which only this replica reads.
    pub fn add_private(&mut self) -> Arc<dyn Queue> {
        let queue = Arc::new(Memory::default());
        self.sources.push(Source { queue: queue.clone(), dead_letters: self.dead_letters(), dependency: None });
        queue
    }

    /// `observe` keeps its own messages in memory, and reads the other queues only while no acting fleet does.
    pub fn keep_off_shared(&mut self, connector: &Connector, clusters: Reachable) -> anyhow::Result<()> {
        let names = connector.queue_names()?;
        let work_is_shared = connector.settings.queues.queue.is_some();
        for source in &mut self.sources {
            if work_is_shared || !Arc::ptr_eq(&source.queue, &self.work) {
                let shared = source.queue.clone();
                source.queue = Arc::new(ObserverQueue::new(shared, clusters.clone(), names.clone()));
            }
        }
        if work_is_shared {
            self.work = self.add_private();
        }
        Ok(())
    }
}
