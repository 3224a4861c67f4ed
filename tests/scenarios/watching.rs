//! `--watch` and `-o markdown`.

use crate::{
    prelude::*,
    support::{drift::of_a_job, karpenter::Karpenter, process::Process, terminal::Terminal},
};

async fn until_shown(process: &Process, text: &str) {
    until(&format!("it shows {text}"), async || process.log().contains(text)).await;
}

/// Without their times.
fn lines(process: &Process) -> Vec<String> {
    process.log().lines().map(|line| line.split_once(' ').unwrap().1.into()).collect()
}

#[tokio::test]
async fn a_roll_is_followed_with_a_line_for_each_change_and_no_read_while_nothing_changes() {
    let world = World::with_nodepools().await;
    let claim = world.drifted_node("a", of_a_job()).await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let start = |line: &str| Process::start(&mut world.command(line), &world.scratch.path(line));
    let (mut drift, mut status, mut named) = (start("drift --watch"), start("status -w"), start("drift a -w -o json"));
    until_shown(&drift, "a: held by default/job").await;
    let reads = || world.gateway.requests().iter().filter(|asked| !asked.path.contains("watch=true")).count();
    until("they have gone quiet", async || {
        let before = reads();
        world.pod(&format!("elsewhere-{}", fastrand::u32(..)), "other", json!({})).await;
        tokio::time::sleep(secs(4)).await;
        reads() == before
    })
    .await;

    world.pod("late", "a", do_not_disrupt()).await;
    until_shown(&drift, "default/job,default/late").await;
    world.finish_pod("a").await;
    until_shown(&drift, "held by default/late").await;
    world.set_budgets("default", json!([{"nodes": "0"}])).await;
    until_shown(&drift, "NodePoolBudget").await;
    world.delete(&[&claim]).await;
    until_shown(&status, "a: DoNotDisrupt, held by default/late").await;
    until_shown(&drift, "a: terminating").await;
    let table = world.cli("status -o markdown").await.expect(0, &[]).stdout;
    assert!(table.contains("\n| a | DoNotDisrupt | ") && table.contains("| `default/late` |"), "{table}");
    assert!(world.cli("drift -o markdown").await.stdout.contains("| terminating |"));
    world.finish_pod("late").await;
    karpenter.set(true, true);

    for process in [&mut drift, &mut status] {
        until_shown(process, "a: no longer listed").await;
        process.signal(libc::SIGINT);
        assert_eq!(eventually("it exits", async || process.exit_status()).await.code(), Some(0));
    }
    let held = ["default/job", "default/job,default/late", "default/late", "default/late,NodePoolBudget"];
    let expected = held
        .map(|by| format!("a: held by {by}"))
        .into_iter()
        .chain(["a: terminating".into(), "a: no longer listed".into()]);
    assert_eq!(lines(&drift), Vec::from_iter(expected));
    assert_eq!(eventually("it ends with its claim", async || named.exit_status()).await.code(), Some(0));
    let objects: Vec<Value> = named.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        (&objects[0]["state"], objects.last().unwrap()),
        (&json!("held"), &json!({"name": "a", "listed": false}))
    );
    assert!(!world.gateway.wrote_anything());
}

#[tokio::test]
async fn a_terminal_is_redrawn_and_a_lost_api_server_or_a_missing_right_is_said() {
    let mut world = World::with_nodepools().await;
    world.drifted_node("a", of_a_job()).await;
    world.aim_at(&world.cluster.url(), ADMIN_TOKEN);
    let terminal = Terminal::showing(world.command("drift --watch"));
    let until_drawn = async |text: &str| until(text, async || terminal.screen().contains(text)).await;
    until_drawn("0 of 1 Node is current; 1 held").await;
    world.cluster.kill_api_server();
    until_drawn("may be out of date").await;
    world.cluster.restart_api_server().await;
    world.finish_pod("a").await;
    until_drawn("1 waiting").await;
    assert!(!terminal.screen().contains("held") && !terminal.screen().contains("out of date"), "{}", terminal.screen());

    world.aim_at(&world.gateway.url.clone(), ADMIN_TOKEN);
    world.gateway.intercept(|_, path| (path.contains("/pods?") && path.contains("watch=true")).then_some(403));
    world.cli("drift --watch").await.expect(1, &["--watch needs the right to watch"]);
    world.cli("status --watch -o markdown").await.expect(2, &["no markdown"]);
}

#[tokio::test]
async fn status_is_redrawn_on_a_terminal_until_the_claim_has_gone() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pod("job", "a", do_not_disrupt()).await;
    let terminal = Terminal::showing(world.command("status --watch"));
    let until_drawn = async |text: &str| until(text, async || terminal.screen().contains(text)).await;
    until_drawn("No claim that matches is terminating").await;
    world.delete(&[&claim]).await;
    until_drawn("DoNotDisrupt").await;
    world.finish_pod("job").await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    until_drawn("No claim that matches is terminating").await;
    assert!(!terminal.screen().contains("DoNotDisrupt"), "{}", terminal.screen());
}
