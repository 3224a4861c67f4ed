//! The API server, the CRD, and the fleet's and Karpenter's Lease.

use super::{
    Report, Verdict, moves,
    rbac::{self, Access},
};
use crate::{
    aws::EksCluster,
    cli::output::relative,
    cluster::{
        Api, Call, Kube,
        lease::{LeaseStore, QueueNames},
    },
    fleet::Connector,
    model::Fault,
    policy::Mode,
    settings::Settings,
};
use jiff::Timestamp;
use serde_json::Value;
use std::sync::Arc;

/// `None` where the API server does not answer.
pub async fn check(report: &mut Report, kube: &Kube, connector: &Connector) -> Option<Access> {
    let settings = &connector.settings;
    match kube.get::<Value>(Call::GET, "/version").await {
        Ok(version) => report.ok(
            "API server",
            format!("{} at {}", version.unwrap_or_default()["gitVersion"].as_str().unwrap_or("unknown"), kube.server),
        ),
        Err(fault) => {
            let eks = connector.eks_cluster().await.ok().flatten().filter(|cluster| kube.is_of(cluster));
            report.fail("API server", &fault, way_in(&fault, eks.as_ref(), &kube.server));
            return None;
        }
    }
    crd(report, kube).await;
    let access = rbac::check(report, kube, settings).await;
    if settings.moving().is_ever_on() {
        moves::check(report, kube, access != Access::ReadOnly && settings.fleet.mode != Mode::Observe).await;
    }
    lease(report, kube, settings).await;
    Some(access)
}

fn way_in(fault: &Fault, eks: Option<&EksCluster>, server: &str) -> String {
    match (fault.http_status, eks) {
        (None, Some(eks)) if eks.is_private => format!(
            "Its endpoint is private, or open only to some addresses. Give this host a route and DNS into its VPC, and \
             allow port 443 in the cluster's security group, or add this host to its publicAccessCidrs ({server})"
        ),
        (Some(401), Some(eks)) if eks.lacks_access_entries => {
            "Its authentication mode is CONFIG_MAP, which has no access entries. Change that to API_AND_CONFIG_MAP and \
             create one for this role, or map the role in the aws-auth ConfigMap"
                .into()
        }
        (Some(401), Some(_)) => "Create an access entry for this role, with `aws eks create-access-entry`".into(),
        _ => format!("Check the kubeconfig, its credentials, and the route to {server}"),
    }
}

/// Whether a replica with these settings would join the fleet that holds the Lease.
pub async fn fleet(report: &mut Report, kube: &Arc<Kube>, connector: &Connector, ours: &QueueNames) {
    const CHECK: &str = "The fleet's Lease";
    let (settings, store) = (&connector.settings, connector.fleet_lease(kube.clone()));
    // The checks of RBAC name a failure to read it.
    let Ok(Some(lease)) = store.read().await else { return };
    let is_held = lease.holder.is_some() && lease.renewal.is_some_and(|renewal| renewal.is_fresh(Timestamp::now()));
    let Some(leader) = lease.leader.filter(|_| is_held && settings.fleet.mode != Mode::Observe) else { return };
    let detail = format!("held by {}, which uses {}", leader.holder, leader.queues.work_queue());
    match (leader.queues.queue == ours.queue, leader.trouble) {
        (true, None) => report.ok(CHECK, detail),
        (true, Some(trouble)) => report.warn(
            CHECK,
            format!("{detail} and has trouble with its {trouble}"),
            "See that replica's /readyz and log",
        ),
        (false, _) => {
            // With no queue set, the caller has more likely left the fleet's settings out.
            let verdict = if ours.queue.is_some() { Verdict::Fail } else { Verdict::Warn };
            let detail = format!("{detail}, so no deletion reaches a replica that uses {}", ours.work_queue());
            report.add(verdict, CHECK, detail, Some("Give both the same --queue, or remove one fleet".into()));
        }
    }
}

async fn crd(report: &mut Report, kube: &Kube) {
    const FIX: &str = "Install Karpenter 1.0 or later, or check that the kubeconfig is for the right cluster";
    let served = |list: Value| {
        list["resources"].as_array().is_some_and(|all| all.iter().any(|one| one["name"] == "nodeclaims/status"))
    };
    match kube.get::<Value>(Call::GET, "/apis/karpenter.sh/v1").await.map(|list| list.is_some_and(served)) {
        Ok(true) => report.ok("NodeClaim CRD", "karpenter.sh/v1 is served, with a status subresource"),
        Ok(false) => report.fail("NodeClaim CRD", "karpenter.sh/v1 has no nodeclaims with a status subresource", FIX),
        Err(fault) => report.fail("NodeClaim CRD", fault, FIX),
    }
}

async fn lease(report: &mut Report, kube: &Kube, settings: &Settings) {
    const CHECK: &str = "Karpenter's Lease";
    let (name, now) = (&settings.karpenter.karpenter_lease, Timestamp::now());
    match (kube.freshest_lease(name).await, settings.fleet.mode) {
        (Err(fault), _) => report.fail(CHECK, fault, "Allow listing leases in all namespaces"),
        (Ok(Some(lease)), Mode::Own) if lease.is_fresh(now) => {
            report.warn(
                CHECK,
                "Karpenter is running, and mode own races it",
                "Use --mode assist, unless speed matters more than its metrics",
            );
        }
        (Ok(Some(lease)), _) if lease.is_fresh(now) => report.ok(CHECK, format!("renewed {}", relative(lease.at, now))),
        (Ok(_), Mode::Own) => report.ok(CHECK, "Karpenter is not running, and mode own does not need it"),
        (Ok(Some(lease)), _) => {
            report.warn(
                CHECK,
                format!("expired; last renewed {}", relative(lease.at, now)),
                "Restart Karpenter. Until then assist drives every claim",
            );
        }
        (Ok(None), _) => report.warn(
            CHECK,
            format!("there is none named {name}, so assist can never take over all claims"),
            "Set --karpenter-lease, turn on Karpenter's leader election, or use --mode own if it is gone",
        ),
    }
}
