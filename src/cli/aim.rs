//! How a printed command finds the cluster and the account that were read.

use crate::{
    cluster::{Kube, kubeconfig},
    fleet::Connector,
    model::Aim,
};
use std::path::{Path, absolute};

pub fn of(connector: &Connector, kube: Option<&Kube>) -> Aim {
    let (settings, access) = (&connector.settings, &connector.settings.access);
    let flags = [
        ("--config", settings.file.as_deref().map(from_anywhere)),
        ("--region", connector.region().ok().map(Into::into)),
        ("--account-id", access.account_id.clone()),
        ("--role-arn", access.role_arn.clone()),
        ("--external-id", access.external_id.clone()),
    ];
    let mut flags: Vec<_> =
        flags.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten().collect();
    // The file may have a role that was set aside for this run.
    flags.extend((settings.entry.is_some() && access.role_arn.is_none()).then(|| "--role-arn=".into()));
    let context = kube.and_then(|kube| kube.context.clone());
    let kubeconfigs = if context.is_some() && !access.eks { kubeconfigs(connector) } else { vec![] };
    Aim { kubeconfigs, context, role: access.role_arn.clone(), through_eks: access.eks, flags, ..of_profile() }
}

pub fn of_profile() -> Aim {
    Aim { profile: std::env::var("AWS_PROFILE").ok().filter(|profile| !profile.is_empty()), ..Aim::default() }
}

pub fn kubeconfigs(connector: &Connector) -> Vec<String> {
    let files = kubeconfig::named_files(connector.settings.access.kubeconfig.as_deref());
    files.iter().filter(|file| file.exists()).map(|file| from_anywhere(file)).collect()
}

fn from_anywhere(path: &Path) -> String {
    absolute(path).unwrap_or(path.into()).display().to_string()
}
