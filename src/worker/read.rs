//! Gathers facts: from the cache what is free, from the API server and EC2 what `decide` asks for.

use super::Engine;
use crate::{
    batch::{Call, Shape},
    cluster::Api,
    termination::{Claim, Facts, Fault, Hint, Identity, InstanceId, Mismatch, Need, Node, Provider, Task, Uid, secs},
};
use async_trait::async_trait;
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::Instant;

/// Passes that want the list of all claims at about the same time share one.
pub const LIST: Shape = Shape { size: 1000, linger: Duration::ZERO, spacing: secs(1), in_flight: 1 };
const UNMATCHED_FOR: Duration = secs(4);
/// One match is enough, and a cluster with none among this many has none.
const IDENTITY_SAMPLE: usize = 200;

pub struct ClaimLists(pub Arc<dyn Api>);

#[async_trait]
impl Call for ClaimLists {
    type Item = ();
    type Reply = Arc<[Arc<Claim>]>;

    async fn call(&self, askers: Vec<()>) -> Vec<Result<Self::Reply, Fault>> {
        vec![self.0.claims().await.map(|claims| claims.into_iter().map(Arc::new).collect()); askers.len()]
    }
}

impl Engine {
    /// What the cache knows of the objects that a task points at. It makes no call.
    pub fn locate(&self, task: Task) -> Facts {
        let mut facts = Facts::new(task, *self.karpenter.lock());
        let claim = match &facts.task.hint {
            Hint::Claim { name, uid } => self.cache.claims.named(name).filter(|claim| claim.meta.uid == *uid),
            hint => hint.instance().and_then(|id| self.cache.claims.keyed(id.as_str()).into_iter().next()),
        };
        self.set_claim(&mut facts, claim);
        facts
    }

    fn set_claim(&self, facts: &mut Facts, claim: Option<Arc<Claim>>) {
        let before = facts.instance_id().cloned();
        (facts.claim, facts.node) = (claim, None);
        if facts.instance_id() != before.as_ref() {
            // What the pass has learned is about another instance.
            *facts = Facts {
                claim: facts.claim.take(),
                order: facts.order,
                ..Facts::new(facts.task.clone(), facts.karpenter)
            };
        }
        let Some(id) = facts.instance_id().cloned() else { return };
        let is_rival = |other: &Arc<Claim>| {
            other.meta.deleted.is_none() && facts.claim.as_ref().is_some_and(|claim| claim.meta.uid != other.meta.uid)
        };
        facts.rival =
            self.cache.claims.keyed(id.as_str()).into_iter().find(is_rival).map(|rival| rival.meta.name.clone());
        let nodes = self.cache.nodes.keyed(id.as_str());
        let preferred = node_names(facts).into_iter().find_map(|name| nodes.iter().find(|node| node.meta.name == name));
        self.set_node(facts, preferred.or(nodes.first()).cloned());
    }

    fn set_node(&self, facts: &mut Facts, node: Option<Arc<Node>>) {
        facts.attachments = node.as_ref().map(|node| self.cache.attachments.keyed(&node.meta.name)).unwrap_or_default();
        facts.node = node;
    }

    /// The bridge's cache may be ahead of ours. Where ours contradicts the message, the API server settles it.
    pub async fn catch_up(&self, facts: &mut Facts) -> Result<(), Fault> {
        match facts.task.hint.clone() {
            Hint::Claim { name, uid }
                if !self.cache.has_vanished(&uid)
                    && !facts.claim.as_ref().is_some_and(|claim| claim.is_terminating()) =>
            {
                self.read_claim(facts, &name, &uid).await
            }
            Hint::Follow { .. } | Hint::Orphan { .. } if facts.claim.is_some() => self.reread(facts).await,
            Hint::Node { instance: Some(_), .. }
                if facts.node.as_ref().is_none_or(|node| node.meta.deleted.is_none()) =>
            {
                self.read_node(facts).await
            }
            _ => Ok(()),
        }
    }

    /// After a conflict.
    pub(super) async fn reread(&self, facts: &mut Facts) -> Result<(), Fault> {
        let had_node = facts.node.clone();
        if let Some(claim) = facts.claim.clone() {
            self.read_claim(facts, &claim.meta.name, &claim.meta.uid).await?;
        }
        (facts.node_is_live, facts.claims) = (false, None);
        if had_node.is_some() && facts.instance_id().is_some() {
            facts.node = had_node;
            self.read_node(facts).await?;
        }
        Ok(())
    }

    async fn read_claim(&self, facts: &mut Facts, name: &str, uid: &Uid) -> Result<(), Fault> {
        let claim = if name.is_empty() { None } else { self.api.claim(name).await? };
        self.set_claim(facts, claim.filter(|claim| claim.meta.uid == *uid).map(Arc::new));
        Ok(())
    }

    /// A name only says where to look: the Node counts if it has our instance id.
    async fn read_node(&self, facts: &mut Facts) -> Result<(), Fault> {
        let mut found = None;
        for name in node_names(facts) {
            found = self
                .api
                .node(&name)
                .await?
                .filter(|node| node.instance().is_some() && node.instance() == facts.instance_id());
            if found.is_some() {
                break;
            }
        }
        self.set_node(facts, found.map(Arc::new));
        facts.node_is_live = true;
        Ok(())
    }

    pub async fn read(&self, need: Need, facts: &mut Facts) -> Result<(), Fault> {
        let id = facts.instance_id().cloned().ok_or_else(|| Fault::permanent("there is no instance id to look up"));
        match need {
            Need::Instance => {
                let asked_at = self.clock.now();
                facts.sighting = Some((self.cloud.sight(&id?).await?, asked_at));
                let in_cluster = facts.claim.is_some() || facts.node.is_some();
                if in_cluster && facts.instance().is_some_and(|instance| instance.is_in(&self.policy.cluster)) {
                    self.matched.store(true, Relaxed);
                }
            }
            Need::LiveNode if facts.pretended => facts.node_is_live = true,
            Need::LiveNode => {
                // The cached claim may be from before its Node registered.
                if let Some(claim) =
                    facts.claim.clone().filter(|claim| claim.node_name.is_none() && facts.node.is_none())
                {
                    self.read_claim(facts, &claim.meta.name, &claim.meta.uid).await?;
                }
                self.read_node(facts).await?;
            }
            Need::Pods => {
                let name = facts.node.as_ref().map(|node| node.meta.name.clone()).unwrap_or_default();
                facts.pods = Some(self.api.pods(&name).await?);
                // Only a read after the list shows that these pods were this Node's and not a namesake's.
                facts.node_is_live = false;
            }
            Need::Budgets => {
                let pods = facts.pods.as_deref().unwrap_or_default();
                let mut budgets = vec![];
                for namespace in pods.iter().map(|pod| &pod.namespace).collect::<BTreeSet<_>>() {
                    budgets.extend(self.api.budgets(namespace, pods).await?);
                }
                facts.budgets = Some(budgets);
            }
            Need::KeptVolumes => {
                let (now, mut volumes) = (self.clock.now(), vec![]);
                for pod in facts.pods.iter().flatten() {
                    for claim in if pod.stays(now) { &pod.volume_claims[..] } else { &[] } {
                        volumes.extend(self.api.volume(&pod.namespace, claim).await?);
                    }
                }
                facts.kept_volumes = Some(volumes);
            }
            Need::Identity => facts.identity = Some(self.identity().await?),
            Need::Claims => facts.claims = Some(self.claim_lists.submit(()).await?),
            // This only improves an explanation, so it may fail, and its permission is optional.
            Need::Protection => facts.protected = Some(self.cloud.is_protected(&id?).await.unwrap_or(false)),
        }
        Ok(())
    }

    /// Not the list that passes share: that gives up after a minute, and a very large cluster takes longer.
    pub async fn fresh_claims(&self) -> Result<Vec<Arc<Claim>>, Fault> {
        Ok(self.api.claims().await?.into_iter().map(Arc::new).collect())
    }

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
        let ids: BTreeSet<InstanceId> = providers().filter_map(|provider| provider.instance().cloned()).collect();
        let visible = self.cloud.visible(&Vec::from_iter(ids)).await?;
        let (cluster, region) = (&self.policy.cluster, &self.policy.region);
        if visible.iter().any(|instance| instance.is_in(cluster)) {
            return Ok(Identity::Matched);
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

/// The names under which the instance's Node may be found, best first.
fn node_names(facts: &Facts) -> Vec<String> {
    let hinted = if let Hint::Node { name, .. } = &facts.task.hint { Some(name) } else { None };
    let claimed = facts.claim.as_ref().and_then(|claim| claim.node_name.as_ref());
    let mut names: Vec<_> =
        [claimed, facts.node.as_ref().map(|node| &node.meta.name), hinted].into_iter().flatten().cloned().collect();
    names.retain(|name| !name.is_empty());
    names.dedup();
    names
}
