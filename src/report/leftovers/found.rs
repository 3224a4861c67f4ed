//! All that AWS and the API server have shown of one cluster.

use crate::model::{
    ClusterName, Description, Detail, Fault, InstanceId, InstanceState, KarpenterObject, Kind, Resource,
    is_karpenters_profile, printable,
};
use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub enum Thing {
    Aws(Resource),
    Object(KarpenterObject),
}

impl Thing {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Aws(resource) => resource.kind(),
            Self::Object(object) => object.kind,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Aws(resource) => &resource.id,
            Self::Object(object) => &object.meta.name,
        }
    }

    pub fn key(&self) -> (Kind, String) {
        (self.kind(), self.name().into())
    }
}

#[derive(Clone, Default)]
pub struct Found {
    pub(super) things: Vec<Thing>,
    /// The kinds that could not be listed.
    pub unknown: BTreeMap<Kind, Fault>,
    /// The instances, whoever's they are, that have one of its templates or profiles.
    pub users: Vec<Resource>,
    /// The instances that its network interfaces were made for.
    pub hosts: BTreeMap<InstanceId, Result<Description, Fault>>,
    /// In another account, nothing would seem to be left.
    pub is_right_account: bool,
    /// Behind another API server, the NodePools and classes would be another cluster's.
    pub is_right_api_server: bool,
    /// Why AWS and the API server may be showing two different clusters.
    pub mismatch: Option<String>,
    /// The profiles that a class has named itself, with that class. They stay the user's after it has gone.
    pub supplied: BTreeMap<String, String>,
    /// The profiles that are tagged for another cluster or region.
    strangers: Vec<String>,
}

impl Found {
    /// Keeps those that are provably the cluster's. Its instances must be added before its network interfaces.
    pub fn add_resources(
        &mut self,
        kind: Kind,
        listed: Result<Vec<Resource>, Fault>,
        cluster: &ClusterName,
        region: &str,
    ) {
        let is_ours = |resource: &Resource| match (&resource.detail, resource.cluster()) {
            (Detail::Instance { instance, .. }, _) => instance.is_karpenters_in(cluster),
            (_, Some(owner)) => owner == cluster.as_str() && resource.home_region().is_none_or(|home| home == region),
            // The CNI does not always know its cluster's name.
            (Detail::NetworkInterface { .. }, None) => {
                let host = resource.host();
                self.resources(Kind::Instance).any(|ours| ours.instance().map(|ours| &ours.id) == host.as_ref())
            }
            (_, None) => false,
        };
        let ours = listed.map(|listed| listed.into_iter().partition::<Vec<_>, _>(is_ours)).map(|(ours, others)| {
            let profiles = others.into_iter().filter(|other| other.kind() == Kind::InstanceProfile);
            self.strangers.extend(profiles.map(|profile| profile.id));
            ours
        });
        let shows_the_account = |resource: &Resource| kind != Kind::InstanceProfile || resource.home_region().is_some();
        self.is_right_account |= ours.iter().flatten().any(shows_the_account);
        self.add(kind, ours.map(|ours| ours.into_iter().map(Thing::Aws).collect()));
    }

    /// The profiles must be added before the classes.
    pub fn add_objects(&mut self, kind: Kind, listed: Result<Vec<KarpenterObject>, Fault>, cluster: &ClusterName) {
        for class in listed.iter().flatten() {
            self.supplied.extend(class.supplied_profile.clone().map(|profile| (profile, class.meta.name.clone())));
            let is_a_strangers = |own: &&str| {
                !is_karpenters_profile(own, cluster.as_str()) || self.strangers.iter().any(|other| other == own)
            };
            if let Some(profile) = class.own_profile().filter(is_a_strangers) {
                let class = &class.meta.name;
                let why = format!(
                    "EC2NodeClass {class} has the profile {profile}, which is of another cluster name or region"
                );
                self.mismatch = Some(printable(&why));
            } else if class.own_profile().is_some() {
                self.is_right_api_server = true;
            }
        }
        self.add(kind, listed.map(|listed| listed.into_iter().map(Thing::Object).collect()));
    }

    fn add(&mut self, kind: Kind, listed: Result<Vec<Thing>, Fault>) {
        match listed {
            Ok(things) => self.things.extend(things),
            Err(fault) => drop(self.unknown.insert(kind, fault)),
        }
    }

    pub fn forget(&mut self, (kind, name): &(Kind, String)) {
        self.things.retain(|thing| thing.kind() != *kind || thing.name() != name);
    }

    pub fn resources(&self, kind: Kind) -> impl Iterator<Item = &Resource> {
        self.things.iter().filter_map(move |thing| match thing {
            Thing::Aws(resource) if resource.kind() == kind => Some(resource),
            Thing::Aws(_) | Thing::Object(_) => None,
        })
    }

    pub(super) fn objects(&self, kind: Kind) -> impl Iterator<Item = &KarpenterObject> {
        self.things.iter().filter_map(move |thing| match thing {
            Thing::Object(object) if object.kind == kind => Some(object),
            Thing::Aws(_) | Thing::Object(_) => None,
        })
    }

    /// As it would be after the first stage of a teardown.
    pub(super) fn once_instances_have_ended(&self) -> Self {
        let mut after = self.clone();
        let is_ours = |id: &str| self.resources(Kind::Instance).any(|ours| ours.id == id);
        after.users.retain(|user| !is_ours(&user.id));
        for (id, host) in &mut after.hosts {
            if let Ok(Description::Found(instance)) = host
                && is_ours(id.as_str())
            {
                instance.state = InstanceState::Terminated;
            }
        }
        after.things.retain(|thing| match thing {
            Thing::Aws(resource) => resource.kind() != Kind::Instance,
            Thing::Object(object) => {
                !(object.kind == Kind::Node || object.kind == Kind::NodeClaim && object.class.is_some())
            }
        });
        after
    }
}
