//! Several clusters in several accounts, and the file that lists them.

use super::{
    aws::{Moto, SqsQueue},
    cloud::{Cloud, EXTERNAL_ID, HOME, Place},
    ec2::Machine,
    process::Scratch,
    reaper::{Ran, Replica, command_line},
    world::{Claim, World},
};
use futures::future::join_all;
use std::{collections::BTreeMap, ops::Deref, process::Command};

/// One cluster. Its `ec2` is that of its place.
pub struct Site {
    pub key: String,
    pub name: String,
    pub place: Place,
    pub world: World,
}

impl Deref for Site {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Site {
    pub async fn new(cloud: &Cloud, mut world: World, (key, name, place): (&str, &str, Place)) -> Self {
        world.ec2 = cloud.ec2(place).await;
        let site = Self { key: key.into(), name: name.into(), place, world };
        // A real cluster always has a Node that shows whose it is.
        site.node("anchor", site.machine()).await;
        site
    }

    pub fn machine(&self) -> Machine {
        Machine { zone: self.place.zone, ..Machine::of(&self.name) }
    }

    pub async fn plain_node(&self, name: &str) -> Claim {
        self.node(name, self.machine()).await
    }

    pub fn entry(&self) -> String {
        self.entry_reaching(self)
    }

    /// With that one's kubeconfig.
    pub fn entry_reaching(&self, other: &Self) -> String {
        self.entry_with(&format!("kubeconfig = {:?}", other.env["KUBECONFIG"]))
    }

    pub fn entry_with(&self, access: &str) -> String {
        let Self { key, name, place, .. } = self;
        let role = format!("role_arn = {:?}\nexternal_id = {EXTERNAL_ID:?}", place.role());
        let role = if place.account == HOME.account { "" } else { &role };
        format!(
            "[clusters.{key}]\ncluster_name = {name:?}\nregion = {:?}\naccount_id = {:?}\n{role}\n{access}\n",
            place.region, place.account
        )
    }
}

pub struct Estate {
    pub cloud: Cloud,
    pub sites: Vec<Site>,
    pub env: BTreeMap<&'static str, String>,
    pub scratch: Scratch,
}

impl Estate {
    /// Each has a key, a name and a place.
    pub async fn start(sites: &[(&str, &str, Place)]) -> Self {
        let cloud = Cloud::start().await;
        let sites = join_all(sites.iter().map(async |site| Site::new(&cloud, World::start().await, *site).await)).await;
        Self::of(cloud, sites)
    }

    pub fn of(cloud: Cloud, sites: Vec<Site>) -> Self {
        let env = [("AWS_ENDPOINT_URL", cloud.url.clone())].into();
        let mut estate = Self { cloud, sites, env, scratch: Scratch::new() };
        estate.list(estate.sites.iter().map(Site::entry).collect());
        estate
    }

    /// Gives this file to whatever is started from now on.
    pub fn list(&mut self, text: String) {
        self.env.insert("REAPER_CONFIG", self.scratch.write(&format!("{}.toml", fastrand::u64(..)), text));
    }

    /// A queue on moto that gets every account's events, for that setting. Returns it and its redrive target.
    pub async fn use_sqs_as(&mut self, variable: &'static str) -> (SqsQueue, SqsQueue) {
        let moto = Moto::shared().await;
        let (queue, dead) = SqsQueue::with_redrive(&moto.url, 10).await;
        self.env.extend([("AWS_ENDPOINT_URL_SQS", moto.url.clone()), (variable, queue.name.clone())]);
        self.sites.iter().for_each(|site| site.ec2.script().events = Some(queue.feed()));
        (queue, dead)
    }

    pub fn command(&self, line: &str) -> Command {
        command_line(&self.env, line)
    }

    pub async fn cli(&self, line: &str) -> Ran {
        Ran::of(self.command(line)).await
    }

    pub fn spawn(&self, flags: &str) -> Replica {
        Replica::spawn(&self.env, flags, &self.scratch)
    }

    /// Returns once it serves every cluster of its list.
    pub async fn run(&self, flags: &str) -> Replica {
        let replica = self.spawn(flags).ready().await;
        super::until("every cluster is served", async || replica.get("/readyz").await.1 == "ok\n").await;
        replica
    }
}
