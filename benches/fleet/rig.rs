//! The servers of one measurement, and the chores that the workloads share.

use crate::{
    meter::{Cost, Cpu, Served, cpu_seconds},
    real_size,
    support::{
        aws::SqsQueue,
        cluster::{ADMIN_TOKEN, Cluster},
        ec2::Machine,
        fast_sqs::FastSqs,
        rabbitmq::{Rabbit, queue_name},
        reaper::Replica,
        world::{Claim, World},
    },
};
use futures::{StreamExt, stream};

use std::time::{Duration, Instant};

pub const PARALLEL: usize = 32;

pub struct Rig {
    pub world: World,
    pub sqs: FastSqs,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Broker {
    Sqs,
    /// With events through SQS.
    RabbitMq,
    /// In memory, with no events.
    Polling,
}

impl Rig {
    pub async fn start() -> Self {
        let cluster = Cluster::fresh().await;
        Self::around(World::around(cluster, false).await).await
    }

    pub async fn around(mut world: World) -> Self {
        let sqs = FastSqs::start().await;
        world.aim_at(&world.cluster.url(), ADMIN_TOKEN);
        world.env.insert("AWS_ENDPOINT_URL_SQS", sqs.url.clone());
        world.env.insert("REAPER_SWEEP_INTERVAL", "1h".into());
        world.ec2.script().details = real_size::instance();
        Self { world, sqs }
    }

    /// Makes fresh queues, and returns the flags that use them and the name of the SQS one.
    pub async fn queues(&self, broker: Broker) -> (String, String) {
        let name = SqsQueue::create(&self.sqs.url, "", &[]).await.name;
        let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
        self.world.ec2.script().events = (broker != Broker::Polling).then_some(sender);
        let (sqs, queue) = (self.sqs.clone(), name.clone());
        tokio::spawn(async move {
            while let Some(event) = events.recv().await {
                sqs.inject(&queue, event);
            }
        });
        let flags = match broker {
            Broker::Sqs => format!("--queue {name}"),
            Broker::RabbitMq => format!("--queue {} --events {name}", Rabbit::shared().await.url(&queue_name())),
            Broker::Polling => String::new(),
        };
        (format!("--mode own --lease-name {name} {flags}"), name)
    }

    /// One replica that has finished starting, with EC2's buckets either enforced and all its own, or lifted.
    pub async fn replica(&self, broker: Broker, buckets: bool) -> (Replica, String) {
        let (flags, queue) = self.queues(broker).await;
        self.world.ec2.enforce_buckets(buckets);
        let replica = self.world.run(&format!("{flags} --ec2-share {}", if buckets { 1 } else { 1000 })).await;
        replica.until_metric("sweeps_total", 1).await;
        (replica, queue)
    }

    /// Claims without Nodes.
    pub async fn claims(&self, count: usize, shutdown: impl Fn() -> Duration) -> Vec<Claim> {
        let (prefix, shutdown) = (&queue_name(), &shutdown);
        let create = async |index| {
            self.world.claim(&format!("{prefix}-{index}"), Machine { shutdown: shutdown(), ..Machine::default() }).await
        };
        stream::iter(0..count).map(create).buffered(PARALLEL).collect().await
    }

    /// Their instances take a second to shut down.
    pub async fn plain_claims(&self, count: usize) -> Vec<Claim> {
        self.claims(count, || Duration::from_secs(1)).await
    }

    pub async fn delete(&self, claims: &[Claim]) {
        stream::iter(claims)
            .for_each_concurrent(PARALLEL, async |claim| self.world.cluster.delete(&claim.path()).await)
            .await;
    }

    pub fn sqs_requests(&self) -> f64 {
        self.sqs.state().requests.values().sum::<usize>() as f64
    }

    /// Waits for them all. It fails if any was early.
    pub async fn last_release(&self, claims: &[Claim]) -> Instant {
        // A scenario's patience is too short for the first release of a burst that fills the API server.
        self.world.released_within(Duration::from_secs(600), &claims.iter().collect::<Vec<_>>()).await;
        claims.iter().filter_map(|claim| self.world.history(claim).released_at).max().unwrap()
    }

    /// From the start of `work` to the last release.
    pub async fn measure(&self, fleet: &[Replica], claims: &[Claim], work: impl Future) -> Cost {
        let [api_server, etcd] = self.world.cluster.process_ids();
        let fleet = fleet.iter().map(|replica| replica.process.id()).collect();
        let groups = [fleet, vec![api_server], vec![etcd, std::process::id()]];
        let read_cpu = || groups.each_ref().map(|group| group.iter().copied().map(cpu_seconds).sum::<f64>());
        let (before, cpu_before, start) = (Served::now(&self.world.cluster).await, read_cpu(), Instant::now());
        work.await;
        let (seconds, cpu) = ((self.last_release(claims).await - start).as_secs_f64(), read_cpu());
        let [fleet, api_server, rest] = std::array::from_fn(|group| cpu[group] - cpu_before[group]);
        let served = [before, Served::now(&self.world.cluster).await];
        Cost { seconds, cpu: Cpu { fleet, api_server, rest }, served }
    }

    /// Deletes them while the replicas are paused, so that the cost is theirs alone.
    pub async fn burst(&self, fleet: &[Replica], claims: &[Claim]) -> Cost {
        let signal = |signal| fleet.iter().for_each(|replica| replica.process.signal(signal));
        signal(libc::SIGSTOP);
        self.delete(claims).await;
        self.measure(fleet, claims, async { signal(libc::SIGCONT) }).await
    }
}
