//! The flags that pick claims and blockers, and the names that a command is given.

use crate::{
    cluster::Kube,
    model::{Claim, Class, Fault, Finding, Reason, is_object_name, printable},
    settings::Usage,
};
use anyhow::Context;
use std::sync::Arc;
use strum::VariantNames;

// A doc comment here would become each command's help.
#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct Selection {
    /// Only claims of this NodePool
    #[arg(long, value_name = "NAME")]
    nodepool: Option<String>,
    /// Only claims that match this label selector, or whose Node does
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,
    /// Only what a pod of this namespace blocks
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// Only what is blocked for this reason, such as PodDisruptionBudget or DoNotDisrupt
    #[arg(long, value_name = "REASON", value_parser = reason)]
    blocked_by: Option<Reason>,
}

/// An empty one, as from a variable that is not set, would pass every check.
fn namespace(text: &str) -> Result<String, &'static str> {
    Some(text.trim().into()).filter(|name: &String| is_object_name(name)).ok_or("no namespace can have that name")
}

fn reason(text: &str) -> Result<Reason, String> {
    if text.trim().eq_ignore_ascii_case("pdb") {
        return Ok(Reason::PodDisruptionBudget);
    }
    text.trim().replace(['-', '_'], "").parse().map_err(|_| format!("it is none of {}", Reason::VARIANTS.join(", ")))
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        !self.is_by_claim() && !self.is_by_blocker()
    }

    pub fn is_by_claim(&self) -> bool {
        self.nodepool.is_some() || self.selector.is_some()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    pub fn is_by_blocker(&self) -> bool {
        self.namespace.is_some() || self.blocked_by.is_some()
    }

    /// By NodePool and labels.
    pub async fn narrow(&self, kube: &Kube, claims: &mut Vec<Arc<Claim>>) -> anyhow::Result<()> {
        if let Some(nodepool) = &self.nodepool {
            claims.retain(|claim| claim.nodepool.as_deref() == Some(nodepool.trim()));
        }
        // An empty one, as from a variable that is not set, would match everything.
        let Some(selector) = self.selector.as_deref().map(str::trim) else { return Ok(()) };
        anyhow::ensure!(!selector.is_empty(), Usage("--selector is empty".into()));
        let by_label =
            async { Ok::<_, Fault>((kube.claims_labelled(selector).await?, kube.nodes_labelled(selector).await?)) };
        let (names, nodes) = match by_label.await {
            Err(fault) if fault.class == Class::Permanent => anyhow::bail!(Usage(format!("--selector: {fault}"))),
            result => result.context("cannot select by label")?,
        };
        claims.retain(|claim| {
            names.contains(&claim.meta.name) || claim.node_name.as_ref().is_some_and(|node| nodes.contains(node))
        });
        Ok(())
    }

    pub fn matches(&self, blocker: &Finding) -> bool {
        self.namespace().is_none_or(|namespace| blocker.namespace.as_deref() == Some(namespace))
            && self.blocked_by.is_none_or(|reason| blocker.reason == reason)
    }

    pub fn matches_any(&self, blockers: &[Finding]) -> bool {
        !self.is_by_blocker() || blockers.iter().any(|blocker| self.matches(blocker))
    }
}

/// A claim, a Node or an instance id, with or without kubectl's `kind/` in front.
pub struct Name<'a> {
    kind: &'a str,
    pub bare: &'a str,
}

impl<'a> Name<'a> {
    pub fn new(text: &'a str) -> Self {
        let (kind, bare) = text.trim().rsplit_once('/').unwrap_or(("", text.trim()));
        Self { kind, bare }
    }

    pub fn may_be_claim(&self) -> bool {
        !matches!(self.kind, "node" | "nodes" | "no")
    }

    pub fn may_be_node(&self) -> bool {
        !self.kind.starts_with("nodeclaim")
    }

    /// Keeps the claims that are named, if any is.
    pub fn narrow(names: &'a [String], claims: &mut Vec<Arc<Claim>>) -> anyhow::Result<()> {
        let names: Vec<_> = names.iter().map(|name| Self::new(name)).collect();
        if let Some(unknown) = names.iter().find(|name| !claims.iter().any(|claim| name.leads_to(claim))) {
            anyhow::bail!("no NodeClaim has the name, Node or instance \"{}\"", printable(unknown.bare));
        }
        claims.retain(|claim| names.is_empty() || names.iter().any(|name| name.leads_to(claim)));
        Ok(())
    }

    fn leads_to(&self, claim: &Claim) -> bool {
        (self.may_be_claim() && claim.meta.name == self.bare)
            || (self.may_be_node() && claim.node_name.as_deref() == Some(self.bare))
            || claim.instance().is_some_and(|id| id.as_str() == self.bare)
    }

    pub fn unknown(&self) -> String {
        format!("no NodeClaim or Node is named \"{}\", and it is not an instance id", printable(self.bare))
    }
}
