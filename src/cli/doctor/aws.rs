//! The credentials, EC2's permissions, and whether they see this cluster.

use super::{Report, Verdict};
use crate::{
    aws::{Sdk, caller},
    cli::output::count,
    cluster::{Cache, Kube},
    fleet::{Cluster, Connector},
    model::{Code, Fault},
    policy::{Identity, Mode},
    runtime::Clock,
};
use std::sync::Arc;

fn fix(fault: &Fault, action: &str) -> String {
    match fault.code {
        Code::Denied => format!("Allow {action}, as the policy in config/aws does"),
        Code::Throttled | Code::Unavailable | Code::Conflict | Code::NotFound | Code::Refused => {
            "Check the AWS credentials, and the route to AWS".into()
        }
    }
}

pub async fn check(
    report: &mut Report,
    connector: &Connector,
    kube: Option<Arc<Kube>>,
    is_read_only: bool,
) -> anyhow::Result<()> {
    let Connector { settings, aws, telemetry, .. } = connector;
    let Ok(region) = connector.region() else {
        report.fail("AWS account", "no region is set", "Set AWS_REGION, or a region in the AWS profile");
        return Ok(());
    };
    let account = caller(aws).await.map(|caller| caller.account);
    match (&account, &settings.access.account_id) {
        (Err(fault), _) => report.fail("AWS account", fault, fix(fault, "sts:GetCallerIdentity")),
        (Ok(actual), Some(expected)) if actual != expected => report.fail(
            "AWS account",
            format!("the credentials are for {actual}, but --account-id is {expected}"),
            "Use that account's credentials, or correct --account-id",
        ),
        (Ok(actual), _) => report.ok("AWS account", format!("{actual} in {region}")),
    }

    let (policy, ec2) = (settings.policy(region)?, connector.ec2());
    let instances = match ec2.instances_of(&policy.cluster).await {
        Ok(instances) => instances,
        Err(fault) => {
            report.fail("ec2:DescribeInstances", &fault, fix(&fault, "ec2:DescribeInstances"));
            return Ok(());
        }
    };
    let alive: Vec<_> = instances.iter().filter(|instance| instance.state.is_alive()).collect();
    report.ok(
        "ec2:DescribeInstances",
        format!("{} of cluster {}", count(alive.len(), "Karpenter instance"), policy.cluster),
    );

    // The policy depends on tags, so only a real instance of this cluster shows what it allows.
    match alive.first().map(|instance| &instance.id) {
        _ if settings.fleet.mode == Mode::Observe => report.ok("ec2:TerminateInstances", "not needed in mode observe"),
        _ if is_read_only && !settings.are_a_fleets() => report.ok("ec2:TerminateInstances", "not needed for reading"),
        None => report.warn(
            "ec2:TerminateInstances",
            "there is no instance to dry-run it on",
            "Run doctor again once Karpenter has launched one",
        ),
        Some(id) => {
            match Sdk::new(aws).dry_run_terminate(id).await {
                Ok(()) => report.ok("ec2:TerminateInstances", format!("allowed by dry run on {id}")),
                Err(fault) => report.fail(
                    "ec2:TerminateInstances",
                    &fault,
                    fix(&fault, "ec2:TerminateInstances on this cluster's instances"),
                ),
            }
            match ec2.protection(id).await {
                Ok(_) => report.ok("ec2:DescribeInstanceAttribute", "allowed"),
                Err(fault) if fault.code == Code::Denied => report.ok(
                    "ec2:DescribeInstanceAttribute",
                    "not granted, so protection shows when EC2 refuses a terminate",
                ),
                Err(fault) => report.warn(
                    "ec2:DescribeInstanceAttribute",
                    format!("{fault}, so assist and status cannot see termination protection"),
                    fix(&fault, "ec2:DescribeInstanceAttribute"),
                ),
            }
        }
    }

    let Some(kube) = kube else { return Ok(()) };
    let cache = Arc::new(Cache::new(telemetry.metrics.clone()));
    let mut cluster = Cluster::new(policy, Clock::System, telemetry.clone(), kube.clone(), cache, ec2);
    cluster.identity_check.witness = connector.witness(&kube);
    cluster.identity_check.note_account_id(account.is_ok_and(|actual| Some(actual) == settings.access.account_id));
    let loaded = kube.load(&cluster.cache).await;
    match loaded.and(cluster.identity().await) {
        Err(fault) => report.fail("Identity", fault, "Fix the failures above, and run doctor again"),
        Ok(Identity::Matched) => report.ok("Identity", "these credentials see this cluster's instances"),
        Ok(Identity::Vouched) => report.ok("Identity", "no instance matches yet, but EKS has named the API server"),
        Ok(identity) => {
            let has_instances = cluster.cache.claims.all().iter().any(|claim| claim.instance().is_some());
            // A fleet does not serve an entry until it is confirmed.
            let matters = has_instances && !identity.is_right_account()
                || identity.mismatch().is_some()
                || settings.entry.is_some();
            let verdict = if matters { Verdict::Fail } else { Verdict::Warn };
            let doubt = identity.doubt(&cluster.policy);
            report.add(verdict, "Identity", doubt.cause, Some(doubt.way_on));
        }
    }
    Ok(())
}
