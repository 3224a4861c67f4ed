//! `check`, against a dry-run eviction of each pod, on generated workloads with budgets as operators ship them.

use crate::{
    prelude::*,
    support::{
        controllers::AUTOSCALING,
        tenants::{budgets_in, pods_in, roomy, template},
    },
};
use futures::{StreamExt, stream};
use std::collections::{BTreeMap, BTreeSet};

const CASES: usize = 120;
const ALL_BUDGETS: &str = "/apis/policy/v1/poddisruptionbudgets";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Deployment,
    StatefulSet,
    BarePods,
    /// A StatefulSet whose budget selects only its first pod.
    Leader,
    TwoStatefulSets,
    TwoDeployments,
    /// Pods of a custom resource with a `scale` subresource.
    Scalable,
    Unscalable,
    /// A Deployment, and a Job whose pod has its labels.
    BesideJob,
}

/// The workloads of one namespace, on a Node of the same name. Their pods have the label `tier`.
#[derive(Debug)]
struct Case {
    name: String,
    shape: Shape,
    replicas: usize,
    unready: usize,
    has_failed_pod: bool,
    has_autoscaler: bool,
    budgets: Vec<Value>,
}

fn case(index: usize, random: &mut fastrand::Rng) -> Case {
    use Shape::*;
    let shapes =
        [Deployment, StatefulSet, BarePods, Leader, TwoStatefulSets, TwoDeployments, Scalable, Unscalable, BesideJob];
    let (shape, replicas) = (shapes[index % shapes.len()], random.usize(1..=3));
    let budget = |labels: Value, random: &mut fastrand::Rng| {
        let amounts = [json!(0), json!(1), json!(1), json!(replicas), json!("34%"), json!("50%"), json!("100%")];
        let mut spec = json!({"selector": {"matchLabels": labels}});
        spec[random.choice(["minAvailable", "maxUnavailable"]).unwrap()] = random.choice(amounts).unwrap();
        spec
    };
    let labels = if shape == Leader { json!({"role": "leader"}) } else { json!({"tier": "db"}) };
    let mut budgets = vec![budget(labels, random)];
    if random.u8(..6) == 0 {
        budgets.push(budget(json!({"app": "a"}), random));
    }
    Case {
        name: format!("case-{index}"),
        unready: if random.u8(..4) == 0 { random.usize(1..=replicas) } else { 0 },
        has_failed_pod: random.u8(..4) == 0,
        has_autoscaler: random.u8(..3) == 0,
        shape,
        replicas,
        budgets,
    }
}

async fn define_resource(world: &World, kind: &str, subresources: Value) {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": subresources});
    let spec = json!({"group": "example.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    world.cluster.create(CRDS, json!({"metadata": {"name": format!("{plural}.example.com")}, "spec": spec})).await;
    until("it is served", async || world.cluster.get(&format!("/apis/example.com/v1/{plural}")).await.is_some()).await;
}

async fn create_workloads(world: &World, case: &Case) {
    let Case { name, shape, replicas, .. } = case;
    let patch = json!({"metadata": {"labels": {"tier": "db"}}, "spec": {"nodeSelector": {"place": name}}});
    let pod = merged(template("a", name), &patch);
    let create_pods = async |owners: Value| {
        for index in 0..*replicas {
            let metadata = json!({"metadata": {"name": format!("a-{index}"), "ownerReferences": owners}});
            world.cluster.create(&pods_in(name), merged(pod.clone(), &metadata)).await;
        }
    };
    let apps = if matches!(shape, Shape::TwoStatefulSets | Shape::TwoDeployments) { &["a", "b"][..] } else { &["a"] };
    for app in apps {
        let kind = match shape {
            Shape::Deployment | Shape::TwoDeployments | Shape::BesideJob => {
                world.deployment(name, app, name, *replicas, patch.clone()).await;
                "Deployment"
            }
            Shape::StatefulSet | Shape::TwoStatefulSets | Shape::Leader => {
                world.stateful_set(name, app, name, *replicas, patch.clone()).await;
                "StatefulSet"
            }
            Shape::BarePods => return create_pods(Value::Null).await,
            Shape::Scalable | Shape::Unscalable => {
                let (kind, version) = (format!("{shape:?}"), "example.com/v1");
                let resource = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "a"}, "spec": {"replicas": replicas}});
                let collection = format!("/apis/{version}/namespaces/{name}/{}s", kind.to_lowercase());
                let uid = world.cluster.create(&collection, resource).await["metadata"]["uid"].take();
                return create_pods(
                    json!([{"apiVersion": version, "kind": kind, "name": "a", "uid": uid, "controller": true}]),
                )
                .await;
            }
        };
        if case.has_autoscaler {
            world.autoscaler(name, kind, app, *replicas).await;
        }
    }
    if *shape == Shape::Leader {
        world
            .cluster
            .patch(&format!("{}/a-0", pods_in(name)), json!({"metadata": {"labels": {"role": "leader"}}}))
            .await;
    }
    if *shape == Shape::BesideJob {
        let spec = json!({"template": merged(pod.clone(), &json!({"spec": {"restartPolicy": "Never"}}))});
        let job = json!({"metadata": {"name": "migrate"}, "spec": spec});
        world.cluster.create(&format!("/apis/batch/v1/namespaces/{name}/jobs"), job).await;
    }
}

async fn set_ready(world: &World, pod: &Value, status: &str) {
    let patch = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    world.cluster.patch(&(pod_path(pod) + "/status"), patch).await;
}

async fn spoil_and_protect(world: &World, case: &Case) {
    let name = &case.name;
    for pod in &world.cluster.list(&pods_in(name)).await[..case.unready] {
        set_ready(world, pod, "False").await;
    }
    if case.has_failed_pod {
        let failed = json!({
            "metadata": {"name": "failed", "labels": {"app": "a", "tier": "db"}},
            "spec": {"schedulerName": "none"},
            "status": {"phase": "Failed"},
        });
        world.cluster.create(&pods_in(name), merged(template("a", name), &failed)).await;
    }
    for (index, spec) in case.budgets.iter().enumerate() {
        world.cluster.create(&budgets_in(name), json!({"metadata": {"name": format!("b{index}")}, "spec": spec})).await;
    }
}

/// Until no pod is starting, and the controllers have changed nothing for longer than an autoscaler's period.
async fn settle(world: &World) {
    let state = async || {
        let (pods, budgets) = (world.cluster.list(ALL_PODS).await, world.cluster.list(ALL_BUDGETS).await);
        let is_quiet = pods.iter().all(|pod| pod["status"]["phase"] != "Pending")
            && budgets.iter().all(|budget| budget["status"]["conditions"].is_array());
        let statuses: Vec<_> = pods.iter().chain(&budgets).map(|object| object["status"].clone()).collect();
        is_quiet.then_some(statuses)
    };
    until("the controllers are quiet", async || {
        let before = state().await;
        tokio::time::sleep(secs(3)).await;
        before.is_some() && before == state().await
    })
    .await;
}

/// A namespace, and the first letter of a workload's name, which its pods' names start with too.
type Workload = (String, char);

fn workload(namespace: &Value, pod: &Value) -> Workload {
    (namespace.as_str().unwrap().into(), pod.as_str().unwrap().chars().next().unwrap())
}

async fn running_pods(world: &World) -> Vec<Value> {
    world.cluster.list(&format!("{ALL_PODS}?fieldSelector=status.phase%3DRunning")).await
}

/// Those with a pod whose eviction is refused.
async fn refused(world: &World) -> BTreeSet<Workload> {
    let mut refused = BTreeSet::new();
    for pod in running_pods(world).await {
        if !world.may_evict(&pod).await {
            refused.insert(workload(&pod["metadata"]["namespace"], &pod["metadata"]["name"]));
        }
    }
    refused
}

/// The worst prediction of each workload.
async fn forecast(world: &World) -> BTreeMap<Workload, Value> {
    let predictions = world.cli("check -o json").await.json();
    let worst_last = predictions.as_array().unwrap().iter().rev();
    worst_last.map(|found| (workload(&found["namespace"], &found["pod"]), found.clone())).collect()
}

#[tokio::test]
async fn a_verdict_says_whether_an_eviction_is_refused_and_whether_that_lasts_and_its_fix_ends_it() {
    let world = World::start().await;
    let mut random = fastrand::Rng::with_seed(std::env::var("SEED").map_or(7, |seed| seed.parse().unwrap()));
    let cases: Vec<_> = (0..CASES).map(|index| case(index, &mut random)).collect();
    let scale = json!({"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}});
    define_resource(&world, "Scalable", scale).await;
    define_resource(&world, "Unscalable", Value::Null).await;
    for Case { name, .. } in &cases {
        world.namespace(name, json!({})).await;
        world.node_with(name, plain(), json!({}), roomy(name)).await;
    }
    world.run_controllers_and(&[AUTOSCALING]);
    let _scheduler = world.run_scheduler(|_| true).await;
    stream::iter(&cases).for_each_concurrent(16, |case| create_workloads(&world, case)).await;
    settle(&world).await;
    stream::iter(&cases).for_each_concurrent(8, |case| spoil_and_protect(&world, case)).await;
    settle(&world).await;

    let (predicted, refused_at_first) = (forecast(&world).await, refused(&world).await);
    for pod in running_pods(&world).await {
        set_ready(&world, &pod, "True").await;
    }
    // When a pod changes, the disruption controller recounts only one of its budgets.
    for budget in world.cluster.list(ALL_BUDGETS).await {
        let [namespace, name] = ["namespace", "name"].map(|field| budget["metadata"][field].as_str().unwrap());
        let touch = json!({"metadata": {"annotations": {"example.com/recount": "now"}}});
        world.cluster.patch(&format!("{}/{name}", budgets_in(namespace)), touch).await;
    }
    settle(&world).await;
    let refused_when_healthy = refused(&world).await;

    let case_of = |(name, _): &Workload| cases.iter().find(|case| case.name == *name).unwrap();
    let mut wrong = vec![];
    let mut counts = BTreeMap::<_, usize>::new();
    for key in cases.iter().flat_map(|case| ['a', 'b', 'm'].map(|letter| (case.name.clone(), letter))) {
        let found = predicted.get(&key).unwrap_or(&Value::Null);
        let right = match (refused_at_first.contains(&key), refused_when_healthy.contains(&key)) {
            // Each bare pod could go alone, and then nothing would replace it. A drain shows that in `forecast.rs`.
            _ if found["why"].as_str().is_some_and(|why| why.contains("nothing replaces")) => {
                assert_eq!(case_of(&key).shape, Shape::BarePods);
                continue;
            }
            (false, _) => None,
            // The Job's pod ends by itself.
            (true, true) if key.1 != 'm' => Some("never"),
            (true, _) => Some("not-now"),
        };
        *counts.entry(right).or_default() += 1;
        if found["verdict"].as_str() != right {
            wrong.push(format!("{key:?} should be {right:?}: {found}\n{:?}", case_of(&key)));
        }
    }
    println!("{counts:?}");
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
    assert!(counts[&Some("never")] >= 40 && counts[&Some("not-now")] >= 10);

    // Two fixes may be to one budget, so each namespace gets one at a time.
    for _ in 0..3 {
        let fixes = forecast(&world).await.into_iter().filter(|(_, found)| found["verdict"] == "never");
        let fixes: BTreeMap<_, _> =
            fixes.filter_map(|(key, found)| Some((key.0, found["remedy"].as_str()?.to_owned()))).collect();
        stream::iter(fixes.values())
            .for_each_concurrent(4, async |fix| drop(world.paste(fix).await.expect(0, &[])))
            .await;
        settle(&world).await;
    }
    let left = forecast(&world).await;
    let still_held: Vec<_> = refused(&world).await.into_iter().filter(|key| key.1 != 'm').collect();
    let told: Vec<_> = still_held.iter().map(|key| format!("{}\n{:?}", left[key], case_of(key))).collect();
    assert!(still_held.is_empty(), "{}", told.join("\n\n"));
}
