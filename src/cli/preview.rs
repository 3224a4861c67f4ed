//! Shows each pod that a destructive command puts at stake, has the operator agree, and tells the pods' namespaces.

use super::{
    output::{UNCHANGED, cell, count, span, table},
    runner::Job,
    session::Session,
};
use crate::{
    model::{Cause, Reason, TimeExt, Uid, secs},
    policy::{KubeEvent, Order, Refusal, answered, will_be_deleted},
    report::PodAtStake,
};
use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use std::{collections::BTreeSet, time::Duration};

const CONCURRENCY: usize = 32;

/// What an operator has asked for.
pub struct Request<'a> {
    pub command: &'a str,
    pub cause: Cause,
    pub deadline: Option<Duration>,
    pub overrides_admission: bool,
    pub yes: bool,
}

#[derive(Serialize)]
#[serde(transparent)]
pub struct Stakes(Vec<JobStakes>);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct JobStakes {
    /// The claim, or the id of an orphan.
    name: String,
    pods: Vec<PodAtStake>,
    other_pods: usize,
}

impl Stakes {
    pub async fn find(session: &Session, jobs: &[Job], deadline: Option<Duration>) -> anyhow::Result<Self> {
        let cluster = &session.cluster;
        let of_job = async |job: &Job| {
            let preview = cluster.preview(&mut cluster.locate(job.task(cluster.clock.now())), deadline).await?;
            anyhow::Ok(JobStakes { name: job.short_name(), pods: preview.at_stake, other_pods: preview.others })
        };
        let jobs = stream::iter(jobs).map(of_job).buffered(CONCURRENCY).try_collect().await;
        jobs.map(Self).context("nothing was changed: cannot list the pods at stake")
    }

    fn pods(&self) -> impl Iterator<Item = (&str, &PodAtStake)> {
        self.0.iter().flat_map(|job| job.pods.iter().map(|pod| (job.name.as_str(), pod)))
    }

    pub fn as_text(&self) -> String {
        let others: usize = self.0.iter().map(|job| job.other_pods).sum();
        if self.pods().next().is_none() {
            return format!("No pod is held or has its grace period cut. {} to evict.\n", count(others, "pod"));
        }
        let rows = self.pods().map(|(name, pod)| {
            let held_by: Vec<_> = pod.held_by.iter().map(Reason::to_string).collect();
            [
                name.into(),
                format!("{}/{}", pod.namespace, pod.pod),
                cell(pod.owner.as_ref()),
                cell(Some(held_by.join(","))),
                fate(pod),
            ]
        });
        table(["ON", "POD", "OWNER", "HELD BY", "GOES"], rows)
            + &format!("{} to evict besides.\n", count(others, "pod"))
    }

    pub fn uids(&self) -> BTreeSet<Uid> {
        self.pods().map(|(_, pod)| pod.object.uid.clone()).collect()
    }

    fn has(&self, pod: &PodAtStake) -> bool {
        self.pods().any(|(_, shown)| shown.object.uid == pod.object.uid)
    }
}

fn fate(pod: &PodAtStake) -> String {
    let grace = pod.grace_cut_to_seconds.map_or(String::new(), |grace| format!(", with {} to stop", span(secs(grace))));
    match pod.deleted_in_seconds {
        None if pod.moved => "moved: its replacement starts first".into(),
        None => "when it is let go".into(),
        Some(0) => format!("deleted at once{grace}"),
        Some(left) if pod.moved => format!("moved, or else deleted in {}", span(secs(left))),
        Some(left) if pod.held_by.is_empty() => format!("evicted, or else deleted in {}", span(secs(left))),
        Some(left) => format!("deleted in {}", span(secs(left))),
    }
}

/// One question for all the jobs. The order's deadline counts from the answer.
pub async fn agree(session: &Session, jobs: &[Job], intent: &str, request: &Request<'_>) -> anyhow::Result<Order> {
    agree_on(session, jobs, intent, request).await.map(|(order, _)| order)
}

/// The same, with the pods that the operator has agreed to.
pub async fn agree_on(
    session: &Session,
    jobs: &[Job],
    intent: &str,
    request: &Request<'_>,
) -> anyhow::Result<(Order, Stakes)> {
    let shown = Stakes::find(session, jobs, request.deadline).await?;
    let pods = if jobs.is_empty() { String::new() } else { shown.as_text() };
    let operator = session.confirm(&format!("{intent}\n\n{pods}"), request.yes).await?;
    // The question may have waited for hours. Without a deadline, a roll takes no pod that is not let go.
    let stakes = if request.yes || (request.cause == Cause::Drifted && request.deadline.is_none()) {
        shown
    } else {
        let now = Stakes::find(session, jobs, request.deadline).await?;
        if let Some((_, new)) = now.pods().find(|(_, pod)| !shown.has(pod)) {
            bail!(
                "nothing was changed: pod {}/{} has come to be at stake too. Run the command again",
                new.namespace,
                new.pod
            );
        }
        now
    };
    let order = request.order(session, operator);
    if request.deadline.is_some() {
        warn_tenants(session, &stakes, &order).await.context(UNCHANGED)?;
    }
    Ok((order, stakes))
}

impl Request<'_> {
    pub fn order(&self, session: &Session, operator: Option<String>) -> Order {
        Order {
            cause: self.cause,
            by: operator.map_or(self.command.into(), |operator| format!("{} by {operator}", self.command)),
            deadline: self.deadline.map(|deadline| session.cluster.clock.now().plus(deadline)),
            overrides_admission: self.overrides_admission,
            recall: None,
            roll: None,
        }
    }
}

async fn warn_tenants(session: &Session, stakes: &Stakes, order: &Order) -> Result<(), Refusal> {
    let now = session.cluster.clock.now();
    let event = |pod: &PodAtStake| {
        let deleted_at = now.plus(secs(pod.deleted_in_seconds?)).whole();
        let cause = pod.findings.first().map(|finding| finding.cause_and_fix()).unwrap_or_default();
        let message = format!("Its Node is being removed ({}). {}{cause}", order.by, will_be_deleted(deleted_at));
        Some((pod.object.clone(), KubeEvent::warning("WillBeForced", message)))
    };
    let events: Vec<_> = stakes.pods().filter_map(|(_, pod)| event(pod)).collect();
    answered("the pods at stake that they will be forced", session.cluster.notify_tenants(&events).await)
}
