//! The only code that changes claims, Nodes and pods.
//!
//! A patch carries what changes and the `resourceVersion` that the decision saw; a deletion or an
//! eviction carries the UID. Each write leaves its result in the facts, for the action after it.

use super::{Api, Cache, Write, Written};
use crate::termination::{
    Action, Class, Code, Eviction, FINALIZER, Facts, Fault, LB_EXCLUSION, Meta, Notes, Notice, Pod, Reason, Taint,
    TimeExt,
};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

const PARALLEL_EVICTIONS: usize = 8;

pub struct Writer<'a> {
    pub api: &'a dyn Api,
    pub cache: &'a Cache,
}

fn annotations(meta: &Meta, notes: &Notes) -> Map<String, Value> {
    let changed = notes.iter().filter(|(note, value)| meta.notes.get(note) != value.as_ref());
    changed.map(|(note, value)| (note.to_string(), json!(value))).collect()
}

fn without_finalizer(meta: &Meta) -> Option<Value> {
    let others: Vec<_> = meta.finalizers.iter().filter(|finalizer| *finalizer != FINALIZER).collect();
    meta.is_held().then(|| json!({"metadata": {"finalizers": others}}))
}

fn deletion(meta: &Meta) -> Option<Value> {
    meta.deleted.is_none().then(|| json!({"preconditions": {"uid": meta.uid, "resourceVersion": meta.version}}))
}

fn versioned(meta: &Meta, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = meta.version.as_str().into();
    patch
}

/// Whether the API server still has the object that a write answered with.
fn remains(meta: &Meta, write: Write) -> bool {
    let deleting = matches!(write, Write::DeleteClaim(_) | Write::DeleteNode(_));
    !meta.finalizers.is_empty() || meta.deleted.is_none() && !deleting
}

impl Writer<'_> {
    /// Says whether anything was written.
    pub async fn apply(&self, action: &Action, facts: &mut Facts, now: Timestamp) -> Result<bool, Fault> {
        match action {
            Action::Annotate(_) | Action::SetConditions(_) | Action::DeleteClaim | Action::ReleaseClaim => {
                self.write_claim(action, facts).await
            }
            Action::Cordon(_) | Action::DeleteNode | Action::ReleaseNode => self.write_node(action, facts).await,
            Action::Evict(pods) => Ok(self.remove_pods(pods, None, facts).await),
            Action::DeletePods(pods, grace) => Ok(self.remove_pods(pods, Some(grace.as_secs()), facts).await),
            Action::Notify(notice) => Ok(self.notify(notice, facts, now).await),
            Action::Terminate { .. } | Action::Record(_) | Action::RecordAgain(_) | Action::TakeOver => Ok(false),
        }
    }

    async fn write_claim(&self, action: &Action, facts: &mut Facts) -> Result<bool, Fault> {
        let Some(claim) = facts.claim.clone() else { return Ok(false) };
        let (meta, name) = (&claim.meta, claim.meta.name.as_str());
        let request = match action {
            Action::Annotate(notes) => {
                Some(annotations(meta, notes)).filter(|changes| !changes.is_empty()).map(|changes| {
                    (Write::PatchClaim(name), versioned(meta, json!({"metadata": {"annotations": changes}})))
                })
            }
            Action::SetConditions(conditions) => (*conditions != claim.conditions).then(|| {
                (Write::PatchClaimStatus(name), versioned(meta, json!({"status": {"conditions": conditions}})))
            }),
            Action::DeleteClaim => deletion(meta).map(|options| (Write::DeleteClaim(name), options)),
            Action::ReleaseClaim => {
                without_finalizer(meta).map(|patch| (Write::PatchClaim(name), versioned(meta, patch)))
            }
            _ => None,
        };
        let Some((write, body)) = request else { return Ok(false) };
        // The facts keep a released claim, so that the Event after it has something to name.
        if let Written::Claim(written) = self.api.write(write, body).await? {
            let written = Arc::new(written);
            self.cache.claims.write_through(&written);
            facts.claim = Some(written);
        }
        facts.claims = None;
        Ok(true)
    }

    async fn write_node(&self, action: &Action, facts: &mut Facts) -> Result<bool, Fault> {
        let Some(node) = facts.node.clone() else { return Ok(false) };
        let (meta, name) = (&node.meta, node.meta.name.as_str());
        let request = match action {
            Action::Cordon(notes) => {
                let mut patch = versioned(meta, json!({}));
                if !node.is_tainted() {
                    patch["spec"] = json!({"taints": ([&node.taints[..], &[Taint::disrupted()]].concat())});
                }
                if !node.excluded_from_load_balancers {
                    patch["metadata"]["labels"] = json!({LB_EXCLUSION: "karpenter"});
                }
                if !notes.is_empty() {
                    patch["metadata"]["annotations"] = annotations(meta, notes).into();
                }
                Some((Write::PatchNode(name), patch))
            }
            Action::DeleteNode => deletion(meta).map(|options| (Write::DeleteNode(name), options)),
            Action::ReleaseNode => {
                without_finalizer(meta).map(|patch| (Write::PatchNode(name), versioned(meta, patch)))
            }
            _ => None,
        };
        let Some((write, body)) = request else { return Ok(false) };
        facts.node = match self.api.write(write, body).await {
            Ok(Written::Node(written)) => Some(Arc::new(written)).filter(|written| remains(&written.meta, write)),
            Ok(_) => None,
            Err(fault) if fault.code == Code::NotFound => None,
            Err(fault) => return Err(fault),
        };
        facts.node.iter().for_each(|node| self.cache.nodes.write_through(node));
        facts.node_is_live = true;
        Ok(true)
    }

    /// Evicts them or, given a grace period, deletes them. One pod's refusal does not stop the others.
    async fn remove_pods(&self, pods: &[Pod], grace: Option<u64>, facts: &mut Facts) -> bool {
        let remove = |index: usize| async move {
            let pod = &pods[index];
            let preconditions = json!({"uid": pod.uid});
            let (write, body) = match grace {
                Some(grace) => {
                    (Write::DeletePod(pod), json!({"preconditions": preconditions, "gracePeriodSeconds": grace}))
                }
                None => {
                    let (metadata, options) = (
                        json!({"name": pod.name, "namespace": pod.namespace}),
                        json!({"preconditions": preconditions}),
                    );
                    (
                        Write::Evict(pod),
                        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}),
                    )
                }
            };
            (pod.uid.clone(), self.api.write(write, body).await.map_or_else(eviction_of, |_| Eviction::Accepted))
        };
        let replies: Vec<_> =
            stream::iter(0..pods.len()).map(remove).buffer_unordered(PARALLEL_EVICTIONS).collect().await;
        let any_left = replies.iter().any(|(_, reply)| *reply == Eviction::Accepted);
        facts.evictions.extend(replies);
        any_left
    }

    /// Events are a courtesy, so a failure is only counted. The name makes a repeat a conflict.
    async fn notify(&self, notice: &Notice, facts: &Facts, now: Timestamp) -> bool {
        let (api_version, kind, meta) = match (&facts.claim, &facts.node) {
            (Some(claim), _) => ("karpenter.sh/v1", "NodeClaim", &claim.meta),
            (None, Some(node)) => ("v1", "Node", &node.meta),
            (None, None) => return false,
        };
        let mut hasher = DefaultHasher::new();
        (notice.reason, &notice.message).hash(&mut hasher);
        let event = json!({
            "metadata": {"name": format!("{}.{:016x}", meta.uid, hasher.finish())},
            "involvedObject": {"apiVersion": api_version, "kind": kind, "name": meta.name, "uid": meta.uid},
            "type": if notice.warning { "Warning" } else { "Normal" },
            "reason": notice.reason,
            "message": notice.message,
            "source": {"component": env!("CARGO_PKG_NAME")},
            "firstTimestamp": now.whole(),
            "lastTimestamp": now.whole(),
            "count": 1,
        });
        self.api.write(Write::CreateEvent, event).await.is_ok()
    }
}

fn eviction_of(fault: Fault) -> Eviction {
    match (fault.class, fault.code) {
        // The pod is gone, or another has its name.
        (_, Code::NotFound | Code::Conflict) => Eviction::Accepted,
        (Class::Blocked(Reason::PodDisruptionBudget), _) => {
            Eviction::Budget { name: fault.message, retry_after: fault.retry_after }
        }
        (Class::Blocked(Reason::EvictionRefused), _) => Eviction::Refused(fault.message),
        _ => Eviction::Failed(fault),
    }
}
