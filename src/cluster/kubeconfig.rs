//! Finds and merges kubeconfig files as kubectl does.

use crate::model::error_chain;
use anyhow::anyhow;
use kube::config::{Kubeconfig, KubeconfigError};
use std::path::{Path, PathBuf};

/// Nothing names a cluster, as opposed to naming one that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot load the kubeconfig: {0}")]
pub struct NoKubeconfig(pub(super) String);

/// What a kubeconfig's context calls its cluster, and the arguments of its exec plugin.
#[derive(Default)]
pub struct Names {
    pub cluster: String,
    pub login: Vec<String>,
}

/// The files that the setting or else `KUBECONFIG` names. Empty where neither is set.
pub fn named_files(setting: Option<&Path>) -> Vec<PathBuf> {
    let variable = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let listed = || std::env::split_paths(&variable).filter(|path| !path.as_os_str().is_empty()).collect();
    setting.map_or_else(listed, |path| vec![path.into()])
}

/// A file that is absent is skipped, unless the setting names it.
pub(super) fn read(setting: Option<&Path>) -> anyhow::Result<Kubeconfig> {
    let mut files = named_files(setting);
    if files.is_empty() {
        files.extend(std::env::home_dir().map(|home| home.join(".kube/config")));
    }
    let present: Vec<_> = files.iter().filter(|file| setting.is_some() || file.try_exists().unwrap_or(true)).collect();
    if present.is_empty() {
        let files: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
        return Err(NoKubeconfig(format!("there is none at {}", files.join(" or "))).into());
    }
    let mut merged = present.into_iter().map(Kubeconfig::read_from);
    merged.try_fold(Kubeconfig::default(), |all, file| all.merge(file?)).map_err(unusable)
}

pub(super) fn unusable(error: KubeconfigError) -> anyhow::Error {
    match error {
        // The parser's own message quotes the file, which holds tokens.
        KubeconfigError::Parse(_) => anyhow!("the kubeconfig is not valid; `kubectl config view` shows where"),
        KubeconfigError::CurrentContextNotSet => NoKubeconfig("it has no current context".into()).into(),
        error => anyhow!("cannot load the kubeconfig: {}", error_chain(&error)),
    }
}

/// Empty where there is no such context, as in a pod.
pub fn names(setting: Option<&Path>, context: Option<&str>) -> Names {
    let file = read(setting).unwrap_or_default();
    let wanted = context.or(file.current_context.as_deref());
    let named = file.contexts.into_iter().find(|named| Some(&*named.name) == wanted);
    let Some(context) = named.and_then(|named| named.context) else { return Names::default() };
    let user = file.auth_infos.into_iter().find(|user| Some(&user.name) == context.user.as_ref());
    Names { cluster: context.cluster, login: user.and_then(|user| user.auth_info?.exec?.args).unwrap_or_default() }
}

/// The name of each context, and of its cluster. A kubeconfig that does not load has none.
pub fn contexts(setting: Option<&Path>) -> Vec<(String, String)> {
    let file = read(setting).unwrap_or_default();
    file.contexts.into_iter().filter_map(|named| Some((named.name, named.context?.cluster))).collect()
}
