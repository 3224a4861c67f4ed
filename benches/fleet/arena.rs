//! One contender in a cluster of its own, with default settings and under EC2's buckets.

use crate::{
    meter::Served,
    report::{Report, Target},
    rig::{Broker, PARALLEL, Rig},
    support::{
        cluster::CALLS,
        ec2::Machine,
        rabbitmq::queue_name,
        real_karpenter::{Karpenter, Release, node},
        reaper::Replica,
        secs,
        world::{Claim, World},
    },
};
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use std::{sync::atomic::Ordering::Relaxed, time::Instant};

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Own,
    Karpenter,
}

/// What the work runs against. Without a release of Karpenter, only we do.
pub struct Field {
    pub karpenter: Option<Release>,
    /// Smaller, and without what takes minutes.
    pub is_quick: bool,
}

/// Whatever has been started, for as long as this is kept.
#[derive(Default)]
pub struct Running {
    pub fleet: Vec<Replica>,
    pub karpenter: Option<Karpenter>,
}

impl Field {
    pub fn contenders(&self) -> Vec<Contender> {
        [Contender::Own].into_iter().chain(self.karpenter.as_ref().map(|_| Contender::Karpenter)).collect()
    }

    /// For the work on which Karpenter's figure does not depend on the machine, which the quick form leaves out.
    pub fn contenders_unless_quick(&self) -> Vec<Contender> {
        if self.is_quick { vec![Contender::Own] } else { self.contenders() }
    }

    /// With a kubelet.
    pub async fn rig(&self) -> Rig {
        let Some(release) = &self.karpenter else {
            let rig = Rig::start().await;
            rig.world.run_kubelet().await;
            return rig;
        };
        Rig::around(release.world(false).await).await
    }

    /// The claims must have been made. It returns once the contender has nothing left to do about them.
    pub async fn start(&self, contender: Contender, rig: &Rig) -> Running {
        let mut running = Running::default();
        match (contender, &self.karpenter) {
            (Contender::Karpenter, Some(release)) => running.karpenter = Some(release.start(&rig.world).await),
            _ => running.fleet = fleet(rig, 1, "").await,
        }
        until_quiet(&rig.world).await;
        rig.world.ec2.enforce_buckets(true);
        running
    }
}

/// In `own`, unless `flags` say otherwise.
pub async fn fleet(rig: &Rig, replicas: usize, flags: &str) -> Vec<Replica> {
    let flags = format!("{} {flags}", rig.queues(Broker::Sqs).await.0);
    join_all((0..replicas).map(|_| rig.world.run(&flags))).await
}

impl Contender {
    pub fn add(self, report: &mut Report, name: &str, value: f64, target: Target) {
        match self {
            Self::Own => report.add(name, value, target),
            Self::Karpenter => report.add_karpenters(name, value),
        }
    }
}

/// How many the API server has answered that this process did not make.
pub async fn requests(world: &World) -> f64 {
    Served::now(&world.cluster).await.sum("request_total", &[], &[]) - CALLS.load(Relaxed) as f64
}

async fn until_quiet(world: &World) {
    let (mut before, start) = (requests(world).await, Instant::now());
    loop {
        assert!(start.elapsed() < secs(600), "the API server never goes quiet");
        tokio::time::sleep(secs(3)).await;
        let now = requests(world).await;
        if now - std::mem::replace(&mut before, now) < 20.0 {
            return;
        }
    }
}

/// Claims with a Node each, whose pods stop at once.
pub async fn nodes(world: &World, count: usize, pods: usize, machine: impl Fn() -> Machine) -> Vec<Claim> {
    let (prefix, machine) = (&queue_name(), &machine);
    let create = async |index| {
        let claim = node(world, &format!("{prefix}-{index}"), machine()).await;
        for pod in 0..pods {
            world.pod(&format!("{}-{pod}", claim.name), &claim.name, json!({})).await;
        }
        claim
    };
    stream::iter(0..count).map(create).buffered(PARALLEL).collect().await
}

/// Deletes them, waits for their release, and gives the seconds from each one's deletion to its terminate.
pub async fn times_to_terminate(rig: &Rig, claims: &[Claim]) -> Vec<f64> {
    let delete = async |claim: &Claim| {
        let start = Instant::now();
        rig.world.cluster.delete(&claim.path()).await;
        start
    };
    let deleted: Vec<_> = stream::iter(claims).map(delete).buffered(PARALLEL).collect().await;
    rig.last_release(claims).await;
    let script = rig.world.ec2.script();
    let time = |(claim, deleted): (&Claim, Instant)| {
        let mut accepted =
            script.calls.iter().filter(|call| call.action == "TerminateInstances" && call.error.is_none());
        (accepted.find(|call| call.ids.contains(&claim.instance)).unwrap().at - deleted).as_secs_f64()
    };
    claims.iter().zip(deleted).map(time).collect()
}
