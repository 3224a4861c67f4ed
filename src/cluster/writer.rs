//! The only code that changes claims, Nodes, pods, NodePools and EC2NodeClasses.
//!
//! A patch carries what changes and the `resourceVersion` that the decision saw; a deletion or an
//! eviction carries the UID.

use super::{Api, Cache, Write, Written};
use crate::{
    model::{
        Annotation, Annotations, CLASS_FINALIZER, Claim, Class, Code, Conditions, Eviction, FINALIZER, Fault,
        KarpenterObject, LB_EXCLUSION, Meta, Node, ObjectRef, Pod, Reason, Relabel, Roll, Taint, TimeExt, Uid,
        if_found,
    },
    policy::KubeEvent,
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

pub struct Writer<'a> {
    pub api: &'a dyn Api,
    pub cache: &'a Cache,
    pub further_evictions: &'a Semaphore,
    pub now: Timestamp,
    /// When the evidence for these writes becomes too old.
    pub send_by: Option<Instant>,
}

/// What a write did to its object.
pub enum Changed<T> {
    /// It was already so, and nothing was sent.
    No,
    To(Arc<T>),
    Gone,
}

#[derive(Clone, Copy)]
enum Removal {
    Evict,
    TryEvict,
    DeleteBy { deadline: Timestamp, listed_at: Timestamp },
    DeleteAtOnce,
}

impl Writer<'_> {
    pub async fn annotate(&self, claim: &Claim, annotations: &Annotations) -> Result<Changed<Claim>, Fault> {
        let changes = changed_annotations(&claim.meta, annotations);
        if changes.is_empty() {
            return Ok(Changed::No);
        }
        let patch = versioned(&claim.meta, json!({"metadata": {"annotations": changes}}));
        self.write_claim(Write::PatchClaim(&claim.meta.name), patch).await
    }

    pub async fn set_conditions(&self, claim: &Claim, conditions: &Conditions) -> Result<Changed<Claim>, Fault> {
        if *conditions == claim.conditions {
            return Ok(Changed::No);
        }
        let patch = versioned(&claim.meta, json!({"status": {"conditions": conditions}}));
        self.write_claim(Write::PatchClaimStatus(&claim.meta.name), patch).await
    }

    pub async fn delete_claim(&self, claim: &Claim) -> Result<Changed<Claim>, Fault> {
        let Some(options) = deletion(&claim.meta) else { return Ok(Changed::No) };
        self.write_claim(Write::DeleteClaim(&claim.meta.name), options).await
    }

    pub async fn release_claim(&self, claim: &Claim) -> Result<Changed<Claim>, Fault> {
        let Some(patch) = without_finalizer(&claim.meta) else { return Ok(Changed::No) };
        self.write_claim(Write::PatchClaim(&claim.meta.name), patch).await
    }

    pub async fn cordon(&self, node: &Node, annotations: &Annotations) -> Result<Changed<Node>, Fault> {
        let mut patch = versioned(&node.meta, json!({}));
        if !node.is_tainted() {
            let taints = [&node.taints[..], &[Taint::disrupted()]].concat();
            patch["spec"] = json!({"taints": taints});
        }
        if !node.excluded_from_load_balancers {
            patch["metadata"]["labels"] = json!({LB_EXCLUSION: "karpenter"});
        }
        if !annotations.is_empty() {
            patch["metadata"]["annotations"] = changed_annotations(&node.meta, annotations).into();
        }
        self.write_node(Write::PatchNode(&node.meta.name), patch).await
    }

    pub async fn annotate_node(&self, node: &Node, annotations: &Annotations) -> Result<Changed<Node>, Fault> {
        let patch = json!({"metadata": {"annotations": changed_annotations(&node.meta, annotations)}});
        self.write_node(Write::PatchNode(&node.meta.name), versioned(&node.meta, patch)).await
    }

    /// An open roll cordons the Node. One that is called off lifts the cordon, if that is ours.
    pub async fn mark_roll(&self, node: &Node, roll: &Roll) -> Result<Changed<Node>, Fault> {
        let mark = changed_annotations(&node.meta, &vec![Annotation::Roll.json(roll)]);
        let mut patch = versioned(&node.meta, json!({"metadata": {"annotations": mark}}));
        if roll.is_open() || node.open_roll().is_some() {
            patch["spec"] = json!({"unschedulable": roll.is_open()});
        }
        self.write_node(Write::PatchNode(&node.meta.name), patch).await
    }

    /// Answers the pod as it then is.
    pub async fn relabel(&self, pod: &Pod, relabel: Relabel) -> Result<Option<Pod>, Fault> {
        let (from, to) = relabel.keys();
        let labels = json!({from: null, to: pod.labels.get(from)});
        let patch = json!({"metadata": {"resourceVersion": pod.version, "labels": labels}});
        let written = self.api.write(Write::PatchPod(pod), patch, self.send_by).await?;
        Ok(if let Written::Pod(pod) = written { Some(pod) } else { None })
    }

    /// With its whole grace period, and only if it is still as it was judged.
    pub async fn delete_detached(&self, pod: &Pod) -> Result<(), Fault> {
        let options = json!({"preconditions": {"uid": pod.uid, "resourceVersion": pod.version}});
        self.write_unless_gone(Write::DeletePod(pod), options).await
    }

    pub async fn mark_out_of_service(&self, node: &Node) -> Result<Changed<Node>, Fault> {
        let taints = [&node.taints[..], &[Taint::out_of_service(self.now)]].concat();
        let patch = versioned(&node.meta, json!({"spec": {"taints": taints}}));
        self.write_node(Write::PatchNode(&node.meta.name), patch).await
    }

    pub async fn delete_node(&self, node: &Node) -> Result<Changed<Node>, Fault> {
        let Some(options) = deletion(&node.meta) else { return Ok(Changed::No) };
        self.write_node(Write::DeleteNode(&node.meta.name), options).await
    }

    pub async fn release_node(&self, node: &Node) -> Result<Changed<Node>, Fault> {
        let Some(patch) = without_finalizer(&node.meta) else { return Ok(Changed::No) };
        self.write_node(Write::PatchNode(&node.meta.name), patch).await
    }

    pub async fn delete_nodepool(&self, pool: &KarpenterObject) -> Result<(), Fault> {
        let Some(options) = deletion(&pool.meta) else { return Ok(()) };
        self.write_unless_gone(Write::DeleteNodePool(&pool.meta.name), options).await
    }

    /// The finalizer goes first, while the version is still the one that was judged. What it guards is gone.
    pub async fn remove_node_class(&self, class: &KarpenterObject) -> Result<(), Fault> {
        let meta = &class.meta;
        if class.has_class_finalizer() {
            self.write_unless_gone(Write::PatchNodeClass(&meta.name), without(CLASS_FINALIZER, meta)).await?;
        }
        self.write_unless_gone(Write::DeleteNodeClass(&meta.name), json!({"preconditions": {"uid": meta.uid}})).await
    }

    async fn write_unless_gone(&self, write: Write<'_>, body: Value) -> Result<(), Fault> {
        if_found(self.api.write(write, body, self.send_by).await).map(drop)
    }

    /// Those whose turn has not come `within` that time are postponed.
    pub async fn evict(&self, pods: &[Pod], within: Duration) -> Vec<(Uid, Eviction)> {
        self.remove_pods(pods, Removal::Evict, within).await
    }

    /// Asks what an eviction would be answered, and changes nothing.
    pub async fn try_evict(&self, pods: &[Pod], within: Duration) -> Vec<(Uid, Eviction)> {
        self.remove_pods(pods, Removal::TryEvict, within).await
    }

    pub async fn delete_pods(
        &self,
        pods: &[Pod],
        deadline: Timestamp,
        listed_at: Timestamp,
        within: Duration,
    ) -> Vec<(Uid, Eviction)> {
        self.remove_pods(pods, Removal::DeleteBy { deadline, listed_at }, within).await
    }

    pub async fn remove_dead_pods(&self, pods: &[Pod], within: Duration) -> Vec<(Uid, Eviction)> {
        self.remove_pods(pods, Removal::DeleteAtOnce, within).await
    }

    /// The Event's name makes a repeat a conflict. Those about claims and Nodes live in the default namespace.
    pub async fn notify(&self, about: &ObjectRef, event: &KubeEvent) -> Result<(), Fault> {
        let mut hasher = DefaultHasher::new();
        (event.reason, event.gist.as_ref().unwrap_or(&event.message)).hash(&mut hasher);
        let mut object =
            json!({"apiVersion": about.api_version, "kind": about.kind, "name": about.name, "uid": about.uid});
        if let Some(namespace) = &about.namespace {
            object["namespace"] = namespace.as_str().into();
        }
        let event = json!({
            "metadata": {"name": format!("{}.{:016x}", about.uid, hasher.finish().wrapping_add(event.round))},
            "involvedObject": object,
            "type": if event.warning { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": event.message,
            "source": {"component": env!("CARGO_PKG_NAME")},
            "firstTimestamp": self.now.whole(),
            "lastTimestamp": self.now.whole(),
            "count": 1,
        });
        let namespace = about.namespace.as_deref().unwrap_or("default");
        self.api.write(Write::CreateEvent(namespace), event, None).await.map(drop)
    }

    /// Tries them all, and answers the first failure. One that exists already is none, nor is one whose namespace is going.
    pub async fn notify_all(&self, events: &[(ObjectRef, KubeEvent)]) -> Result<(), Fault> {
        let is_a_failure = |fault: &Fault| !matches!(fault.code, Code::Conflict | Code::NotFound);
        let mut failure = None;
        for some in events.chunks(PARALLEL_EVICTIONS) {
            let results = join_all(some.iter().map(|(about, event)| self.notify(about, event))).await;
            failure = failure.or(results.into_iter().filter_map(Result::err).find(is_a_failure));
        }
        failure.map_or(Ok(()), Err)
    }

    async fn write_claim(&self, write: Write<'_>, body: Value) -> Result<Changed<Claim>, Fault> {
        let Written::Claim(claim) = self.api.write(write, body, self.send_by).await? else { return Ok(Changed::Gone) };
        let claim = Arc::new(claim);
        self.cache.claims.write_through(&claim);
        Ok(Changed::To(claim))
    }

    async fn write_node(&self, write: Write<'_>, body: Value) -> Result<Changed<Node>, Fault> {
        let node = match if_found(self.api.write(write, body, self.send_by).await)? {
            Some(Written::Node(node)) => Arc::new(node),
            Some(Written::Claim(_) | Written::Pod(_) | Written::Nothing) | None => return Ok(Changed::Gone),
        };
        // The API server answers with an object that it has just removed, too.
        let is_deleted = node.meta.deleted.is_some() || matches!(write, Write::DeleteNode(_));
        if is_deleted && node.meta.finalizers.is_empty() {
            return Ok(Changed::Gone);
        }
        self.cache.nodes.write_through(&node);
        Ok(Changed::To(node))
    }

    /// One pod's refusal does not stop the others.
    async fn remove_pods(&self, pods: &[Pod], removal: Removal, within: Duration) -> Vec<(Uid, Eviction)> {
        // Passes start at different pods, so that a few slow ones cannot use up the time of each.
        let first = self.now.as_millisecond().unsigned_abs() as usize % pods.len().max(1);
        let waiting = &Mutex::new(pods[first..].iter().chain(&pods[..first]));
        let started = Instant::now();
        let next = || waiting.lock().next();
        let work_through = |permit| async move {
            let _permit = permit;
            let mut answers = vec![];
            while let Some(pod) = next() {
                let answer = match removal {
                    _ if started.elapsed() >= within => Eviction::Postponed,
                    Removal::DeleteBy { deadline, listed_at } => {
                        self.delete_pod(pod, pod.grace_until(deadline, listed_at)).await
                    }
                    Removal::DeleteAtOnce => self.delete_pod(pod, 0).await,
                    Removal::Evict => self.evict_pod(Write::Evict(pod), pod).await,
                    Removal::TryEvict => {
                        let answer = self.evict_pod(Write::TryEvict(pod), pod).await;
                        if answer == Eviction::Accepted { Eviction::WouldPass } else { answer }
                    }
                };
                answers.push((pod.uid.clone(), answer));
            }
            answers
        };
        let mut lanes = vec![work_through(None)];
        while lanes.len() < pods.len().min(PARALLEL_EVICTIONS)
            && let Ok(permit) = self.further_evictions.try_acquire()
        {
            lanes.push(work_through(Some(permit)));
        }
        join_all(lanes).await.concat()
    }

    async fn evict_pod(&self, write: Write<'_>, pod: &Pod) -> Eviction {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        eviction_of(self.api.write(write, eviction, self.send_by).await)
    }

    async fn delete_pod(&self, pod: &Pod, grace_seconds: u64) -> Eviction {
        let options = json!({"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": grace_seconds});
        let answer = eviction_of(self.api.write(Write::DeletePod(pod), options, self.send_by).await);
        // One that is already leaving was only being hurried.
        if let (Eviction::Refused(why), None) = (&answer, pod.deleted) {
            return Eviction::Undeletable(why.clone());
        }
        answer
    }
}

fn changed_annotations(meta: &Meta, annotations: &Annotations) -> Map<String, Value> {
    let changed = annotations.iter().filter(|(key, value)| meta.annotations.get(key) != value.as_ref());
    changed.map(|(key, value)| (key.to_string(), json!(value))).collect()
}

fn without_finalizer(meta: &Meta) -> Option<Value> {
    meta.has_finalizer().then(|| without(FINALIZER, meta))
}

fn without(finalizer: &str, meta: &Meta) -> Value {
    let others: Vec<_> = meta.finalizers.iter().filter(|other| *other != finalizer).collect();
    versioned(meta, json!({"metadata": {"finalizers": others}}))
}

fn deletion(meta: &Meta) -> Option<Value> {
    meta.deleted.is_none().then(|| json!({"preconditions": {"uid": meta.uid, "resourceVersion": meta.version}}))
}

fn versioned(meta: &Meta, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = meta.version.as_str().into();
    patch
}

fn eviction_of(result: Result<Written, Fault>) -> Eviction {
    let Err(fault) = result else { return Eviction::Accepted };
    match fault.class {
        Class::Stale => Eviction::Postponed,
        // The pod is gone, or another has its name.
        _ if matches!(fault.code, Code::NotFound | Code::Conflict) => Eviction::Accepted,
        Class::Blocked(Reason::PodDisruptionBudget) => {
            Eviction::Budget { name: fault.message, retry_after: fault.retry_after }
        }
        Class::Blocked(Reason::EvictionRefused) => Eviction::Refused(fault.message),
        Class::Blocked(_) | Class::Protected(_) | Class::Retryable | Class::Permanent => Eviction::Failed(fault),
    }
}
