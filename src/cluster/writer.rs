//! The only code that changes claims, Nodes and pods.
//!
//! A patch carries what changes and the `resourceVersion` that the decision saw; a deletion or an
//! eviction carries the UID. Each write leaves its result in the facts, for the action after it.

use super::{Api, Cache, Write, Written};
use crate::termination::{
    Action, Class, Code, Eviction, FINALIZER, Facts, Fault, LB_EXCLUSION, Meta, Notes, Notice, Pod, Reason, Taint,
    TimeExt, secs,
};
use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};
use tokio::{sync::Semaphore, time::Instant};

const PARALLEL_EVICTIONS: usize = 8;
/// Pods that a hanging webhook has kept waiting this long are left for the next pass, so that the block is named.
const EVICT_FOR: Duration = secs(15);

pub struct Writer<'a> {
    pub api: &'a dyn Api,
    pub cache: &'a Cache,
    pub further_evictions: &'a Semaphore,
    /// When the evidence for these writes becomes too old.
    pub send_by: Option<Instant>,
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
            Action::Cordon(..) | Action::DeleteNode(_) | Action::ReleaseNode(_) => {
                self.write_node(action, facts, now).await
            }
            Action::Evict(pods) => Ok(self.remove_pods(pods, None, facts, now).await),
            Action::DeletePods(pods, grace) => Ok(self.remove_pods(pods, Some(grace.as_secs()), facts, now).await),
            Action::Notify(notice) => Ok(self.notify(notice, facts, now).await),
            Action::Terminate(_) | Action::Record(_) | Action::RecordAgain(_) | Action::TakeOver => Ok(false),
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
        if let Written::Claim(written) = self.api.write(write, body, self.send_by).await? {
            let written = Arc::new(written);
            self.cache.claims.write_through(&written);
            facts.claim = Some(written);
        }
        facts.claims = None;
        Ok(true)
    }

    async fn write_node(&self, action: &Action, facts: &mut Facts, now: Timestamp) -> Result<bool, Fault> {
        let Some(node) = facts.nodes().find(|node| Some(&*node.meta.name) == action.node()).cloned() else {
            return Ok(false);
        };
        let (meta, name) = (&node.meta, node.meta.name.as_str());
        let request = match action {
            Action::Cordon(_, notes) => {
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
            Action::DeleteNode(_) => deletion(meta).map(|options| (Write::DeleteNode(name), options)),
            Action::ReleaseNode(_) => {
                without_finalizer(meta).map(|patch| (Write::PatchNode(name), versioned(meta, patch)))
            }
            _ => None,
        };
        let Some((write, body)) = request else { return Ok(false) };
        let written = match self.api.write(write, body, self.send_by).await {
            Ok(Written::Node(written)) => Some(Arc::new(written)).filter(|written| remains(&written.meta, write)),
            Ok(_) => None,
            Err(fault) if fault.code == Code::NotFound => None,
            Err(fault) => return Err(fault),
        };
        written.iter().for_each(|node| self.cache.nodes.write_through(node));
        let replace = |old: &Arc<_>| if Arc::ptr_eq(old, &node) { written.clone() } else { Some(old.clone()) };
        facts.set_nodes(facts.nodes().filter_map(replace).collect());
        // The write is as good as a live read, but says nothing of a twin.
        if facts.twins.is_empty() && written.is_some() == facts.node.is_some() {
            facts.read_at.nodes = Some(now);
        }
        Ok(true)
    }

    /// Evicts them or, given a grace period, deletes them. One pod's refusal does not stop the others.
    async fn remove_pods(&self, pods: &[Pod], grace: Option<u64>, facts: &mut Facts, now: Timestamp) -> bool {
        // Going on past a pod needs its refusal, so an operator's deadline asks about every one.
        let must_ask_all = grace.is_some() && facts.order.is_some_and(|order| order.overrides_admission);
        // Passes start at different pods, so that a few slow ones cannot use up the time of each.
        let (before, from) = pods.split_at(now.as_millisecond().unsigned_abs() as usize % pods.len().max(1));
        let (waiting, started) = (&Mutex::new(from.iter().chain(before)), Instant::now());
        let next = || waiting.lock().next();
        let work_through = |permit| async move {
            let (_permit, mut replies) = (permit, vec![]);
            while let Some(pod) = next() {
                let in_time = must_ask_all || started.elapsed() < EVICT_FOR;
                replies.push((
                    pod.uid.clone(),
                    if in_time { self.remove_pod(pod, grace).await } else { Eviction::Postponed },
                ));
            }
            replies
        };
        let mut lanes = vec![work_through(None)];
        while lanes.len() < pods.len().min(PARALLEL_EVICTIONS)
            && let Ok(permit) = self.further_evictions.try_acquire()
        {
            lanes.push(work_through(Some(permit)));
        }
        let replies = join_all(lanes).await.concat();
        let any_left = replies.iter().any(|(_, reply)| *reply == Eviction::Accepted);
        facts.evictions.extend(replies.into_iter().filter(|(_, reply)| !must_ask_all || *reply != Eviction::Postponed));
        any_left
    }

    async fn remove_pod(&self, pod: &Pod, grace: Option<u64>) -> Eviction {
        let mut options = json!({"preconditions": {"uid": pod.uid}});
        let (write, body) = match grace {
            Some(grace) => {
                options["gracePeriodSeconds"] = grace.into();
                (Write::DeletePod(pod), options)
            }
            None => {
                let metadata = json!({"name": pod.name, "namespace": pod.namespace});
                (
                    Write::Evict(pod),
                    json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}),
                )
            }
        };
        match self.api.write(write, body, self.send_by).await.map_or_else(eviction_of, |_| Eviction::Accepted) {
            // One that is already leaving was only being hurried.
            Eviction::Refused(why) if grace.is_some() && pod.deleted.is_none() => Eviction::Undeletable(why),
            reply => reply,
        }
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
        self.api.write(Write::CreateEvent, event, None).await.is_ok()
    }
}

fn eviction_of(fault: Fault) -> Eviction {
    match (fault.class, fault.code) {
        (Class::Stale, _) => Eviction::Postponed,
        // The pod is gone, or another has its name.
        (_, Code::NotFound | Code::Conflict) => Eviction::Accepted,
        (Class::Blocked(Reason::PodDisruptionBudget), _) => {
            Eviction::Budget { name: fault.message, retry_after: fault.retry_after }
        }
        (Class::Blocked(Reason::EvictionRefused), _) => Eviction::Refused(fault.message),
        _ => Eviction::Failed(fault),
    }
}
