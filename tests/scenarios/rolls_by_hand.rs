//! The command `roll`.

use crate::{
    prelude::*,
    support::{
        apps::{Apps, app},
        drift::{ROLL, in_pool, of_a_job, states},
        karpenter::Karpenter,
        process::Process,
        reaper::Ran,
        terminal,
    },
};

#[tokio::test]
async fn roll_previews_asks_once_and_frees_a_few_nodes_at_a_time_and_then_says_what_is_left() {
    let world = World::with_nodepools().await;
    let apps = Apps::start(&world).await;
    let claims = apps.deploy(&world, &["a", "b", "c", "current", "theirs", "frozen"].map(app)).await;
    let [a, b, c, current, theirs, frozen] = refs(&claims)[..] else { unreachable!() };
    world.nodepool("frozen", json!([{"nodes": "0"}])).await;
    world.cluster.patch(&frozen.path(), in_pool("frozen")).await;
    world.cluster.patch(&theirs.node_path(), json!({"spec": {"unschedulable": true}})).await;
    for claim in [a, b, c, theirs, frozen] {
        world.set_drifted(claim, Some(60)).await;
        apps.start_pods_in(&claim.name, secs(1));
    }
    let stays = world.drifted_node("stays", do_not_disrupt()).await;
    let cordons = world.watch_cordons().await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;

    let preview = world.cli("roll --dry-run").await.expect(0, &[]).stdout;
    assert_eq!(preview.matches("a cordon would not free it, but --move-pods would").count(), 3, "{preview}");
    let line = "roll --move-pods --roll-limit 2";
    let preview = world.cli(&format!("{line} --dry-run -o json")).await.expect(0, &[]).json();
    let rolled = preview["nodes"].as_array().unwrap().iter().filter(|node| node["rolls"] == true);
    assert_eq!(Vec::from_iter(rolled.map(|node| &node["name"])), ["a", "b", "c"]);
    assert_ne!(world.cli(line).await.status, 0, "it went on with neither a terminal nor --yes");
    assert_ne!(Ran::typing(world.command(line), "no").await.status, 0);
    assert!(!world.gateway.wrote_anything());

    karpenter.set(true, true);
    let left = ["3 Nodes left", "someone else has cordoned", "NodePoolBudget", "karpenter.sh/do-not-disrupt-"];
    Ran::typing(world.command(line), "blue").await.expect(1, &[&left[..], &["a: replaced", "c: replaced"]].concat());
    world.until_released(&[a, b, c]).await;
    assert_eq!((apps.dips(), cordons.lock().most_at_once), (vec![], 2));
    assert_eq!(cordons.lock().ever.len(), 3);
    assert!(world.is_cordoned(theirs).await);
    for claim in [current, theirs, frozen, &stays] {
        assert!(world.gateway.writes().iter().all(|write| !write.path.contains(&claim.name)), "{}", claim.name);
    }
    assert!(world.ec2.calls("TerminateInstances").is_empty());
    world.cli("roll current --yes").await.expect(0, &["has not drifted"]);
}

#[tokio::test]
async fn ctrl_c_and_a_timeout_undo_a_roll_and_put_back_does_after_a_kill() {
    let world = World::with_nodepools().await;
    let apps = Apps::start(&world).await;
    let web = apps.deploy(&world, &[app("web")]).await.remove(0);
    world.set_drifted(&web, Some(60)).await;
    apps.hold_back("web", true);
    let before = world.until_pods_are("web", 1).await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let line = "roll --move-pods --yes";
    let start = |log| Process::start(&mut world.command(line), &world.scratch.path(log));
    let is_as_before = async || {
        assert_eq!((world.is_cordoned(&web).await, world.detached("web").await), (false, vec![]));
        assert_eq!(world.until_pods_are("web", 1).await, before);
        world.until_roll_is_undone(&web).await;
    };

    let mut interrupted = start("interrupted.log");
    world.until_detached("web").await;
    assert!(states(&world.cli("drift -o json").await.json())["web"].starts_with("rolling"));
    interrupted.signal(libc::SIGINT);
    assert_eq!(eventually("it exits", async || interrupted.exit_status()).await.code(), Some(1));
    is_as_before().await;

    world.cli(&format!("{line} --timeout 6s")).await.expect(1, &["timeout was reached", "1 Node left"]);
    is_as_before().await;

    let killed = start("killed.log");
    world.until_detached("web").await;
    drop(killed);
    world.cli("put-back").await.expect(0, &["is back in its ReplicaSet"]);
    is_as_before().await;

    world.cli(&format!("{line} --move-timeout 3s")).await.expect(1, &["is not ready"]);
    is_as_before().await;

    karpenter.set(false, false);
    until("the Lease has expired", async || world.cli("drift").await.stderr.contains("Lease has expired")).await;
    let writes = world.gateway.writes().len();
    world.cli(line).await.expect(1, &["Lease has expired"]);
    assert_eq!((world.gateway.writes().len(), apps.dips()), (writes, vec![]));
}

#[tokio::test]
async fn a_deadline_forces_only_the_pods_that_were_shown_and_warned_and_no_sooner() {
    let world = World::with_nodepools().await;
    let quick = json!({"spec": {"terminationGracePeriodSeconds": 2}});
    let held = world.drifted_node("held", merged(do_not_disrupt(), &quick)).await;
    let finishes = world.drifted_node("finishes", merged(of_a_job(), &quick)).await;
    let joined = world.drifted_node("joined", merged(do_not_disrupt(), &quick)).await;
    let settled = world.drifted_node("settled", merged(do_not_disrupt(), &quick)).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let line = "roll --roll-limit 4 --deadline 12s --roll-timeout 4s --log-level info";
    let preview = world.cli(&format!("{line} --dry-run")).await.expect(0, &[]).stdout;
    assert!(preview.contains("delete it at the deadline") && preview.contains("default/held"), "{preview}");

    let started = std::time::Instant::now();
    let meanwhile = async {
        world.until_cordoned(&joined).await;
        assert_eq!(world.events_in("default", "WillBeForced").await.len(), 4);
        world.pod("unseen", "joined", merged(of_a_job(), &quick)).await;
        world.until_cordoned(&settled).await;
        world.pod("stays", "settled", merged(do_not_disrupt(), &quick)).await;
        world.until_cordoned(&finishes).await;
        world.finish_pod("finishes").await;
        until("the pod is forced", async || world.cluster.get(&format!("{PODS}/held")).await.is_none()).await;
        assert!(started.elapsed() >= secs(9), "the pod went early");
    };
    let line = format!("{line} --yes");
    let ran = tokio::join!(world.cli(&line), meanwhile).0.expect(
        1,
        &[
            "2 Nodes left",
            "joined: its roll was undone: its time ran out",
            "settled: its roll was undone: the preview did not show pod default/stays",
            "`nodeclaim-reaper drift` lists",
        ],
    );
    world.until_released(&[&held, &finishes]).await;
    world.until_roll_is_undone(&joined).await;
    assert_eq!(world.cluster.names(PODS).await, ["finishes", "joined", "settled", "stays", "unseen"]);

    let lines = ran.stderr.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let record = lines.map(|mut line| line["termination"].take()).find(|record| record["name"] == "held").unwrap();
    assert_eq!((&record["cause"], &record["forcedPods"]), (&json!("Drifted"), &json!(["default/held"])));
    assert!(record["deadlineSetBy"].as_str().unwrap().starts_with("roll"), "{record}");
}

#[tokio::test]
async fn a_node_gets_one_try_and_one_whose_drift_is_withdrawn_or_that_was_to_be_left_is_left() {
    let world = World::with_nodepools().await;
    let mut claims = vec![];
    for name in ["withdrawn", "uncordoned", "slow", "theirs"] {
        claims.push(world.drifted_node(name, of_a_job()).await);
    }
    let [withdrawn, uncordoned, _, theirs] = refs(&claims)[..] else { unreachable!() };
    let set_cordon = async |claim: &Claim, is_on: bool| {
        world.cluster.patch(&claim.node_path(), json!({"spec": {"unschedulable": is_on}})).await
    };
    set_cordon(theirs, true).await;
    let cordons = world.watch_cordons().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let meanwhile = async {
        until("three are cordoned", async || cordons.lock().ever.len() == 3).await;
        world.set_drifted(withdrawn, None).await;
        set_cordon(uncordoned, false).await;
        set_cordon(theirs, false).await;
    };
    let ran = tokio::join!(world.cli("roll --yes --roll-limit 4 --roll-timeout 10s"), meanwhile).0;
    ran.expect(
        1,
        &["withdrawn: no longer drifted", "has uncordoned", "its time ran out", "did not include", "3 Nodes left"],
    );
    assert_eq!(cordons.lock().ever.len(), 3);
    for claim in &claims {
        assert!(!world.is_deleting(claim).await && !world.is_cordoned(claim).await, "{}", claim.name);
    }
}

#[tokio::test]
async fn a_deletion_that_never_came_leaves_no_deadline_for_a_later_one() {
    let world = World::with_nodepools().await;
    let claim = world.drifted_node("a", do_not_disrupt()).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    world.gateway.intercept(|method, path| (method == "DELETE" && path.contains("/nodeclaims/")).then_some(503));
    let mut roll = Process::start(&mut world.command("roll --yes --deadline 3s"), &world.scratch.path("roll.log"));
    let annotations = async || world.read(&claim).await["metadata"]["annotations"].take();
    until("the deadline is set", async || annotations().await[DEADLINE].is_string()).await;
    roll.signal(libc::SIGINT);
    assert_eq!(eventually("it exits", async || roll.exit_status()).await.code(), Some(1));

    world.until_roll_is_undone(&claim).await;
    let left = annotations().await;
    assert!(left[DEADLINE].is_null() && !left.to_string().contains("nodeclaim-reaper/"), "{left}");
    assert!(!world.is_deleting(&claim).await);
}

#[tokio::test]
async fn a_node_that_gains_a_pod_under_an_open_budget_before_its_turn_is_not_cordoned_in_vain() {
    let world = World::with_nodepools().await;
    let first = world.drifted_node("first", of_a_job()).await;
    let second = world.drifted_node("second", do_not_disrupt()).await;
    let cordons = world.watch_cordons().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let meanwhile = async {
        world.until_cordoned(&first).await;
        world.pod("landed", "second", json!({})).await;
        world.budget_in("default", "landed", "landed", json!({"minAvailable": 0})).await;
        world.finish_pod("first").await;
    };
    let ran = tokio::join!(world.cli("roll --yes --deadline 1h"), meanwhile).0;
    ran.expect(1, &["first: replaced", "1 Node left", "did not show pod default/landed"]);
    assert_eq!(cordons.lock().ever, ["first"]);

    world.cli("roll --yes --deadline 2s").await.expect(0, &["second: replaced"]);
    world.until_released(&[&second]).await;
}

#[tokio::test]
async fn a_move_whose_replacement_never_starts_puts_off_no_deadline() {
    let world = World::with_nodepools().await;
    let apps = Apps::start(&world).await;
    let web = apps.deploy(&world, &[app("web")]).await.remove(0);
    world.set_drifted(&web, Some(60)).await;
    apps.hold_back("web", true);
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let roll = world.cli("roll --yes --move-pods --deadline 45s");
    tokio::join!(roll, world.until_detached("web")).0.expect(0, &["web: replaced"]);
}

#[tokio::test]
async fn the_preview_gives_each_limit_and_a_closed_terminal_undoes_the_roll() {
    let world = World::with_nodepools().await;
    world.nodepool("web", json!([{"nodes": "100%"}])).await;
    let (a, b) = (world.drifted_node("a", of_a_job()).await, world.drifted_node("b", of_a_job()).await);
    world.cluster.patch(&b.path(), in_pool("web")).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let line = format!("roll --yes --config {}", world.scratch.write("r.toml", "[roll.nodepools.web]\nroll_limit = 5"));
    world.cli(&format!("{line} --dry-run")).await.expect(0, &["1 at a time and 5 at a time in NodePool web"]);

    let (display, terminal) = terminal::open();
    let mut roll =
        tokio::process::Command::from(world.command(&line)).stderr(terminal).kill_on_drop(true).spawn().unwrap();
    std::thread::spawn(move || std::io::copy(&mut &display, &mut std::io::sink()));
    world.until_cordoned(&a).await;
    world.until_cordoned(&b).await;
    // SAFETY: it only sends a signal to our own child.
    unsafe { libc::kill(roll.id().unwrap() as i32, libc::SIGHUP) };
    assert_eq!(eventually("it exits", async || roll.try_wait().unwrap()).await.code(), Some(1));
    for claim in [&a, &b] {
        assert!(world.until_roll_is_undone(claim).await.contains("stopped it"));
    }
}

#[tokio::test]
async fn a_fleets_roll_that_times_out_under_the_command_does_not_cost_it_its_deadline() {
    let world = World::with_nodepools().await;
    let quick = json!({"spec": {"terminationGracePeriodSeconds": 1}});
    let claim = world.drifted_node("a", merged(of_a_job(), &quick)).await;
    let cordons = world.watch_cordons().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let _reaper = world.run("--roll-after 1m --roll-timeout 10s --resync-interval 2s").await;
    world.until_cordoned(&claim).await;
    world.cli("roll --yes --deadline 25s").await.expect(0, &["a: replaced"]);
    assert_eq!(cordons.lock().ever, ["a", "a"]);
}

#[tokio::test]
async fn rolls_that_reach_their_deadline_together_keep_to_the_nodepools_budget() {
    let world = World::with_nodepools().await;
    world.set_budgets("default", json!([{"nodes": "2"}])).await;
    let lingers = merged(exits_after(FOREVER), &json!({"spec": {"terminationGracePeriodSeconds": 1}}));
    let mut claims = vec![];
    for name in ["a", "b", "c", "d", "e"] {
        claims.push(world.drifted_node(name, merged(do_not_disrupt(), &lingers)).await);
    }
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let line = "roll --yes --roll-limit 5 --deadline 8s";
    let _roll = Process::start(&mut world.command(line), &world.scratch.path("roll.log"));
    let deleted = async || {
        let claims = world.cluster.list(CLAIMS).await;
        claims.iter().filter(|claim| claim["metadata"]["deletionTimestamp"].is_string()).count()
    };
    until("the budget is used", async || deleted().await >= 2).await;
    tokio::time::sleep(secs(3)).await;
    assert_eq!(deleted().await, 2);

    world.set_budgets("default", json!([{"nodes": "100%"}])).await;
    until("the others follow", async || deleted().await == claims.len()).await;
}

#[tokio::test]
async fn a_roll_that_a_killed_command_left_long_ago_is_not_the_next_ones_try() {
    let world = World::with_nodepools().await;
    let claim = world.drifted_node("a", of_a_job()).await;
    let old = json!({"since": ago(6 * 3600), "until": ago(4 * 3600), "by": "roll"}).to_string();
    let mark = json!({"metadata": {"annotations": {ROLL: old}}});
    world.cluster.patch(&claim.path(), mark.clone()).await;
    world.cluster.patch(&claim.node_path(), merged(mark, &json!({"spec": {"unschedulable": true}}))).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let meanwhile = async {
        world.until_event("a", "RollBegun").await;
        world.finish_pod("a").await;
    };
    tokio::join!(world.cli("roll --yes"), meanwhile).0.expect(0, &["a: replaced"]);
}

#[tokio::test]
async fn a_timeout_that_is_given_outlasts_the_roll_timeout() {
    let world = World::with_nodepools().await;
    world.drifted_node("a", json!({})).await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let meanwhile = async {
        tokio::time::sleep(secs(14)).await;
        karpenter.set(true, true);
    };
    tokio::join!(world.cli("roll --yes --roll-timeout 1s --timeout 2m"), meanwhile).0.expect(0, &["a: replaced"]);
}
