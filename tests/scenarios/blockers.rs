//! Every blocker is shown, and nothing untrue is said.

use crate::{
    prelude::*,
    support::{karpenter::Karpenter, process::Process, tenants::roomy},
};

#[tokio::test]
async fn three_teams_on_one_node_are_all_shown_previewed_told_and_recorded() {
    let mut world = World::start().await;
    let (outcomes, _) = world.use_sqs().await;
    world.env.remove("REAPER_QUEUE");
    world.env.extend([("REAPER_OUTCOMES", outcomes.name.clone()), ("REAPER_OWNER_LABEL", "team".into())]);
    world.ec2.script().events = None;
    for (namespace, team) in [("checkout-production", "payments"), ("search", "discovery"), ("training", "platform")] {
        world.namespace(namespace, json!({"team": team})).await;
    }
    let name = "general-purpose-arm64-x7k2p";
    let claim = world.node_with(name, plain(), json!({}), roomy("going")).await;
    let _scheduler = world.with_spare_node().await;
    world.deployment("checkout-production", "checkout-api", "going", 1, json!({})).await;
    world.budget_in("checkout-production", "checkout-api", "checkout-api", json!({"minAvailable": 1})).await;
    world.deployment("search", "indexer", "going", 1, json!({})).await;
    world.budget_in("search", "indexer", "indexer", json!({"maxUnavailable": 0})).await;
    let own_label = json!({"metadata": {"labels": {"team": "ml"}}, "spec": {"terminationGracePeriodSeconds": 3600}});
    world.deployment("training", "trainer", "going", 1, merged(do_not_disrupt(), &own_label)).await;
    let mut reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;

    let message = world.until_blocked(&claim, "PodDisruptionBudget").await;
    let said =
        ["Deployment/checkout-api, owner payments", "minAvailable is 1 and there is one replica", "more blockers"];
    assert!(said.iter().all(|phrase| message.contains(phrase)), "{message}");
    assert_eq!(reaper.stop().await, 0);
    let story = world.cli(&format!("status {name} -o json")).await.expect(0, &[]).json();
    let shown = |blocker: &Value| ["reason", "kind", "namespace", "workload", "owner"].map(|key| blocker[key].clone());
    assert_eq!(
        story["blockers"].as_array().unwrap().iter().map(shown).collect::<Vec<_>>(),
        [
            [
                "PodDisruptionBudget",
                "PodDisruptionBudget",
                "checkout-production",
                "Deployment/checkout-api",
                "payments"
            ],
            ["PodDisruptionBudget", "PodDisruptionBudget", "search", "Deployment/indexer", "discovery"],
            ["DoNotDisrupt", "Pod", "training", "Deployment/trainer", "ml"],
        ]
    );
    assert!(story["blockers"][1]["why"].as_str().unwrap().ends_with("maxUnavailable is 0"));
    assert_eq!(story["blocker"]["message"], message.replace("kubectl", &format!("kubectl {}", world.aim())));
    for line in ["status", "status --by owner", "status --by reason", &format!("status {name}")] {
        let ran = world.cli(line).await.expect(0, &[]);
        let is_too_wide = |line: &str| line.chars().count() > 100 && !line.contains(&world.aim());
        assert!(!ran.stdout.is_empty() && !ran.stdout.lines().chain(ran.stderr.lines()).any(is_too_wide), "{ran:#?}");
        println!("{}{}", ran.stdout, ran.stderr);
    }

    let writes = world.gateway.writes().len();
    let preview = world.cli(&format!("terminate {name} --deadline 30m --dry-run")).await.expect(0, &[]).stdout;
    let line_of = |app: &str| preview.lines().find(|line| line.contains(app)).unwrap();
    assert!(line_of("indexer").ends_with("deleted in 29m30s"), "{preview}");
    assert!(line_of("trainer").ends_with("deleted at once, with 30m0s to stop"), "{preview}");
    assert_eq!(world.gateway.writes().len(), writes);

    world
        .cli(&format!("terminate {name} --deadline 2s --yes"))
        .await
        .expect(0, &["checkout-api", "indexer", "trainer"]);
    for namespace in ["checkout-production", "search", "training"] {
        assert_eq!(world.events_in(namespace, "WillBeForced").await.len(), 1);
    }
    let record: Value =
        serde_json::from_str(&eventually("it has a record", async || outcomes.take().await.pop()).await).unwrap();
    assert_eq!(
        [&record["node"], &record["deadlineSetBy"]],
        [name, "terminate by arn:aws:iam::123456789012:user/operator"]
    );
    assert!(record["deadline"].is_string() && record["forcedPods"].as_array().unwrap().len() == 3, "{record}");
    let gone = world.cli(&format!("status node/{name}")).await.expect(0, &[]).stdout;
    assert!(
        ["Cordoned", "PodDisruptionBudget", "Released", "it is gone"].iter().all(|phrase| gone.contains(phrase)),
        "{gone}"
    );
}

#[tokio::test]
async fn assist_asks_admission_by_a_dry_run_for_the_leaving_tier_only_and_readers_ask_nothing() {
    let world = World::start().await;
    let _wedged = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let claim = world.node("a", plain()).await;
    world.pod("hooked-db", "a", json!({})).await;
    world.pod("hooked-dns", "a", json!({"spec": {"priorityClassName": "system-cluster-critical"}})).await;
    let (_webhook, requests) = world.denying_webhook().await;
    world.delete(&[&claim]).await;
    let mut observer = world.run("--mode observe").await;
    observer.until_metric(r#"messages_total kind="claim""#, 2).await;
    assert_eq!(observer.stop().await, 0);
    world.cli("status").await.expect(0, &[]);
    assert!(!world.gateway.wrote_anything());

    let _reaper = world.run("").await;
    assert!(world.until_blocked(&claim, "EvictionRefused").await.contains("the primary is being moved"));
    assert!(!requests().is_empty());
    assert!(requests().iter().all(|request| request["dryRun"] == true && request["name"] == "hooked-db"));
    let story = world.cli("status a -o json").await.json();
    assert_eq!([&story["blockers"][0]["reason"], &story["blockers"][0]["pod"]], ["EvictionRefused", "hooked-db"]);
}

#[tokio::test]
async fn status_tells_what_the_cluster_can_without_aws_and_names_a_wrong_cluster_name() {
    let world = World::start().await;
    let (claim, bare) = (world.node("a", plain()).await, world.claim("bare", plain()).await);
    world.cli("status --cluster-name bleu").await.expect(1, &["tagged for cluster blue", "not bleu"]);
    world.pinned_pod("web", "a").await;
    world.delete(&[&claim, &bare]).await;
    world.ec2.script().denied_actions.push("DescribeInstanceAttribute");
    let story = world.cli("status bare -o json").await.expect(0, &[]).json();
    assert!(story["note"].as_str().unwrap().contains("protected is unknown"), "{story}");

    world.ec2.script().outage = Some((400, "RequestExpired"));
    let story = world.cli("status a -o json").await.expect(1, &["this is incomplete", "RequestExpired"]).json();
    assert_eq!([&story["blockers"][0]["reason"], &story["blockers"][0]["name"]], ["PodDisruptionBudget", "web"]);
}

#[tokio::test]
async fn teardown_says_that_what_it_cannot_read_is_unknown() {
    let world = World::start().await;
    world.gateway.intercept(|_, path| path.contains("/nodepools").then_some(403));
    let ran = world.cli("teardown --yes").await.expect(0, &["Whether any NodePool objects remain is unknown"]);
    assert!(!ran.stderr.contains("EC2NodeClass"), "a kind that is not installed is known to be absent");
}

#[tokio::test]
async fn a_sweep_that_is_run_again_waits_for_what_the_first_terminated() {
    let world = World::start().await;
    let (_anchor, orphan) = (world.claim("a", plain()).await, world.ec2.launch(slow()));
    let mut first = Process::start(&mut world.command("sweep --terminate --yes"), &world.scratch.path("sweep.log"));
    world.until_state(&orphan, "shutting-down").await;
    first.signal(libc::SIGINT);
    eventually("it exits", async || first.exit_status()).await;
    world.cli("sweep --terminate --yes --timeout 3s").await.expect(1, &[&format!("{orphan} is shutting down")]);
    world.ec2.set_state(&orphan, "terminated");
    world.cli("sweep --terminate --yes").await.expect(0, &[]);
}
