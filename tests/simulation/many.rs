//! One fleet over several clusters, whose names, claims, UIDs and instance ids collide.
//!
//! Each cluster is a world with its own truth, so an effect that crosses breaks a promise where it lands.

use super::{
    line::{Line, Plight, Service},
    replica::{self, Started},
    scenario,
    world::{Shared, chance, up_to},
};
use async_trait::async_trait;
use futures::future::{join_all, try_join_all};
use nodeclaim_reaper::{
    aws::{Ec2, Ec2Api, OsShutdown, Query},
    fleet::Cluster,
    message::{self, Recipient},
    model::{Fault, Instance, InstanceId, Protection, TimeExt},
    queue::{Delivery, Message, Queue},
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// An entry that has been given the first cluster's kubeconfig.
#[derive(Clone, Copy, Debug)]
pub enum Mistake {
    /// It is for another cluster of the same account.
    Neighbour,
    /// It is for a cluster of the same name in another account.
    Namesake,
}

pub fn stage(first: &Shared) -> Vec<Shared> {
    let mut worlds = vec![first.clone()];
    scenario::choose_faults(&mut first.lock());
    let (has_neighbour, has_namesake) = *fastrand::choice(&[(true, false), (false, true), (true, true)]).unwrap();
    if has_neighbour {
        let world = beside(first);
        world.lock().policy.cluster = "green".parse().unwrap();
        world.lock().first_instance = 0x1000;
        worlds.push(world);
    }
    if has_namesake {
        let world = beside(first);
        if chance(0.5) {
            world.lock().account = "222222222222";
        } else {
            world.lock().policy.region = "eu-west-1".into();
        }
        worlds.push(world);
    }
    for (index, shared) in worlds.iter().enumerate() {
        let world = &mut *shared.lock();
        world.policy.entry = Some(format!("cluster-{index}").parse().unwrap());
        scenario::choose_mode(world);
        scenario::populate(world, shared);
        if index > 0 && chance(0.15) {
            world.unreachable_from = world.now().plus(up_to(60));
        }
    }
    let mistake = chance(0.3).then(|| *fastrand::choice(&[Mistake::Neighbour, Mistake::Namesake]).unwrap());
    first.lock().note(format_args!("{} clusters, and the mistake {mistake:?}", worlds.len()));
    let loses_one_cluster = chance(0.5);
    for plight in scenario::plights(&mut first.lock()) {
        let worlds = worlds.clone();
        tokio::spawn(replica::run(plight, move |plight| {
            start(lines(&worlds, plight, loses_one_cluster), mistake, None)
        }));
    }
    worlds
}

/// The clusters share a queue and perhaps an account, and so their faults.
fn beside(first: &Shared) -> Shared {
    let (shared, first) = (Shared::new(), first.lock());
    let mut world = shared.lock();
    (world.faults, world.punctual, world.lossless, world.share) =
        (first.faults, first.punctual, first.lossless, first.share);
    (world.zones_fail_filters, world.may_watch) = (first.zones_fail_filters, first.may_watch);
    world.digest = first.digest.clone();
    drop(world);
    shared
}

pub fn lines(worlds: &[Shared], plight: Plight, loses_one_cluster: bool) -> Vec<Line> {
    let first = Line::new(worlds[0].clone(), plight.clone());
    let is_of_one = matches!(plight.lost, Some((Service::Api | Service::Watch, _))) && loses_one_cluster;
    let elsewhere = Plight { lost: plight.lost.clone().filter(|_| !is_of_one), ..plight };
    let others: Vec<_> = worlds[1..].iter().map(|world| first.toward(world.clone(), elsewhere.clone())).collect();
    [vec![first], others].concat()
}

fn place(line: &Line) -> (&'static str, String) {
    let world = line.world.lock();
    (world.account, world.policy.region.clone())
}

/// With `one_queue`, the clusters' messages wait behind one another, and no check follows them.
pub fn start(lines: Vec<Line>, mistake: Option<Mistake>, one_queue: Option<Arc<dyn Queue>>) -> Started {
    let first = lines[0].clone();
    let account_of = |line: &Line| {
        let there = lines.iter().filter(|other| place(other) == place(line)).cloned().collect();
        replica::ec2(Arc::new(Account(there)), &line.world, replica::telemetry())
    };
    let home = account_of(&first);
    let ec2_of = |line| if place(line) == place(&first) { home.for_another_cluster() } else { account_of(line) };
    let mut entries: Vec<_> = (lines.iter())
        .map(|line| (place(line).0, replica::cluster_with(line, ec2_of(line), replica::telemetry())))
        .collect();
    entries.extend(mistake.map(|mistake| mistaken(mistake, &first, &home)));
    let sources = match &one_queue {
        Some(queue) => vec![replica::source(queue.clone())],
        None => lines.iter().map(|line| replica::source(Arc::new(line.clone()))).collect(),
    };
    replica::serve_all(first, entries, one_queue.unwrap_or(Arc::new(ByKey(lines))), sources)
}

fn mistaken(mistake: Mistake, first: &Line, home: &Ec2) -> (&'static str, Cluster) {
    let mut line = first.clone();
    line.is_mistaken = true;
    let (name, account, ec2) = match mistake {
        Mistake::Neighbour => ("red", place(first).0, home.for_another_cluster()),
        Mistake::Namesake => {
            let empty = Arc::new(first.toward(Shared::new(), Plight::default()));
            ("blue", "333333333333", replica::ec2(empty, &first.world, replica::telemetry()))
        }
    };
    let mut cluster = replica::cluster_with(&line, ec2, replica::telemetry());
    (cluster.policy.cluster, cluster.policy.entry) = (name.parse().unwrap(), Some("mistaken".parse().unwrap()));
    (account, cluster)
}

/// The one work queue. Each message is kept with its cluster's world, whose checks follow it there.
struct ByKey(Vec<Line>);

#[async_trait]
impl Queue for ByKey {
    async fn send(&self, message: Message, delay: Duration) -> Result<(), Fault> {
        let (recipient, _) = message::open(&message.body);
        let is_for = |line: &&Line| recipient == Recipient::Cluster(line.world.lock().policy.key().to_string());
        self.0.iter().find(is_for).unwrap_or(&self.0[0]).send(message, delay).await
    }

    async fn receive(&self, _: Duration) -> Result<Vec<Delivery>, Fault> {
        Err(Fault::permanent("the consumer reads each world's part"))
    }

    async fn depth(&self) -> Result<u64, Fault> {
        Ok(try_join_all(self.0.iter().map(Line::depth)).await?.iter().sum())
    }
}

/// EC2 for the clusters of one account and region, whose calls are batched together.
struct Account(Vec<Line>);

impl Account {
    fn split(&self, ids: &[InstanceId]) -> Vec<(&Line, Vec<InstanceId>)> {
        let owner = |id| self.0.iter().position(|line| line.world.lock().machines.contains_key(id)).unwrap_or(0);
        let parts = self
            .0
            .iter()
            .enumerate()
            .map(|(index, line)| (line, ids.iter().filter(|id| owner(*id) == index).cloned().collect::<Vec<_>>()));
        parts.filter(|(_, ids)| !ids.is_empty()).collect()
    }
}

#[async_trait]
impl Ec2Api for Account {
    async fn describe(&self, query: Query<'_>, _: Option<String>) -> Result<(Vec<Instance>, Option<String>), Fault> {
        let parts = match query {
            Query::Filter(ids) | Query::Ids(ids) => self.split(ids),
            Query::Cluster(_) => self.0.iter().map(|line| (line, vec![])).collect(),
        };
        let describes = parts.iter().map(|(line, ids)| match query {
            Query::Filter(_) => line.describe(Query::Filter(ids), None),
            Query::Ids(_) => line.describe(Query::Ids(ids), None),
            Query::Cluster(_) => line.describe(query, None),
        });
        Ok((try_join_all(describes).await?.into_iter().flat_map(|(found, _)| found).collect(), None))
    }

    async fn terminate(&self, ids: &[InstanceId], os_shutdown: OsShutdown, send_by: Instant) -> Result<(), Fault> {
        let parts = self.split(ids);
        join_all(parts.iter().map(|(line, ids)| line.terminate(ids, os_shutdown, send_by))).await.into_iter().collect()
    }

    async fn has(&self, id: &InstanceId, protection: Protection) -> Result<bool, Fault> {
        let (line, _) = self.split(std::slice::from_ref(id)).remove(0);
        line.has(id, protection).await
    }
}
