//! Drift that the real Karpenter has marked, and replaces.

use crate::support::{
    account::seed::NODE_POOLS,
    apps::{App, Apps, app},
    cluster::{ALL_PODS, NODES, PODS},
    drift::{of_a_job, states},
    ec2::Machine,
    objects::{do_not_disrupt, merged, of_a_daemon_set},
    real_karpenter::{Release, give_own_nodepool, node, node_with, set_image},
    secs,
    tenants::{roomy, template},
    world::{Claim, World},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::Arc;

fn annotated(value: &str) -> Value {
    json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}})
}

/// Karpenter 1.6.2 leaves a drifted Node that is empty to consolidation.
async fn open_the_nodepool(world: &World) {
    let when_empty = json!({"spec": {"disruption": {"consolidationPolicy": "WhenEmpty", "consolidateAfter": "0s"}}});
    world.cluster.patch(&format!("{NODE_POOLS}/default"), when_empty).await;
    world.set_budgets("default", json!([{"nodes": "100%"}])).await;
}

/// Each has one pod, and a name that says what is special about it.
async fn nodes_of_every_kind(world: &World) -> Vec<Claim> {
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    let mut pods = vec![
        ("held-by-pod", do_not_disrupt()),
        ("held-by-daemon", merged(do_not_disrupt(), &of_a_daemon_set())),
        ("held-by-tolerant-pod", merged(do_not_disrupt(), &tolerant)),
        ("held-by-unready-pod", unready.clone()),
        ("free-unready-pod", unready),
        ("free-false", annotated("false")),
        ("free-capital", annotated("True")),
        ("free-finished", merged(do_not_disrupt(), &json!({"status": {"phase": "Succeeded"}}))),
        ("free-tolerant-pod", tolerant),
        ("free-graced", do_not_disrupt()),
    ];
    let plain = ["free", "free-cordoned", "free-open-budget", "free-other-reason", "free-out-of-schedule"];
    let held = [
        "held-by-budget",
        "held-by-two-budgets",
        "held-by-node",
        "held-graced-node",
        "held-by-pool",
        "held-by-schedule",
        "held-by-invalid-schedule",
        "held-by-february-30",
    ];
    pods.extend(plain.into_iter().chain(held).map(|name| (name, json!({}))));
    let mut claims = vec![];
    for (name, pod) in pods {
        let patch = if name.contains("graced") { json!({"spec": {"terminationGracePeriod": "5s"}}) } else { json!({}) };
        claims.push(node_with(world, name, Machine::default(), patch).await);
        world.pod(name, name, pod).await;
    }

    let closed = json!({"minAvailable": 1});
    for (budget, app, spec) in [
        ("closed", "held-by-budget", closed.clone()),
        ("first", "held-by-two-budgets", json!({"minAvailable": 0})),
        ("second", "held-by-two-budgets", json!({"minAvailable": 0})),
        ("open", "free-open-budget", json!({"minAvailable": 0})),
        ("tolerant", "free-tolerant-pod", closed.clone()),
        ("unready", "held-by-unready-pod", closed.clone()),
        ("always", "free-unready-pod", merged(closed, &json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"}))),
    ] {
        world.budget_in("default", budget, app, spec).await;
    }
    for (name, patch) in [
        ("held-by-node", do_not_disrupt()),
        ("held-graced-node", do_not_disrupt()),
        ("free-cordoned", json!({"spec": {"unschedulable": true}})),
    ] {
        world.cluster.patch(&format!("{NODES}/{name}"), patch).await;
    }
    claims
}

pub async fn drift_calls_held_exactly_what_it_leaves_alone(release: Release) {
    let world = release.world(true).await;
    world.spare_node().await;
    let claims = nodes_of_every_kind(&world).await;
    let named = |name: &str| claims.iter().find(|claim| claim.name == name).unwrap();
    let hour = |from_now: i8| (jiff::Timestamp::now().in_tz("UTC").unwrap().hour() + from_now + 24) % 24;
    let closed_from = |hours| json!({"nodes": "0", "schedule": format!("0 {} * * *", hour(hours)), "duration": "3h"});
    let pools = [
        ("held-by-pool", json!({"nodes": "0%"})),
        ("held-by-schedule", closed_from(-1)),
        ("held-by-invalid-schedule", json!({"nodes": "100%", "schedule": "0 0 * * sat-sun", "duration": "1h"})),
        ("held-by-february-30", json!({"nodes": "0", "schedule": "0 0 30 2 *", "duration": "1h"})),
        ("free-out-of-schedule", closed_from(2)),
        ("free-other-reason", json!({"nodes": "0", "reasons": ["Underutilized"]})),
    ];
    for (name, _) in &pools {
        give_own_nodepool(&world, named(name), json!({"nodes": "0"})).await;
    }
    for claim in &claims {
        set_image(&world, claim, false).await;
    }
    let karpenter = release.start(&world).await;
    for claim in &claims {
        world.until_condition(claim, "Drifted", "True").await;
    }

    // It must not act before `drift` has had its say.
    karpenter.0.signal(libc::SIGSTOP);
    open_the_nodepool(&world).await;
    for (name, budget) in pools {
        world.set_budgets(name, json!([budget])).await;
    }
    let said = states(&world.cli("drift -o json").await.expect(0, &[]).json());
    karpenter.0.signal(libc::SIGCONT);
    let (held, free): (Vec<_>, Vec<_>) = claims.iter().partition(|claim| said[&claim.name].starts_with("held"));
    assert!(
        claims.iter().all(|claim| claim.name.starts_with("held") == said[&claim.name].starts_with("held")),
        "{said:#?}"
    );
    world.released_within(secs(300), &free).await;

    // By the time that it has taken one more, it has had a further look at all.
    world.finish_pod("held-by-pod").await;
    world.until_released(&[named("held-by-pod")]).await;
    for claim in held.into_iter().filter(|claim| claim.name != "held-by-pod") {
        // 1.6.2 begins on a pod under two open budgets, and then cannot evict it.
        let may_be_begun = claim.name == "held-by-two-budgets";
        assert!(may_be_begun || !world.is_deleting(claim).await, "Karpenter has taken {}", claim.name);
        assert!(world.cluster.get(&format!("{PODS}/{}", claim.name)).await.is_some(), "{}", claim.name);
    }
}

pub async fn a_policy_rolls_what_budgets_hold_with_no_dip_and_nothing_else(release: Release) {
    rolls_with_no_dip(release, async |world, claims| {
        let _reaper = world.run("--roll-after 0s --roll-limit 2 --move-pods --resync-interval 10s").await;
        world.released_within(secs(300), claims).await;
    })
    .await
}

pub async fn roll_frees_what_budgets_hold_with_no_dip_and_nothing_else(release: Release) {
    rolls_with_no_dip(release, async |world, claims| {
        world.cli("roll --roll-limit 3 --move-pods --yes").await.expect(1, &["2 Nodes left"]);
        world.until_released(claims).await;
    })
    .await
}

async fn rolls_with_no_dip(release: Release, roll: impl AsyncFnOnce(&World, &[&Claim])) {
    let world = release.world(true).await;
    let apps = Apps::start(&world).await;
    let two = App { replicas: 2, is_spread: true, budget: json!({"maxUnavailable": 0}), ..app("two") };
    let all = [app("current"), app("theirs"), app("frozen"), app("one"), app("other"), two];
    let claims = apps.deploy(&world, &all).await;
    let claims: Vec<_> = claims.iter().collect();
    let (left_alone, rolled) = claims.split_at(3);
    for claim in &claims {
        set_image(&world, claim, claim.name == "current").await;
    }
    all.iter().for_each(|app| apps.start_pods_in(&app.name, secs(2)));
    world.cluster.patch(&claims[1].node_path(), json!({"spec": {"unschedulable": true}})).await;
    give_own_nodepool(&world, claims[2], json!({"nodes": "0"})).await;
    open_the_nodepool(&world).await;
    let _karpenter = release.start(&world).await;
    for claim in &claims[1..] {
        world.until_condition(claim, "Drifted", "True").await;
    }
    roll(&world, rolled).await;

    assert_eq!(apps.dips(), [""; 0]);
    for app in &all {
        world.until_pods_are(&app.name, app.replicas).await;
    }
    for claim in left_alone {
        let is_about_it = |path: &str| path.contains(&claim.name) && !path.ends_with("/events");
        assert!(
            !world.is_deleting(claim).await && !world.gateway.writes().iter().any(|write| is_about_it(&write.path))
        );
    }
    assert!(world.is_cordoned(claims[1]).await);
    assert!(world.gateway.writes().iter().all(|write| write.method != "DELETE"));
    assert!(world.ec2.calls("TerminateInstances").is_empty());
}

pub async fn a_stream_of_jobs_no_longer_pins_a_node_and_none_is_interrupted(release: Release) {
    let world = release.world(true).await;
    let claim = node(&world, "batch", Machine::default()).await;
    world.cluster.patch(&(claim.node_path() + "/status"), roomy("batch")).await;
    set_image(&world, &claim, false).await;
    let _scheduler = world.with_spare_node().await;
    let interrupted = Arc::<Mutex<Vec<Value>>>::default();
    let log = interrupted.clone();
    let note = move |_: &str, pod: Value| {
        let is_cut = pod["metadata"]["deletionTimestamp"].is_string() && pod["status"]["phase"] != "Succeeded";
        log.lock().extend(is_cut.then(|| pod["metadata"]["name"].clone()));
    };
    world.cluster.watch(ALL_PODS, note).await;

    // One begins every 2 s and runs for 8 s, on that Node if it can.
    let jobs = async {
        for index in 0_usize.. {
            let pod = merged(template("job", "batch"), &of_a_job());
            world.cluster.create(PODS, merged(pod, &json!({"metadata": {"name": format!("job-{index}")}}))).await;
            if let Some(done) = index.checked_sub(4) {
                world.finish_pod(&format!("job-{done}")).await;
            }
            tokio::time::sleep(secs(2)).await;
        }
    };
    let roll = async {
        let _karpenter = release.start(&world).await;
        world.until_condition(&claim, "Drifted", "True").await;
        open_the_nodepool(&world).await;
        // Karpenter looks every 10 s.
        tokio::time::sleep(secs(25)).await;
        assert!(!world.is_deleting(&claim).await);
        let _reaper = world.run("--roll-after 0s").await;
        world.until_released(&[&claim]).await;
    };
    tokio::select!(() = jobs => {}, () = roll => {});
    assert_eq!(*interrupted.lock(), [""; 0]);
}
