//! The reads that only a move needs.

use super::{
    Api, Call, Kube, Selection,
    client::{NAMESPACES, escaped},
    errors::apart_from_denial,
    wire::{Namespace, PodObject, Selecting, VolumeClaim},
};
use crate::model::{Deployment, Fault, Lineage, Parent, Restraints, Workload};
use jiff::Timestamp;

const SELECTING: [(&str, &str, &str); 2] =
    [("Service", "/api/v1", "services"), ("NetworkPolicy", "/apis/networking.k8s.io/v1", "networkpolicies")];

impl Kube {
    pub(super) async fn whole_deployment(&self, namespace: &str, name: &str) -> Result<Option<Deployment>, Fault> {
        let (core, apps) = ("/api/v1/namespaces", "/apis/apps/v1/namespaces");
        let path = |group: &str, kind: &str| format!("{group}/{}/{kind}", escaped(namespace));
        let Some(mut deployment) = self.get_named::<Deployment>(&path(apps, "deployments"), name).await? else {
            return Ok(None);
        };
        for claim in &deployment.volume_claims {
            let found: Option<VolumeClaim> = self.get_named(&path(core, "persistentvolumeclaims"), claim).await?;
            if !found.is_some_and(|found| found.serves_many_nodes()) {
                deployment.single_node_volume = Some(claim.clone());
            }
        }
        let selector = deployment.selector.to_string();
        let take = |pod: PodObject| deployment.pods.extend(pod.replica_of(name));
        self.for_each(Call::LIST, &path(core, "pods"), Selection::Label(&selector), take).await?;
        Ok(Some(deployment))
    }

    /// Those of one namespace, or of all. It holds one page at a time, and keeps only the few objects that matter.
    pub async fn restraints_in(&self, namespace: Option<&str>) -> Result<Restraints, Fault> {
        let mut restraints = Restraints::default();
        let scope = namespace.map_or(String::new(), |name| format!("/namespaces/{}", escaped(name)));
        for (kind, group, plural) in SELECTING {
            let take = |object: Selecting| restraints.selectors.extend(object.hash_selectors(kind));
            self.for_each(Call::LIST, &format!("{group}{scope}/{plural}"), Selection::All, take).await?;
        }
        let take = |one: Namespace| restraints.refusing_namespaces.extend(one.name_if_it_refuses_moves());
        match namespace {
            Some(name) => self.get_named(NAMESPACES, name).await?.into_iter().for_each(take),
            None => _ = self.for_each(Call::LIST, NAMESPACES, Selection::All, take).await?,
        }
        Ok(restraints)
    }
}

pub async fn read_parent(api: &dyn Api, Lineage { namespace, deployment, hash }: &Lineage) -> Result<Parent, Fault> {
    let read = async {
        let replica_set = Workload { kind: "ReplicaSet".into(), name: format!("{deployment}-{hash}") };
        if let Some(mut found) = api.deployment(namespace, deployment).await?.filter(|found| !found.is_going) {
            let has_pods = found.pods.iter().any(|pod| pod.hash == *hash);
            found.has_the_replica_set = has_pods || api.workload(namespace, &replica_set).await?.is_some();
            return Ok(Parent::Deployment(Box::new(found)));
        }
        let is_orphaned = api.workload(namespace, &replica_set).await?.is_some_and(|spec| spec.manager.is_none());
        Ok(if is_orphaned { Parent::OrphanedReplicaSet } else { Parent::Gone })
    };
    Ok(apart_from_denial(read.await)?.unwrap_or_else(Parent::Unknown))
}

pub async fn read_restraints(api: &dyn Api, karpenter_lease: &str, now: Timestamp) -> Result<Restraints, Fault> {
    // A Lease that may not be read could be a fresh one.
    let lease = apart_from_denial(api.freshest_lease(karpenter_lease).await)?;
    let karpenter_runs = lease.map_or(true, |lease| lease.is_some_and(|lease| lease.is_fresh(now)));
    Ok(Restraints { karpenter_runs, ..api.restraints().await? })
}
