//! Gathers the evidence that the credentials, the region, the kubeconfig and the cluster name belong together.

use super::Engine;
use crate::termination::{Fault, Identity, Instance, Mismatch, Node, Provider, Sighting, secs};
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::Instant;

const UNMATCHED_FOR: Duration = secs(4);
/// One match is enough, and a cluster with none among this many has none.
const IDENTITY_SAMPLE: usize = 200;

impl Engine {
    pub async fn identity(&self) -> Result<Identity, Fault> {
        let mut unmatched = self.unmatched.lock().await;
        if self.matched.load(Relaxed) {
            return Ok(Identity::Matched);
        }
        if let Some((identity, _)) = unmatched.as_ref().filter(|(_, at)| at.elapsed() < UNMATCHED_FOR) {
            return Ok(identity.clone());
        }
        let identity = self.compare_identity().await?;
        self.matched.fetch_or(identity == Identity::Matched, Relaxed);
        *unmatched = Some((identity.clone(), Instant::now()));
        Ok(identity)
    }

    async fn compare_identity(&self) -> Result<Identity, Fault> {
        let (mut claims, mut nodes) = (self.cache.claims.all(), self.cache.nodes.all());
        // Those most likely to be alive come first.
        nodes.sort_by_key(|node| node.unready_since.is_some());
        claims.sort_by_key(|claim| claim.is_terminating());
        let providers = || {
            nodes
                .iter()
                .map(|node| &node.provider)
                .take(IDENTITY_SAMPLE)
                .chain(claims.iter().map(|claim| &claim.provider).take(IDENTITY_SAMPLE))
        };
        let instances: Vec<_> =
            providers().filter_map(|provider| Some((provider.instance()?, provider.zone()))).collect();
        let sightings = self.cloud.sight_all(&instances).await;
        let visible: Vec<&Instance> = sightings.iter().flatten().filter_map(Sighting::instance).collect();
        let (cluster, region) = (&self.policy.cluster, &self.policy.region);
        if visible.iter().any(|instance| instance.is_in(cluster)) {
            return Ok(Identity::Matched);
        }
        // One zone's failure does not matter to a match, but without one it could be hiding it.
        if let Some(fault) = sightings.iter().find_map(|sighting| sighting.as_ref().err()) {
            return Err(fault.clone());
        }
        let other_cluster = visible.iter().find_map(|instance| {
            Some(Mismatch::Cluster { instance: instance.id.clone(), owner: instance.other_owner(cluster)? })
        });
        let other_region =
            || providers().find_map(|provider| Some(Mismatch::Region { zone: provider.zone_outside(region)?.into() }));
        let is_invisible = |node: &&Arc<Node>| match &node.provider {
            Provider::Ec2 { instance: id, .. } => visible.iter().all(|instance| instance.id != *id),
            // Fargate and hybrid Nodes have no instance. Any other provider means another kind of cluster.
            Provider::Invalid(text) => !text.starts_with("aws://") && !text.starts_with("eks-hybrid://"),
            Provider::Unset => true,
        };
        let other_account =
            || nodes.iter().take(IDENTITY_SAMPLE).filter(|node| node.unready_since.is_none()).find(is_invisible);
        let mismatch = other_cluster
            .or_else(other_region)
            .or_else(|| Some(Mismatch::Account { node: other_account()?.meta.name.clone() }));
        Ok(Identity::Unmatched { account: self.account_confirmed.load(Relaxed), mismatch })
    }
}
