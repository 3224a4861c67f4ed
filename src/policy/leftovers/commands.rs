//! The shell command that removes a leftover.

use super::Thing;
use crate::{
    model::{Detail, KarpenterObject, Kind, Resource},
    policy::wording::shell::{command, removal},
};

/// Where a command must be aimed.
pub struct Aim<'a> {
    pub region: &'a str,
    /// The flags that pick the cluster for kubectl.
    pub kubectl: Vec<&'a str>,
    pub cluster: &'a str,
}

impl Thing {
    /// `None` where its name cannot be shown on a terminal, or only its own controller should finish it.
    pub fn command(&self, aim: &Aim) -> Option<String> {
        let commands = match self {
            Self::Aws(resource) => of_resource(resource, aim),
            Self::Object(object) => of_object(object, aim),
        };
        Some(commands.into_iter().collect::<Option<Vec<_>>>()?.join(" && ")).filter(|line| !line.is_empty())
    }
}

fn of_resource(Resource { id, detail, .. }: &Resource, aim: &Aim) -> Vec<Option<String>> {
    let ec2 = |action, flag| vec![command(&["aws", "ec2", action, flag, id, "--region", aim.region])];
    match detail {
        Detail::Instance { .. } => ec2("terminate-instances", "--instance-ids"),
        Detail::LaunchTemplate { .. } => ec2("delete-launch-template", "--launch-template-id"),
        Detail::NetworkInterface { .. } => ec2("delete-network-interface", "--network-interface-id"),
        Detail::Volume { .. } => ec2("delete-volume", "--volume-id"),
        Detail::InstanceProfile { roles, .. } => {
            let named = ["--instance-profile-name", id, "--region", aim.region];
            let iam = |action, rest: &[&str]| command(&[&["aws", "iam", action], &named[..], rest].concat());
            let detach = roles.iter().map(|role| iam("remove-role-from-instance-profile", &["--role-name", role]));
            detach.chain([iam("delete-instance-profile", &[])]).collect()
        }
    }
}

/// With Karpenter gone, nothing else would take its finalizer off.
fn of_object(object: &KarpenterObject, aim: &Aim) -> Vec<Option<String>> {
    let KarpenterObject { kind, meta, .. } = object;
    if *kind == Kind::NodeClaim && object.class.is_some() && meta.has_finalizer() {
        // It takes the finalizer off only once the instance has ended.
        let place = ["--cluster-name", aim.cluster, "--region", aim.region];
        return vec![command(&[&["nodeclaim-reaper", "terminate", &meta.name], &place[..], &aim.kubectl].concat())];
    }
    let resource = kind.to_string().to_lowercase();
    let kubectl =
        |verb, rest: &[&str]| command(&[&["kubectl"], &aim.kubectl[..], &[verb, &resource, &meta.name], rest].concat());
    let mut commands = vec![];
    if meta.deleted.is_none() {
        commands.push(kubectl("delete", &["--wait=false"]));
    }
    // Another node class has a controller of its own.
    if object.class.is_some() || *kind == Kind::Node {
        for (index, finalizer) in meta.finalizers.iter().enumerate().rev() {
            commands.push(kubectl("patch", &["--type=json", "-p", &removal(finalizer, index)]));
        }
    }
    commands
}
