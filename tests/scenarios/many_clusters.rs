//! One fleet, on one queue, for several clusters and accounts.

use crate::{
    prelude::*,
    support::{
        cloud::{EXTERNAL_ID, HOME, OTHER_ACCOUNT, OTHER_REGION},
        estate::{Estate, Site},
        rabbitmq::{Rabbit, queue_name},
        receiver::Receiver,
    },
};
use futures::future::join_all;

/// Three claims with the same names in each cluster, whose instances are shutting down until the test says so.
async fn begin_terminations(site: &Site) -> Vec<Claim> {
    let begin = async |name| {
        let claim = site.node(name, Machine { shutdown: FOREVER, ..site.machine() }).await;
        site.pod(name, name, json!({})).await;
        site.delete(&[&claim]).await;
        site.until_state(&claim.instance, "shutting-down").await;
        claim
    };
    join_all(["a", "b", "c"].map(begin)).await
}

async fn finishes_with_a_server_and_a_replica_killed(mut estate: Estate) {
    let (mut doomed, survivor) = (estate.run("--mode own").await, estate.run("--mode own").await);
    survivor.until_metric("leader", 1).await;
    assert!(doomed.metric("leader").await >= 1.0, "the Leases are not spread");
    let claims = join_all(estate.sites.iter().map(begin_terminations)).await;

    estate.sites[2].world.cluster.kill_api_server();
    doomed.process.kill();
    let (status, text) = survivor.until_readyz_says("cluster far: ").await;
    assert!(status == 200 && !text.contains("cluster blue") && !text.contains("cluster green"), "{text}");
    for (site, claims) in estate.sites.iter().zip(&claims) {
        claims.iter().for_each(|claim| site.ec2.set_state(&claim.instance, "terminated"));
    }
    for (site, claims) in estate.sites.iter().zip(&claims).take(2) {
        let fresh = site.plain_node("fresh").await;
        site.delete(&[&fresh]).await;
        site.until_released(&[refs(claims), vec![&fresh]].concat()).await;
    }
    assert_eq!(survivor.metric(r#"cluster_up cluster="far""#).await, 0.0);
    assert_eq!(survivor.metric("cluster_up").await, 2.0);

    estate.sites[2].world.cluster.restart_api_server().await;
    for claim in &claims[2] {
        until("the claim has gone", async || estate.sites[2].cluster.get(&claim.path()).await.is_none()).await;
    }
    for site in &estate.sites {
        let machines = site.ec2.script().machines.clone();
        let alive = machines.values().filter(|machine| machine.state == "running").count();
        assert_eq!(alive, if site.place == HOME { 2 } else { 1 }, "only the anchors run on");
        let is_recorded = |record: &Value| record["cluster"] == site.key && record["name"] == "a";
        until("its record is logged", async || survivor.records().iter().any(is_recorded)).await;
    }
    assert_eq!(survivor.metric(r#"messages_total outcome="dead_lettered""#).await, 0.0);
}

fn warning_for(key: &str, claim: &Claim) -> Value {
    let hint = json!({"kind": "warning", "instance": claim.instance, "cause": "SpotInterruption", "endsAt": ago(-120)});
    merged(task(hint, &ago(-600)), &json!({"detail": {"cluster": key}}))
}

async fn three_clusters() -> Estate {
    Estate::start(&[("blue", "blue", HOME), ("green", "green", HOME), ("far", "blue", OTHER_ACCOUNT)]).await
}

#[tokio::test]
async fn three_clusters_in_two_accounts_on_sqs() {
    let mut estate = three_clusters().await;
    estate.use_sqs_as("REAPER_QUEUE").await;
    finishes_with_a_server_and_a_replica_killed(estate).await;
}

#[tokio::test]
async fn three_clusters_in_two_accounts_on_rabbitmq() {
    let mut estate = three_clusters().await;
    estate.use_sqs_as("REAPER_EVENTS").await;
    estate.env.insert("REAPER_QUEUE", Rabbit::shared().await.url(&queue_name()));
    finishes_with_a_server_and_a_replica_killed(estate).await;
}

#[tokio::test]
async fn an_event_must_be_of_the_clusters_account_and_region_and_waits_for_one_that_is_away() {
    let mut estate = Estate::start(&[("west", "blue", HOME), ("east", "blue", OTHER_REGION)]).await;
    let (queue, _) = estate.use_sqs_as("REAPER_QUEUE").await;
    let [west, east] = &estate.sites[..] else { panic!() };
    let (ours, namesake) = (west.plain_node("a").await, east.plain_node("a").await);
    east.gateway.intercept(|_, _| Some(401));
    let reaper = estate.spawn("--mode own").ready().await;
    reaper.until_readyz_says("answered 401").await;

    queue.send(OTHER_ACCOUNT.stamp(spot_warning(&ours.instance))).await;
    reaper.until_metric(r#"messages_total cluster="(fleet)" outcome="not_ours""#, 1).await;
    for claim in [&ours, &namesake] {
        queue.send(OTHER_REGION.stamp(spot_warning(&claim.instance))).await;
    }
    reaper.until_metric(r#"messages_total kind="warning" outcome="put_back""#, 4).await;
    east.gateway.stop_intercepting();
    east.until_released(&[&namesake]).await;
    reaper.until_metric(r#"messages_total kind="warning" outcome="not_ours""#, 2).await;
    assert!(!west.is_deleting(&ours).await);
}

#[tokio::test]
async fn an_entry_with_anothers_kubeconfig_writes_nothing_and_ends_nothing() {
    let mut estate = three_clusters().await;
    let mut deleted = vec![];
    for site in &estate.sites {
        let claim = site.claim("a", site.machine()).await;
        site.delete(&[&claim]).await;
        deleted.push(claim);
    }
    let flags = "--mode own --terminate-orphans --orphan-min-age 0s --sweep-interval 1s";
    let [blue, green, far] = &estate.sites[..] else { panic!() };
    let swapped = [blue.entry_reaching(green), green.entry_reaching(blue), far.entry_reaching(blue)].concat();
    let equal = [blue.entry(), green.entry_reaching(blue), far.entry_reaching(blue)].concat();
    estate.list(swapped);
    let mut reaper = estate.spawn(flags);
    reaper
        .until_readyz_says(
            "cluster blue: identity: this kubeconfig's cluster runs on instances tagged for cluster green",
        )
        .await;
    reaper.until_readyz_says("cluster green: identity: this kubeconfig's").await;
    assert_eq!(reaper.until_readyz_says("cluster far: identity: Node anchor is Ready").await.0, 503);
    assert_eq!(reaper.stop().await, 0);
    assert!(estate.sites.iter().all(|site| !site.gateway.wrote_anything()));

    // No Node contradicts the entry now, and nothing confirms it either.
    let anchor = format!("{NODES}/anchor");
    estate.sites[0].cluster.patch(&anchor, json!({"metadata": {"finalizers": null}})).await;
    estate.sites[0].cluster.delete(&anchor).await;
    estate.list(equal);
    estate
        .cli("sweep --cluster-name far --terminate --yes")
        .await
        .expect(1, &["may not be orphans", "EKS has no such cluster"]);
    let reaper = estate.spawn(flags).ready().await;
    estate.sites[0].until_released(&[&deleted[0]]).await;
    reaper.until_readyz_says("cluster far: identity: no claim or Node matches").await;
    assert_eq!(estate.sites[1].ec2.state(&deleted[1].instance), "running");
    assert!(estate.sites[2].ec2.calls("TerminateInstances").is_empty());
    assert!(estate.sites[1..].iter().all(|site| !site.gateway.wrote_anything()));
}

#[tokio::test]
async fn a_replica_with_the_old_list_leaves_the_new_clusters_messages_to_one_with_the_new() {
    let mut estate = Estate::start(&[("blue", "blue", HOME), ("green", "green", HOME)]).await;
    let (queue, dead) = estate.use_sqs_as("REAPER_QUEUE").await;
    let (old_list, new_list) = (estate.sites[0].entry(), estate.sites.iter().map(Site::entry).collect());
    estate.list(old_list);
    let mut old = estate.run("--mode own").await;
    let claim = estate.sites[1].plain_node("a").await;
    queue.send(warning_for("green", &claim)).await;
    old.until_metric(r#"messages_total kind="foreign" outcome="put_back""#, 2).await;

    estate.list(new_list);
    let _new = estate.run("--mode own").await;
    assert_eq!(old.stop().await, 0);
    estate.sites[1].until_released(&[&claim]).await;
    assert_eq!(dead.size().await, 0);
}

#[tokio::test]
async fn a_cluster_in_observe_is_not_written_to_beside_one_that_is_served() {
    let mut estate = Estate::start(&[("blue", "blue", HOME), ("green", "green", HOME)]).await;
    let (queue, _) = estate.use_sqs_as("REAPER_QUEUE").await;
    estate.list(format!("mode = 'own'\n{}{}mode = 'observe'", estate.sites[0].entry(), estate.sites[1].entry()));
    let mut reaper = estate.run("").await;
    let [blue, green] = &estate.sites[..] else { panic!() };
    let (served, observed) = (blue.plain_node("a").await, green.plain_node("a").await);
    blue.delete(&[&served]).await;
    green.delete(&[&observed]).await;
    blue.until_released(&[&served]).await;
    reaper.until_metric(r#"actions_total cluster="green" action="terminate" dry_run="true""#, 1).await;
    assert!(!green.gateway.wrote_anything() && green.ec2.state(&observed.instance) == "running");

    // As in a rollout that takes it out of observe.
    let warned = green.plain_node("b").await;
    queue.send(warning_for("green", &warned)).await;
    reaper.until_metric(r#"messages_total cluster="green" outcome="put_back""#, 2).await;
    let _acting = estate.run("--mode own").await;
    assert_eq!(reaper.stop().await, 0);
    green.until_released(&[&warned]).await;
}

#[tokio::test]
async fn a_kubeconfig_that_is_put_right_is_read_again() {
    let mut estate = Estate::start(&[("blue", "blue", HOME), ("green", "green", HOME)]).await;
    let path = estate.scratch.write("mounted", std::fs::read_to_string(&estate.sites[1].env["KUBECONFIG"]).unwrap());
    estate.list(estate.sites[0].entry_with(&format!("kubeconfig = {path:?}")));
    let reaper = estate.spawn("--mode own");
    reaper.until_readyz_says("cluster blue: identity: this kubeconfig's").await;
    std::fs::copy(&estate.sites[0].env["KUBECONFIG"], &path).unwrap();
    let claim = estate.sites[0].plain_node("a").await;
    estate.sites[0].delete(&[&claim]).await;
    estate.sites[0].until_released(&[&claim]).await;
}

#[tokio::test]
async fn eks_gives_access_that_outlasts_its_credentials_and_says_when_the_cluster_has_gone() {
    let mut estate = Estate::start(&[("far", "blue", OTHER_ACCOUNT)]).await;
    estate.cloud.manage(&mut estate.sites[0].world.cluster, OTHER_ACCOUNT, "blue").await;
    estate.cloud.accounts().session_lasts = secs(20);
    crate::chart::apply_chart(&estate.sites[0], "--set rbacFor[0].kind=Group,rbacFor[0].name=nodeclaim-reaper").await;
    estate.list(format!("lease_namespace = 'reaper'\n{}", estate.sites[0].entry_with("eks = true")));
    estate.cli("status --cluster-name far --external-id wrong").await.expect(1, &["AccessDenied"]);
    estate.cli("doctor --all-clusters").await.expect(0, &[]);
    let receiver = Receiver::start().await;
    estate.env.insert("REAPER_WEBHOOK", receiver.url.clone());
    let reaper = estate.run("--mode own --gone-after 1s").await;

    let expiry = estate.cloud.accounts().sessions.values().map(|(_, expires)| *expires).max().unwrap();
    tokio::time::sleep_until((expiry + secs(2)).into()).await;
    let claim = estate.sites[0].plain_node("a").await;
    estate.sites[0].delete(&[&claim]).await;
    until("it has gone", async || estate.sites[0].cluster.get(&claim.path()).await.is_none()).await;
    assert_eq!(estate.sites[0].ec2.state(&claim.instance), "terminated");
    assert!(!reaper.process.log().contains("k8s-aws-v1"));

    estate.sites[0].world.cluster.kill_api_server();
    reaper.until_readyz_says("cluster far: cache").await;
    assert_eq!(reaper.metric("instances_left_behind").await, 0.0);
    estate.cloud.accounts().eks.clear();
    let post = receiver.until_posts("gone", 1).await.remove(0);
    assert_eq!((&post["id"], &post["instances"]), (&json!("far/gone"), &json!(1)));
    assert_eq!(reaper.metric(r#"instances_left_behind cluster="far""#).await, 1.0);
    assert_eq!(estate.sites[0].ec2.calls("TerminateInstances").len(), 1, "nothing is ended unasked");
    let command = post["command"].as_str().unwrap().strip_prefix("nodeclaim-reaper ").unwrap();
    estate.cli(&format!("{command} --yes")).await.expect(2, &["credentials are for account 123456789012"]);
    let role = format!("--role-arn {} --external-id {EXTERNAL_ID}", OTHER_ACCOUNT.role());
    estate.cli(&format!("{command} --yes {role}")).await.expect(0, &[]);
    assert!(estate.sites[0].ec2.script().machines.values().all(|machine| machine.state == "terminated"));

    let mut successor = World::start().await;
    estate.cloud.manage(&mut successor.cluster, OTHER_ACCOUNT, "blue").await;
    crate::chart::apply_chart(&successor, "--set rbacFor[0].kind=Group,rbacFor[0].name=nodeclaim-reaper").await;
    assert_eq!(reaper.until_readyz_says("ok").await.0, 200);
    assert_eq!(reaper.metric("instances_left_behind").await, 0.0);
    assert_eq!(receiver.posts("gone").len(), 1);
}

#[tokio::test]
async fn a_cluster_that_only_refuses_us_has_not_gone_and_one_that_stays_silent_has() {
    let mut estate = Estate::start(&[("refuses", "blue", HOME), ("silent", "green", HOME)]).await;
    let unloadable = "[clusters.unloadable]\nkubeconfig = '/nonexistent'";
    estate.list(estate.sites.iter().map(Site::entry).collect::<String>() + unloadable);
    estate.sites[0].gateway.intercept(|_, _| Some(403));
    estate.sites[1].gateway.intercept(|_, _| Some(502));
    let reaper = estate.spawn("--gone-after 2s");
    assert_eq!(reaper.until_readyz_says("cluster unloadable: kubernetes: cannot load the kubeconfig").await.0, 503);
    reaper.until_metric(r#"instances_left_behind cluster="silent""#, 1).await;
    reaper.until_logged("--cluster-name green --region us-west-2 --account-id 123456789012 --no-cluster").await;
    let asked = || estate.sites[0].gateway.requests().iter().filter(|asked| asked.path == "/version").count();
    until("the other has been looked at again", async || asked() >= 3).await;
    assert_eq!(reaper.metric("instances_left_behind").await, 1.0);

    estate.sites[1].gateway.stop_intercepting();
    until("it is back", async || reaper.metric("instances_left_behind").await == 0.0).await;
    reaper.until_metric(r#"cluster_up cluster="silent""#, 1).await;
}
