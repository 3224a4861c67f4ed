//! The servers of one measurement, and the chores that the workloads share.

use crate::support::{
    aws::SqsQueue,
    cluster::{ADMIN_TOKEN, Cluster},
    ec2::Machine,
    fast_sqs::FastSqs,
    rabbitmq::{Rabbit, queue_name},
    reaper::Replica,
    world::{Claim, World},
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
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
        let (mut cluster, sqs) = (Cluster::fresh().await, FastSqs::start().await);
        cluster.reusable = false;
        let mut world = World::around(cluster, false).await;
        world.aim_at(&world.cluster.url(), ADMIN_TOKEN);
        world.env.insert("AWS_ENDPOINT_URL_SQS", sqs.url.clone());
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
        (format!("--mode own --lease-name {name} --sweep-interval 1h {flags}"), name)
    }

    /// One replica that has finished starting, with EC2's buckets either enforced and all its own, or lifted.
    pub async fn replica(&self, broker: Broker, buckets: bool) -> (Replica, String) {
        let (flags, queue) = self.queues(broker).await;
        self.world.ec2.enforce_buckets(buckets);
        let replica = self.world.run(&format!("{flags} --ec2-share {}", if buckets { 1 } else { 1000 })).await;
        replica.until_metric("sweeps_total", 1).await;
        (replica, queue)
    }

    pub async fn claims(&self, count: usize, shutdown: impl Fn() -> Duration, patch: &Value) -> Vec<Claim> {
        let (prefix, shutdown) = (&queue_name(), &shutdown);
        let create = async |index| {
            self.world
                .claim_with(
                    &format!("{prefix}-{index}"),
                    Machine { shutdown: shutdown(), ..Machine::default() },
                    patch.clone(),
                )
                .await
        };
        stream::iter(0..count).map(create).buffered(PARALLEL).collect().await
    }

    /// Claims without Nodes, whose instances take a second to shut down.
    pub async fn plain_claims(&self, count: usize) -> Vec<Claim> {
        self.claims(count, || Duration::from_secs(1), &json!({})).await
    }

    pub async fn delete(&self, claims: &[Claim]) {
        stream::iter(claims)
            .for_each_concurrent(PARALLEL, async |claim| self.world.cluster.delete(&claim.path()).await)
            .await;
    }

    /// Seconds from `start` to the last release. It fails if any was early.
    pub async fn finished(&self, claims: &[Claim], start: Instant) -> f64 {
        self.world.until_released(&claims.iter().collect::<Vec<_>>()).await;
        (claims.iter().filter_map(|claim| self.world.history(claim).released_at).max().unwrap() - start).as_secs_f64()
    }

    /// Deletes them while the replicas are paused, so that the time is theirs alone.
    pub async fn burst(&self, replicas: &[&Replica], claims: &[Claim]) -> f64 {
        replicas.iter().for_each(|replica| replica.process.signal(libc::SIGSTOP));
        self.delete(claims).await;
        let start = Instant::now();
        replicas.iter().for_each(|replica| replica.process.signal(libc::SIGCONT));
        self.finished(claims, start).await
    }
}

pub fn cpu_seconds(process: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    stat.rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}

/// `VmRSS` is resident now, and `VmHWM` the most that ever was.
pub fn mebibytes(replica: &Replica, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", replica.process.id())).unwrap();
    status
        .lines()
        .find(|line| line.starts_with(field))
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1024.0
}
