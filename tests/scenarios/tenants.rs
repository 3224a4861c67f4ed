//! What a tenant can see and say with rights in one namespace.

use crate::{
    chart::kubectl,
    prelude::*,
    support::{
        apps::{Apps, app},
        receiver::Receiver,
        tenants::pods_in,
    },
};
use jiff::{Timestamp, ToSpan};

const NOT_BEFORE: &str = "nodeclaim-reaper/not-before";

fn annotated(key: &str, value: Option<String>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn messages(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["message"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn check_works_with_rights_in_one_namespace_and_says_what_it_could_not_see() {
    let mut world = World::start().await;
    let apps = Apps::start(&world).await;
    apps.deploy(&world, &[app("shop"), app("other")]).await;
    let in_full = world.cli("check -n shop -o json").await.expect(1, &["1 never"]);
    assert!(!in_full.stderr.contains("warning"));
    world.aim_at(&world.cluster.url(), NOBODY_TOKEN);
    let grant = async |name: &str, resources: &str| {
        kubectl(&world, &format!("-n shop create role {name} --verb get,list --resource {resources}")).await;
        kubectl(&world, &format!("-n shop create rolebinding {name} --role {name} --user nobody")).await;
    };

    grant("least", "pods,pdb").await;
    let unseen = ["NodeClaims: each Node is taken", "Nodes: their own", "no fix adds a replica", "Of 1 Node: 1 never"];
    let found = world.cli("check -n shop -o json").await.expect(1, &unseen).json();
    assert!(found[0]["remedy"].as_str().unwrap().contains("patch pdb/shop"), "{found}");
    grant("view", "deployments,replicasets,hpa,services,networkpolicies,namespaces").await;
    assert_eq!(world.cli("check -n shop -o json").await.expect(1, &["Other namespaces"]).json(), in_full.json());
    world.cli("check -n shop --move-pods").await.expect(0, &["1 moves"]);
    world.cli("check -n other").await.expect(1, &["cannot list"]);
    world.cli("check").await.expect(1, &["give only -n"]);
}

#[tokio::test]
async fn events_and_posts_hold_the_fix_and_the_time_of_the_force() {
    let mut world = World::start().await;
    let receiver = Receiver::start().await;
    world.env.insert("REAPER_WEBHOOK", receiver.url.clone());
    let claim = world.node("a", plain()).await;
    world.pod("job", "a", do_not_disrupt()).await;
    world.delete(&[&claim]).await;
    let deleted: Timestamp =
        world.read(&claim).await["metadata"]["deletionTimestamp"].as_str().unwrap().parse().unwrap();
    let (force, fix) = (deleted + 2.hours() + 1.second(), "annotate pod/job karpenter.sh/do-not-disrupt-");
    let deletion = force + 4.minutes() + 30.seconds();
    let _reaper = world.run("--mode own --notify-after 0s --force-after 2h --warn-before 119m59s").await;

    world.until_events_in("default", "WillBeForced", 1).await;
    for reason in ["BlocksNodeTermination", "WillBeForced"] {
        let events = world.events_in("default", reason).await;
        let (message, minute) = (messages(&events)[0], |time: Timestamp| time.to_string()[..15].to_owned());
        let has_the_time = [deletion, deletion + 1.minute()]
            .iter()
            .any(|time| message.contains(&format!("deleted at {}", minute(*time))));
        assert!(has_the_time && message.ends_with(fix), "{message}");
    }
    for kind in ["blocked", "warning"] {
        let post = receiver.until_posts(kind, 1).await.remove(0);
        let (due, text) = (post["due"].as_str().unwrap(), post["text"].as_str().unwrap());
        assert!((force..force + 6.minutes()).contains(&due.parse::<Timestamp>().unwrap()), "{post}");
        assert!(text.contains(due) && text.ends_with(&format!("{fix}`")), "{text}");
    }
}

#[tokio::test]
async fn annotations_put_a_force_off_within_max_delay_and_everything_shows_the_time() {
    let mut world = World::start().await;
    let receiver = Receiver::start().await;
    let config = world.scratch.write("reaper.toml", "[force.nodepools.strict]\nmax_delay = '0s'");
    world.env.extend([("REAPER_WEBHOOK", receiver.url.clone()), ("REAPER_CONFIG", config)]);
    let now = Timestamp::now().round(jiff::Unit::Minute).unwrap();
    let (soon, later, opens) = (now + 1.hour(), now + 2.hours(), now + 3.hours());
    let window = format!("{}-{}", opens.strftime("%H:%M"), (opens + 1.hour()).strftime("%H:%M"));
    let mut claims = vec![];
    for (name, patch) in [
        ("asks", annotated(NOT_BEFORE, Some(soon.to_string()))),
        ("greedy", annotated(NOT_BEFORE, Some("2999-01-01".into()))),
        ("nightly", json!({})),
        ("typo", annotated(NOT_BEFORE, Some("next week".into()))),
        ("strict", annotated(NOT_BEFORE, Some(soon.to_string()))),
    ] {
        world.namespace(name, json!({})).await;
        claims.push(world.node_with(name, plain(), crate::support::drift::in_pool(name), json!({})).await);
        world.cluster.create(&pods_in(name), merged(merged(pod(name, name), &do_not_disrupt()), &patch)).await;
    }
    world.cluster.patch("/api/v1/namespaces/nightly", annotated("nodeclaim-reaper/window", Some(window))).await;
    let flags = "--mode own --force-after 1s --warn-before 2s --force-grace 2s --force-limit 9 --max-delay 6h";
    let reaper = world.run(&format!("{flags} --resync-interval 2s")).await;
    world.delete(&refs(&claims)).await;
    world.until_released(&refs(&claims[3..])).await;
    let ignored = world.events_in("typo", "AnnotationIgnored").await;
    assert!(
        matches!(messages(&ignored)[..], [only] if only.contains("\"next week\" is not a time like")),
        "{ignored:?}"
    );

    let shown = async |name: &str| {
        let status = world.cli(&format!("status {name} -o json")).await.json();
        status["forceAt"].as_str().map(|time| time.parse::<Timestamp>().unwrap())
    };
    let until_told = async |name: &str, due: Timestamp| {
        let is_it = |post: &Value| post["claim"] == name && post["due"] == due.to_string();
        until("a post has the time", async || receiver.posts("warning").iter().any(is_it)).await;
        let events = world.events_in(name, "WillBeForced").await;
        assert!(messages(&events).iter().any(|message| message.contains(&due.to_string())), "{events:?}");
        assert_eq!(shown(name).await, Some(due));
    };
    until_told("asks", soon).await;
    until_told("nightly", opens).await;
    let capped = shown("greedy").await.unwrap();
    assert!((now + 359.minutes()..now + 364.minutes()).contains(&capped), "{capped}");
    assert!(world.cli("status").await.stdout.contains("force in "));

    let asks = format!("{}/asks", pods_in("asks"));
    world.cluster.patch(&asks, annotated(NOT_BEFORE, Some(later.to_string()))).await;
    until_told("asks", later).await;
    world.cluster.patch(&asks, annotated(NOT_BEFORE, None)).await;
    let blocked = r#"messages_total outcome="blocked""#;
    reaper.until_metric(blocked, reaper.metric(blocked).await as usize + 6).await;
    assert_eq!((shown("asks").await, world.released_count(), receiver.posts("warning").len()), (Some(later), 2, 6));
    world.cli("terminate greedy --deadline 1s --yes").await.expect(0, &[]);
}

#[tokio::test]
async fn a_max_delay_that_is_raised_after_the_warning_counts_and_the_force_then_comes_at_the_time_asked_for() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pod("job", "a", do_not_disrupt()).await;
    let flags = "--mode own --force-after 1s --warn-before 20s --force-grace 2s --resync-interval 2s";
    let strict = world.run(flags).await;
    world.delete(&[&claim]).await;
    let shown = async || {
        let status = world.cli("status a -o json").await.json();
        status["forceAt"].as_str().map(|time| time.parse::<Timestamp>().unwrap())
    };
    let asked = eventually("the pod is warned", shown).await + 10.seconds();
    drop(strict);

    world.cluster.patch(&format!("{PODS}/job"), annotated(NOT_BEFORE, Some(asked.to_string()))).await;
    let reaper = world.run(&format!("{flags} --max-delay 1h")).await;
    until("the later time is shown", async || shown().await == Some(asked)).await;
    until("the pod is forced", async || world.cluster.get(&format!("{PODS}/job")).await.is_none()).await;
    assert!(Timestamp::now() >= asked, "the pod went before {asked}");
    assert_eq!(reaper.record_of(&claim).await["forcedPods"], json!(["default/job"]));
}

#[tokio::test]
async fn a_claims_own_deadline_is_shown_only_where_it_comes_before_any_force() {
    let mut world = World::start().await;
    let receiver = Receiver::start().await;
    world.env.insert("REAPER_WEBHOOK", receiver.url.clone());
    let now = Timestamp::now().round(jiff::Unit::Minute).unwrap();
    let (deadline, mut claims) = (now + 48.hours(), vec![]);
    for name in ["asks", "shares"] {
        world.namespace(name, json!({})).await;
        claims.push(world.node_with(name, plain(), annotated(DEADLINE, Some(deadline.to_string())), json!({})).await);
        world.cluster.create(&pods_in(name), merged(pod(name, name), &do_not_disrupt())).await;
    }
    // No force overrides two budgets, but their owner may mend them at any time.
    world.pod("twice", "shares", json!({})).await;
    for name in ["one", "two"] {
        world.budget_in("default", name, "twice", json!({"maxUnavailable": 1})).await;
    }
    let flags = "--mode own --notify-after 0s --force-after 2h --warn-before 2h --max-delay 3d --resync-interval 2s";
    let _reaper = world.run(flags).await;
    world.delete(&refs(&claims)).await;

    world.until_events_in("shares", "BlocksNodeTermination", 1).await;
    let told = world.events_in("shares", "BlocksNodeTermination").await;
    let shown: Timestamp =
        messages(&told)[0].split("deleted at ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!((now + 2.hours()..now + 3.hours()).contains(&shown), "{told:?}");

    receiver.until_posts("warning", 1).await;
    let too_late = annotated(NOT_BEFORE, Some((now + 60.hours()).to_string()));
    world.cluster.patch(&format!("{}/asks", pods_in("asks")), too_late).await;
    let deletion = (deadline - 30.seconds()).to_string();
    assert_eq!(receiver.until_posts("warning", 2).await[1]["due"], deletion);
    let warnings = world.events_in("asks", "WillBeForced").await;
    assert!(messages(&warnings).iter().any(|message| message.contains(&deletion)), "{warnings:?}");
    assert!(world.cli("status asks -o json").await.json()["forceAt"].is_null());
}
