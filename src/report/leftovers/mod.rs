//! What a cluster that is being destroyed has left, and which of it `teardown --all` may remove now.

mod commands;
mod found;

pub use found::{Found, Thing};

use crate::model::{
    Description, InstanceState, KarpenterObject, Kind, NODE_CLASS, Resource, SETTLING, TimeExt, printable,
};
use jiff::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub enum Removal {
    Now,
    /// Not before that is over.
    Waits(String),
    /// For that reason it is only listed.
    Never(String),
    /// Removing it might do harm, for that reason, so no command is offered either.
    Unproved(String),
}

#[derive(Clone, Debug)]
pub struct Leftover {
    pub thing: Thing,
    pub removal: Removal,
}

/// In the order in which they should go.
pub fn leftovers(found: &Found, now: Timestamp) -> Vec<Leftover> {
    let judge = |thing: &Thing| {
        let removal = match (removal(thing, found, now)?, &found.mismatch) {
            (Removal::Now | Removal::Waits(_), Some(mismatch)) => Removal::Waits(mismatch.clone()),
            (removal, _) => removal,
        };
        Some(Leftover { removal, thing: thing.clone() })
    };
    let mut leftovers: Vec<_> = found.things.iter().filter_map(judge).collect();
    leftovers.sort_by_key(|leftover| leftover.thing.key());
    leftovers
}

/// What would be removed, and what would then be left, if every instance ended and every call succeeded.
pub fn foresee(found: &Found, now: Timestamp) -> (Vec<Leftover>, Vec<Leftover>) {
    let (mut found, mut removed) = (found.once_instances_have_ended(), vec![]);
    loop {
        let (going, staying): (Vec<_>, Vec<_>) =
            leftovers(&found, now).into_iter().partition(|leftover| leftover.removal == Removal::Now);
        if going.is_empty() {
            return (removed, staying);
        }
        going.iter().for_each(|leftover| found.forget(&leftover.thing.key()));
        removed.extend(going);
    }
}

/// `None` where it is no leftover of this cluster.
fn removal(thing: &Thing, found: &Found, now: Timestamp) -> Option<Removal> {
    let never = |why: &str| Removal::Never(why.into());
    Some(match (thing, thing.kind()) {
        (Thing::Aws(resource), _) if resource.is_terminated() => return None,
        (Thing::Aws(resource), Kind::Instance) => Removal::Waits(format!("it is {}", resource.instance()?.state)),
        (Thing::Aws(_), Kind::Volume) => never("it may hold data"),
        (Thing::Aws(resource), _) if let Some(why) = may_be_the_users(resource, found) => Removal::Unproved(why),
        (Thing::Aws(resource), Kind::NetworkInterface) => interface(resource, found, now)?,
        (Thing::Aws(resource), Kind::InstanceProfile) => {
            unknown(found, &[Kind::NodeClass]).unwrap_or_else(|| once_unused(resource, found))
        }
        (Thing::Aws(resource), _) => once_unused(resource, found),
        (Thing::Object(_), Kind::Node) => node(found),
        (Thing::Object(object), _) if object.class.is_none() => never("it is not of an EC2NodeClass"),
        (Thing::Object(_), Kind::NodePool | Kind::NodeClass) if !found.is_right_api_server => Removal::Waits(
            "no instance, profile or EKS cluster shows that the kubeconfig is this cluster's. If it is, remove this by hand".into(),
        ),
        (Thing::Object(object), Kind::NodePool) => nodepool(object, found),
        (Thing::Object(object), Kind::NodeClass) => node_class(object, found),
        (Thing::Object(object), _) => kept_by_finalizers(object),
    })
}

/// Its finalizer guards an instance, so it is safe to take off only when none can be left.
fn node(found: &Found) -> Removal {
    let is_live = |instance: &Resource| !instance.is_terminated();
    let may_live = found.objects(Kind::NodeClaim).next().is_some()
        || found.resources(Kind::Instance).any(is_live)
        || unknown(found, &[Kind::Instance, Kind::NodeClaim]).is_some();
    if may_live {
        return Removal::Unproved("it has Karpenter's finalizer, and its instance may live".into());
    }
    Removal::Never("it has Karpenter's finalizer".into())
}

fn kept_by_finalizers(object: &KarpenterObject) -> Removal {
    Removal::Waits(printable(&format!("it has the finalizers {}", object.meta.finalizers.join(", "))))
}

fn waits_for(thing: &Thing) -> Removal {
    Removal::Waits(format!("{} {} is left", thing.kind(), printable(thing.name())))
}

fn unknown(found: &Found, kinds: &[Kind]) -> Option<Removal> {
    let (kind, _) = found.unknown.iter().find(|(kind, _)| kinds.contains(kind))?;
    Some(Removal::Waits(format!("whether any {kind} is left is unknown")))
}

fn once_unused(resource: &Resource, found: &Found) -> Removal {
    let is_user = |other: &&Resource| !other.is_terminated() && other.uses(resource);
    if let Some(user) = found.users.iter().chain(found.resources(Kind::Instance)).find(is_user) {
        return Removal::Waits(format!("instance {} uses it", printable(&user.id)));
    }
    unknown(found, &[Kind::Instance]).unwrap_or(Removal::Now)
}

/// `None` where Karpenter or the CNI is known to have made it for this cluster.
fn may_be_the_users(resource: &Resource, found: &Found) -> Option<String> {
    if resource.kind() == Kind::InstanceProfile {
        if let Some(class) = found.supplied.get(&resource.id) {
            return Some(format!("EC2NodeClass {class} names it in spec.instanceProfile"));
        }
        let is_in_use_here = found.objects(Kind::NodeClass).any(|class| class.own_profile() == Some(&resource.id));
        if resource.home_region().is_none() && !is_in_use_here {
            return Some("its tags do not say in which region its cluster is".into());
        }
    }
    resource.may_be_the_users().map(|why| format!("{why}, so it may be yours"))
}

/// A live CNI's new interfaces are detached for a moment too.
fn interface(interface: &Resource, found: &Found, now: Timestamp) -> Option<Removal> {
    let Some(host) = interface.host() else {
        // A trunk or branch need not name one. EC2 refuses to delete it once it is in use.
        let is_to_go = interface.is_trunk_or_branch();
        return Some(if is_to_go { Removal::Now } else { Removal::Never("its tags name no instance".into()) });
    };
    let is_ours = found.resources(Kind::Instance).any(|instance| instance.id == host.as_str());
    let is_new = interface.created_at().is_some_and(|created| now.after(created) < SETTLING);
    Some(match found.hosts.get(&host)? {
        Ok(Description::Found(instance)) if instance.state == InstanceState::Terminated => Removal::Now,
        Ok(Description::Found(instance)) if is_ours => {
            Removal::Waits(format!("its instance {host} is {}", instance.state))
        }
        Ok(Description::Found(_)) => return None,
        Ok(Description::NotFound) if is_new => Removal::Waits(format!("its instance {host} may not show in EC2 yet")),
        Ok(Description::NotFound) => Removal::Now,
        Err(fault) => Removal::Waits(format!("whether its instance {host} is gone is unknown: {fault}")),
    })
}

/// Deleting it would delete its claims, with nobody to finish them.
fn nodepool(pool: &KarpenterObject, found: &Found) -> Removal {
    if pool.meta.deleted.is_some() {
        return kept_by_finalizers(pool);
    }
    let is_its_claim = |claim: &&KarpenterObject| claim.nodepool.as_ref() == Some(&pool.meta.name);
    match found.objects(Kind::NodeClaim).find(is_its_claim) {
        Some(claim) => waits_for(&Thing::Object(claim.clone())),
        None => unknown(found, &[Kind::NodeClaim]).unwrap_or(Removal::Now),
    }
}

/// Its finalizer guards its claims and their instances, its launch templates and the profiles that Karpenter made.
fn node_class(class: &KarpenterObject, found: &Found) -> Removal {
    const GUARDED: [Kind; 4] = [Kind::Instance, Kind::NodeClaim, Kind::LaunchTemplate, Kind::InstanceProfile];
    if class.meta.deleted.is_some() && !class.has_class_finalizer() {
        return kept_by_finalizers(class);
    }
    let is_guarded = |thing: &&Thing| match thing {
        _ if !GUARDED.contains(&thing.kind()) => false,
        Thing::Object(claim) => claim.class == class.class,
        Thing::Aws(resource) => {
            let is_the_users = may_be_the_users(resource, found).is_some();
            resource.tag(NODE_CLASS) == Some(&class.meta.name) && !resource.is_terminated() && !is_the_users
        }
    };
    if let Some(guarded) = found.things.iter().find(is_guarded) {
        return waits_for(guarded);
    }
    if !found.is_right_account {
        return Removal::Waits(
            "nothing shows that this is the cluster's AWS account. If it is, set --account-id".into(),
        );
    }
    unknown(found, &GUARDED).unwrap_or(Removal::Now)
}
