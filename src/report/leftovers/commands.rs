//! The shell command that removes a leftover.

use super::Thing;
use crate::{
    model::{Detail, KarpenterObject, Kind, Remedy, Resource, finalizer_removal},
    policy::facts::config::Policy,
};

impl Thing {
    /// `None` where its name cannot be shown on a terminal, or only its own controller should finish it.
    pub fn command(&self, policy: &Policy) -> Option<Remedy> {
        let commands = match self {
            Self::Aws(resource) => of_resource(resource, &policy.region),
            Self::Object(object) => of_object(object, policy),
        };
        Remedy::in_turn(commands)?.aimed(&policy.aim)
    }
}

fn of_resource(Resource { id, detail, .. }: &Resource, region: &str) -> Vec<Option<Remedy>> {
    let ec2 = |action, flag| vec![Remedy::aws(&["ec2", action, flag, id, "--region", region])];
    match detail {
        Detail::Instance { .. } => ec2("terminate-instances", "--instance-ids"),
        Detail::LaunchTemplate { .. } => ec2("delete-launch-template", "--launch-template-id"),
        Detail::NetworkInterface { .. } => ec2("delete-network-interface", "--network-interface-id"),
        Detail::Volume { .. } => ec2("delete-volume", "--volume-id"),
        Detail::InstanceProfile { roles, .. } => {
            let named = ["--instance-profile-name", id, "--region", region];
            let iam = |action, rest: &[&str]| Remedy::aws(&[&["iam", action], &named[..], rest].concat());
            let detach = roles.iter().map(|role| iam("remove-role-from-instance-profile", &["--role-name", role]));
            detach.chain([iam("delete-instance-profile", &[])]).collect()
        }
    }
}

/// With Karpenter gone, nothing else would take its finalizer off.
fn of_object(object: &KarpenterObject, policy: &Policy) -> Vec<Option<Remedy>> {
    let KarpenterObject { kind, meta, .. } = object;
    if *kind == Kind::NodeClaim && object.class.is_some() && meta.has_finalizer() {
        // It takes the finalizer off only once the instance has ended.
        return vec![policy.command(&["terminate", &meta.name])];
    }
    let resource = kind.to_string().to_lowercase();
    let kubectl = |verb: &str, rest: &[&str]| Remedy::kubectl(&[&[verb, &resource, &meta.name], rest].concat());
    let mut commands = vec![];
    if meta.deleted.is_none() {
        commands.push(kubectl("delete", &["--wait=false"]));
    }
    // Another node class has a controller of its own.
    if object.class.is_some() || *kind == Kind::Node {
        for (index, finalizer) in meta.finalizers.iter().enumerate().rev() {
            commands.push(kubectl("patch", &["--type=json", "-p", &finalizer_removal(finalizer, index)]));
        }
    }
    commands
}
