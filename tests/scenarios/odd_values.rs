//! Whatever the API server accepts on one object affects that value alone.

use crate::prelude::*;

const LAST_SECOND: &str = "9999-12-31T23:59:59Z";

#[tokio::test]
async fn a_date_beyond_our_range_stops_nothing_and_is_written_back_as_it_was() {
    let world = World::start().await;
    let dated = |kind: &str| merged(condition(kind, "True", 0), &json!({"lastTransitionTime": LAST_SECOND}));
    world.node_with("unrelated", plain(), json!({}), json!({"status": {"conditions": [dated("Ready")]}})).await;
    let conditions = [dated("Ready"), dated("InstanceTerminating")];
    let claim = world.node_with("a", plain(), json!({"status": {"conditions": conditions}}), json!({})).await;
    world.pod("web", "a", json!({"status": {"startTime": LAST_SECOND}})).await;
    let spec = json!({"holderIdentity": "gone", "renewTime": "9999-12-31T23:59:59.000000Z"});
    world.cluster.create(LEASES, json!({"metadata": {"name": "nodeclaim-reaper"}, "spec": spec})).await;
    let _reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;
    assert_eq!(
        condition_of(&world.history(&claim).versions.pop().unwrap(), "Ready").unwrap()["lastTransitionTime"],
        LAST_SECOND
    );
}

#[tokio::test]
async fn a_claim_from_before_karpenter_1_has_no_group_and_is_finished_like_any_other() {
    let world = World::start().await;
    // Only a conversion could make one under today's definition.
    let path = format!("{CRDS}/nodeclaims.karpenter.sh");
    let strict = world.cluster.get(&path).await.unwrap()["spec"]["versions"].take();
    let mut lax = strict.clone();
    let reference =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "required": null, "properties": null});
    let slot = &mut lax[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["nodeClassRef"];
    *slot = merged(slot.take(), &reference);
    world.cluster.patch(&path, json!({"spec": {"versions": lax}})).await;
    let old = json!({"spec": {"nodeClassRef": {"group": null}}});
    let probe = merged(objects::claim("probe", "i-0123456789abcdef0"), &old);
    until("it is accepted", async || {
        world.cluster.call("POST", &format!("{CLAIMS}?dryRun=All"), &probe).await.0 == 201
    })
    .await;
    let claim = world.claim_with("old", plain(), old).await;
    assert_eq!(world.read(&claim).await["spec"]["nodeClassRef"].get("group"), None);
    world.cluster.patch(&path, json!({"spec": {"versions": strict}})).await;

    world.cli("teardown --yes").await.expect(0, &[]);
    world.until_released(&[&claim]).await;
}

/// One object of each kind that we read, with every field that we read. `name` ties them to one Node.
fn family(name: &str, instance: &str) -> Vec<(&'static str, Value)> {
    let annotations = json!({DEADLINE: ago(-3600), "nodeclaim-reaper/blocked-by": "", "nodeclaim-reaper/maintenance": "[]", "nodeclaim-reaper/cordoned-at": ago(0)});
    let annotated = json!({"metadata": {"annotations": annotations}});
    let claim = json!({"spec": {"terminationGracePeriod": "1h"}, "status": {"nodeName": name}});
    let taint = json!({"key": "a", "value": "b", "effect": "NoExecute", "timeAdded": ago(0)});
    let pod = json!({
        "metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "1s"}, "ownerReferences": [{"apiVersion": "v1", "kind": "Job", "name": "a", "uid": "a"}]},
        "spec": {
            "terminationGracePeriodSeconds": 30,
            "tolerations": [{"key": "a", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}],
            "volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": name}}],
        },
        "status": {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": ago(0)}]},
    });
    let budget = json!({"status": {"disruptedPods": {"a": ago(0)}, "conditions": [condition("DisruptionAllowed", "True", 0)], "observedGeneration": 1}});
    let attachment = json!({
        "metadata": {"name": name},
        "spec": {"attacher": "a", "nodeName": name, "source": {"persistentVolumeName": name}},
        "status": {"attached": true, "detachError": {"time": ago(0), "message": "a"}},
    });
    let event = json!({
        "metadata": {"name": name},
        "involvedObject": {"kind": "NodePool", "name": "default"},
        "reason": "ZonalShiftCleared",
        "message": "in zone us-west-2a (usw2-az1)",
        "lastTimestamp": ago(0),
    });
    vec![
        (CLAIMS, merged(merged(objects::claim(name, instance), &claim), &annotated)),
        (NODES, merged(merged(objects::node(name, instance), &json!({"spec": {"taints": [taint]}})), &annotated)),
        (PODS, merged(objects::pod(name, name), &pod)),
        (BUDGETS, merged(objects::budget(name), &budget)),
        (ATTACHMENTS, attachment),
        (EVENTS, event),
    ]
}

/// Values of the same JSON type as `old`, at and beyond the edges of what a reader may expect.
fn odd_like(old: &Value) -> Vec<Value> {
    let times = [
        LAST_SECOND,
        "9999-12-31T23:59:59-12:00",
        "0000-01-01T00:00:00Z",
        "8000-01-01T00:00:00Z",
        "2020-01-01t00:00:00.123456789123z",
        "2020-01-01T00:00:00+23:59",
    ];
    let texts =
        ["", " ", "..", "a/b", "\u{0}\u{1b}[2J\u{202e}", "99999999999999999999999h", "True", "Unknown", "true", "null"];
    match old {
        Value::String(text) if text.parse::<jiff::Timestamp>().is_ok() => times.map(Value::from).into(),
        Value::String(_) => texts.map(Value::from).into_iter().chain(["a".repeat(5000).into(), Value::Null]).collect(),
        _ => vec![json!(0), json!(-1), json!(i64::MAX), json!(i32::MAX), json!(1e3), Value::Null],
    }
}

#[tokio::test]
async fn no_value_that_the_api_server_accepts_makes_an_object_unreadable() {
    let (world, mut random) = (World::start().await, fastrand::Rng::with_seed(3));
    let (mut accepted, mut claims) = (0, vec![]);
    for index in 0..25 {
        let (name, instance) = (format!("odd-{index}"), world.ec2.launch(plain()));
        for (collection, mut object) in family(&name, &instance) {
            // A value is kept only if the API server takes it, which for a status shows once the object exists.
            let in_body = |pointer: &String| {
                !["/metadata/name", "/metadata/finalizers", "/status", "/kind", "/apiV"]
                    .iter()
                    .any(|part| pointer.starts_with(part))
            };
            let mut mutate = |object: &Value, wanted: &dyn Fn(&String) -> bool| {
                let (mut object, pointers) =
                    (object.clone(), leaves(object).into_iter().filter(wanted).collect::<Vec<_>>());
                let slot = object.pointer_mut(random.choice(&pointers)?)?;
                *slot = random.choice(odd_like(slot))?;
                Some(object)
            };
            for _ in 0..3 {
                let odd = mutate(&object, &in_body).unwrap();
                if world.cluster.call("POST", &format!("{collection}?dryRun=All"), &odd).await.0 == 201 {
                    (object, accepted) = (odd, accepted + 1);
                }
            }
            world.cluster.create(collection, object.clone()).await;
            for _ in 0..4 {
                let Some(odd) = mutate(&object, &|pointer| pointer.starts_with("/status")) else { break };
                if world
                    .cluster
                    .call("PATCH", &format!("{collection}/{name}/status"), &json!({"status": odd["status"]}))
                    .await
                    .0
                    == 200
                {
                    (object, accepted) = (odd, accepted + 1);
                }
            }
        }
        claims.push(Claim { name, instance });
    }
    assert!(accepted > 300, "{accepted}");
    let ordinary = world.node("ordinary", plain()).await;
    world.delete(&refs(&claims)).await;

    // It reads claims, Nodes, pods, budgets, attachments and Events, and fails if any read does.
    let stories = world.cli("status -o json").await.expect(0, &[]).json();
    assert!(stories.as_array().unwrap().len() >= 15);
    let reaper = world.run("--mode own").await;
    world.delete(&[&ordinary]).await;
    world.until_released(&[&ordinary]).await;
    // A 422 is let pass: the API server cannot patch an object that it holds with a time in the year 10000.
    let log = reaper.process.log();
    assert_eq!(
        log.lines().find(|line| ["unreadable", "answered 400", "task died"].iter().any(|sign| line.contains(sign))),
        None
    );
}
