//! Gathers facts: from the cache what is free, from the API server and EC2 what the policy asks for.

use crate::{
    aws::Urgency,
    cluster::{errors::apart_from_denial, is_newer, read_parent},
    fleet::cluster::Cluster,
    model::{Budget, Claim, Eviction, Fault, Hint, InstanceId, Node, Pod, Provider, Task, Uid},
    policy::{Facts, Heartbeat, Need},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::Instant;
use tracing::debug;

/// While proofs are wanted, one comes about every second.
const CACHE_LAG: Duration = Duration::from_millis(1500);

impl Cluster {
    /// What the cache knows of the objects that a task points at. It makes no call.
    pub fn locate(&self, task: Task) -> Facts {
        let claim = if let Hint::Claim { name, uid } = &task.hint {
            self.cache.claims.named(name).filter(|claim| claim.meta.uid == *uid)
        } else {
            task.hint.instance().and_then(|id| self.cache.claims.keyed(id.as_str()).into_iter().next())
        };
        let mut facts = Facts::new(task, self.karpenter.state());
        self.set_claim(&mut facts, claim);
        facts.observed.held_claims = self.held_claims.load(Relaxed);
        facts
    }

    pub async fn read(&self, need: Need, facts: &mut Facts) -> Result<(), Fault> {
        match need {
            Need::Instance => self.read_instance(facts).await?,
            // A live read would undo what a dry run has pretended.
            Need::LiveClaim if facts.answers.dry_run => facts.observed.read_at.claim = Some(self.clock.now()),
            Need::LiveNode if facts.answers.dry_run => facts.observed.read_at.nodes = Some(self.clock.now()),
            Need::LiveClaim => self.reread_claim(facts).await?,
            Need::LiveNode => {
                // The cached claim may be from before its Node registered.
                if facts.claim().is_some_and(|claim| claim.node_name.is_none()) && facts.observed.node.is_none() {
                    self.reread_claim(facts).await?;
                }
                self.read_nodes(facts, vec![]).await?;
            }
            Need::CaughtUp => self.refresh_from_cache(facts, CACHE_LAG).await?,
            Need::Claims => {
                self.refresh_from_cache(facts, Duration::ZERO).await?;
                (facts.observed.claims, facts.observed.claims_are_listed) =
                    (Some(self.cache.claims.all().into()), false);
            }
            Need::ListedClaims => self.list_claims(facts).await?,
            Need::Claimless => facts.observed.claimless = Some(self.claimless(facts.order.is_some()).await?),
            Need::Pods => self.read_pods(facts).await?,
            Need::Budgets | Need::WatchedBudgets => self.read_budgets(need, facts).await?,
            Need::Coverage => self.read_coverage(facts).await,
            Need::KeptVolumes => self.read_kept_volumes(facts).await?,
            Need::Identity => facts.observed.identity = Some(self.identity().await?),
            Need::Protection => {
                let protection = self.ec2.protection(&instance_id(facts)?).await;
                if let Some(outage) = protection.as_ref().err().filter(|fault| fault.is_outage()) {
                    return Err(outage.clone());
                }
                facts.observed.protection = Some(protection);
            }
            Need::Heartbeat => self.read_heartbeat(facts).await?,
            Need::NodePool => self.read_nodepool(facts).await?,
            Need::Owners => self.read_owners(facts).await,
            Need::Says => self.read_says(facts).await?,
            Need::ZonalShifts => facts.observed.zonal_shifts = Some(self.zonal_shifts().await?),
            Need::Parent(lineage) => {
                let parent = read_parent(&*self.api, &lineage).await?;
                facts.observed.moves.parents.insert(lineage, parent);
                facts.observed.forget_moves();
            }
            Need::Restraints | Need::FreshRestraints => self.read_restraints(&need, facts).await?,
            Need::Moves | Need::CaughtUpMoves => self.read_moves(&need, facts).await?,
        }
        Ok(())
    }

    /// The bridge's cache may be ahead of ours. Where ours contradicts the message, the API server settles it.
    pub(super) async fn catch_up(&self, facts: &mut Facts) -> Result<(), Fault> {
        let claim_is_terminating = facts.claim().is_some_and(Claim::is_terminating);
        let node_is_deleted = facts.observed.node.as_ref().is_some_and(|node| node.meta.deleted.is_some());
        match facts.task.hint.clone() {
            Hint::Claim { name, uid } if !claim_is_terminating && !self.cache.has_vanished(&uid) => {
                self.read_claim(facts, &name, &uid).await
            }
            Hint::Follow { .. } | Hint::Orphan { .. } if facts.claim().is_some() => self.reread(facts).await,
            Hint::Node { instance: Some(_), .. } if !node_is_deleted => self.read_nodes(facts, vec![]).await,
            Hint::Claim { .. }
            | Hint::Follow { .. }
            | Hint::Orphan { .. }
            | Hint::Node { .. }
            | Hint::StateChange { .. }
            | Hint::Warning { .. }
            | Hint::Maintenance { .. }
            | Hint::Rebalance { .. } => Ok(()),
        }
    }

    /// After a conflict.
    pub(super) async fn reread(&self, facts: &mut Facts) -> Result<(), Fault> {
        let had_nodes: Vec<_> = facts.nodes().map(|node| node.meta.name.clone()).collect();
        self.reread_claim(facts).await?;
        facts.observed.read_at.nodes = None;
        facts.observed.claims = None;
        facts.observed.heartbeat = None;
        facts.observed.moves.elsewhere_is_caught_up = false;
        if !had_nodes.is_empty() && facts.instance_id().is_some() {
            self.read_nodes(facts, had_nodes).await?;
        }
        Ok(())
    }

    /// Also takes from the cache the instance's other claim and its Nodes.
    fn set_claim(&self, facts: &mut Facts, claim: Option<Arc<Claim>>) {
        let id = claim.as_ref().map_or(facts.task.hint.instance(), |claim| claim.instance()).cloned();
        if facts.instance_id() != id.as_ref() {
            facts.start_over();
        }
        facts.observed.claim = claim;
        facts.observed.read_at.nodes = None;
        let Some(id) = id else { return };

        let is_other_live_claim = |other: &&Arc<Claim>| {
            let is_other = facts.claim().is_some_and(|claim| claim.meta.uid != other.meta.uid);
            is_other && other.instance() == Some(&id) && other.meta.deleted.is_none()
        };
        let cached = self.cache.claims.keyed(id.as_str());
        let listed = facts.observed.claims.as_deref().filter(|_| facts.observed.claims_are_listed);
        let other = cached.iter().chain(listed.into_iter().flatten()).find(is_other_live_claim);
        facts.observed.other_claim = other.map(|other| other.meta.name.clone());

        let names = node_names(facts);
        let mut nodes = self.cache.nodes.keyed(id.as_str());
        nodes.sort_by_key(|node| names.iter().position(|name| *name == node.meta.name).unwrap_or(usize::MAX));
        self.set_nodes(facts, nodes);
    }

    fn set_nodes(&self, facts: &mut Facts, nodes: Vec<Arc<Node>>) {
        // Whoever has changed its list of moves may have changed a pod too.
        let is_same = |known: &Node, node: &Node| known.meta.uid == node.meta.uid && known.moves() == node.moves();
        let is_new = |node: &Arc<Node>| facts.nodes().all(|known| !is_same(known, node));
        if nodes.iter().any(is_new) {
            facts.observed.forget_pods();
            facts.observed.owners = None;
            facts.observed.kept_volumes = None;
            facts.observed.heartbeat = None;
        }
        facts.observed.attachments =
            nodes.iter().flat_map(|node| self.cache.attachments.keyed(&node.meta.name)).collect();
        facts.set_nodes(nodes);
    }

    async fn reread_claim(&self, facts: &mut Facts) -> Result<(), Fault> {
        let Some(claim) = facts.observed.claim.clone() else { return Ok(()) };
        self.read_claim(facts, &claim.meta.name, &claim.meta.uid).await
    }

    async fn read_claim(&self, facts: &mut Facts, name: &str, uid: &Uid) -> Result<(), Fault> {
        let asked_at = self.clock.now();
        let claim = self.api.claim(name).await?;
        self.set_claim(facts, claim.filter(|claim| claim.meta.uid == *uid).map(Arc::new));
        facts.observed.read_at.claim = Some(asked_at);
        Ok(())
    }

    /// A name only says where to look: a Node counts if it has our instance id.
    async fn read_nodes(&self, facts: &mut Facts, further_names: Vec<String>) -> Result<(), Fault> {
        let asked_at = self.clock.now();
        let is_ours = |node: &Node| node.instance().is_some() && node.instance() == facts.instance_id();
        let (mut asked, mut found) = (BTreeSet::new(), vec![]);
        for name in node_names(facts).into_iter().chain(further_names) {
            if asked.insert(name.clone()) {
                found.extend(self.api.node(&name).await?.filter(is_ours).map(Arc::new));
            }
        }
        self.set_nodes(facts, found);
        facts.observed.read_at.nodes = Some(asked_at);
        Ok(())
    }

    /// In a large cluster the list takes longer than evidence may age, so the watch covers the time since it began.
    async fn list_claims(&self, facts: &mut Facts) -> Result<(), Fault> {
        let unseen = self.claims_unseen_by_the_watch().await?;
        self.refresh_from_cache(facts, CACHE_LAG).await?;
        let mut claims = self.cache.claims.all();
        claims.retain(|cached| unseen.iter().all(|listed| listed.meta.uid != cached.meta.uid));
        claims.extend(unseen.iter().filter_map(|listed| self.latest(listed.clone())));
        (facts.observed.claims, facts.observed.claims_are_listed) = (Some(claims.into()), true);
        // Its usage is to be counted from these.
        facts.observed.nodepool = None;
        self.set_claim(facts, facts.observed.claim.clone());
        Ok(())
    }

    /// Waits until the cache is at most `lag` behind, and takes from it what is newer than the facts.
    async fn refresh_from_cache(&self, facts: &mut Facts, lag: Duration) -> Result<(), Fault> {
        let now = Instant::now();
        let as_of = self.cache.until_caught_up(now.checked_sub(lag).unwrap_or(now)).await?;
        if !facts.answers.dry_run {
            let claim = facts.observed.claim.clone().and_then(|claim| self.latest(claim));
            self.set_claim(facts, claim);
        }
        facts.observed.read_at.cache = Some(self.clock.time_of(as_of));
        Ok(())
    }

    fn latest(&self, claim: Arc<Claim>) -> Option<Arc<Claim>> {
        if self.cache.has_vanished(&claim.meta.uid) {
            return None;
        }
        let newer = self.cache.claims.named(&claim.meta.name).filter(|cached| is_newer(&**cached, &claim));
        Some(newer.unwrap_or(claim))
    }

    async fn read_pods(&self, facts: &mut Facts) -> Result<(), Fault> {
        let asked_at = self.clock.now();
        let (mut pods, mut versions) = (vec![], vec![]);
        for node in facts.nodes() {
            let list = self.api.pods(&node.meta.name).await?;
            pods.extend(list.pods);
            versions.push(list.version);
        }
        facts.observed.pods_version = versions.pop().filter(|_| versions.is_empty());
        facts.observed.pods = Some(pods);
        facts.observed.read_at.pods = Some(asked_at);
        // Only a read after the list shows that these pods were this Node's and not a namesake's.
        facts.observed.read_at.nodes = None;
        Ok(())
    }

    async fn read_budgets(&self, need: Need, facts: &mut Facts) -> Result<(), Fault> {
        let pods = facts.observed.pods.as_deref().unwrap_or_default();
        let namespaces: BTreeSet<_> = pods.iter().map(|pod| &pod.namespace).collect();
        let mut budgets = vec![];
        for namespace in namespaces {
            if need == Need::WatchedBudgets && self.cache.budgets.feed.is_current() {
                budgets.extend(self.cache.budgets.keyed(namespace).into_iter().map(Arc::unwrap_or_clone));
            } else {
                budgets.extend(self.api.budgets(namespace).await?);
            }
        }
        (facts.observed.budgets, facts.observed.budgets_have_coverage) = (Some(budgets), false);
        Ok(())
    }

    /// It only improves a message, so a read that fails leaves that without its fix.
    async fn read_coverage(&self, facts: &mut Facts) {
        let pods = facts.observed.pods.as_deref().unwrap_or_default();
        let budgets = facts.observed.budgets.as_deref_mut().unwrap_or_default();
        let mut holding: BTreeSet<_> = pods.iter().flat_map(|pod| Budget::holding(pod, budgets)).collect();
        // One that was open when it was read may have refused an eviction since.
        let is_refused = |pod: &&Pod| matches!(facts.answers.evictions.get(&pod.uid), Some(Eviction::Budget { .. }));
        for pod in pods.iter().filter(is_refused) {
            holding.extend(budgets.iter().position(|budget| budget.governs(pod)));
        }
        for index in holding {
            let coverage = self.workloads.coverage(&*self.api, &budgets[index]).await;
            budgets[index].coverage = coverage.inspect_err(|fault| debug!(%fault, "cannot read a budget's pods")).ok();
        }
        facts.observed.budgets_have_coverage = true;
        facts.observed.forget_moves();
    }

    async fn read_heartbeat(&self, facts: &mut Facts) -> Result<(), Fault> {
        let (read_at, mut last) = (self.clock.now(), None);
        for node in facts.nodes() {
            last = last.max(self.api.freshest_lease(&node.meta.name).await?.map(|renewal| renewal.at));
        }
        facts.observed.heartbeat = Some(Heartbeat { last, read_at });
        Ok(())
    }

    async fn read_owners(&self, facts: &mut Facts) {
        let label = self.policy.owner_label.as_deref().unwrap_or_default();
        let pods = facts.observed.pods.as_deref().unwrap_or_default();
        let namespaces: BTreeSet<_> = pods.iter().map(|pod| pod.namespace.clone()).collect();
        facts.observed.owners = Some(self.known_owners.of_all(namespaces, label, &*self.api).await);
    }

    /// Live, since a tenant may have answered a warning a moment ago.
    async fn read_says(&self, facts: &mut Facts) -> Result<(), Fault> {
        let namespaces: BTreeSet<_> = facts.observed.pods.iter().flatten().map(|pod| pod.namespace.clone()).collect();
        let mut says = BTreeMap::new();
        for namespace in namespaces {
            let say = self.api.namespace_say(&namespace).await?;
            says.insert(namespace, say);
        }
        facts.observed.says = Some(says);
        Ok(())
    }

    async fn read_nodepool(&self, facts: &mut Facts) -> Result<(), Fault> {
        let name = facts.claim().and_then(|claim| claim.nodepool.clone());
        let pool = apart_from_denial(self.api.nodepools().await)?.map(|pools| {
            let pool = pools.iter().find(|pool| Some(&pool.name) == name.as_ref())?;
            let claims = facts.observed.claims.clone().unwrap_or_else(|| self.cache.claims.all().into());
            Some(self.cache.with_usage(pool, &claims, self.clock.now()))
        });
        facts.observed.nodepool = Some(pool);
        Ok(())
    }

    async fn read_kept_volumes(&self, facts: &mut Facts) -> Result<(), Fault> {
        let now = self.clock.now();
        let mut volumes = vec![];
        for pod in facts.observed.pods.as_deref().unwrap_or_default() {
            if pod.stays(now) {
                for claim in &pod.volume_claims {
                    volumes.extend(self.api.volume(&pod.namespace, claim).await?);
                }
            }
        }
        facts.observed.kept_volumes = Some(volumes);
        Ok(())
    }

    async fn read_instance(&self, facts: &mut Facts) -> Result<(), Fault> {
        // A second look within a pass is for a call that is waiting to go out.
        let urgency =
            if can_wait(facts) && !facts.observed.described_before { Urgency::Troubled } else { Urgency::Prompt };
        let zone = facts.provider().and_then(Provider::zone);
        let (description, asked_at) = self.ec2.describe(&instance_id(facts)?, zone, urgency).await?;
        facts.observed.description = Some((description, self.clock.time_of(asked_at)));
        facts.observed.described_before = true;
        facts.observed.read_at.claim = None;
        if facts.prove_identity(&self.policy.cluster) {
            self.identity_check.note_match();
        }
        Ok(())
    }
}

/// Whether this is only another look, by the clock, at something that is blocked or failing.
fn can_wait(facts: &Facts) -> bool {
    let is_blocked = facts.claim().is_some_and(|claim| claim.conditions.block_reason().is_some());
    facts.task.repeat && !facts.task.hint.is_event() && (is_blocked || facts.was_in_trouble())
}

fn instance_id(facts: &Facts) -> Result<InstanceId, Fault> {
    facts.instance_id().cloned().ok_or_else(|| Fault::permanent("there is no instance id to look up"))
}

/// The names under which the instance's Nodes may be found, best first.
fn node_names(facts: &Facts) -> Vec<String> {
    let claimed = facts.claim().and_then(|claim| claim.node_name.as_ref());
    let known = facts.nodes().map(|node| &node.meta.name);
    let hinted = if let Hint::Node { name, .. } = &facts.task.hint { Some(name) } else { None };
    claimed.into_iter().chain(known).chain(hinted).cloned().collect()
}
