//! The credentials, EC2's permissions, and whether they see this cluster.

use super::Report;
use crate::{
    cli::{output::count, session::region},
    clock::Clock,
    cloud::{self, Cloud, Sdk},
    cluster::{Cache, Kube},
    settings::Settings,
    termination::{Code, Fault, Identity, Mode},
    worker::Engine,
};
use aws_config::SdkConfig;
use std::sync::Arc;

fn fix(fault: &Fault, action: &str) -> String {
    match fault.code {
        Code::Denied => format!("Allow {action}, as the policy in config/aws does"),
        _ => "Check the AWS credentials, and the route to AWS".into(),
    }
}

pub async fn check(
    report: &mut Report,
    aws: &SdkConfig,
    kube: Option<Arc<Kube>>,
    settings: &Settings,
) -> anyhow::Result<()> {
    let Ok(region) = region(aws) else {
        report.fail("AWS account", "no region is set", "Set AWS_REGION, or a region in the AWS profile");
        return Ok(());
    };
    let account = cloud::caller_account(aws).await;
    match (&account, &settings.account_id) {
        (Err(fault), _) => report.fail("AWS account", fault, fix(fault, "sts:GetCallerIdentity")),
        (Ok(actual), Some(expected)) if actual != expected => report.fail(
            "AWS account",
            format!("the credentials are for {actual}, but --account-id is {expected}"),
            "Use that account's credentials, or correct --account-id",
        ),
        (Ok(actual), _) => report.ok("AWS account", format!("{actual} in {region}")),
    }

    let (policy, sdk) = (settings.policy(region)?, Arc::new(Sdk::new(aws)));
    let cloud = Cloud::new(sdk.clone(), settings.ec2_share);
    let instances = match cloud.instances_of(&policy.cluster).await {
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
        _ if settings.mode == Mode::Observe => report.ok("ec2:TerminateInstances", "not needed in mode observe"),
        None => report.warn(
            "ec2:TerminateInstances",
            "there is no instance to dry-run it on",
            "Run doctor again once Karpenter has launched one",
        ),
        Some(id) => {
            match sdk.dry_run_terminate(id).await {
                Ok(()) => report.ok("ec2:TerminateInstances", format!("allowed by dry run on {id}")),
                Err(fault) => report.fail(
                    "ec2:TerminateInstances",
                    &fault,
                    fix(&fault, "ec2:TerminateInstances on this cluster's instances"),
                ),
            }
            match cloud.protection(id).await {
                Ok(_) => report.ok("ec2:DescribeInstanceAttribute", "allowed"),
                Err(fault) => report.warn(
                    "ec2:DescribeInstanceAttribute",
                    format!("{fault}, so assist and status cannot see termination protection"),
                    fix(&fault, "ec2:DescribeInstanceAttribute"),
                ),
            }
        }
    }

    let Some(kube) = kube else { return Ok(()) };
    let mut engine = Engine::new(policy, Clock::System, kube.clone(), Arc::new(Cache::default()), cloud);
    engine.account_confirmed = (settings.account_id.is_some() && account.ok() == settings.account_id).into();
    match async { kube.load(&engine.cache).await.and(engine.identity().await) }.await {
        Err(fault) => report.fail("Identity", fault, "Fix the failures above, and run doctor again"),
        Ok(Identity::Matched) => report.ok("Identity", "these credentials see this cluster's instances"),
        Ok(identity) if identity.is_confirmed() => {
            report.ok("Identity", "no instance matches yet, but --account-id does")
        }
        Ok(identity) => {
            let has_instances = engine.cache.claims.all().iter().any(|claim| claim.instance().is_some());
            let verdict = if has_instances || identity.mismatch().is_some() {
                super::Verdict::Fail
            } else {
                super::Verdict::Warn
            };
            let doubt = identity.doubt(&engine.policy);
            let (detail, fix) = doubt.rsplit_once(". ").unwrap_or((&doubt, "Check the settings"));
            report.add(verdict, "Identity", detail, Some(fix.into()));
        }
    }
    Ok(())
}
