//! What was true before a wait is checked again after it.

use crate::{prelude::*, support::karpenter::Karpenter};

#[tokio::test]
async fn an_orphan_that_gets_a_claim_while_it_waits_for_tokens_is_spared() {
    let world = World::start().await;
    let _anchor = world.claim("anchor", plain()).await;
    let orphans: Vec<_> = (0..20).map(|_| world.ec2.launch(plain())).collect();
    let reaper = world.run("--mode own --terminate-orphans --max-orphans 20 --ec2-share 0.01").await;
    until("the first are terminated", async || !world.ec2.calls("TerminateInstances").is_empty()).await;
    // The next call's token is 20 s away.
    let waiting: Vec<_> = orphans.iter().filter(|id| world.ec2.state(id) == "running").collect();
    assert!(waiting.len() >= 10);
    for (index, id) in waiting.iter().enumerate() {
        world.cluster.create(CLAIMS, objects::claim(&format!("late-{index}"), id)).await;
    }
    until("each has been looked at again", async || {
        assert!(waiting.iter().all(|id| world.ec2.state(id) == "running"), "an instance with a claim was terminated");
        reaper.metric(r#"messages_total kind="orphan" outcome="ignored""#).await >= waiting.len() as f64
    })
    .await;
}

#[tokio::test]
async fn a_replica_that_was_frozen_before_a_terminate_looks_again() {
    let world = World::start().await;
    let claim = world.claim("a", plain()).await;
    let reaper = world.run("--mode own").await;
    reaper.until_metric("sweeps_total", 1).await;
    // It is frozen during the live read, with the describe already made.
    let (replica, path, mut frozen) = (reaper.process.id(), claim.path(), false);
    world.gateway.intercept(move |method, asked| {
        if method == "GET" && asked == path && !std::mem::replace(&mut frozen, true) {
            // SAFETY: kill takes no pointers, and the replica outlives the test's requests.
            unsafe { libc::kill(replica as i32, libc::SIGSTOP) };
        }
        None
    });
    world.delete(&[&claim]).await;
    until("it is frozen", async || world.gateway.requests().iter().any(|asked| asked.path == claim.path())).await;
    world.ec2.edit(&claim.instance, |machine| machine.tags.clear());
    tokio::time::sleep(secs(6)).await;
    reaper.process.signal(libc::SIGCONT);
    until("it has gone on", async || {
        assert!(world.ec2.calls("TerminateInstances").is_empty(), "it acted on what it knew before");
        condition_of(&world.read(&claim).await, "TerminationBlocked").is_some_and(|block| block["reason"] == "NotOwned")
    })
    .await;
}

#[tokio::test]
async fn an_instance_with_only_its_launch_tags_is_spared_while_its_nodepool_has_a_claim_with_no_provider_id() {
    let world = World::start().await;
    let _anchor = world.claim("anchor", plain()).await;
    let launching = world.claim_with("launching", plain(), json!({"status": {"providerID": null}})).await;
    let mut of_another_pool = plain();
    of_another_pool.tag("karpenter.sh/nodepool", "other");
    let leak = world.ec2.launch(of_another_pool);
    let reaper = world.run("--mode own --terminate-orphans --orphan-min-age 0s --sweep-interval 1s").await;
    world.until_state(&leak, "terminated").await;
    reaper.until_metric("sweeps_total", 5).await;
    assert_eq!(world.ec2.state(&launching.instance), "running");
}

#[tokio::test]
async fn teardown_without_the_cluster_refuses_while_its_karpenter_has_claims_on_the_instances() {
    const LINE: &str = "teardown --no-cluster --account-id 123456789012 --yes";
    let world = World::start().await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let first = world.node("first", plain()).await;
    world.cli(LINE).await.expect(1, &["nothing was changed", "its Karpenter is running", "--even-if-live"]);
    world.cli(&format!("{LINE} --context mistyped")).await.expect(2, &["mistyped"]);
    world.gateway.intercept(|_, _| Some(401));
    world.cli(LINE).await.expect(1, &["nothing was changed", "401", "--even-if-live"]);
    world.gateway.intercept(|_, _| None);
    assert!(world.ec2.calls("TerminateInstances").is_empty());
    world.cli("teardown --even-if-live").await.expect(2, &["--no-cluster"]);
    world.cli(&format!("{LINE} --even-if-live")).await.expect(0, &[]);
    assert_eq!(world.ec2.state(&first.instance), "terminated");

    // The kubeconfig may be that of another cluster, whose Karpenter has no say.
    let unclaimed = world.ec2.launch(plain());
    world.cli(LINE).await.expect(0, &[]);
    let second = world.node("second", plain()).await;
    karpenter.set(false, false);
    tokio::time::sleep(secs(7)).await;
    world.cli(LINE).await.expect(0, &[]);
    assert_eq!([&unclaimed, &second.instance].map(|id| world.ec2.state(id)), ["terminated"; 2]);
}

#[tokio::test]
async fn teardown_fails_on_a_list_that_stops_short() {
    let world = World::start().await;
    let running = [(); 3].map(|()| world.ec2.launch(plain()));
    world.ec2.script().cut_after = Some("<reservationSet>");
    world.cli("teardown --yes --account-id 123456789012").await.expect(1, &["cannot list the cluster's instances"]);
    assert!(running.iter().all(|id| world.ec2.state(id) == "running"));
}
