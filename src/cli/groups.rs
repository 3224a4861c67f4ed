//! `--by`: who or what holds the most claims.

use crate::{
    cli::{
        clusters::{Clusters, Keyed},
        markdown,
        output::{NONE, fitted, span},
    },
    fleet::Connector,
    model::{Finding, Reason, secs},
    settings::Usage,
};
use serde::Serialize;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub enum By {
    Namespace,
    Owner,
    Reason,
}

impl By {
    pub fn check(self, clusters: &Clusters) -> Result<(), Usage> {
        let has_owners = |connector: &Connector| connector.settings.owners.owner_label.is_some();
        if self == Self::Owner && !clusters.entries.iter().chain([&clusters.connector]).any(has_owners) {
            return Err(Usage("--by owner needs --owner-label, the label that names a pod's owner".into()));
        }
        Ok(())
    }
}

/// A claim, as far as the groups need it.
pub struct Member<'a> {
    pub name: Option<&'a str>,
    pub age_seconds: u64,
    pub blockers: &'a [Finding],
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    /// `None` for blockers that have no namespace or owner.
    key: Option<String>,
    claims: BTreeSet<String>,
    /// As `namespace/name`.
    pods: BTreeSet<String>,
    oldest_age_seconds: u64,
    reasons: BTreeSet<Reason>,
    namespaces: BTreeSet<String>,
}

fn key(blocker: &Finding, by: By) -> Option<String> {
    match by {
        By::Namespace => blocker.namespace.clone(),
        By::Owner => blocker.owner.clone(),
        By::Reason => Some(blocker.reason.to_string()),
    }
}

/// The largest first. A claim counts in each group that holds it.
pub fn of<'a, T>(claims: &'a [Keyed<T>], by: By, member: impl Fn(&'a T) -> Member<'a>) -> Vec<Group> {
    let mut groups = BTreeMap::new();
    for claim in claims {
        let Member { name, age_seconds, blockers } = member(claim);
        for blocker in blockers {
            let group =
                groups.entry(key(blocker, by)).or_insert_with_key(|key| Group { key: key.clone(), ..Group::default() });
            group.claims.extend(name.map(|name| claim.qualified(name)));
            group.pods.extend(
                blocker
                    .namespace
                    .as_ref()
                    .zip(blocker.pod.as_ref())
                    .map(|(namespace, pod)| claim.qualified(&format!("{namespace}/{pod}"))),
            );
            group.oldest_age_seconds = group.oldest_age_seconds.max(age_seconds);
            group.reasons.insert(blocker.reason);
            group.namespaces.extend(blocker.namespace.clone());
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.claims.len()));
    groups
}

pub fn as_text(groups: &[Group], by: By) -> String {
    if groups.is_empty() { String::new() } else { fitted(header(by), groups.iter().map(|group| row(group, by))) }
}

pub fn as_markdown(groups: &[Group], by: By) -> String {
    markdown::table(header(by), groups.iter().map(|group| row(group, by)))
}

fn header(by: By) -> [&'static str; 5] {
    [by.into(), "CLAIMS", "PODS", "OLDEST", if by == By::Reason { "NAMESPACES" } else { "REASONS" }]
}

fn row(group: &Group, by: By) -> [String; 5] {
    let last: Vec<_> = match by {
        By::Namespace | By::Owner => group.reasons.iter().map(Reason::to_string).collect(),
        By::Reason => group.namespaces.iter().cloned().collect(),
    };
    [
        group.key.clone().unwrap_or(NONE.into()),
        group.claims.len().to_string(),
        group.pods.len().to_string(),
        span(secs(group.oldest_age_seconds)),
        if last.is_empty() { NONE.into() } else { last.join(",") },
    ]
}
