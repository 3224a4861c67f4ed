//! The CRD, RBAC and Karpenter's Lease.

use super::{Report, Verdict};
use crate::{
    cli::output::relative,
    cluster::{
        Api, Call, Kube, decode,
        lease::{LeaseStore, QueueNames},
    },
    fleet::Connector,
    model::Fault,
    policy::Mode,
    settings::Settings,
};
use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use std::sync::Arc;

/// Group, resource, verbs that read, verbs that write. The chart's ClusterRole grants exactly these.
const RULES: [(&str, &str, &[&str], &[&str]); 9] = [
    ("karpenter.sh", "nodeclaims", &["get", "list", "watch"], &["patch", "delete"]),
    ("karpenter.sh", "nodeclaims/status", &[], &["patch"]),
    ("", "nodes", &["get", "list", "watch"], &["patch", "delete"]),
    ("", "pods", &["list"], &["delete"]),
    ("", "pods/eviction", &[], &["create"]),
    ("", "persistentvolumeclaims", &["get"], &[]),
    ("policy", "poddisruptionbudgets", &["list"], &[]),
    ("storage.k8s.io", "volumeattachments", &["list", "watch"], &[]),
    ("coordination.k8s.io", "leases", &["list"], &[]),
];

/// Says whether the API server answers at all.
pub async fn check(report: &mut Report, kube: &Kube, settings: &Settings) -> bool {
    match kube.get::<Value>(Call::GET, "/version").await {
        Ok(version) => report.ok(
            "API server",
            format!("{} at {}", version.unwrap_or_default()["gitVersion"].as_str().unwrap_or("unknown"), kube.server),
        ),
        Err(fault) => {
            report.fail(
                "API server",
                fault,
                format!("Check the kubeconfig, its credentials, and the route to {}", kube.server),
            );
            return false;
        }
    }
    crd(report, kube).await;
    let writes = settings.fleet.mode != Mode::Observe;
    for (group, resource, reading, writing) in RULES {
        permissions(report, kube, group, resource, &[reading, if writes { writing } else { &[] }].concat(), "", "")
            .await;
    }
    if writes {
        let namespace = settings.fleet.lease_namespace.as_deref().unwrap_or(kube.namespace());
        permissions(report, kube, "", "events", &["create"], "default", "").await;
        permissions(
            report,
            kube,
            "coordination.k8s.io",
            "leases",
            &["create", "get", "update"],
            namespace,
            &settings.fleet.lease_name,
        )
        .await;
    }
    if settings.fleet.mode == Mode::Assist {
        zonal_shifts(report, kube).await;
    }
    tenants(report, kube, settings).await;
    lease(report, kube, settings).await;
    true
}

/// A fleet works without these, so only a setting that depends on one makes its lack a failure.
async fn tenants(report: &mut Report, kube: &Kube, settings: &Settings) {
    let mut needs = vec![];
    if settings.fleet.mode != Mode::Observe {
        needs.push(if settings.force().is_ever_on() {
            ("events", "create", Verdict::Fail, "no pod can be warned, so force_after forces nothing")
        } else {
            ("events", "create", Verdict::Warn, "a block puts no Event on its pod and budget")
        });
    }
    if settings.owners.owner_label.is_some() {
        needs.push(("namespaces", "get", Verdict::Warn, "owner_label is read from pods alone"));
    }
    for (resource, verb, verdict, loss) in needs {
        let check = format!("RBAC {resource}");
        match allowed(kube, json!({"resource": resource, "verb": verb})).await {
            Ok(true) => report.ok(&check, verb),
            Ok(false) => {
                let fix =
                    format!("Add to the ClusterRole: {{apiGroups: [\"\"], resources: [{resource}], verbs: [{verb}]}}");
                report.add(verdict, &check, format!("cannot {verb} in every namespace: {loss}"), Some(fix));
            }
            // The checks before this one have named it.
            Err(_) => {}
        }
    }
}

async fn zonal_shifts(report: &mut Report, kube: &Kube) {
    const CHECK: &str = "Zonal shifts";
    match kube.zonal_shifts().await {
        Ok(_) => report.ok(CHECK, "Karpenter's Events can be listed"),
        Err(fault) => report.warn(
            CHECK,
            format!("assist may take over a claim that Karpenter holds back on purpose: {fault}"),
            "Add to the Role in default: {apiGroups: [\"\"], resources: [events], verbs: [list]}",
        ),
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

async fn permissions(
    report: &mut Report,
    kube: &Kube,
    group: &str,
    resource: &str,
    verbs: &[&str],
    namespace: &str,
    name: &str,
) {
    let (main, sub) = resource.split_once('/').unwrap_or((resource, ""));
    let check =
        if namespace.is_empty() { format!("RBAC {resource}") } else { format!("RBAC {resource} in {namespace}") };
    let mut denied = vec![];
    for verb in verbs {
        let name = if *verb == "create" { "" } else { name };
        let attributes = json!({"group": group, "resource": main, "subresource": sub, "verb": verb, "namespace": namespace, "name": name});
        match allowed(kube, attributes).await {
            Ok(true) => {}
            Ok(false) => denied.push(*verb),
            Err(fault) => {
                return report.fail(
                    &check,
                    fault,
                    "Allow creating selfsubjectaccessreviews, as Kubernetes does by default",
                );
            }
        }
    }
    if !denied.is_empty() {
        let (denied, role) = (denied.join(", "), if namespace.is_empty() { "ClusterRole" } else { "Role" });
        report.fail(
            &check,
            format!("cannot {denied}"),
            format!("Add to the {role}: {{apiGroups: [\"{group}\"], resources: [{resource}], verbs: [{denied}]}}"),
        );
    } else if !verbs.is_empty() {
        report.ok(&check, verbs.join(", "));
    }
}

async fn allowed(kube: &Kube, attributes: Value) -> Result<bool, Fault> {
    let review = json!({"spec": {"resourceAttributes": attributes}});
    let answer = kube
        .call(Call::REVIEW, Method::POST, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", Some(&review))
        .await?;
    Ok(decode::<Value>(&answer)?["status"]["allowed"] == true)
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

/// The queue that Karpenter's Deployment or pods are set to read, where we may see them.
pub async fn interruption_queue(kube: &Kube) -> Option<String> {
    for (path, containers) in
        [("/apis/apps/v1/deployments", "/spec/template/spec/containers"), ("/api/v1/pods", "/spec/containers")]
    {
        let Ok(Some(list)) =
            kube.get::<Value>(Call::LIST, &format!("{path}?labelSelector=app.kubernetes.io/name%3Dkarpenter")).await
        else {
            continue;
        };
        let items = |list: Option<&Value>| list.and_then(Value::as_array).cloned().unwrap_or_default();
        let containers = items(list.get("items")).into_iter().flat_map(|object| items(object.pointer(containers)));
        let mut variables = containers.flat_map(|container| items(container.get("env")));
        if let Some(variable) = variables.find(|variable| variable["name"] == "INTERRUPTION_QUEUE") {
            return Some(variable["value"].as_str()?.rsplit('/').next()?.into());
        }
    }
    None
}
