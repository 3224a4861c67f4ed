//! Each kind of fix that `check` prints, pasted into a shell whose current context is another cluster.

use crate::{
    prelude::*,
    support::{
        cloud::{HOME, OTHER_ACCOUNT},
        controllers::AUTOSCALING,
        estate::Estate,
        tenants::{budgets_in, pods_in, roomy},
    },
};

/// Gives `staging`'s shell a default kubeconfig that also has `prod`.
fn add_context(staging: &World, prod: &World) {
    let entry = |name: &str, kind: &str, value: Value| json!({"name": name, kind: value});
    let worlds = [("staging", staging), ("prod", prod)];
    let config = json!({
        "clusters": worlds.map(|(name, world)| entry(name, "cluster", json!({"server": world.gateway.url}))),
        "contexts": worlds.map(|(name, _)| entry(name, "context", json!({"cluster": name, "user": "me"}))),
        "users": [entry("me", "user", json!({}))],
        "current-context": "staging",
    });
    std::fs::create_dir(staging.scratch.path(".kube")).unwrap();
    staging.scratch.write(".kube/config", config.to_string());
}

async fn spec_of(world: &World, collection: &str, name: &str) -> Value {
    world.cluster.get(&format!("{collection}/{name}")).await.unwrap()["spec"].take()
}

#[tokio::test]
async fn each_frees_its_node_in_the_cluster_that_was_read_and_costs_no_other_workload_its_budget() {
    let (prod, staging) = (World::start().await, World::start().await);
    add_context(&staging, &prod);
    prod.run_controllers_and(&[AUTOSCALING]);
    let _scheduler = prod.with_spare_node().await;
    let mut claims = vec![];
    for name in ["scaled", "autoscaled", "overlap", "leader", "shared", "template", "annotated"] {
        prod.namespace(name, json!({})).await;
        claims.push(prod.node_with(name, plain(), json!({}), roomy(name)).await);
    }
    for name in ["scaled", "autoscaled"] {
        prod.deployment(name, "api", name, 1, json!({})).await;
        prod.budget_in(name, "api", "api", json!({"minAvailable": 1})).await;
    }
    prod.autoscaler("autoscaled", "Deployment", "api", 1).await;

    let tier = json!({"metadata": {"labels": {"tier": "shop"}}});
    let wide = |most: u8| json!({"maxUnavailable": most, "selector": {"matchLabels": {"app": null, "tier": "shop"}}});
    prod.deployment("overlap", "api", "overlap", 1, tier.clone()).await;
    prod.deployment("overlap", "web", "overlap", 2, tier.clone()).await;
    prod.budget_in("overlap", "api", "api", json!({"minAvailable": 1})).await;
    prod.budget_in("overlap", "wide", "", wide(1)).await;
    // The ledger is on a Node that stays, and must remain as closely guarded as it is.
    prod.deployment("shared", "api", "shared", 2, tier.clone()).await;
    prod.deployment("shared", "ledger", "spare", 2, tier).await;
    prod.budget_in("shared", "wide", "", wide(0)).await;

    prod.stateful_set("leader", "db", "leader", 3, json!({})).await;
    prod.cluster
        .patch(&format!("{}/db-0", pods_in("leader")), json!({"metadata": {"labels": {"role": "leader"}}}))
        .await;
    prod.budget_in("leader", "db", "db", json!({"minAvailable": 1, "selector": {"matchLabels": {"role": "leader"}}}))
        .await;
    prod.deployment("template", "api", "template", 2, do_not_disrupt()).await;
    prod.pod("debug", "annotated", do_not_disrupt()).await;
    prod.cluster.patch(&format!("{NODES}/annotated"), do_not_disrupt()).await;

    let in_shell = async |line: &str| staging.paste(&format!("unset KUBECONFIG; {line}")).await;
    let check = async || in_shell("nodeclaim-reaper check --context prod -o json").await.json();
    let forecast = check().await;
    assert_eq!(forecast.as_array().unwrap().len(), 8, "{forecast:#}");
    for found in forecast.as_array().unwrap() {
        in_shell(found["remedy"].as_str().unwrap_or_else(|| panic!("{found}"))).await.expect(0, &[]);
    }
    until("nothing is held", async || check().await == json!([])).await;
    assert!(!staging.gateway.wrote_anything());

    let _reaper = prod.run("--mode own --resync-interval 10s").await;
    prod.delete(&refs(&claims)).await;
    prod.until_released(&refs(&claims)).await;
    let apps = |namespace: &str, kind: &str| format!("/apis/apps/v1/namespaces/{namespace}/{kind}");
    assert_eq!(spec_of(&prod, &apps("autoscaled", "deployments"), "api").await["replicas"], 2);
    assert_eq!(spec_of(&prod, &apps("leader", "statefulsets"), "db").await["replicas"], 3);
    assert!(
        spec_of(&prod, &apps("template", "deployments"), "api").await["template"]["metadata"]["annotations"].is_null()
    );
    for (namespace, most) in [("overlap", 1), ("shared", 0)] {
        let budget = prod.cluster.get(&format!("{}/wide", budgets_in(namespace))).await.unwrap();
        assert_eq!([&budget["spec"]["maxUnavailable"], &budget["status"]["expectedPods"]], [most, 2], "{namespace}");
    }
    for pod in prod.cluster.list(&format!("{}?labelSelector=app%3Dledger", pods_in("shared"))).await {
        assert!(!prod.may_evict(&pod).await);
    }
}

#[tokio::test]
async fn a_fix_that_another_has_outdated_changes_nothing() {
    let world = World::start().await;
    world.namespace("shop", json!({})).await;
    world.node_with("a", plain(), json!({}), roomy("a")).await;
    let _scheduler = world.run_scheduler(|_| true).await;
    for name in ["api", "web"] {
        world.deployment("shop", name, "a", 2, json!({"metadata": {"labels": {"tier": "shop"}}})).await;
    }
    let wide = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": null, "tier": "shop"}}});
    world.budget_in("shop", "wide", "", wide).await;
    let forecast = world.cli("check -o json").await.json();
    world.paste(forecast[0]["remedy"].as_str().unwrap()).await.expect(0, &[]);
    world.paste(forecast[1]["remedy"].as_str().unwrap()).await.expect(1, &[]);
    assert_eq!(world.cluster.names(&budgets_in("shop")).await, ["api-own", "wide"]);
    assert_eq!(
        spec_of(&world, &budgets_in("shop"), "wide").await["selector"]["matchExpressions"][0]["values"],
        json!(["api"])
    );
}

#[tokio::test]
async fn none_scales_down_or_leaves_a_database_less_guarded_than_one_pod_at_a_time() {
    let world = World::start().await;
    world.node_with("a", plain(), json!({}), roomy("a")).await;
    let _scheduler = world.run_scheduler(|_| true).await;
    for name in ["degraded", "led", "grown", "mixed"] {
        world.namespace(name, json!({})).await;
        world.stateful_set(name, "db", "a", 3, json!({})).await;
    }
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    world.cluster.patch(&format!("{}/db-2/status", pods_in("degraded")), unready).await;
    world.budget_in("degraded", "db", "db", json!({"maxUnavailable": 0})).await;
    world.cluster.patch(&format!("{}/db-0", pods_in("led")), json!({"metadata": {"labels": {"role": "leader"}}})).await;
    world
        .budget_in("led", "leader", "db", json!({"minAvailable": 1, "selector": {"matchLabels": {"role": "leader"}}}))
        .await;
    world.budget_in("led", "members", "db", json!({"maxUnavailable": 1})).await;
    world.autoscaler("grown", "StatefulSet", "db", 3).await;
    world.budget_in("grown", "db", "db", json!({"minAvailable": 3})).await;
    for name in ["x", "y"] {
        let bare = json!({"metadata": {"namespace": "mixed", "labels": {"app": "db"}}});
        world.cluster.create(&pods_in("mixed"), merged(objects::pod(name, "a"), &bare)).await;
    }
    world.budget_in("mixed", "db", "db", json!({"minAvailable": 4})).await;
    let fix =
        async |namespace: &str| world.cli(&format!("check -n {namespace} -o json")).await.json()[0]["remedy"].take();

    for (namespace, budget) in [("degraded", "db"), ("led", "members")] {
        world.paste(fix(namespace).await.as_str().unwrap()).await.expect(0, &[]);
        assert_eq!(world.cluster.names(&budgets_in(namespace)).await, [budget]);
        assert_eq!(spec_of(&world, &budgets_in(namespace), budget).await["maxUnavailable"], 1);
    }
    let (outdated, autoscalers) =
        (fix("grown").await, "/apis/autoscaling/v2/namespaces/grown/horizontalpodautoscalers");
    world.cluster.patch(&format!("{autoscalers}/db"), json!({"spec": {"maxReplicas": 10}})).await;
    world.paste(outdated.as_str().unwrap()).await.expect(1, &[]);
    assert_eq!(spec_of(&world, autoscalers, "db").await["maxReplicas"], 10);
    // Without the bare pods, the three members could never meet the budget.
    world.cli("check -n mixed").await.expect(1, &["1 never"]);
    assert_eq!(fix("mixed").await, Value::Null);
}

#[tokio::test]
async fn with_all_clusters_each_names_its_own() {
    let estate = Estate::start(&[("near", "blue", HOME), ("far", "blue", OTHER_ACCOUNT)]).await;
    for site in &estate.sites {
        site.pod("job", "anchor", do_not_disrupt()).await;
    }
    let forecast = estate.cli("check --all-clusters -o json").await.json();
    assert_eq!(forecast[0]["cluster"], "far");
    estate.sites[0].paste(forecast[0]["remedy"].as_str().unwrap()).await.expect(0, &[]);
    let left = estate.cli("check --all-clusters -o json").await.json();
    assert_eq!((left.as_array().unwrap().len(), &left[0]["cluster"]), (1, &json!("near")));
}

#[tokio::test]
async fn one_for_aws_names_the_region_and_the_profile() {
    let mut world = World::start().await;
    let claim = world.claim("a", Machine { protected: true, ..plain() }).await;
    let mut reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "TerminationProtection").await;
    assert_eq!(reaper.stop().await, 0);
    let config =
        world.scratch.write("aws-config", "[profile ops]\naws_access_key_id = test\naws_secret_access_key = test");
    world.env.extend([("AWS_CONFIG_FILE", config), ("AWS_PROFILE", "ops".into())]);
    let story = world.cli("status a -o json").await.json();
    let fix = story["blockers"][0]["remedy"].as_str().unwrap();
    assert!(fix.contains(" --region us-west-2 ") && fix.ends_with(" --profile ops"), "{fix}");
    world.paste(&format!("AWS_PROFILE=another AWS_REGION=eu-west-1 {fix}")).await.expect(0, &[]);
    assert!(!world.ec2.script().machines[&claim.instance].protected);
}
