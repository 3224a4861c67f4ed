//! Gathers facts: from the cache what is free, from the API server and EC2 what `decide` asks for.

use super::Engine;
use crate::{
    cloud::Urgency,
    cluster::is_newer,
    termination::{Claim, Code, Facts, Fault, Hint, InstanceId, Need, Node, Provider, Task, Uid, ZonalShifts, secs},
};
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::Instant;
use tracing::warn;

/// While proofs are wanted, one comes about every second.
const CACHE_LAG: Duration = Duration::from_millis(1500);
const ZONAL_SHIFTS_FOR: Duration = secs(5);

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

    /// Also takes its rival and its Nodes from the cache.
    fn set_claim(&self, facts: &mut Facts, claim: Option<Arc<Claim>>) {
        let id = claim.as_ref().map_or(facts.task.hint.instance(), |claim| claim.instance()).cloned();
        if facts.instance_id() != id.as_ref() {
            // What the pass has learned is about another instance.
            *facts = Facts { order: facts.order, ..Facts::new(facts.task.clone(), facts.karpenter) };
        }
        (facts.claim, facts.read_at.nodes) = (claim, None);
        let Some(id) = id else { return };
        let is_rival = |other: &Arc<Claim>| {
            other.meta.deleted.is_none() && facts.claim.as_ref().is_some_and(|claim| claim.meta.uid != other.meta.uid)
        };
        facts.rival =
            self.cache.claims.keyed(id.as_str()).into_iter().find(is_rival).map(|rival| rival.meta.name.clone());
        let (mut nodes, names) = (self.cache.nodes.keyed(id.as_str()), node_names(facts));
        nodes.sort_by_key(|node| names.iter().position(|name| *name == node.meta.name).unwrap_or(usize::MAX));
        self.set_nodes(facts, nodes);
    }

    fn set_nodes(&self, facts: &mut Facts, nodes: Vec<Arc<Node>>) {
        if nodes.iter().any(|new| facts.nodes().all(|old| old.meta.uid != new.meta.uid)) {
            (facts.pods, facts.read_at.pods, facts.budgets, facts.kept_volumes) = (None, None, None, None);
        }
        facts.attachments = nodes.iter().flat_map(|node| self.cache.attachments.keyed(&node.meta.name)).collect();
        facts.set_nodes(nodes);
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
                self.read_nodes(facts).await
            }
            _ => Ok(()),
        }
    }

    /// After a conflict.
    pub(super) async fn reread(&self, facts: &mut Facts) -> Result<(), Fault> {
        let had_nodes: Vec<_> = facts.nodes().map(|node| node.meta.name.clone()).collect();
        self.reread_claim(facts).await?;
        (facts.read_at.nodes, facts.claims) = (None, None);
        if !had_nodes.is_empty() && facts.instance_id().is_some() {
            self.read_nodes_named(facts, had_nodes).await?;
        }
        Ok(())
    }

    async fn reread_claim(&self, facts: &mut Facts) -> Result<(), Fault> {
        let Some(claim) = facts.claim.clone() else { return Ok(()) };
        self.read_claim(facts, &claim.meta.name, &claim.meta.uid).await
    }

    async fn read_claim(&self, facts: &mut Facts, name: &str, uid: &Uid) -> Result<(), Fault> {
        let asked_at = self.clock.now();
        let claim = self.api.claim(name).await?;
        self.set_claim(facts, claim.filter(|claim| claim.meta.uid == *uid).map(Arc::new));
        facts.read_at.claim = Some(asked_at);
        Ok(())
    }

    async fn read_nodes(&self, facts: &mut Facts) -> Result<(), Fault> {
        self.read_nodes_named(facts, vec![]).await
    }

    /// A name only says where to look: a Node counts if it has our instance id.
    async fn read_nodes_named(&self, facts: &mut Facts, further: Vec<String>) -> Result<(), Fault> {
        let (asked_at, mut asked, mut found) = (self.clock.now(), BTreeSet::new(), vec![]);
        for name in node_names(facts).into_iter().chain(further).filter(|name| asked.insert(name.clone())) {
            let is_ours = |node: &Node| node.instance().is_some() && node.instance() == facts.instance_id();
            found.extend(self.api.node(&name).await?.filter(is_ours).map(Arc::new));
        }
        self.set_nodes(facts, found);
        facts.read_at.nodes = Some(asked_at);
        Ok(())
    }

    /// Waits until the cache is caught up to `since`, and takes from it what is newer than the facts.
    async fn refresh_from_cache(&self, facts: &mut Facts, since: Instant) -> Result<(), Fault> {
        let as_of = self.cache.until_caught_up(since).await?;
        if !facts.pretended {
            let claim = facts.claim.clone().filter(|claim| !self.cache.has_vanished(&claim.meta.uid)).map(|claim| {
                self.cache.claims.named(&claim.meta.name).filter(|cached| is_newer(&**cached, &claim)).unwrap_or(claim)
            });
            self.set_claim(facts, claim);
        }
        facts.read_at.cache = Some(self.clock.time_of(as_of));
        Ok(())
    }

    pub async fn read(&self, need: Need, facts: &mut Facts) -> Result<(), Fault> {
        let id = facts.instance_id().cloned().ok_or_else(|| Fault::permanent("there is no instance id to look up"));
        match need {
            Need::Instance => self.sight(&id?, facts).await?,
            Need::LiveClaim if facts.pretended => facts.read_at.claim = Some(self.clock.now()),
            Need::LiveClaim => self.reread_claim(facts).await?,
            Need::LiveNode if facts.pretended => facts.read_at.nodes = Some(self.clock.now()),
            Need::LiveNode => {
                // The cached claim may be from before its Node registered.
                if facts.claim.as_ref().is_some_and(|claim| claim.node_name.is_none()) && facts.node.is_none() {
                    self.reread_claim(facts).await?;
                }
                self.read_nodes(facts).await?;
            }
            Need::CaughtUp => {
                let now = Instant::now();
                self.refresh_from_cache(facts, now.checked_sub(CACHE_LAG).unwrap_or(now)).await?
            }
            Need::Claims => {
                self.refresh_from_cache(facts, Instant::now()).await?;
                facts.claims = Some(self.cache.claims.all().into());
            }
            Need::Pods => {
                let (asked_at, mut pods) = (self.clock.now(), vec![]);
                for node in facts.nodes() {
                    pods.extend(self.api.pods(&node.meta.name).await?);
                }
                (facts.pods, facts.read_at.pods) = (Some(pods), Some(asked_at));
                // Only a read after the list shows that these pods were this Node's and not a namesake's.
                facts.read_at.nodes = None;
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
            Need::Protection => {
                facts.protection = Some(match self.cloud.protection(&id?).await {
                    Err(fault) if fault.is_outage() => return Err(fault),
                    // This only improves an explanation, so its permission is optional.
                    answer => answer.unwrap_or_default(),
                })
            }
            Need::ZonalShifts => facts.zonal_shifts = Some(self.zonal_shifts().await?),
        }
        Ok(())
    }

    async fn sight(&self, id: &InstanceId, facts: &mut Facts) -> Result<(), Fault> {
        // A second look within a pass is for a call that is waiting to go out.
        let can_wait = facts.was_in_trouble() && !facts.sighted_before && !facts.task.hint.is_event();
        let urgency = if can_wait { Urgency::Troubled } else { Urgency::Prompt };
        let (sighting, asked_at) = self.cloud.sight(id, facts.provider().and_then(Provider::zone), urgency).await?;
        (facts.sighting, facts.read_at.claim) = (Some((sighting, self.clock.time_of(asked_at))), None);
        facts.sighted_before = true;
        let in_cluster = facts.claim.is_some() || facts.node.is_some();
        if in_cluster && facts.instance().is_some_and(|instance| instance.is_in(&self.policy.cluster)) {
            self.matched.store(true, Relaxed);
        }
        Ok(())
    }

    /// What Karpenter's Events say now, with what was known before.
    pub async fn zonal_shifts(&self) -> Result<ZonalShifts, Fault> {
        let mut read_at = self.zonal_shifts_read_at.lock().await;
        if read_at.is_none_or(|at| at.elapsed() > ZONAL_SHIFTS_FOR) {
            match self.api.zonal_shifts().await {
                Ok(news) => self.zonal_shifts.lock().learn(news, self.clock.now()),
                // A fleet that is upgraded with its old RBAC keeps working.
                Err(fault) if fault.code == Code::Denied && read_at.is_some() => {}
                Err(fault) if fault.code == Code::Denied => {
                    warn!(%fault, "cannot list Events, so zonal shifts are not seen")
                }
                Err(fault) => return Err(fault),
            }
            *read_at = Some(Instant::now());
        }
        Ok(self.zonal_shifts.lock().clone())
    }

    /// Adds what other replicas have seen, and returns all that is known.
    pub(super) fn remember_zonal_shifts(&self, seen: ZonalShifts) -> ZonalShifts {
        let mut known = self.zonal_shifts.lock();
        known.merge(seen, self.clock.now());
        known.clone()
    }

    /// A consistent list.
    pub async fn fresh_claims(&self) -> Result<Vec<Arc<Claim>>, Fault> {
        Ok(self.api.claims().await?.into_iter().map(Arc::new).collect())
    }
}

/// The names under which the instance's Nodes may be found, best first.
fn node_names(facts: &Facts) -> Vec<String> {
    let hinted = if let Hint::Node { name, .. } = &facts.task.hint { Some(name) } else { None };
    let claimed = facts.claim.as_ref().and_then(|claim| claim.node_name.as_ref());
    claimed.into_iter().chain(facts.nodes().map(|node| &node.meta.name)).chain(hinted).cloned().collect()
}
