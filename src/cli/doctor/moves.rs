//! What moving pods needs, and whether the right to patch them is held to the one change that a move makes.

use super::{Report, rbac::permissions};
use crate::{
    cluster::{Kube, errors::is_by_admission_policy},
    model::Code,
};

const CHECK: &str = "Policy on pod patches";
const FIX: &str = "Install the chart with move_pods on, which adds a ValidatingAdmissionPolicy for the fleet's account";

pub async fn check(report: &mut Report, kube: &Kube, writes: bool) {
    for (group, resource) in [("", "services"), ("", "namespaces"), ("networking.k8s.io", "networkpolicies")] {
        permissions(report, kube, group, resource, &["list"], "", "").await;
    }
    if !writes {
        return;
    }
    permissions(report, kube, "", "pods", &["patch"], "", "").await;
    match kube.try_labelling_a_pod().await {
        Ok(true) => report.warn(CHECK, "nothing keeps these credentials from changing a pod's other labels", FIX),
        Ok(false) => report.warn(CHECK, "there is no pod to try it on", "Run doctor again once there is one"),
        Err(fault) if is_by_admission_policy(&fault) => report.ok(CHECK, "a dry run of another change is refused"),
        // The check before this one has named it.
        Err(fault) if fault.code == Code::Denied => {}
        Err(fault) => report.warn(CHECK, format!("cannot tell: {fault}"), FIX),
    }
}
