//! Reports the instances of a cluster that has gone. It ends none.

use super::entry::{Entry, WHILE_AWAY};
use crate::{
    aws::{Ec2, EksCluster},
    model::{Class, Fault},
    policy::{InEks, Reached, sign_of_departure},
    telemetry::Dependency,
    webhook::Gone,
};
use std::{sync::atomic::Ordering::Relaxed, time::Duration};
use tokio::time::{Instant, sleep};
use tracing::{error, warn};

/// What has been done about one departure.
#[derive(Default)]
struct Report {
    count: Option<(usize, Instant)>,
    is_posted: bool,
}

impl Entry {
    /// Never returns.
    pub(super) async fn look_out_for_departure(&self, ec2: &Ec2, account: &str) {
        let (mut answered_at, mut report) = (Instant::now(), Report::default());
        loop {
            sleep(WHILE_AWAY.min(self.connector.settings.replica.gone_after)).await;
            let sign = if self.is_silent().await {
                self.sign(answered_at.elapsed()).await
            } else {
                answered_at = Instant::now();
                None
            };
            self.member.has_gone.store(sign.is_some(), Relaxed);
            match sign {
                Some(sign) => {
                    if let Err(fault) = self.report(&mut report, sign, ec2, account).await {
                        warn!(%fault, "cannot report the instances of a cluster that seems to have gone");
                    }
                }
                None => {
                    report = Report::default();
                    self.member.telemetry.metrics.left_behind.set(0);
                }
            }
        }
    }

    async fn is_silent(&self) -> bool {
        let kube = self.kube.lock().clone();
        match kube {
            _ if self.member.telemetry.health.is_up(Dependency::Cache) => false,
            // EKS is the one to ask.
            _ if self.connector.settings.access.eks => true,
            Some(kube) => !kube.answers().await,
            // A kubeconfig that does not load says nothing about its cluster.
            None => false,
        }
    }

    async fn sign(&self, silent_for: Duration) -> Option<&'static str> {
        let settings = &self.connector.settings;
        let eks = match self.connector.eks_cluster().await {
            Ok(Some(cluster)) => {
                self.follow_if_moved(&cluster);
                InEks::Present
            }
            Ok(None) => InEks::Absent,
            // Such as a throttle, which must not end a departure that has been reported.
            Err(_) if self.member.has_gone.load(Relaxed) => InEks::Absent,
            Err(_) => InEks::Unknown,
        };
        let reached = if settings.access.eks { Reached::ThroughEks } else { Reached::ByKubeconfig { silent_for } };
        sign_of_departure(reached, eks, settings.replica.gone_after)
    }

    fn follow_if_moved(&self, cluster: &EksCluster) {
        let is_elsewhere = self.kube.lock().as_ref().is_some_and(|kube| !cluster.is_at(&kube.server));
        if is_elsewhere && self.connector.settings.access.eks {
            self.moved.notify_waiters();
        }
    }

    async fn report(&self, report: &mut Report, sign: &str, ec2: &Ec2, account: &str) -> Result<(), Fault> {
        // It must mean the same in any shell, whatever file and region are set there.
        let command = format!(
            "nodeclaim-reaper teardown --config= --cluster-name {} --region {} --account-id {account} --no-cluster",
            self.policy.cluster, self.policy.region
        );
        let instances = match report.count {
            Some((count, at)) if at.elapsed() < self.connector.settings.replica.sweep_interval => count,
            _ => {
                let instances = ec2.instances_of(&self.policy.cluster).await?;
                let count = instances.iter().filter(|instance| instance.state.is_alive()).count();
                if count > 0 {
                    error!(
                        sign,
                        instances = count,
                        command,
                        "the cluster seems to have gone, and its instances run on"
                    );
                }
                self.member.telemetry.metrics.left_behind.set(count as i64);
                report.count.insert((count, Instant::now())).0
            }
        };
        // With no Lease to agree on, each replica posts once.
        let Some(webhook) = self.webhook.as_ref().filter(|_| instances > 0 && !report.is_posted) else { return Ok(()) };
        let gone = Gone { cluster: &self.member.key, sign, instances, command: &command };
        let Some(result) = webhook.try_post_gone(&gone).await else { return Ok(()) };
        self.member.telemetry.metrics.count_post(&result);
        report.is_posted = result.as_ref().err().is_none_or(|fault| fault.class == Class::Permanent);
        result
    }
}
