//! The pods that must not be moved, and what keeps the right to patch pods from being misused.

use crate::{
    chart::{helm, install, kubectl},
    prelude::*,
    support::{
        apps::{App, Apps, HASH, MOVING, app, deployment_path},
        tenants::{budgets_in, pods_in},
        webhook::HOOKED,
    },
};

fn with_spec(name: &str, spec: Value) -> App {
    App { spec, ..app(name) }
}

fn annotated(name: &str, key: &str, value: &str) -> App {
    with_spec(name, json!({"template": {"metadata": {"annotations": {key: value}}}}))
}

/// Each with a phrase of the reason. `complete` adds what is not part of the Deployment.
fn cases() -> Vec<(App, &'static str)> {
    let disk = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let no_surge = json!({"rollingUpdate": {"maxSurge": "0%", "maxUnavailable": 1}});
    vec![
        (with_spec("recreate", json!({"strategy": {"type": "Recreate"}})), "Recreate"),
        (with_spec("no-surge", json!({"strategy": no_surge})), "maxSurge of 0"),
        (with_spec("pinned", json!({"template": {"spec": {"nodeName": "pinned"}}})), "the same Node"),
        (with_spec("disk", json!({"template": {"spec": {"volumes": disk}}})), "its volume data"),
        (annotated("protected", "karpenter.sh/do-not-disrupt", "true"), "do-not-disrupt"),
        (annotated("refuses", "nodeclaim-reaper/move", "False "), "it is annotated nodeclaim-reaper/move"),
        (App { budget: json!({"minAvailable": 2}), ..app("strict") }, "one further pod would not"),
        (app("team-refuses"), "its namespace is annotated"),
        (app("paused"), "is paused"),
        (app("rolling"), "rolling out"),
        (app("opening"), "opens without a move"),
        (app("twice"), "more than one budget"),
        (app("shared"), "also covers other pods"),
        (app("service"), "Service service/canary selects it"),
        (app("budget"), "PodDisruptionBudget budget/budget selects it"),
        (app("policy"), "NetworkPolicy default/peer selects it"),
    ]
}

async fn bound_volume(world: &World, namespace: &str) {
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let volume = json!({"accessModes": modes, "capacity": size, "hostPath": {"path": "/data"}});
    world.cluster.create(VOLUMES, json!({"metadata": {"name": "data"}, "spec": volume})).await;
    let path = format!("/api/v1/namespaces/{namespace}");
    until("the namespace exists", async || world.cluster.get(&path).await.is_some()).await;
    let claim = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": "data"});
    let claims = path + "/persistentvolumeclaims";
    world.cluster.create(&claims, json!({"metadata": {"name": "data"}, "spec": claim})).await;
}

async fn hash_of(world: &World, name: &str) -> Value {
    world.cluster.list(&pods_in(name)).await[0]["metadata"]["labels"][HASH].take()
}

async fn complete(world: &World, apps: &Apps) {
    let api = &world.cluster;
    let refusal = json!({"metadata": {"annotations": {"nodeclaim-reaper/move": "false"}}});
    api.patch("/api/v1/namespaces/team-refuses", refusal).await;
    api.patch(&deployment_path("paused"), json!({"spec": {"paused": true}})).await;
    apps.hold_back("opening", true);
    world.allow_one_pod("rolling").await;
    let new_version = json!({"spec": {"template": {"metadata": {"annotations": {"version": "2"}}}}});
    for name in ["rolling", "opening"] {
        api.patch(&deployment_path(name), new_version.clone()).await;
    }
    world.until_pods_are("opening", 2).await;
    world.budget_in("twice", "second", "twice", json!({"minAvailable": 1})).await;
    api.patch(&format!("{}/shared", budgets_in("shared")), json!({"spec": {"minAvailable": 2}})).await;
    let neighbour = merged(objects::pod("other", "spare"), &json!({"metadata": {"labels": {"app": "shared"}}}));
    api.create(&pods_in("shared"), neighbour).await;
    let service = json!({"selector": {HASH: hash_of(world, "service").await}, "ports": [{"port": 80}]});
    api.create("/api/v1/namespaces/service/services", json!({"metadata": {"name": "canary"}, "spec": service})).await;
    let by_hash = json!({"selector": {"matchLabels": {HASH: hash_of(world, "budget").await}}});
    api.patch(&format!("{}/budget", budgets_in("budget")), json!({"spec": by_hash})).await;
    let peer = json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {HASH: hash_of(world, "policy").await}}});
    let policy = json!({"metadata": {"name": "peer"}, "spec": {"podSelector": {}, "egress": [{"to": [peer]}]}});
    api.create("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", policy).await;
    let is_current = |budget: &Value| budget["status"]["observedGeneration"] == budget["metadata"]["generation"];
    let all_budgets = "/apis/policy/v1/poddisruptionbudgets";
    until("the budgets are current", async || api.list(all_budgets).await.iter().all(is_current)).await;
}

#[tokio::test]
async fn a_pod_that_a_rollout_would_not_treat_so_is_not_moved_and_check_and_status_say_why() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let (all, mut phrases): (Vec<_>, Vec<_>) = cases().into_iter().unzip();
    let (mut claims, ()) = tokio::join!(apps.deploy(&world, &all), bound_volume(&world, "disk"));
    complete(&world, &apps).await;
    world.namespace("stateful", json!({})).await;
    claims.push(world.node_with("stateful", plain(), json!({}), crate::support::tenants::roomy("stateful")).await);
    world.stateful_set("stateful", "db", "stateful", 1, json!({})).await;
    world.budget_in("stateful", "db", "db", json!({"minAvailable": 1})).await;
    phrases.push("only the pods of a Deployment");

    let forecast = world.cli("check --move-pods -o json").await.expect(1, &[]).json();
    let _reaper = world.run("--mode own --move-pods").await;
    world.delete(&refs(&claims)).await;
    for claim in &claims {
        world.until_condition(claim, "TerminationBlocked", "True").await;
    }
    let stories = world.cli("status -o json").await.expect(0, &[]).json();
    let blockers = stories.as_array().unwrap().iter().flat_map(|story| story["blockers"].as_array().unwrap());
    let found: Vec<_> = blockers.chain(forecast.as_array().unwrap()).collect();
    for (claim, phrase) in claims.iter().zip(phrases) {
        let its: Vec<_> = found.iter().filter(|found| found["namespace"] == claim.name).collect();
        let says_why = |found: &&&Value| {
            found["movable"] == false && found["notMovable"].as_str().is_some_and(|why| why.contains(phrase))
        };
        assert!(its.len() >= 2 && its.iter().all(says_why), "{phrase}: {its:#?}");
    }
    assert!(world.cli("status paused").await.stdout.contains("It cannot be moved: its Deployment is paused"));
    assert!(!world.gateway.writes().iter().any(|write| write.method == "PATCH" && write.path.contains("/pods/")));
    assert_eq!(apps.dips(), [""; 0]);
}

#[tokio::test]
async fn the_chart_allows_only_the_patch_of_a_move_and_a_tenant_gains_nothing_by_our_label() {
    let mut world = World::start().await;
    let apps = Apps::start(&world).await;
    let claims = apps.deploy(&world, &[app("web"), app("db")]).await;
    world.cli("doctor --move-pods").await.expect(0, &[]).stdout.find("nothing keeps these credentials").unwrap();
    install(&mut world, "--set mode=own,settings.move_pods=true").await;
    let is_limited = async || world.cli("doctor").await.stdout.contains("a dry run of another change is refused");
    until("doctor finds the policy in force", is_limited).await;
    world.cli("doctor").await.expect(0, &[]);

    let (pod, hash) = (world.cluster.list(&pods_in("db")).await.remove(0), hash_of(&world, "db").await);
    let token = kubectl(&world, "-n reaper create token nodeclaim-reaper").await.stdout;
    let fleet = Api(crate::support::http_client(&world.cluster.url(), Some(token.trim())));
    let swap = json!({"metadata": {"labels": {HASH: null, MOVING: hash}}});
    let with_swap = |patch: Value| {
        let mut both = swap.clone();
        let (field, value) = patch.as_object().unwrap().iter().next().unwrap();
        *if field == "spec" { &mut both["spec"] } else { &mut both["metadata"][field] } = value.clone();
        both
    };
    let try_patch = async |patch: &Value| fleet.call("PATCH", &(pod_path(&pod) + "?dryRun=All"), patch).await.0;
    assert_eq!(try_patch(&swap).await, 200);
    for patch in [
        json!({"labels": {HASH: null, MOVING: "another"}}),
        json!({"labels": {HASH: null}}),
        json!({"labels": {HASH: "another"}}),
        json!({"labels": {HASH: null, MOVING: hash, "app": "web"}}),
        json!({"labels": {HASH: null, MOVING: hash, "app": null}}),
        json!({"labels": {HASH: null, MOVING: hash, "admin": "yes"}}),
        json!({"annotations": {"note": "any"}}),
        json!({"finalizers": ["example.com/keep"]}),
        json!({"ownerReferences": null}),
        json!({"spec": {"containers": [{"name": "app", "image": "another"}]}}),
    ] {
        assert_eq!(try_patch(&with_swap(patch.clone())).await, 422, "{patch}");
    }

    // It would be adopted by db's ReplicaSet if its label were taken for ours.
    let labels = json!({"app": "db", MOVING: hash});
    let forged = json!({"metadata": {"labels": labels, "annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    world.cluster.create(&pods_in("db"), merged(objects::pod("forged", "web"), &forged)).await;
    let reaper = world.run("").await;
    world.delete(&[&claims[0]]).await;
    reaper.until_metric(r#"moves_total result="moved""#, 1).await;
    world.until_blocked(&claims[0], "DoNotDisrupt").await;
    world.cli("put-back").await.expect(0, &["pod db/forged has the label", "left alone"]);
    assert_eq!(world.detached("db").await[0]["metadata"]["labels"], labels);
    assert_eq!((reaper.metric(r#"api_calls_total result="denied""#).await, apps.dips()), (0.0, vec![]));
}

#[tokio::test]
async fn the_right_to_patch_pods_comes_with_moving_and_stays_while_a_move_is_open() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/ops-nodeclaim-reaper-moves";
    let policy = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/ops-nodeclaim-reaper-moves";
    let may_patch_after = async |values: &str| {
        helm(&world, &format!("upgrade -i ops config/helm --create-namespace --set clusterName=blue{values}")).await;
        let may_patch = world.cluster.get(role).await.is_some_and(|role| role["rules"].to_string().contains("patch"));
        assert_eq!(may_patch, world.cluster.get(policy).await.is_some());
        may_patch
    };
    let list = async |moves: Value| {
        let annotations = json!({"nodeclaim-reaper/moves": moves.to_string()});
        world.cluster.patch(&claim.node_path(), json!({"metadata": {"annotations": annotations}})).await
    };
    assert!(!may_patch_after("").await);
    assert!(!may_patch_after(",mode=observe,settings.move_pods=true").await);
    assert!(may_patch_after(",move.nodepools.web.move_pods=true").await);
    list(json!([{"pod": "web-1"}])).await;
    assert!(may_patch_after("").await);
    list(json!([{"pod": "web-1", "calledOff": {"why": "moving pods has been turned off"}}])).await;
    assert!(!may_patch_after("").await);
}

#[tokio::test]
async fn a_move_comes_before_a_force_and_admission_or_rbac_can_refuse_it() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let claims = apps.deploy(&world, &[app("web"), app(HOOKED), app("denied")]).await;
    let _webhook = world.denying_webhook().await;
    world.gateway.intercept(|method, path| (method == "PATCH" && path.starts_with(&pods_in("denied"))).then_some(403));
    world.pod("job", "web", do_not_disrupt()).await;
    world.cluster.patch(&claims[0].path(), json!({"metadata": {"labels": {"karpenter.sh/nodepool": "web"}}})).await;
    let file = "[force.nodepools.web]\nforce_after = '0s'\nwarn_before = '0s'\nforce_grace = '3s'\n";
    let config = world.scratch.write("force.toml", file);
    apps.hold_back("web", true);
    let reaper = world.run(&format!("--mode own --move-pods --resync-interval 2s --config {config}")).await;
    world.delete(&refs(&claims)).await;

    world.until_blocked(&claims[1], "EvictionRefused").await;
    let block = world.until_blocked(&claims[2], "PodDisruptionBudget").await;
    assert!(block.contains("Its move failed: the pod may not be patched"), "{block}");
    let old = world.until_detached("web").await;
    assert!(!world.until_blocked(&claims[0], "DoNotDisrupt").await.contains("more blockers"));
    let looks = reaper.metric(r#"messages_total outcome="blocked""#).await;
    reaper.until_metric(r#"messages_total outcome="blocked""#, looks as usize + 9).await;
    assert!(world.read(&claims[0]).await["metadata"]["annotations"][DEADLINE].is_null());

    apps.hold_back("web", false);
    world.until_released(&[&claims[0]]).await;
    let (record, moved) = (reaper.records().remove(0), format!("web/{}", old["metadata"]["name"].as_str().unwrap()));
    assert_eq!((&record["movedPods"], &record["forcedPods"]), (&json!([moved]), &json!(["default/job"])));
    assert_eq!((reaper.metric(r#"actions_total action="detach_pod""#).await, apps.dips()), (1.0, vec![]));
}
