//! The second stage of a teardown: finding what else is left, and removing it.

use crate::{
    aws::{Account, Iam, Instances, Region},
    cli::{output::say, session::Session},
    model::{Detail, Fault, Kind, Resource, printable, secs},
    policy::Identity,
    report::leftovers::{Found, Leftover, Removal, Thing, leftovers},
};
use futures::{StreamExt, future::join_all, stream};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};
use tokio::time::{sleep, timeout};

const PARALLEL_REMOVALS: usize = 4;
const LONGEST_LAG: Duration = secs(60);

pub struct CleanUp<'a> {
    session: &'a Session,
    pub region: Region,
    iam: Iam,
    /// Why what AWS shows may belong to a cluster at another API server.
    doubt: Option<String>,
    is_right_account: bool,
    is_right_api_server: bool,
    supplied: BTreeMap<String, String>,
    pub removed: Vec<Thing>,
    refused: BTreeMap<(Kind, String), Fault>,
}

impl<'a> CleanUp<'a> {
    pub fn new(session: &'a Session, account: &Account, identity: &Identity) -> Self {
        let region = account.region(&session.cluster.policy.region);
        Self {
            session,
            region,
            iam: account.iam(),
            doubt: identity.may_be_elsewhere().then(|| identity.doubt(&session.cluster.policy).to_string()),
            is_right_account: identity.is_right_account(),
            is_right_api_server: identity.is_confirmed(),
            supplied: BTreeMap::new(),
            removed: vec![],
            refused: BTreeMap::new(),
        }
    }

    /// A kind that cannot be listed does not stop the others.
    pub async fn find(&mut self) -> Found {
        let (cluster, region) = (&self.session.cluster, &self.region);
        let name = &cluster.policy.cluster;
        let (instances, templates, profiles, interfaces, volumes) = tokio::join!(
            region.instances(Instances::OfCluster(name)),
            region.launch_templates(),
            self.iam.profiles(),
            region.network_interfaces(),
            region.volumes(),
        );
        let mut found = Found::default();
        found.supplied.clone_from(&self.supplied);
        for (kind, listed) in [
            (Kind::Instance, instances),
            (Kind::LaunchTemplate, templates),
            (Kind::InstanceProfile, profiles),
            (Kind::NetworkInterface, interfaces),
            (Kind::Volume, volumes),
        ] {
            found.add_resources(kind, listed, name, &region.name);
        }
        // AWS goes on listing for a moment what it has deleted.
        let gone = self.removed.iter().filter(|thing| matches!(thing, Thing::Aws(_)));
        gone.for_each(|thing| found.forget(&thing.key()));
        self.find_users(&mut found).await;
        if let Some(kube) = &self.session.kube {
            let kinds = [Kind::NodePool, Kind::NodeClass, Kind::NodeClaim, Kind::Node];
            for (kind, listed) in kinds.into_iter().zip(join_all(kinds.map(|kind| kube.karpenter_objects(kind))).await)
            {
                found.add_objects(kind, listed, name);
            }
        }
        found.mismatch = found.mismatch.or(self.doubt.clone());
        self.supplied.clone_from(&found.supplied);
        self.is_right_account |= found.is_right_account;
        self.is_right_api_server |= found.is_right_api_server;
        (found.is_right_account, found.is_right_api_server) = (self.is_right_account, self.is_right_api_server);
        found
    }

    /// EC2's lists lag behind the describes that saw the instances end.
    pub async fn let_lists_catch_up(&self) {
        let of_cluster = || self.region.instances(Instances::OfCluster(&self.session.cluster.policy.cluster));
        let caught_up = async {
            while of_cluster().await.is_ok_and(|listed| !listed.iter().all(Resource::is_terminated)) {
                sleep(secs(2)).await;
            }
        };
        timeout(LONGEST_LAG, caught_up).await.ok();
    }

    async fn find_users(&self, found: &mut Found) {
        let used: Vec<_> =
            found.resources(Kind::LaunchTemplate).chain(found.resources(Kind::InstanceProfile)).collect();
        match self.region.instances(Instances::Using(&used)).await {
            Ok(users) => found.users = users,
            Err(fault) => drop(found.unknown.insert(Kind::Instance, fault)),
        }
        let hosts: BTreeSet<_> = found.resources(Kind::NetworkInterface).filter_map(Resource::host).collect();
        let descriptions =
            self.session.cluster.ec2.describe_all(&hosts.iter().map(|id| (id, None)).collect::<Vec<_>>()).await;
        found.hosts = hosts.into_iter().zip(descriptions).collect();
    }

    /// Each removal may free others, so it looks again until nothing new can go. Each thing is tried once.
    pub async fn remove_all(&mut self) -> Found {
        loop {
            let found = self.find().await;
            let is_tried = |thing: &Thing| {
                self.refused.contains_key(&thing.key())
                    || self.removed.iter().any(|removed| removed.key() == thing.key())
            };
            let mut due = leftovers(&found, self.session.cluster.clock.now());
            due.retain(|leftover| leftover.removal == Removal::Now && !is_tried(&leftover.thing));
            if due.is_empty() {
                return found;
            }
            let (session, region, iam) = (self.session, &self.region, &self.iam);
            let remove = async |Leftover { thing, .. }| (remove(&thing, session, region, iam).await, thing);
            let mut results = stream::iter(due).map(remove).buffered(PARALLEL_REMOVALS);
            while let Some((result, thing)) = results.next().await {
                match result {
                    Ok(()) => {
                        say(format_args!("{} {}: removed", thing.kind(), printable(thing.name())));
                        self.removed.push(thing);
                    }
                    Err(fault) => drop(self.refused.insert(thing.key(), fault)),
                }
            }
        }
    }

    /// With the refusal, for those that were tried.
    pub fn leftovers(&self, found: &Found) -> Vec<Leftover> {
        let mut left = leftovers(found, self.session.cluster.clock.now());
        for leftover in &mut left {
            if let Some(fault) = self.refused.get(&leftover.thing.key()) {
                leftover.removal = Removal::Waits(fault.message.clone());
            }
        }
        left
    }
}

async fn remove(thing: &Thing, session: &Session, region: &Region, iam: &Iam) -> Result<(), Fault> {
    let writer = session.cluster.writer(None);
    match thing {
        Thing::Aws(Resource { id, detail: Detail::LaunchTemplate { .. }, .. }) => {
            region.delete_launch_template(id).await
        }
        Thing::Aws(Resource { id, detail: Detail::NetworkInterface { .. }, .. }) => {
            region.delete_network_interface(id).await
        }
        Thing::Aws(Resource { id, detail: Detail::InstanceProfile { roles, .. }, .. }) => {
            iam.delete_profile(id, roles).await
        }
        Thing::Object(object) if object.kind == Kind::NodePool => writer.delete_nodepool(object).await,
        Thing::Object(object) if object.kind == Kind::NodeClass => writer.remove_node_class(object).await,
        Thing::Aws(_) | Thing::Object(_) => {
            Err(Fault::permanent(format!("a teardown removes no {} this way", thing.kind())))
        }
    }
}
