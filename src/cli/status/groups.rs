//! `status --by`: who or what blocks the most claims.

use super::story::Story;
use crate::{
    cli::{
        clusters::Keyed,
        output::{NONE, fitted, span},
    },
    model::{Finding, Reason, secs},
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
pub fn of(stories: &[Keyed<Story>], by: By) -> Vec<Group> {
    let mut groups = BTreeMap::new();
    for story in stories {
        for blocker in &story.blockers {
            let group =
                groups.entry(key(blocker, by)).or_insert_with_key(|key| Group { key: key.clone(), ..Group::default() });
            group.claims.extend(story.name.as_deref().map(|name| story.qualified(name)));
            group.pods.extend(
                blocker
                    .namespace
                    .as_ref()
                    .zip(blocker.pod.as_ref())
                    .map(|(namespace, pod)| story.qualified(&format!("{namespace}/{pod}"))),
            );
            group.oldest_age_seconds = group.oldest_age_seconds.max(story.age_seconds.unwrap_or(0));
            group.reasons.insert(blocker.reason);
            group.namespaces.extend(blocker.namespace.clone());
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.claims.len()));
    groups
}

pub fn as_text(groups: &[Group], by: By) -> String {
    if groups.is_empty() {
        return String::new();
    }
    let row = |group: &Group| {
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
    };
    let last = if by == By::Reason { "NAMESPACES" } else { "REASONS" };
    fitted([by.into(), "CLAIMS", "PODS", "OLDEST", last], groups.iter().map(row))
}
