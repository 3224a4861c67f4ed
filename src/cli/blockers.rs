//! Blockers on a terminal, for the commands that list them by workload.

use super::{
    clusters::Keyed,
    output::{count, wrapped},
};
use crate::model::Finding;
use std::{collections::BTreeSet, fmt::Display};

const NODES_SHOWN: usize = 2;

/// One cause, and the Nodes that it is on.
pub struct Paragraph<'a> {
    pub lead: &'a dyn Display,
    pub finding: &'a Finding,
    /// Such as `Holds`.
    pub verb: &'a str,
    pub nodes: &'a BTreeSet<String>,
    /// What to say if it can be moved. Without it, nothing is said of moving.
    pub to_move: Option<&'a str>,
    pub shows_fix: bool,
}

impl Paragraph<'_> {
    pub fn as_text<T>(&self, of: &Keyed<T>) -> String {
        let Self { lead, finding, verb, nodes, .. } = self;
        let subject = match (&finding.namespace, &finding.pod) {
            (Some(namespace), Some(pod)) => {
                format!("{} in {}", finding.workload.clone().unwrap_or(format!("Pod/{pod}")), of.qualified(namespace))
            }
            (None, _) | (_, None) => format!("{} {}", finding.kind, of.qualified(&finding.name)),
        };
        let owner = finding.owner.as_ref().map_or(String::new(), |owner| format!(", owner {owner}"));
        let mut shown: Vec<_> = nodes.iter().take(NODES_SHOWN).cloned().collect();
        if nodes.len() > NODES_SHOWN {
            shown.push(format!("and {} more", nodes.len() - NODES_SHOWN));
        }
        let mut text = format!("{lead}: {subject}{owner}\n");
        if !nodes.is_empty() {
            text += &wrapped(&format!("{verb} {}: {}", count(nodes.len(), "Node"), shown.join(", ")), "  ");
        }
        text += &wrapped(&format!("Why: {}", finding.why), "  ");
        if let Some(to_move) = self.to_move {
            text += &match &finding.not_movable {
                None => wrapped(&format!("Fix with no downtime: {to_move}"), "  "),
                Some(why) => wrapped(&format!("It cannot be moved: {why}"), "  "),
            };
        }
        if let Some(remedy) = finding.remedy.as_ref().filter(|_| self.shows_fix) {
            text += &format!("  Fix:\n    {remedy}\n");
        }
        text + "\n"
    }
}

/// As `namespace/name`, for a blocker that is a pod.
pub fn workload(blocker: &Finding) -> Option<String> {
    Some(short_name(blocker.namespace.as_ref()?, blocker.workload.as_ref().or(blocker.pod.as_ref())?))
}

pub fn short_name(namespace: &str, workload: &str) -> String {
    format!("{namespace}/{}", workload.rsplit('/').next().unwrap_or_default())
}
