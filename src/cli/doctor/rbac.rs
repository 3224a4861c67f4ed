//! What the caller may do in the cluster, against what the mode needs.

use super::{Report, Verdict};
use crate::{
    cluster::{Api, Call, Kube, decode},
    model::Fault,
    policy::Mode,
    settings::Settings,
};
use http::Method;
use serde_json::{Value, json};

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

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It has none of the mode's writes, which is more likely meant than a mistake.
    ReadOnly,
    Other,
}

pub async fn check(report: &mut Report, kube: &Kube, settings: &Settings) -> Access {
    let is_read_only = settings.fleet.mode != Mode::Observe && is_read_only(kube, settings).await.unwrap_or(false);
    let mode = if is_read_only { Mode::Observe } else { settings.fleet.mode };
    let writes = mode != Mode::Observe;
    for (group, resource, reading, writing) in RULES {
        permissions(report, kube, group, resource, &[reading, if writes { writing } else { &[] }].concat(), "", "")
            .await;
    }
    if writes {
        let (name, namespace) = (&settings.fleet.lease_name, &settings.fleet.lease_namespace);
        let namespace = namespace.as_deref().unwrap_or(kube.namespace());
        permissions(report, kube, "", "events", &["create"], "default", "").await;
        permissions(report, kube, "coordination.k8s.io", "leases", &["create", "get", "update"], namespace, name).await;
    }
    if mode == Mode::Assist {
        zonal_shifts(report, kube).await;
    }
    optional_rights(report, kube, settings, writes).await;
    if is_read_only { Access::ReadOnly } else { Access::Other }
}

async fn is_read_only(kube: &Kube, settings: &Settings) -> Result<bool, Fault> {
    for (group, resource, _, writing) in RULES {
        for verb in writing {
            if allowed(kube, attributes(group, resource, verb, "", "")).await? {
                return Ok(false);
            }
        }
    }
    // A fleet that cannot read either has lost its role, and needs to hear of every verb.
    Ok(!settings.are_a_fleets() || allowed(kube, attributes("karpenter.sh", "nodeclaims", "list", "", "")).await?)
}

/// One line in place of a failure for each write. It comes last, since what works depends on the other checks.
pub fn sum_up_read_only(report: &mut Report, settings: &Settings) {
    let works = if report.0.iter().any(|check| check.result == Verdict::Fail) {
        "once the failures above are fixed, that is enough for"
    } else {
        "that is enough for"
    };
    let detail = format!("read-only; {works} status, check, drift, sweep and run --mode observe");
    let fix =
        "For terminate, roll, teardown and the modes assist and own, get the rights that the chart grants in assist";
    report.add(if settings.are_a_fleets() { Verdict::Fail } else { Verdict::Warn }, "Access", detail, Some(fix.into()));
}

/// A fleet works without these, so only a setting that depends on one makes its lack a failure.
async fn optional_rights(report: &mut Report, kube: &Kube, settings: &Settings, writes: bool) {
    let mut needs = vec![
        ("", "pods", "watch", Verdict::Warn, "a drain is polled, and notices a pod leaving later"),
        (
            "policy",
            "poddisruptionbudgets",
            "watch",
            Verdict::Warn,
            "a drain is polled, and notices a budget opening later",
        ),
    ];
    for (group, resource, verb) in [
        ("apps", "deployments", "get"),
        ("apps", "statefulsets", "get"),
        ("apps", "replicasets", "get"),
        ("autoscaling", "horizontalpodautoscalers", "list"),
    ] {
        needs.push((group, resource, verb, Verdict::Warn, "a fix relaxes a budget where a further replica would do"));
    }
    if writes {
        needs.push(if settings.force().is_ever_on() {
            ("", "events", "create", Verdict::Fail, "no pod can be warned, so force_after forces nothing")
        } else {
            ("", "events", "create", Verdict::Warn, "a block puts no Event on its pod and budget")
        });
    }
    needs.push(if settings.rolling().is_ever_on() {
        ("karpenter.sh", "nodepools", "list", Verdict::Fail, "no budget can be read, so roll_after rolls nothing")
    } else {
        ("karpenter.sh", "nodepools", "list", Verdict::Warn, "drift that a NodePool's budget holds is not shown")
    });
    if settings.owners.owner_label.is_some() {
        needs.push(("", "namespaces", "get", Verdict::Warn, "owner_label is read from pods alone"));
    }
    for (group, resource, verb, verdict, loss) in needs {
        let check = if verb == "watch" { format!("RBAC watch {resource}") } else { format!("RBAC {resource}") };
        match allowed(kube, attributes(group, resource, verb, "", "")).await {
            Ok(true) => report.ok(&check, verb),
            Ok(false) => {
                let fix = format!(
                    "Add to the ClusterRole: {{apiGroups: [\"{group}\"], resources: [{resource}], verbs: [{verb}]}}"
                );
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

pub async fn permissions(
    report: &mut Report,
    kube: &Kube,
    group: &str,
    resource: &str,
    verbs: &[&str],
    namespace: &str,
    name: &str,
) {
    let check =
        if namespace.is_empty() { format!("RBAC {resource}") } else { format!("RBAC {resource} in {namespace}") };
    let mut denied = vec![];
    for verb in verbs {
        let name = if *verb == "create" { "" } else { name };
        match allowed(kube, attributes(group, resource, verb, namespace, name)).await {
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

fn attributes(group: &str, resource: &str, verb: &str, namespace: &str, name: &str) -> Value {
    let (main, sub) = resource.split_once('/').unwrap_or((resource, ""));
    json!({"group": group, "resource": main, "subresource": sub, "verb": verb, "namespace": namespace, "name": name})
}
