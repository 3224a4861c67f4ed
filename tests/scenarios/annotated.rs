//! What `do-not-disrupt` holds, and what it only seems to.

use crate::{prelude::*, support::karpenter::Karpenter};

const ODD_VALUES: [(&str, &str, &str); 3] =
    [("capital", "True", "true"), ("days", "7d", "168h"), ("hours", "1H", "1h")];

fn annotated(value: &str) -> Value {
    json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}})
}

/// Its verdict and cause.
async fn only_prediction(world: &World, node: &str, status: i32) -> (String, String) {
    let forecast = world.cli(&format!("check {node} -o json")).await.expect(status, &[]).json();
    assert_eq!(forecast.as_array().unwrap().len(), 1, "{forecast}");
    ["verdict", "why"].map(|field| forecast[0][field].as_str().unwrap().to_owned()).into()
}

#[tokio::test]
async fn a_value_that_karpenter_cannot_read_protects_nothing_unless_we_drive() {
    let world = World::start().await;
    let mut claims = vec![];
    for (name, value, meant) in ODD_VALUES {
        let tainted = json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}});
        claims.push(world.node_with(name, plain(), json!({}), tainted).await);
        world.pod(name, name, annotated(value)).await;
        let (verdict, why) = only_prediction(&world, name, 0).await;
        assert_eq!(verdict, "unprotected");
        assert!(why.contains("Karpenter evicts the pod") && why.ends_with(&format!("\"{meant}\"")), "{why}");
    }

    let _wedged = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let mut assisting = world.run("").await;
    world.delete(&refs(&claims)).await;
    world.until_events_in("default", "DoNotDisruptIgnored", 3).await;
    for claim in &claims {
        assert_eq!(condition_of(&world.read(claim).await, "TerminationBlocked"), None);
        let story = world.cli(&format!("status {} -o json", claim.name)).await.json();
        assert!(story["blocker"].is_null() && story.to_string().contains("which protects nothing"), "{story}");
    }
    assert_eq!(assisting.stop().await, 0);

    let _driving = world.run("--mode own").await;
    for claim in &claims {
        assert!(world.until_blocked(claim, "DoNotDisrupt").await.contains("honours and Karpenter does not"));
    }
    assert_eq!(world.cluster.list(PODS).await.len(), 3);
}

#[tokio::test]
async fn check_tells_what_holds_a_drain_from_what_holds_only_drift_or_ends_by_itself() {
    let world = World::start().await;
    world.node_with("node", plain(), json!({}), do_not_disrupt()).await;
    let tolerates = json!({"spec": {"tolerations": [{"key": "karpenter.sh/disrupted", "operator": "Exists"}]}});
    for (name, patch) in [("tolerant", tolerates), ("workflow", json!({"spec": {"restartPolicy": "Never"}}))] {
        world.node(name, plain()).await;
        world.pod(name, name, merged(do_not_disrupt(), &patch)).await;
    }
    assert_eq!(only_prediction(&world, "workflow", 0).await.0, "not-now");
    for (name, of_a_drain) in [("node", "It holds no drain"), ("tolerant", "A drain does not wait for it")] {
        let (verdict, why) = only_prediction(&world, name, 0).await;
        assert!(verdict == "holds-drift" && why.contains("for drift") && why.contains(of_a_drain), "{why}");
    }
}
