//! `roll_after`.

use crate::{
    chart::install,
    prelude::*,
    support::{
        apps::{Apps, app},
        cloud::{HOME, OTHER_ACCOUNT},
        drift::{DAY, ROLL, in_pool, of_a_job, states},
        estate::{Estate, Site},
        karpenter::Karpenter,
        process::Process,
        receiver::Receiver,
    },
};

#[tokio::test]
async fn two_replicas_roll_one_node_at_a_time_with_no_dip_through_a_kill_of_the_leader() {
    let mut world = World::with_nodepools().await;
    world.use_sqs().await;
    let apps = Apps::start(&world).await;
    let claims = apps.deploy(&world, &["a", "b", "c", "young"].map(app)).await;
    for (claim, age) in claims.iter().zip([7200, 7100, 7000, 60]) {
        world.set_drifted(claim, Some(age)).await;
    }
    apps.hold_back("a", true);
    let cordons = world.watch_cordons().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;

    let observer = world.run("--mode observe --roll-after 1h --move-pods").await;
    observer.until_metric(r#"actions_total action="cordon_for_roll" dry_run="true""#, 3).await;
    drop(observer);
    assert!(!world.gateway.wrote_anything());

    let flags = "--roll-after 1h --move-pods --notify-after 0s --resync-interval 10s";
    let leader = world.run(flags).await;
    leader.until_metric("leader", 1).await;
    let standby = world.run(flags).await;
    world.until_detached("a").await;
    world.until_event("a", "RollBegun").await;
    drop(leader);
    apps.hold_back("a", false);
    world.until_released(&refs(&claims[..3])).await;

    assert_eq!((apps.dips(), cordons.lock().most_at_once), (vec![], 1));
    assert_eq!(cordons.lock().ever, ["a", "b", "c"]);
    let record = standby.record_of(&claims[2]).await;
    assert_eq!((&record["finishedBy"], &record["blockedBy"]), (&json!("karpenter"), &json!([])));
    assert!(world.events_in("b", "BlocksNodeTermination").await.is_empty());
    assert!(world.gateway.writes().iter().all(|write| write.method != "DELETE" && !write.path.contains("young")));
}

#[tokio::test]
async fn a_roll_is_undone_when_it_is_no_longer_wanted_and_rests_after_a_timeout() {
    let world = World::with_nodepools().await;
    world.nodepool("hasty", json!([{"nodes": "100%"}])).await;
    let mut claims = vec![];
    for name in ["withdrawn", "annotated", "uncordoned", "turned-off", "timed-out"] {
        claims.push(world.drifted_node(name, of_a_job()).await);
    }
    let [withdrawn, annotated, uncordoned, turned_off, timed_out] = refs(&claims)[..] else { unreachable!() };
    world.cluster.patch(&timed_out.path(), in_pool("hasty")).await;
    let cordons = world.watch_cordons().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let config = world.scratch.write("reaper.toml", "[roll.nodepools.hasty]\nroll_timeout = '3s'");
    let flags = format!("--mode own --config {config} --roll-limit 5 --resync-interval 2s");
    let reaper = world.run(&format!("{flags} --roll-after 1m")).await;
    until("all are cordoned", async || cordons.lock().ever.len() == claims.len()).await;

    world.set_drifted(withdrawn, None).await;
    world.cluster.patch(&annotated.node_path(), do_not_disrupt()).await;
    world.cluster.patch(&uncordoned.node_path(), json!({"spec": {"unschedulable": null}})).await;
    for (claim, why) in
        [(withdrawn, "no longer drifted"), (annotated, "annotated"), (uncordoned, "uncordoned"), (timed_out, "ran out")]
    {
        assert!(world.until_roll_is_undone(claim).await.contains(why), "{why}");
        world.until_event(&claim.name, "RollUndone").await;
    }
    let surveys = || world.gateway.requests().iter().filter(|asked| asked.path.contains("/nodepools")).count();
    let before = surveys();
    until("it has looked again", async || surveys() > before + 2).await;
    assert!(world.cli("drift timed-out").await.stdout.contains("its time ran out"));
    drop(reaper);

    assert!(world.is_cordoned(turned_off).await);
    let _reaper = world.run(&flags).await;
    assert!(world.until_roll_is_undone(turned_off).await.contains("turned off"));
    assert_eq!(world.cluster.names(PODS).await.len(), claims.len());
    assert_eq!(cordons.lock().ever.len(), claims.len());
}

#[tokio::test]
async fn owners_are_told_and_only_a_nodepool_with_force_after_is_forced() {
    let mut world = World::with_nodepools().await;
    let receiver = Receiver::start().await;
    let file = "[force.nodepools.batch]\nforce_after = '1s'\nwarn_before = '3s'\nforce_grace = '3s'";
    world
        .env
        .extend([("REAPER_WEBHOOK", receiver.url.clone()), ("REAPER_CONFIG", world.scratch.write("r.toml", file))]);
    world.nodepool("batch", json!([{"nodes": "100%"}])).await;
    let stays = merged(do_not_disrupt(), &json!({"spec": {"terminationGracePeriodSeconds": 1}}));
    let (spared, forced) =
        (world.drifted_node("spared", stays.clone()).await, world.drifted_node("forced", stays).await);
    world.cluster.patch(&forced.path(), in_pool("batch")).await;
    let cordons = world.watch_cordons().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let reaper = world.run("--roll-after 1m --roll-timeout 10s --notify-after 0s --resync-interval 2s").await;
    world.until_cordoned(&forced).await;
    world.set_budgets("batch", json!([{"nodes": "0"}])).await;
    tokio::time::sleep(secs(11)).await;
    assert!(world.is_cordoned(&forced).await && !world.is_deleting(&forced).await);
    world.set_budgets("batch", json!([{"nodes": "100%"}])).await;
    world.until_released(&[&forced]).await;

    let record = reaper.record_of(&forced).await;
    assert_eq!([&record["cause"], &record["deadlineSetBy"]], ["Drifted", "force_after"]);
    assert_eq!(record["forcedPods"], json!(["default/forced"]));
    let warnings = world.events_in("default", "WillBeForced").await;
    assert_eq!(Vec::from_iter(warnings.iter().map(|event| &event["involvedObject"]["name"])), ["forced"]);

    world.until_event("spared", "BlocksNodeTermination").await;
    let posts = receiver.until_posts("drifted", 2).await;
    let about_spared: Vec<_> = posts.iter().filter(|post| post["claim"] == "spared").collect();
    assert_eq!((about_spared.len(), &about_spared[0]["blockers"][0]["pod"]), (1, &json!("spared")));
    assert!(!world.is_deleting(&spared).await);
    assert_eq!(cordons.lock().ever, ["forced"]);

    world.delete(&[&spared]).await;
    let is_told_anew = async || {
        let events = world.events_in("default", "BlocksNodeTermination").await;
        events.iter().any(|event| event["message"].as_str().unwrap().contains("spared is waiting to be removed"))
    };
    until("its owner hears that it now blocks a termination", is_told_anew).await;
    assert!(receiver.until_posts("blocked", 2).await.iter().any(|post| post["claim"] == "spared"));
}

#[tokio::test]
async fn the_charts_service_account_rolls_once_karpenter_is_up() {
    let mut world = World::with_nodepools().await;
    let claim = world.drifted_node("a", of_a_job()).await;
    let windows = "settings.window[0]=mon-fri,settings.window[1]=sat-sun,force.nodepools.b.window=22:00-06:00,settings.max_delay=1d,force.nodepools.b.max_delay=0s";
    let rolls =
        "settings.roll_after=false,settings.roll_limit=2,settings.roll_timeout=1h,roll.nodepools.default.roll_after=1m";
    install(&mut world, &format!("--set settings.resync_interval=2s,{rolls},{windows}")).await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    karpenter.set(false, false);
    until("the Lease has expired", async || world.cli("drift").await.stderr.contains("Lease has expired")).await;
    let reaper = world.run("").await;
    reaper.until_metric(r#"claims_drifted state="held""#, 1).await;
    reaper.until_metric(r#"karpenter_state state="expired""#, 1).await;
    assert!(!world.is_cordoned(&claim).await);

    karpenter.set(true, true);
    world.until_cordoned(&claim).await;
    world.finish_pod("a").await;
    world.until_released(&[&claim]).await;
    assert_eq!(reaper.metric(r#"api_calls_total result="denied""#).await, 0.0);
}

#[tokio::test]
async fn a_hub_rolls_only_the_cluster_that_asks_for_it() {
    let mut estate = Estate::start(&[("near", "blue", HOME), ("far", "blue", OTHER_ACCOUNT)]).await;
    let (mut claims, mut karpenters) = (vec![], vec![]);
    for site in &mut estate.sites {
        site.world.add_nodepools().await;
        let claim = site.plain_node("a").await;
        site.pod("a", "a", of_a_job()).await;
        site.set_drifted(&claim, Some(3600)).await;
        claims.push(claim);
        karpenters.push(Karpenter::start(&site.cluster, &site.ec2, true).await);
    }
    let entries: Vec<_> = estate.sites.iter().map(Site::entry).collect();
    estate.list(format!("{}{}roll_after = '1m'\n", entries[0], entries[1]));
    let summary = "2 of 4 Nodes are current; 2 held";
    let drifts = estate.cli("drift --all-clusters -o json").await.expect(0, &[summary]).json();
    assert_eq!([&drifts[0]["cluster"], &drifts[1]["cluster"]], ["far", "near"]);

    let (hub, [near, far]) = (estate.run("").await, &estate.sites[..]) else { unreachable!() };
    far.until_cordoned(&claims[1]).await;
    far.finish_pod("a").await;
    far.until_released(&[&claims[1]]).await;
    hub.until_metric(r#"claims_drifted cluster="near" state="held""#, 1).await;
    assert_eq!(states(&estate.cli("drift --cluster-name near -o json").await.json())["a"], "held DoNotDisrupt");
    assert!(!near.is_cordoned(&claims[0]).await);
}

#[tokio::test]
async fn a_node_that_refuses_its_cordon_does_not_keep_the_others_from_theirs() {
    let world = World::with_nodepools().await;
    let (locked, next) = (world.drifted_node("locked", of_a_job()).await, world.drifted_node("next", of_a_job()).await);
    world.set_drifted(&locked, Some(7200)).await;
    world.gateway.intercept(|method, path| (method == "PATCH" && path.contains("/nodes/locked")).then_some(403));
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let _reaper = world.run("--roll-after 1m --resync-interval 3s").await;
    world.until_cordoned(&next).await;
    assert!(world.cli("drift locked").await.stdout.contains("could not be cordoned"));
}

#[tokio::test]
async fn own_tries_a_failed_roll_again_after_a_day_and_a_blocked_claim_keeps_its_place() {
    let world = World::with_nodepools().await;
    let mut claims = vec![];
    for (name, drifted, undone) in [("resting", 4, DAY - 600), ("rested", 3, DAY + 600), ("next", 2, DAY + 600)] {
        let claim = world.drifted_node(name, of_a_job()).await;
        let called_off = json!({"at": ago(undone), "why": "its time ran out", "failed": true});
        let roll = json!({"since": ago(undone + 7200), "until": ago(undone), "calledOff": called_off});
        world.cluster.patch(&claim.node_path(), json!({"metadata": {"annotations": {ROLL: roll.to_string()}}})).await;
        world.set_drifted(&claim, Some(drifted * DAY)).await;
        claims.push(claim);
    }
    let [_, rested, next] = refs(&claims)[..] else { unreachable!() };
    let cordons = world.watch_cordons().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let reaper = world.run("--mode own --roll-after 1m --resync-interval 2s").await;

    world.until_cordoned(rested).await;
    world.delete(&[rested]).await;
    reaper.until_metric(r#"claims_drifted state="terminating""#, 1).await;
    assert!(world.cli("drift").await.stdout.contains("rested keeps its place under roll_limit"));
    assert!(!world.is_cordoned(next).await);
    world.finish_pod("rested").await;
    world.until_cordoned(next).await;
    world.finish_pod("next").await;
    world.until_released(&[rested, next]).await;
    assert_eq!(cordons.lock().ever, ["rested", "next"]);
}

#[tokio::test]
async fn a_fleet_that_forces_its_own_rolls_does_not_force_a_commands() {
    let world = World::with_nodepools().await;
    let claim = world.drifted_node("a", of_a_job()).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let _reaper = world.run("--roll-after 9h --force-after 1s --warn-before 1s --resync-interval 2s").await;
    let command = Process::start(&mut world.command("roll --yes --roll-timeout 8s"), &world.scratch.path("roll.log"));
    world.until_cordoned(&claim).await;
    drop(command);
    assert!(world.until_roll_is_undone(&claim).await.contains("its time ran out"));
    assert!(!world.is_deleting(&claim).await && world.events_in("default", "WillBeForced").await.is_empty());
}

#[tokio::test]
async fn a_roll_whose_claim_may_not_be_deleted_is_undone_and_gives_up_its_place() {
    let world = World::with_nodepools().await;
    let stranger = world.drifted_node("stranger", do_not_disrupt()).await;
    world.ec2.script().machines.values_mut().for_each(|machine| machine.tags.clear());
    world.set_drifted(&stranger, Some(7200)).await;
    let next = world.drifted_node("next", do_not_disrupt()).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let _reaper = world.run("--roll-after 1m --roll-timeout 2s --force-after 1h --resync-interval 2s").await;
    world.until_cordoned(&stranger).await;
    assert!(world.until_roll_is_undone(&stranger).await.contains("ran out twice over"));
    until("the next is deleted", async || world.is_deleting(&next).await).await;
    assert!(!world.is_deleting(&stranger).await);
}
