//! `assist` and `observe`, beside a stand-in for Karpenter.

use crate::{prelude::*, support::karpenter::Karpenter};

#[tokio::test]
async fn a_healthy_termination_costs_no_write_and_no_terminate_and_still_gets_its_record() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    // One outlasts the head start, so that a pass looks at it.
    let (quick, long) =
        (world.node("quick", plain()).await, world.node("long", Machine { shutdown: secs(14), ..plain() }).await);
    world.pod("web", "long", json!({})).await;
    let reaper = world.run("").await;
    world.delete(&[&quick, &long]).await;
    world.until_released(&[&quick, &long]).await;

    reaper.until_metric(r#"terminations_total finished_by="karpenter""#, 2).await;
    assert!(reaper.metric(r#"redeliveries_total reason="Shutdown""#).await >= 1.0);
    assert_eq!((world.gateway.writes().len(), world.ec2.calls("TerminateInstances").len()), (0, 0));
}

#[tokio::test]
async fn a_block_is_explained_without_evicting_and_removed_when_it_ends() {
    let world = World::start().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let budgeted = world.node("budgeted", slow()).await;
    let protected = world.claim("protected", Machine { protected: true, ..plain() }).await;
    world.pinned_pod("web", "budgeted").await;
    let reaper = world.run("--resync-interval 3s").await;
    world.delete(&[&budgeted, &protected]).await;

    assert!(world.until_blocked(&budgeted, "PodDisruptionBudget").await.contains("default/web"));
    world.unpin("web").await;
    until("the block is removed", async || condition_of(&world.read(&budgeted).await, "TerminationBlocked").is_none())
        .await;
    world.until_blocked(&protected, "TerminationProtection").await;
    world.ec2.set_state(&budgeted.instance, "terminated");
    let record = eventually("it has a record", async || reaper.records().pop()).await;
    assert_eq!((&record["blockedBy"], &record["finishedBy"]), (&json!(["PodDisruptionBudget"]), &json!("karpenter")));

    let writes = world.gateway.writes();
    assert!(writes.iter().all(|write| write.path.contains("/nodeclaims/") || write.path.ends_with("/events")));
    assert_eq!(writes.iter().filter(|write| write.path.ends_with("budgeted/status") && write.status == 200).count(), 2);
    assert!(world.ec2.calls("TerminateInstances").is_empty());
}

#[tokio::test]
async fn what_karpenter_still_holds_is_released_thirty_seconds_after_terminated() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let _wedged = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let claim = world.node("a", plain()).await;
    let reaper = world.run("").await;
    world.delete(&[&claim]).await;
    world.ec2.set_state(&claim.instance, "terminated");
    world.until_released(&[&claim]).await;

    let terminated_at = world.ec2.script().machines[&claim.instance].terminated_at.unwrap();
    assert!(world.gateway.writes()[0].at - terminated_at >= secs(30));
    assert_eq!(world.cluster.get(&claim.node_path()).await, None);
    assert_eq!(reaper.records()[0]["finishedBy"], "reaper");
}

#[tokio::test]
async fn every_claim_is_taken_over_while_the_lease_is_expired_and_handed_back_after() {
    let world = World::start().await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let (during, after) = (world.node("during", plain()).await, world.claim("after", plain()).await);
    let reaper = world.run("--takeover-after 3s").await;
    world.delete(&[&during]).await;
    karpenter.set(false, false);
    world.until_released(&[&during]).await;
    assert_eq!(
        (reaper.metric("takeover_active").await, reaper.metric(r#"takeovers_total scope="all""#).await),
        (1.0, 1.0)
    );
    reaper.until_logged("takeover: Karpenter's Lease has expired").await;

    karpenter.set(true, true);
    reaper.until_metric("handbacks_total", 1).await;
    reaper.until_logged("hand-back").await;
    world.delete(&[&after]).await;
    world.until_released(&[&after]).await;
    assert_eq!((reaper.metric("takeover_active").await, world.ec2.terminates_of(&after.instance).len()), (0.0, 0));
}

#[tokio::test]
async fn a_lease_that_was_never_seen_proves_nothing_but_a_claim_once_taken_over_stays_ours() {
    let world = World::start().await;
    let untouched = world.claim("untouched", plain()).await;
    // Ten minutes without movement are simulated; this is the mark that they leave.
    let marked = world
        .claim_with("marked", plain(), json!({"metadata": {"annotations": {"nodeclaim-reaper/taken-over-at": ago(5)}}}))
        .await;
    let reaper = world.run("--takeover-after 1s").await;
    reaper.until_logged("no Lease of Karpenter's was found").await;
    world.delete(&[&untouched, &marked]).await;
    world.until_released(&[&marked]).await;
    reaper.until_metric(r#"redeliveries_total reason="Karpenter""#, 2).await;
    assert_eq!((world.ec2.state(&untouched.instance), reaper.metric("takeover_active").await), ("running", 0.0));
}

#[tokio::test]
async fn a_terminate_that_karpenter_keeps_announcing_and_that_has_no_effect_is_named_and_backs_off() {
    let world = World::start().await;
    let taken_over = json!({"metadata": {"annotations": {"nodeclaim-reaper/taken-over-at": ago(5)}}});
    let claim = world.claim_with("a", Machine { lost_terminates: u32::MAX, ..plain() }, taken_over).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    world.delete(&[&claim]).await;
    world.until_condition(&claim, "InstanceTerminating", "True").await;
    let _reaper = world.run("").await;
    world.until_blocked(&claim, "TerminateIneffective").await;
    let calls = eventually("it has tried four times", async || {
        Some(world.ec2.terminates_of(&claim.instance)).filter(|calls| calls.len() >= 4)
    })
    .await;
    assert!(calls[3].at - calls[2].at >= secs(15), "it does not back off");
}

#[tokio::test]
async fn a_zonal_shift_is_named_is_remembered_after_its_event_has_expired_and_ends_when_it_is_cleared() {
    let world = World::start().await;
    let _holding_back = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let announce = async |reason: &str| {
        let message = "Offerings in zone us-west-2a (usw2-az1) have changed";
        let pool = json!({"kind": "NodePool", "name": "default"});
        let event = json!({"metadata": {"name": "shift"}, "involvedObject": pool, "reason": reason, "message": message, "lastTimestamp": ago(0)});
        world.cluster.create(EVENTS, event).await;
    };
    announce("ZonalShiftActive").await;
    let mut first = world.run("").await;
    until("the shift is on the Lease", async || {
        json!(world.cluster.list(LEASES).await).to_string().contains("us-west-2a")
    })
    .await;
    assert_eq!(first.stop().await, 0);
    world.cluster.delete(&format!("{EVENTS}/shift")).await;

    let (shifted, elsewhere) = (
        world.claim("shifted", plain()).await,
        world.claim("elsewhere", Machine { zone: "us-west-2b", ..plain() }).await,
    );
    let _second = world.run("--resync-interval 5s").await;
    world.delete(&[&shifted, &elsewhere]).await;
    assert!(world.until_blocked(&shifted, "ZonalShift").await.contains("us-west-2a"));
    assert_eq!(world.cli("status shifted -o json").await.json()["blocker"]["reason"], "ZonalShift");
    assert_eq!(condition_of(&world.read(&elsewhere).await, "TerminationBlocked"), None);
    announce("ZonalShiftCleared").await;
    until("the block is removed", async || condition_of(&world.read(&shifted).await, "TerminationBlocked").is_none())
        .await;
}

#[tokio::test]
async fn observe_changes_nothing_and_says_what_own_would_do() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let (drained, empty) = (world.node("drained", plain()).await, world.node("empty", plain()).await);
    let (dead, warned) =
        (world.claim("dead", Machine { state: "terminated", ..plain() }).await, world.claim("warned", plain()).await);
    world.pod("web", "drained", json!({})).await;
    world.ec2.launch(plain());
    world.delete(&[&drained, &empty, &dead]).await;
    queue.send(spot_warning(&warned.instance)).await;
    let reaper = world.run("--mode observe --terminate-orphans").await;

    for action in ["cordon", "evict", "release_claim", "delete_claim"] {
        reaper.until_metric(&format!("actions_total action=\"{action}\" dry_run=\"true\""), 1).await;
    }
    until("it would terminate the empty Node", async || {
        reaper.lines().iter().any(|line| line["action"] == "terminate" && line["span"]["claim"] == "empty")
    })
    .await;
    assert_eq!(reaper.metric(r#"actions_total dry_run="false""#).await, 0.0);
    assert!(
        !world.gateway.wrote_anything()
            && world.ec2.calls("TerminateInstances").is_empty()
            && reaper.records().is_empty()
    );
}
