//! `check`, against what really happens when the Nodes are drained.

use crate::{
    prelude::*,
    support::{
        reaper::{Ran, binary},
        tenants::{budgets_in, pods_in, roomy, template},
    },
};
use futures::{StreamExt, stream};
use std::collections::{BTreeMap, BTreeSet};

const WORKLOADS: usize = 208;

/// One workload in a namespace of its own, with all its pods on a Node of its own. All three have one name.
#[derive(Debug)]
struct Case {
    name: String,
    kind: &'static str,
    replicas: usize,
    /// How many of its first pods are not ready.
    unready: usize,
    do_not_disrupt: Option<&'static str>,
    budgets: Vec<Value>,
    has_grace_period: bool,
}

fn case(index: usize, random: &mut fastrand::Rng) -> Case {
    let name = format!("w{index}");
    let kind = random.choice(["Deployment", "Deployment", "StatefulSet", "Job", "DaemonSet", "Pod"]).unwrap();
    let replicas = if kind == "DaemonSet" { 1 } else { random.usize(1..=3) };
    let budget = |random: &mut fastrand::Rng| {
        let amounts = [json!(0), json!(1), json!(1), json!(2), json!("0%"), json!("34%"), json!("50%"), json!("100%")];
        let selectors = [
            json!({"matchLabels": {"app": name}}),
            json!({}),
            json!({"matchExpressions": [{"key": "app", "operator": "In", "values": [name, "other"]}]}),
            json!({"matchExpressions": [{"key": "absent", "operator": "DoesNotExist"}]}),
            json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": [name]}]}),
        ];
        let mut spec = json!({"selector": random.choice(selectors).filter(|_| random.u8(..20) > 0)});
        spec[random.choice(["minAvailable", "maxUnavailable"]).unwrap()] = random.choice(amounts).unwrap();
        spec["unhealthyPodEvictionPolicy"] =
            json!(random.choice([None, Some("IfHealthyBudget"), Some("AlwaysAllow")]).unwrap());
        spec
    };
    Case {
        budgets: (0..random.choice([0, 1, 1, 1, 1, 1, 1, 1, 1, 2]).unwrap()).map(|_| budget(random)).collect(),
        unready: if random.u8(..5) == 0 { random.usize(1..=replicas) } else { 0 },
        do_not_disrupt: random.choice(["true", "1s", "24h", "false"]).filter(|_| random.u8(..6) == 0),
        has_grace_period: random.u8(..12) == 0,
        name,
        kind,
        replicas,
    }
}

async fn create(world: &World, case: &Case) -> Claim {
    let Case { name, replicas, .. } = case;
    world.cluster.create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
    let grace_period = json!({"spec": {"terminationGracePeriod": case.has_grace_period.then_some("40s")}});
    // Only its own workload tolerates this, so that replacements go to the spare Node.
    let node = merged(roomy(name), &json!({"spec": {"taints": [{"key": name, "effect": "NoSchedule"}]}}));
    let claim = world.node_with(name, plain(), grace_period, node).await;
    let patch = json!({
        "metadata": {"annotations": {"karpenter.sh/do-not-disrupt": case.do_not_disrupt}},
        "spec": {"tolerations": [{"key": name, "operator": "Exists"}]},
    });
    let template = merged(template(name, name), &patch);
    let selector = json!({"matchLabels": {"app": name}});
    let with = |spec: Value| merged(template.clone(), &json!({"spec": spec}));
    let (group, spec) = match case.kind {
        "Deployment" => ("apps", json!({"replicas": replicas, "selector": selector, "template": template})),
        "StatefulSet" => (
            "apps",
            json!({"replicas": replicas, "selector": selector, "template": template, "podManagementPolicy": "Parallel"}),
        ),
        "DaemonSet" => (
            "apps",
            json!({"selector": selector, "template": with(json!({"affinity": null, "nodeSelector": {"place": name}}))}),
        ),
        "Job" => (
            "batch",
            json!({"parallelism": replicas, "completions": replicas, "template": with(json!({"restartPolicy": "Never"}))}),
        ),
        _ => ("", Value::Null),
    };
    if spec.is_null() {
        for index in 0..*replicas {
            world
                .cluster
                .create(
                    &pods_in(name),
                    merged(template.clone(), &json!({"metadata": {"name": format!("{name}-{index}")}})),
                )
                .await;
        }
    } else {
        let collection = format!("/apis/{group}/v1/namespaces/{name}/{}s", case.kind.to_lowercase());
        world.cluster.create(&collection, json!({"metadata": {"name": name}, "spec": spec})).await;
    }
    claim
}

/// Once its pods run: marks some unready, and adds its budgets.
async fn protect(world: &World, case: &Case) {
    let name = &case.name;
    let pods = eventually(&format!("the pods of {name} run"), async || {
        let pods = world.cluster.list(&pods_in(name)).await;
        let running = pods.iter().filter(|pod| pod["status"]["phase"] == "Running" && pod["spec"]["nodeName"] == *name);
        (running.count() == case.replicas).then_some(pods)
    })
    .await;
    for pod in &pods[..case.unready] {
        let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
        world.cluster.patch(&(pod_path(pod) + "/status"), unready).await;
    }
    for (index, spec) in case.budgets.iter().enumerate() {
        world.cluster.create(&budgets_in(name), json!({"metadata": {"name": format!("b{index}")}, "spec": spec})).await;
    }
}

/// With a kubeconfig and nothing else.
async fn check(world: &World, flags: &str) -> Ran {
    let mut command = binary();
    command.env_clear().env("KUBECONFIG", &world.env["KUBECONFIG"]).arg("check").args(flags.split_whitespace());
    Ran::of(command).await
}

#[tokio::test]
async fn every_never_sticks_and_nothing_that_it_passes_does() {
    let world = World::start().await;
    let mut random = fastrand::Rng::with_seed(13);
    let cases: Vec<_> = (0..WORKLOADS).map(|index| case(index, &mut random)).collect();
    let _scheduler = world.with_spare_node().await;
    let claims: Vec<_> = stream::iter(&cases).map(|case| create(&world, case)).buffered(8).collect().await;
    stream::iter(&cases).for_each_concurrent(8, |case| protect(&world, case)).await;
    let has_status = |budget: &Value| budget["status"]["conditions"].is_array();
    until("the budgets have a status", async || {
        world.cluster.list("/apis/policy/v1/poddisruptionbudgets").await.iter().all(has_status)
    })
    .await;

    let forecast = check(&world, "-o json").await.expect(1, &["could never drain"]).json();
    assert!(!world.gateway.wrote_anything() && world.ec2.calls("DescribeInstances").is_empty());
    let mut verdicts: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for prediction in forecast.as_array().unwrap() {
        verdicts
            .entry(prediction["nodes"][0].as_str().unwrap())
            .or_default()
            .insert(prediction["verdict"].as_str().unwrap());
    }
    let has =
        |case: &Case, verdict| verdicts.get(case.name.as_str()).is_some_and(|verdicts| verdicts.contains(verdict));
    let count = |verdict| cases.iter().filter(|case| has(case, verdict)).count();
    println!(
        "never {}, at-deadline {}, not-now {}, passed {}",
        count("never"),
        count("at-deadline"),
        count("not-now"),
        WORKLOADS - verdicts.len()
    );
    assert!(
        count("never") >= 40 && count("at-deadline") >= 2 && count("not-now") >= 10 && verdicts.len() <= WORKLOADS - 40
    );

    let reaper = world.run("--mode own --ec2-share 1").await;
    world.delete(&refs(&claims)).await;
    let is_released = |claim| world.history(claim).released_at.is_some();
    let must_go = || {
        cases
            .iter()
            .zip(&claims)
            .filter(|(case, _)| case.has_grace_period || !(has(case, "never") || has(case, "not-now")))
    };
    let end = tokio::time::Instant::now() + secs(300);
    while let Some((case, _)) = must_go().find(|(_, claim)| !is_released(claim)) {
        assert!(tokio::time::Instant::now() < end, "it was passed and sticks: {case:#?}");
        tokio::time::sleep(secs(1)).await;
    }
    let (blocked, left) = (r#"messages_total outcome="blocked""#, WORKLOADS - world.released_count());
    reaper.until_metric(blocked, reaper.metric(blocked).await as usize + left).await;
    for (case, claim) in cases.iter().zip(&claims).filter(|(case, _)| has(case, "never")) {
        assert!(!is_released(claim), "it was never to drain: {case:#?}");
        let reason = condition_of(&world.read(claim).await, "TerminationBlocked").map(|block| block["reason"].clone());
        assert!(reason.is_some_and(|reason| reason != "Stalled"), "{case:#?}");
    }
}

#[tokio::test]
async fn it_groups_by_workload_takes_a_selection_and_passes_once_its_fix_is_pasted() {
    let world = World::start().await;
    world.namespace("shop", json!({"team": "payments"})).await;
    for name in ["a", "b"] {
        world.node_with(name, plain(), json!({}), roomy("ours")).await;
    }
    world.node("empty", plain()).await;
    let _scheduler = world.run_scheduler(|_| true).await;
    let apart = json!({"spec": {"containers": [{"name": "app", "image": "app", "ports": [{"containerPort": 80, "hostPort": 80}]}]}});
    world.deployment("shop", "web", "ours", 2, apart).await;
    world.budget_in("shop", "web", "web", json!({"maxUnavailable": 0})).await;

    let text = check(&world, "--owner-label team").await.expect(1, &["Of 3 Karpenter Nodes: 2 never"]).stdout;
    assert!(text.starts_with("never: Deployment/web in shop, owner payments\n  Holds 2 Nodes: a, b\n"), "{text}");
    assert_eq!(check(&world, "node/a -o json").await.json()[0]["nodes"], json!(["a"]));
    for passing in ["empty", "-n default", "--nodepool other", "-l place=elsewhere", "--blocked-by DoNotDisrupt"] {
        assert_eq!(check(&world, passing).await.expect(0, &[]).stdout, "", "{passing}");
    }
    check(&world, "nothing").await.expect(1, &["no NodeClaim has the name"]);
    world.paste(text.split("Fix:\n").nth(1).unwrap().trim()).await.expect(0, &[]);
    until("it passes", async || check(&world, "-o json").await.json() == json!([])).await;
}

#[tokio::test]
async fn a_failed_pod_is_no_replica() {
    let world = World::start().await;
    world.node("a", plain()).await;
    world
        .pod(
            "failed",
            "a",
            json!({"metadata": {"labels": {"app": "web"}}, "status": {"phase": "Failed", "conditions": null}}),
        )
        .await;
    world.pinned_pod("web", "a").await;
    for selection in ["", "a"] {
        let forecast = check(&world, &format!("{selection} -o json")).await.expect(1, &["1 never"]).json();
        assert!(forecast[0]["why"].as_str().unwrap().ends_with("there is one replica"), "{forecast}");
    }
}

#[tokio::test]
async fn bare_pods_that_cannot_all_go_fail_it_although_each_alone_could() {
    let world = World::start().await;
    for name in ["a", "b"] {
        world.node(name, plain()).await;
        world.pod(name, name, json!({"metadata": {"labels": {"app": "pair"}}})).await;
    }
    world.budget_in("default", "pair", "pair", json!({"minAvailable": 1})).await;
    check(&world, "a").await.expect(0, &["0 never"]);
    assert!(check(&world, "").await.expect(1, &["2 never"]).stdout.contains("never: Pod/a in default"));
}
