//! The pods that each workload would have when all is well, and its autoscaler is at its minimum.

use super::{
    Broken,
    objects::{Object, Objects},
};
use crate::{
    cluster::wire::VolumeClaim,
    model::{
        Autoscaler, Deployment, Lineage, Parent, Pod, PodPhase, Reading, Replica, Scaler, TEMPLATE_HASH, Workload,
        WorkloadSpec,
    },
};
use jiff::Timestamp;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};

/// As many as Kubernetes supports in one cluster.
pub const MOST_PODS: i64 = 150_000;
const NODE: &str = "any";
const HASH: &str = "hash";
const REVISION_HASH: &str = "controller-revision-hash";
/// A finished Job that is kept for longer holds its budget for too long to pass.
const SOON_SECONDS: i64 = 3600;
/// The labels in which a StatefulSet's pods differ: for the name, and for the index.
pub const OF_ONE_POD: [&str; 2] = ["statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index"];
/// A custom resource may make pods, unless it has no replicas and its kind ends in one of these.
const MAKES_NO_PODS: [&str; 20] = [
    "Authentication",
    "Autoscaler",
    "Binding",
    "Certificate",
    "Class",
    "Config",
    "Grant",
    "Issuer",
    "Middleware",
    "Monitor",
    "NodePool",
    "Policy",
    "Route",
    "Rule",
    "ScaledObject",
    "Secret",
    "SecretStore",
    "ServiceEntry",
    "Snapshot",
    "VirtualService",
];

pub struct Maker<'a> {
    pub object: &'a Object,
    /// Where its pods' metadata and spec stand.
    pub template: &'static [&'static str],
    pub pod: Pod,
    /// One stands for all of a DaemonSet's.
    pub count: i64,
    /// Of one that has replicas.
    pub spec: Option<WorkloadSpec>,
}

/// An object that another of them has made is left to that one.
pub fn makers(objects: &Objects, now: Timestamp) -> Result<Vec<Maker<'_>>, Broken> {
    let (scalers, mut makers, mut pods) = (scalers(objects, now)?, vec![], 0_i64);
    for object in objects.all().filter(|object| controller(object, objects).is_none()) {
        let Some(maker) = Maker::of(object, &scalers, now)? else { continue };
        pods = pods.saturating_add(maker.count);
        if pods > MOST_PODS {
            return Err(object.broken(["spec", "replicas"], &format!("it takes the input past {MOST_PODS} pods")));
        }
        let is_made_by_another = |owner: &Workload| objects.get(&object.namespace, &owner.kind, &owner.name).is_some();
        let is_spoken_for = object.id.kind == "Pod" && maker.pod.workload.as_ref().is_some_and(is_made_by_another);
        makers.extend((!is_spoken_for && !has_ended(object)).then_some(maker));
    }
    Ok(makers)
}

/// The pods that one of `makers` stands for, and that have a `do-not-disrupt` which its template lacks.
pub fn annotated_pods<'a>(objects: &'a Objects, makers: &[Maker], now: Timestamp) -> Result<Vec<Maker<'a>>, Broken> {
    let is_protected = |maker: &Maker| maker.pod.is_do_not_disrupt(Reading::Karpenters, now);
    let unprotected: BTreeSet<_> =
        makers.iter().filter(|maker| !is_protected(maker)).map(|maker| maker.object.number).collect();
    let mut annotated = vec![];
    for object in objects.of_kind("Pod").filter(|object| !has_ended(object)) {
        let Some(maker) = Maker::of(object, &Scalers::new(), now)?.filter(is_protected) else { continue };
        let workload = maker.pod.workload.as_ref().and_then(|its| objects.get(&object.namespace, &its.kind, &its.name));
        let owner = workload.or(controller(object, objects)).map(|owner| controller(owner, objects).unwrap_or(owner));
        annotated.extend(owner.filter(|owner| unprotected.contains(&owner.number)).map(|_| maker));
    }
    Ok(annotated)
}

fn has_ended(object: &Object) -> bool {
    ["Succeeded", "Failed"].iter().any(|phase| object.value["status"]["phase"] == *phase)
}

fn controller<'a>(object: &Object, objects: &'a Objects) -> Option<&'a Object> {
    let owner = object.value["metadata"]["ownerReferences"].as_array()?.iter().find(|one| one["controller"] == true)?;
    objects.get(&object.namespace, owner["kind"].as_str()?, owner["name"].as_str()?)
}

/// By namespace and target.
type Scalers = BTreeMap<(String, Workload), Autoscaler>;

fn scalers(objects: &Objects, now: Timestamp) -> Result<Scalers, Broken> {
    let mut scalers = Scalers::new();
    for object in objects.of_kind("HorizontalPodAutoscaler") {
        let autoscaler: Autoscaler = object.read(json!({"spec": {"minReplicas": 1}}), now)?;
        scalers.insert((object.namespace.clone(), autoscaler.target.clone()), autoscaler);
    }
    // KEDA makes an autoscaler of each, and scales from 0 to 1 itself.
    for object in objects.custom.iter().filter(|object| object.id.kind == "ScaledObject") {
        let mut autoscaler: Autoscaler =
            object.read(json!({"spec": {"scaleTargetRef": {"kind": "Deployment"}}}), now)?;
        autoscaler.least = object.value["spec"]["minReplicaCount"].as_i64().unwrap_or(0);
        autoscaler.manager = Some(object.id.clone());
        scalers.insert((object.namespace.clone(), autoscaler.target.clone()), autoscaler);
    }
    Ok(scalers)
}

impl<'a> Maker<'a> {
    fn of(object: &'a Object, scalers: &Scalers, now: Timestamp) -> Result<Option<Self>, Broken> {
        let template: &[_] = match object.id.kind.as_str() {
            "Pod" => &[],
            "CronJob" => &["spec", "jobTemplate", "spec", "template"],
            "Deployment" | "StatefulSet" | "ReplicaSet" | "ReplicationController" | "DaemonSet" | "Job" => {
                &["spec", "template"]
            }
            _ => return Ok(None),
        };
        let at = |path: &[&str]| path.iter().fold(&object.value, |value, key| &value[key]);
        if !at(template)["spec"].is_object() {
            return Err(object.broken(
                template.iter().copied(),
                "it has no pod spec. If it is a patch, check what it is built into",
            ));
        }
        let mut pod: Pod = object.read_part(template, at(template).clone(), now)?;
        (pod.node, pod.phase, pod.ready, pod.deleted) = (NODE.into(), PodPhase::Running, true, None);
        let (mut count, mut spec) = (1, None);
        match object.id.kind.as_str() {
            "Pod" => return Ok(Some(Self { object, template, pod, count, spec })),
            "DaemonSet" => pod.daemon = true,
            "Job" | "CronJob" => {
                let job = at(&template[..template.len() - 1]);
                count = job["parallelism"].as_i64().unwrap_or(1).min(job["completions"].as_i64().unwrap_or(i64::MAX));
            }
            _ => {
                let mut read: WorkloadSpec = object.read(json!({"spec": {"replicas": 1}}), now)?;
                let autoscaler = scalers.get(&(object.namespace.clone(), object.id.clone()));
                // Only KEDA wakes a workload that has no replicas.
                let working = autoscaler.filter(|autoscaler| read.replicas > 0 || autoscaler.manager.is_some());
                count = working.map_or(read.replicas, |autoscaler| autoscaler.least.max(1));
                (read.replicas, read.scaler) = (count, autoscaler.cloned().map_or(Scaler::Nothing, Scaler::Autoscaler));
                spec = Some(read);
            }
        }
        pod.workload = Some(object.id.clone());
        for (key, value) in labels_by_controller(&object.id) {
            pod.labels.entry(key.into()).or_insert(value.into());
        }
        Ok(Some(Self { object, template, pod, count: count.max(0), spec }))
    }

    pub fn pods(&self) -> impl Iterator<Item = Pod> {
        (0..self.count).map(|index| {
            let mut pod = self.pod.clone();
            if pod.is_of("StatefulSet") && !self.template.is_empty() {
                pod.labels.insert(OF_ONE_POD[0].into(), format!("{}-{index}", pod.name));
                pod.labels.insert(OF_ONE_POD[1].into(), index.to_string());
            }
            pod
        })
    }

    /// Whether the manifests say how many like it there will be.
    pub fn is_counted(&self) -> bool {
        !self.pod.daemon && (!self.template.is_empty() || self.pod.workload.is_none())
    }

    /// Whether it is a Job that is deleted, with its pods, soon after it has ended.
    pub fn is_cleared_away(&self) -> bool {
        let value = &self.object.value;
        let policy = |key: &str| value["metadata"]["annotations"][key].as_str().unwrap_or_default();
        self.object.id.kind == "Job"
            && (value["spec"]["ttlSecondsAfterFinished"].as_i64().is_some_and(|seconds| seconds <= SOON_SECONDS)
                || policy("helm.sh/hook-delete-policy").contains("hook-succeeded")
                || policy("argocd.argoproj.io/hook-delete-policy").contains("HookSucceeded"))
    }

    /// What a move must know, if it is a Deployment.
    pub fn parent(&self, objects: &Objects, now: Timestamp) -> Result<Option<(Lineage, Parent)>, Broken> {
        let Some(lineage) = Lineage::of(&self.pod) else { return Ok(None) };
        if self.template.is_empty() {
            return Ok(None);
        }
        let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%"}});
        let mut deployment: Deployment = self.object.read(json!({"spec": {"strategy": strategy}}), now)?;
        for name in &deployment.volume_claims {
            let claim = objects.get(&lineage.namespace, "PersistentVolumeClaim", name);
            let claim: Option<VolumeClaim> = claim.map(|claim| claim.read(json!({}), now)).transpose()?;
            if !claim.is_some_and(|claim| claim.serves_many_nodes()) {
                deployment.single_node_volume = Some(name.clone());
            }
        }
        let (name, uid) = (self.pod.name.clone(), self.pod.uid.clone());
        let replica = Replica { name, uid, hash: HASH.into(), ready_since: Some(Timestamp::MIN), trouble: None };
        (deployment.replicas, deployment.pods) = (self.count, vec![replica; self.count as usize]);
        Ok(Some((lineage, Parent::Deployment(Box::new(deployment)))))
    }
}

/// A selector may go by these, such as to leave out the pods of Jobs.
fn labels_by_controller(workload: &Workload) -> Vec<(&str, &str)> {
    let of_job = |name| {
        let uids = ["controller-uid", "batch.kubernetes.io/controller-uid"].map(|key| (key, HASH));
        [["job-name", "batch.kubernetes.io/job-name"].map(|key| (key, name)), uids].concat()
    };
    match workload.kind.as_str() {
        "Deployment" => vec![(TEMPLATE_HASH, HASH)],
        "StatefulSet" => vec![(REVISION_HASH, HASH)],
        "DaemonSet" => vec![(REVISION_HASH, HASH), ("pod-template-generation", "1")],
        "Job" => of_job(&workload.name),
        // Each of its Jobs has another name.
        "CronJob" => of_job(HASH),
        _ => vec![],
    }
}

pub fn may_make_pods(object: &Object) -> bool {
    !object.value["spec"]["replicas"].is_null() || !MAKES_NO_PODS.iter().any(|ending| object.id.kind.ends_with(ending))
}
