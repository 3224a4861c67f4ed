//! The survey of drifted claims, and which of them to roll next. The leader and the commands share both.

use super::cluster::Cluster;
use crate::{
    cluster::{
        Api, Cache,
        census::{self, Shown},
        errors::apart_from_denial,
    },
    model::{Budgets, Claim, Fault, NodePool, Uid, secs},
    policy::{Bar, Gate, Outlook, Policy, RollOrder, Room},
    report::{Drift, DriftCensus, Surroundings},
};
use jiff::Timestamp;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;
use tracing::debug;

/// A survey may list every pod, so surveys take at most this share of the time.
const MOST_OF_THE_TIME: f64 = 0.1;
const LEAST_BETWEEN_SURVEYS: Duration = secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only what holds each claim.
    Causes,
    /// Also the fixes, and what could be moved.
    Fixes,
    /// The same, for a command that began then. Its operator has the right to one try of each move.
    FixesForOrder(Timestamp),
}

pub struct DriftSurvey {
    /// The oldest first.
    pub drifts: Vec<Drift>,
    /// The fault is RBAC's refusal.
    pub nodepools: Result<Vec<NodePool>, Fault>,
    /// Why the namespaces' owners are not in the blockers.
    pub owners_fault: Option<Fault>,
    began: Instant,
    took: Duration,
}

impl DriftSurvey {
    /// Of those among `claims` that have drifted. It makes no call where there is none.
    pub async fn take(
        api: &dyn Api,
        cache: &Cache,
        claims: Vec<Arc<Claim>>,
        policy: &Policy,
        depth: Depth,
        now: Timestamp,
    ) -> Result<Self, Fault> {
        let began = Instant::now();
        let drifted: Vec<_> = claims.into_iter().filter(|claim| claim.drifted_at().is_some()).collect();
        let mut survey =
            Self { drifts: vec![], nodepools: Ok(vec![]), owners_fault: None, began, took: Duration::ZERO };
        if drifted.is_empty() {
            return Ok(survey);
        }
        survey.nodepools = apart_from_denial(api.nodepools().await)?;
        let rooms = survey.rooms(cache, drifted.iter().map(|claim| &**claim), now);
        let mut around = Surroundings { rooms, lacks_of_room: lacks_of_room(api).await, ..Surroundings::default() };

        let with_nodes = drifted.into_iter().map(|claim| (claim.clone(), cache.node_of(&claim))).collect();
        let mut found = DriftCensus::new(with_nodes, cache.moves().into_iter().map(|(_, one)| one).collect(), now);
        read_pods(api, &mut found, depth).await?;
        if let Depth::FixesForOrder(began) = depth {
            found.failures_from = began;
        }
        if depth != Depth::Causes {
            census::coverage(api, found.budgets_in_question()).await?;
            around.moves = census::move_facts(api, &policy.karpenter_lease, now, |known| found.needs(known)).await?;
        }
        if let Some(label) = &policy.owner_label {
            let namespaces: BTreeSet<_> = found.holders().map(|pod| pod.namespace.clone()).collect();
            match census::owners(api, namespaces, label).await {
                Ok(owners) => around.owners = owners,
                Err(fault) => survey.owners_fault = Some(fault),
            }
        }
        Ok(Self { drifts: found.finish(&around, policy), took: began.elapsed(), ..survey })
    }

    pub fn age(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn may_be_repeated(&self) -> bool {
        self.age() >= self.took.div_f64(MOST_OF_THE_TIME).max(LEAST_BETWEEN_SURVEYS)
    }

    /// By the name of each of those claims' NodePools, with the usage that the cache shows now.
    fn rooms<'a>(
        &self,
        cache: &Cache,
        claims: impl Iterator<Item = &'a Claim>,
        now: Timestamp,
    ) -> BTreeMap<String, Room> {
        let all = cache.claims.all();
        let room = |name: &str| match &self.nodepools {
            Ok(pools) => {
                let pool = pools.iter().find(|pool| pool.name == name).map(|pool| cache.with_usage(pool, &all, now));
                Room::of(name, pool.as_ref(), now)
            }
            Err(fault) => Room::Unknown(fault.clone()),
        };
        let names: BTreeSet<_> = claims.map(|claim| claim.nodepool.as_deref().unwrap_or_default()).collect();
        names.into_iter().map(|name| (name.into(), room(name))).collect()
    }
}

async fn read_pods(api: &dyn Api, found: &mut DriftCensus, depth: Depth) -> Result<(), Fault> {
    let nodes = found.nodes();
    if nodes.is_empty() {
        return Ok(());
    }
    found.budgets = Budgets::new(api.all_budgets().await?);
    census::pods(api, &nodes, |pod, shown| {
        if shown == Shown::All && depth != Depth::Causes {
            found.budgets.count(&pod);
        }
        found.add(pod);
    })
    .await
}

/// The right to list Events is optional.
async fn lacks_of_room(api: &dyn Api) -> BTreeMap<Uid, (Timestamp, String)> {
    let events = api.lacks_of_room().await.inspect_err(|fault| debug!(%fault, "cannot read Karpenter's Events"));
    let mut events = events.unwrap_or_default();
    events.sort_by_key(|(_, at, _)| *at);
    events.into_iter().map(|(claim, at, message)| (claim, (at, message))).collect()
}

impl Cluster {
    pub async fn survey_drift(&self, claims: Vec<Arc<Claim>>, depth: Depth) -> Result<DriftSurvey, Fault> {
        DriftSurvey::take(&*self.api, &self.cache, claims, &self.policy, depth, self.clock.now()).await
    }

    pub fn gate<'a>(&'a self, order: Option<&'a RollOrder>) -> Gate<'a> {
        Gate { policy: &self.policy, order, karpenter: self.karpenter.state(), now: self.clock.now() }
    }

    /// The surveyed claims that are neither rolling nor terminating by now, each with what bars its roll. Those that
    /// are foreseen to clear come first.
    pub fn line_up<'a>(&self, survey: &'a DriftSurvey, gate: Gate) -> Vec<(&'a Drift, Option<Bar>)> {
        let rooms = survey.rooms(&self.cache, survey.drifts.iter().map(|drift| &*drift.claim), gate.now);
        let judge = |drift: &'a Drift| {
            let claim = self.cache.latest(&drift.claim)?;
            let room = rooms.get(drift.node_pool.as_deref().unwrap_or_default())?;
            let bar = gate.bar(&claim, self.cache.node_of(&claim).as_deref(), &drift.holds, room);
            (!claim.is_terminating() && !claim.is_rolling()).then_some((drift, bar))
        };
        let mut line: Vec<_> = survey.drifts.iter().filter_map(judge).collect();
        line.sort_by_key(|(drift, _)| Outlook::of_all(&drift.holds));
        line
    }

    /// The first of `line` that fit under their limits. `starting` have been picked, and may not show that yet.
    pub fn within_roll_limit(
        &self,
        line: impl IntoIterator<Item = Arc<Claim>>,
        starting: &BTreeSet<Uid>,
    ) -> Vec<Arc<Claim>> {
        let (rolling, mut taken) = (&self.policy.rolling, BTreeMap::<Option<String>, usize>::new());
        for claim in self.cache.claims.all() {
            if claim.is_rolling() || starting.contains(&claim.meta.uid) {
                *taken.entry(rolling.group(&claim).map(Into::into)).or_default() += 1;
            }
        }
        let fits = |claim: &Arc<Claim>| {
            let taken = taken.entry(rolling.group(claim).map(Into::into)).or_default();
            *taken += 1;
            *taken <= rolling.rule(claim).limit
        };
        line.into_iter().filter(|claim| !starting.contains(&claim.meta.uid)).filter(fits).collect()
    }
}
