//! Spot and reservation warnings, maintenance and rebalance.

use crate::{prelude::*, support::karpenter::Karpenter};

fn in_pool(name: &str) -> Value {
    json!({"metadata": {"labels": {"karpenter.sh/nodepool": name}}})
}

fn configure(world: &mut World, toml: &str) {
    world.env.insert("REAPER_CONFIG", world.scratch.write("reaper.toml", toml));
}

#[tokio::test]
async fn a_warning_deletes_the_claim_and_may_set_but_never_extend_its_deadline() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    configure(
        &mut world,
        "[interruptions.nodepools.batch]\nspot = 'delete-with-deadline'\ncapacity_reservation = 'delete-with-deadline'",
    );
    let (earlier, later) = (ago(-30), ago(-3600));
    let with_deadline =
        |deadline: &str| merged(in_pool("batch"), &json!({"metadata": {"annotations": {DEADLINE: deadline}}}));
    let by_default = world.claim("default", slow()).await;
    let (spot, reserved) = (
        world.claim_with("spot", slow(), in_pool("batch")).await,
        world.claim_with("reserved", slow(), in_pool("batch")).await,
    );
    let (kept, cut) = (
        world.claim_with("kept", slow(), with_deadline(&earlier)).await,
        world.claim_with("cut", slow(), with_deadline(&later)).await,
    );
    world.delete(&[&cut]).await;
    let reaper = world.run("--mode own").await;

    let sent = json!({"time": ago(0)});
    let warnings =
        [&by_default, &spot, &kept, &cut].map(|claim| merged(spot_warning(&claim.instance), &sent).to_string());
    let reservation = reservation_warning(&reserved.instance, 70);
    queue.send_all(&[&warnings[..], &[in_sns(&reservation).to_string()]].concat()).await;
    reaper.until_metric(r#"messages_total kind="warning" outcome="done""#, 5).await;

    let time = |value: &Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let from_spot = json!(time(&sent["time"]) + secs(110));
    let from_reservation = json!(time(&reservation["detail"]["instance-termination-time"]) - secs(10));
    for (claim, deadline) in [
        (&by_default, Value::Null),
        (&spot, from_spot.clone()),
        (&reserved, from_reservation),
        (&kept, json!(earlier)),
        (&cut, from_spot),
    ] {
        let object = world.until_condition(claim, "InstanceTerminating", "True").await;
        assert_eq!(object["metadata"]["annotations"][DEADLINE], deadline, "{}", claim.name);
    }
    assert_eq!(world.read(&spot).await["metadata"]["annotations"]["nodeclaim-reaper/cause"], "SpotInterruption");
}

#[tokio::test]
async fn assist_deletes_for_a_warning_only_if_karpenter_has_not_within_ten_seconds() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let (handled, missed) = (world.claim("handled", plain()).await, world.claim("missed", plain()).await);
    let reaper = world.run("").await;
    let sent_at = std::time::Instant::now();
    queue.send_all(&[&handled, &missed].map(|claim| spot_warning(&claim.instance).to_string())).await;
    reaper.until_metric(r#"messages_total kind="warning" outcome="retry""#, 2).await;
    world.delete(&[&handled]).await;

    world.until_event("missed", "SpotInterruption").await;
    assert!(world.is_deleting(&missed).await);
    assert!(
        world.gateway.writes().iter().all(|write| write.at - sent_at >= secs(10) && !write.path.contains("handled"))
    );
}

#[tokio::test]
async fn a_maintenance_plan_survives_a_restart_and_is_dropped_when_cancelled() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    configure(
        &mut world,
        "[interruptions.nodepools.pets]\nmaintenance = 'ignore'\n[interruptions.nodepools.late]\nmaintenance_lead = '1h'",
    );
    let (due, cancelled) = (world.claim("due", plain()).await, world.claim("cancelled", plain()).await);
    let (ignored, late) = (
        world.claim_with("ignored", plain(), in_pool("pets")).await,
        world.claim_with("late", plain(), in_pool("late")).await,
    );
    let mut first = world.run("--mode own").await;
    let ids = [&due, &cancelled, &ignored, &late].map(|claim| claim.instance.as_str());
    let notice = maintenance(&[&ids[..], &["i-0123456789abcdef0"]].concat(), 24 * 3600 + 25, "upcoming");
    queue.send(&notice).await;
    world.until_event("cancelled", "MaintenanceScheduled").await;
    queue.send(maintenance(&[&cancelled.instance], 0, "closed")).await;
    world.until_event("cancelled", "MaintenanceCancelled").await;
    assert!(!world.is_deleting(&due).await);
    assert_eq!(first.stop().await, 0);
    queue.client.purge_queue().queue_url(&queue.url).send().await.unwrap();

    let second = world.run("--mode own").await;
    // A late copy of the first notice, for the cancelled one alone.
    queue.send(merged(notice, &json!({"detail": {"affectedEntities": [{"entityValue": cancelled.instance}]}}))).await;
    world.until_released(&[&due]).await;
    assert_eq!(second.records()[0]["cause"], "ScheduledMaintenance");
    assert_eq!(second.metric(r#"messages_total kind="maintenance" outcome="ignored""#).await, 1.0);
    for claim in [&cancelled, &ignored, &late] {
        assert!(!world.is_deleting(claim).await, "{}", claim.name);
    }
}

#[tokio::test]
async fn voluntary_deletions_wait_while_karpenter_is_down() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    configure(&mut world, "[interruptions]\nrebalance = 'delete'");
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    karpenter.set(false, false);
    let (retiring, risky) = (world.claim("retiring", plain()).await, world.claim("risky", plain()).await);
    let reaper = world.run("").await;
    reaper.until_metric(r#"karpenter_state state="expired""#, 1).await;
    queue
        .send_all(&[
            maintenance(&[&retiring.instance], 60, "upcoming").to_string(),
            rebalance(&risky.instance).to_string(),
        ])
        .await;
    reaper.until_metric(r#"redeliveries_total reason="Karpenter""#, 2).await;
    assert!(!world.is_deleting(&retiring).await && !world.is_deleting(&risky).await);

    karpenter.set(true, true);
    world.until_released(&[&retiring, &risky]).await;
}

#[tokio::test]
async fn a_rebalance_is_an_event_by_default_and_deletions_for_it_are_capped_across_replicas() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    configure(&mut world, "[interruptions.nodepools.spot]\nrebalance = 'delete'\nrebalance_limit = 2");
    let noted = world.claim("noted", plain()).await;
    let capped =
        futures::future::join_all(["a", "b", "c", "d"].map(|name| world.claim_with(name, slow(), in_pool("spot"))))
            .await;
    let _replicas = tokio::join!(world.run("--mode own"), world.run("--mode own"));
    queue
        .send_all(
            &capped.iter().chain([&noted]).map(|claim| rebalance(&claim.instance).to_string()).collect::<Vec<_>>(),
        )
        .await;
    world.until_event("noted", "RebalanceRecommendation").await;

    let going =
        || capped.iter().filter(|claim| world.ec2.state(&claim.instance) == "shutting-down").collect::<Vec<_>>();
    for _ in 0..2 {
        until("two are going", async || going().len() >= 2).await;
        tokio::time::sleep(secs(6)).await;
        let going = going();
        assert_eq!(going.len(), 2);
        going.iter().for_each(|claim| world.ec2.set_state(&claim.instance, "terminated"));
    }
    world.until_released(&refs(&capped)).await;
    assert!(!world.is_deleting(&noted).await);
}
