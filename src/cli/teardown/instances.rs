//! The first stage of a teardown: every claim and instance.

use crate::{
    aws::Urgency,
    cli::{
        output::{cell, table},
        runner::{Job, Runner},
        sweep::Row,
    },
    fleet::Cluster,
    model::{Claim, Instance, InstanceState},
};
use anyhow::Context;
use jiff::Timestamp;
use serde_json::{Value, json};
use std::{collections::BTreeSet, sync::Arc};

pub struct Remains {
    pub claims: Vec<Arc<Claim>>,
    pub instances: Vec<Instance>,
}

impl Remains {
    pub async fn find(cluster: &Cluster) -> anyhow::Result<Self> {
        let mut instances =
            cluster.ec2.instances_of(&cluster.policy.cluster).await.context("cannot list the cluster's instances")?;
        instances.retain(|instance| instance.state != InstanceState::Terminated);
        Ok(Self { claims: cluster.fresh_claims().await.context("cannot list the claims")?, instances })
    }

    /// An instance that a claim stands for is left to that claim.
    pub fn jobs(&self) -> Vec<Job> {
        let (claims, now) = (&self.claims, Timestamp::now());
        let is_orphan = |one: &&Instance| !one.is_claimed(claims, now) && !one.may_be_launching_for(claims, now);
        let orphans = self.instances.iter().filter(is_orphan);
        let claims = self.claims.iter().filter(|claim| claim.is_ec2).cloned().map(Job::Claim);
        claims.chain(orphans.map(|instance| Job::Orphan(instance.id.clone()))).collect()
    }

    fn own_claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.claims.iter().filter(|claim| claim.is_ec2)
    }

    pub fn as_json(&self, cluster: &Cluster) -> Value {
        let claims: Vec<_> =
            self.own_claims().map(|claim| json!({"name": claim.meta.name, "instanceId": claim.instance()})).collect();
        let rows: Vec<_> = self.instances.iter().map(|instance| Row::of(instance, cluster)).collect();
        json!({"claims": claims, "instances": rows})
    }

    pub fn as_text(&self, cluster: &Cluster) -> String {
        let mut text = String::new();
        if self.own_claims().next().is_some() {
            let cells =
                |claim: &Arc<Claim>| [claim.meta.name.clone(), cell(claim.instance()), cell(claim.node_name.as_ref())];
            text += &(table(["CLAIM", "INSTANCE", "NODE"], self.own_claims().map(cells)) + "\n");
        }
        if !self.instances.is_empty() {
            text += &(table(Row::HEADER, self.instances.iter().map(|one| Row::of(one, cluster).cells())) + "\n");
        }
        text
    }
}

/// What does not end is left with the runner.
pub async fn end_all(mut remains: Remains, runner: &mut Runner<'_>, cluster: &Cluster) -> anyhow::Result<()> {
    let (mut tried, mut seen) = (BTreeSet::new(), BTreeSet::new());
    // Each round can uncover more, such as the instance of a claim that never recorded it.
    while runner.cut_short.is_none() {
        let mut jobs = remains.jobs();
        // A claim with no provider id waits for the instances that may be its own, so it is tried again as they end.
        jobs.retain(|job| tried.insert((job.name(), job.instance().is_none().then_some(remains.instances.len()))));
        // An instance whose claim has been tried is not tried again as an orphan.
        jobs.retain(|job| {
            let is_new_instance = job.instance().is_none_or(|id| seen.insert(id.clone()));
            is_new_instance || matches!(job, Job::Claim(_))
        });
        if jobs.is_empty() {
            name_survivors(&remains, runner, cluster).await;
            break;
        }
        runner.run(&jobs).await?;
        match Remains::find(cluster).await {
            Ok(found) => remains = found,
            Err(error) => {
                runner.leave("the final check".into(), &format!("{error:#}"));
                break;
            }
        }
    }
    Ok(())
}

async fn name_survivors(remains: &Remains, runner: &Runner<'_>, cluster: &Cluster) {
    for claim in remains.own_claims() {
        let why = format!("still exists, with finalizers [{}]", claim.meta.finalizers.join(", "));
        runner.leave(Job::Claim(claim.clone()).name(), &why);
    }
    let own_claims: Vec<_> = remains.own_claims().filter_map(|claim| claim.instance()).collect();
    for instance in remains.instances.iter().filter(|instance| !own_claims.contains(&&instance.id)) {
        // The list may lag behind an instance that was seen terminated.
        let description = cluster.ec2.describe(&instance.id, None, Urgency::Prompt).await;
        if !description.is_ok_and(|(description, _)| {
            description.instance().is_some_and(|instance| instance.state == InstanceState::Terminated)
        }) {
            runner.leave(Job::Orphan(instance.id.clone()).name(), &format!("still {}", instance.state));
        }
    }
}
