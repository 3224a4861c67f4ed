//! `check -f` on generated manifests, against the live `check` once the real controllers have had them.

use crate::{
    chart::kubectl,
    prelude::*,
    support::{
        controllers::AUTOSCALING,
        reaper::Ran,
        tenants::{roomy, template},
    },
};
use fastrand::Rng;
use std::collections::BTreeSet;

const NAMESPACES: usize = 60;

fn object(version: &str, kind: &str, (namespace, name): (&str, &str), spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// With how many pods it has.
fn workload(id: (&str, &str), random: &mut Rng) -> (Vec<Value>, usize) {
    let kinds = ["Deployment", "Deployment", "Deployment", "StatefulSet", "ReplicaSet", "Job", "DaemonSet", "Pod"];
    let (kind, replicas) = (random.choice(kinds).unwrap(), random.choice([1, 1, 2, 3]).unwrap());
    let annotation = random.choice(["true", "24h", "True"]).filter(|_| random.u8(..6) == 0);
    let tolerations = (random.u8(..12) == 0).then(|| json!([{"operator": "Exists"}]));
    let patch = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": annotation}}, "spec": {"tolerations": tolerations}});
    let template = merged(template(id.1, "here"), &patch);
    let mut spec = json!({"selector": {"matchLabels": {"app": id.1}}, "template": template});
    match kind {
        "Pod" => return (vec![merged(object("v1", kind, id, json!({})), &template)], 1),
        "DaemonSet" => return (vec![object("apps/v1", kind, id, spec)], 1),
        "Job" => {
            let template = merged(template, &json!({"spec": {"restartPolicy": "Never"}}));
            return (
                vec![object("batch/v1", kind, id, json!({"parallelism": replicas, "template": template}))],
                replicas,
            );
        }
        "Deployment" => {
            let no_surge = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
            spec["strategy"] =
                random.choice([Value::Null, Value::Null, json!({"type": "Recreate"}), no_surge]).unwrap();
        }
        _ => {}
    }
    if random.u8(..4) > 0 {
        spec["replicas"] = replicas.into();
        return (vec![object("apps/v1", kind, id, spec)], replicas);
    }
    let target = json!({"apiVersion": "apps/v1", "kind": kind, "name": id.1});
    let autoscaler = json!({"scaleTargetRef": target, "minReplicas": replicas, "maxReplicas": 5});
    (
        vec![object("apps/v1", kind, id, spec), object("autoscaling/v2", "HorizontalPodAutoscaler", id, autoscaler)],
        replicas,
    )
}

fn budget(id: (&str, &str), random: &mut Rng) -> Value {
    let own = json!({"matchLabels": {"app": "a"}});
    let first = json!({"matchLabels": {"statefulset.kubernetes.io/pod-name": "a-0"}});
    let by_controllers =
        ["batch.kubernetes.io/controller-uid", "job-name", "controller-revision-hash", "pod-template-generation"];
    let without = json!({"matchExpressions": [{"key": random.choice(by_controllers), "operator": "DoesNotExist"}]});
    let selectors = [own.clone(), own.clone(), own, json!({}), json!({}), first, without];
    let mut spec = json!({"selector": random.choice(selectors)});
    let amounts = [json!(0), json!(1), json!(1), json!(2), json!("34%"), json!("50%"), json!("100%")];
    spec[random.choice(["minAvailable", "maxUnavailable"]).unwrap()] = random.choice(amounts).unwrap();
    object("policy/v1", "PodDisruptionBudget", id, spec)
}

/// Without the namespaces of which the manifests alone cannot tell.
fn verdicts(ran: &Ran, untold: &BTreeSet<String>) -> BTreeSet<String> {
    let rows = ran.json().as_array().unwrap().clone();
    let told = rows.iter().filter(|row| row["verdict"] != "unknown" && !untold.contains(&row["namespace"].to_string()));
    told.map(|row| {
        json!(["namespace", "workload", "verdict", "reason", "why", "notMovable"].map(|key| &row[key])).to_string()
    })
    .collect()
}

#[tokio::test]
async fn the_two_checks_agree_on_seeded_manifests() {
    let world = World::start().await;
    let mut random = Rng::with_seed(std::env::var("SEED").map_or(7, |seed| seed.parse().unwrap()));
    let (mut objects, mut pods) = (vec![], 0);
    for namespace in (0..NAMESPACES).map(|index| format!("n{index}")) {
        objects.push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}));
        for name in &["a", "b"][..random.choice([1, 1, 2]).unwrap()] {
            let (more, count) = workload((&namespace, name), &mut random);
            objects.extend(more);
            pods += count;
        }
        // `check -f` goes by the time after a Job has ended, and these never end.
        let of_namespace = || objects.iter().filter(|object| object["metadata"]["namespace"] == namespace);
        let has_a_job_and_more = of_namespace().any(|object| object["kind"] == "Job") && of_namespace().count() > 1;
        for name in &["x", "y"][..random.choice([1, 1, 1, 1, 2]).unwrap()] {
            let budgets = std::iter::repeat_with(|| budget((&namespace, name), &mut random));
            objects.extend(
                budgets.filter(|budget| !has_a_job_and_more || !budget["spec"]["minAvailable"].is_number()).take(1),
            );
        }
    }
    let file =
        world.scratch.write("all.yaml", objects.iter().map(|object| format!("---\n{object}\n")).collect::<String>());
    let on_file = world.cli(&format!("check -f {file} --move-pods -o json")).await.expect(1, &[]);
    let rows = on_file.json().as_array().unwrap().clone();
    let untold = rows.iter().filter(|row| row["why"].as_str().unwrap().contains("do not say how many"));
    let untold: BTreeSet<_> = untold.map(|row| row["namespace"].to_string()).collect();
    let expected = verdicts(&on_file, &untold);
    for verdict in ["never", "moves", "not-now", "unprotected"] {
        assert!(expected.iter().filter(|row| row.contains(&format!("\"{verdict}\""))).count() >= 2, "{expected:#?}");
    }
    assert!(untold.len() <= NAMESPACES / 10, "{untold:?}");

    world.node_with("a", plain(), json!({}), roomy("here")).await;
    world.run_controllers_and(&[AUTOSCALING]);
    let _scheduler = world.run_scheduler(|_| true).await;
    kubectl(&world, &format!("create -f {file}")).await;
    let all_run = async || {
        world.cluster.list(ALL_PODS).await.iter().filter(|pod| pod["status"]["phase"] == "Running").count() == pods
    };
    until("all pods run", all_run).await;
    // The controller counts a budget again only when it or one of its pods changes, and not when an autoscaler adds others.
    kubectl(&world, "annotate pdb --all -A counted=again").await;
    let mut differences = vec![];
    for _ in 0..30 {
        let live = verdicts(&world.cli("check --move-pods -o json").await, &untold);
        differences = live.symmetric_difference(&expected).map(|row| (live.contains(row), row.clone())).collect();
        if differences.is_empty() {
            break;
        }
        tokio::time::sleep(secs(1)).await;
    }
    assert!(differences.is_empty(), "those that only the live check gives are marked true: {differences:#?}");

    let kinds = "pods,deployments,replicasets,statefulsets,daemonsets,jobs,hpa,pdb";
    for format in ["yaml", "json"] {
        let dump = world.scratch.write("dump", kubectl(&world, &format!("get {kinds} -A -o {format}")).await.stdout);
        assert_eq!(verdicts(&world.cli(&format!("check -f {dump} --move-pods -o json")).await, &untold), expected);
    }
}
