//! Seeing drift: the command `drift`, the line in `status`, and the metrics.

use crate::{
    prelude::*,
    support::drift::{DAY, in_pool, states},
};

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// One Node for each thing that can hold drift, one that nothing holds, and one that is current.
async fn stage() -> World {
    let world = World::with_nodepools().await;
    world.namespace("shop", json!({"team": "retail"})).await;
    world.node("current", plain()).await;
    world.pod("current", "current", do_not_disrupt()).await;
    world.drifted_node("free", json!({})).await;

    let pinned = world.node("pinned", plain()).await;
    world.cluster.create("/api/v1/namespaces/shop/pods", pod("cart", "pinned")).await;
    world.budget_in("shop", "cart", "cart", json!({"minAvailable": 1})).await;
    world.set_drifted(&pinned, Some(19 * DAY + 60)).await;
    world.drifted_node("job", merged(do_not_disrupt(), &json!({"metadata": {"labels": {"team": "data"}}}))).await;

    let annotated = world.drifted_node("annotated", json!({})).await;
    world.cluster.patch(&annotated.node_path(), do_not_disrupt()).await;
    let by_day = json!({"nodes": "0", "schedule": "0 0 * * *", "duration": "24h", "reasons": ["Drifted"]});
    let for_others = json!({"nodes": "0", "reasons": ["Underutilized"]});
    for (name, budget) in [("frozen", json!({"nodes": "0"})), ("scheduled", by_day), ("other-reason", for_others)] {
        world.nodepool(name, json!([budget])).await;
        let claim = world.drifted_node(name, json!({})).await;
        world.cluster.patch(&claim.path(), in_pool(name)).await;
    }

    let graced = json!({"spec": {"terminationGracePeriod": "1h", "expireAfter": "Never"}});
    let graced = world.node_with("graced", plain(), graced, json!({})).await;
    world.pod("graced", "graced", do_not_disrupt()).await;
    world.set_drifted(&graced, Some(60)).await;
    world.delete(&[&world.drifted_node("going", do_not_disrupt()).await]).await;
    world
}

#[tokio::test]
async fn drift_names_all_that_holds_each_claim_with_only_a_kubeconfig_and_its_fixes_work() {
    let mut world = stage().await;
    world.env.remove("REAPER_CLUSTER_NAME");
    let summary = "1 of 10 Nodes is current; 5 held by 2 teams; 1 terminating; 3 waiting; the oldest for 19 days";
    let drifts = world.cli("drift --owner-label team -o json").await.expect(0, &[summary]).json();
    let expected = [
        ("annotated", "held NodeDoNotDisrupt"),
        ("free", "waiting"),
        ("frozen", "held NodePoolBudget"),
        ("going", "terminating"),
        ("graced", "waiting"),
        ("job", "held DoNotDisrupt"),
        ("other-reason", "waiting"),
        ("pinned", "held PodDisruptionBudget"),
        ("scheduled", "held NodePoolBudget"),
    ];
    assert_eq!(json!(states(&drifts)), Value::from_iter(expected));
    let of = |name: &str| drifts.as_array().unwrap().iter().find(|drift| drift["name"] == name).unwrap();
    let oldest = &drifts[0];
    assert_eq!([&oldest["node"], &oldest["nodePool"], &oldest["reason"]], ["pinned", "default", "AMIDrift"]);
    assert_eq!([&oldest["blockers"][0]["owner"], &of("job")["blockers"][0]["owner"]], ["retail", "data"]);
    assert!(oldest["expiresAt"].as_str().unwrap() > ago(-29 * DAY).as_str() && of("graced")["expiresAt"].is_null());
    assert!(of("scheduled")["blockers"][0]["why"].as_str().unwrap().contains("0 0 * * *"));

    let table = world.cli("drift --owner-label team").await.expect(0, &[summary]).stdout;
    assert!(table.lines().any(|line| line.starts_with("pinned ") && line.ends_with("shop/cart")), "{table}");
    assert!(table.contains("owner retail") && table.contains(&format!("{DO_NOT_DISRUPT}-")), "{table}");
    for (flags, names) in [("-n shop", "pinned"), ("--blocked-by NodeDoNotDisrupt", "annotated"), ("job", "job")] {
        let found = states(&world.cli(&format!("drift {flags} -o json")).await.expect(0, &[]).json());
        assert_eq!(Vec::from_iter(found.keys()), [names]);
    }
    let reasons = world.cli("drift --by reason -o json").await.json();
    assert_eq!((&reasons[0]["key"], reasons[0]["claims"].as_array().unwrap().len()), (&json!("NodePoolBudget"), 2));
    world.gateway.intercept(|_, path| path.ends_with("/namespaces/shop").then_some(403));
    world.cli("drift --by owner --owner-label team").await.expect(0, &["the namespaces' owners are unknown"]);
    world.gateway.stop_intercepting();
    world.cli("drift --max-age 14d").await.expect(1, &["1 Node drifted more than 14d"]);
    world.cli("drift --max-age 20d").await.expect(0, &[]);
    assert!(!world.gateway.wrote_anything() && world.ec2.script().calls.is_empty());
    world.cli("status --cluster-name blue").await.expect(0, &["5 drifted Nodes held, the oldest for 19 days"]);

    for name in ["annotated", "frozen", "job", "pinned"] {
        world.paste(of(name)["blockers"][0]["remedy"].as_str().unwrap()).await.expect(0, &[]);
        let is_free = async || states(&world.cli(&format!("drift {name} -o json")).await.json())[name] == "waiting";
        until(&format!("nothing holds {name}"), is_free).await;
    }

    world.gateway.intercept(|_, path| path.contains("/nodepools").then_some(403));
    let without = world.cli("drift scheduled").await.expect(0, &["budgets are unknown"]);
    assert!(without.stdout.contains("scheduled"));
}

#[tokio::test]
async fn the_fleet_exports_held_drift_and_by_default_changes_nothing_about_it() {
    let world = stage().await;
    let reaper = world.run("--resync-interval 2s --notify-after 0s --move-pods").await;
    reaper.until_metric(r#"claims_drifted state="held""#, 5).await;
    let pinned = r#"nodepool="default" pod_namespace="shop" reason="PodDisruptionBudget""#;
    assert_eq!(reaper.metric(&format!("drift_held {pinned}")).await, 1.0);
    assert!(reaper.metric(&format!("oldest_held_drift_seconds {pinned}")).await > (19 * DAY) as f64);
    assert_eq!(reaper.metric(r#"drift_held nodepool="frozen" pod_namespace="" reason="NodePoolBudget""#).await, 1.0);

    world.cluster.delete("/apis/policy/v1/namespaces/shop/poddisruptionbudgets/cart").await;
    reaper.until_metric(r#"claims_drifted state="waiting""#, 4).await;
    assert!(!reaper.get("/metrics").await.1.contains("shop"));
    let writes = world.gateway.writes();
    assert!(writes.iter().all(|write| write.path.contains("going") || write.path.ends_with("/events")), "{writes:?}");
    let told = world.events_in("default", "BlocksNodeTermination").await;
    assert!(told.iter().all(|event| event["involvedObject"]["name"] == "going"));
}
