//! `window`. The unit tests have midnight and daylight time.

use crate::{
    prelude::*,
    support::{
        drift::{in_pool, of_a_job},
        karpenter::Karpenter,
        process::Scratch,
        reaper::{Ran, binary},
        receiver::Receiver,
        within,
    },
};
use jiff::{Timestamp, ToSpan};

/// A daily window of one hour that opens in two, in a zone that only the bundled data can tell, and when it opens.
fn closed_window() -> (String, Timestamp) {
    let opens = (Timestamp::now() + 2.hours()).round(jiff::Unit::Minute).unwrap();
    let local = |at: Timestamp| at.in_tz("Asia/Kathmandu").unwrap().strftime("%-H:%M").to_string();
    (format!("{}-{} Asia/Kathmandu", local(opens), local(opens + 1.hour())), opens)
}

#[tokio::test]
async fn a_closed_window_holds_back_rolls_and_forces_but_no_drain_or_command_and_warnings_give_the_real_time() {
    let mut world = World::with_nodepools().await;
    let ((window, opens), receiver) = (closed_window(), Receiver::start().await);
    let file = format!("window = ['{window}']\n[roll.nodepools.open]\nwindow = 'always'");
    world
        .env
        .extend([("REAPER_WEBHOOK", receiver.url.clone()), ("REAPER_CONFIG", world.scratch.write("r.toml", file))]);
    world.env.insert("TZDIR", world.scratch.path("no-zones"));
    world.nodepool("open", json!([{"nodes": "100%"}])).await;
    let (closed, open) = (world.drifted_node("closed", of_a_job()).await, world.drifted_node("open", of_a_job()).await);
    world.cluster.patch(&open.path(), in_pool("open")).await;
    let (held, free) = (world.node("held", plain()).await, world.node("free", plain()).await);
    world.pod("held", "held", do_not_disrupt()).await;
    world.pod("free", "free", json!({})).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let flags = "--mode own --roll-after 1m --roll-limit 2 --force-after 1s --resync-interval 2s --warn-before 3h";
    let reaper = world.run(&flags.replace("3h", "125m")).await;
    world.delete(&[&held, &free]).await;

    world.until_released(&[&free]).await;
    world.until_cordoned(&open).await;
    let due: Timestamp = receiver.until_posts("warning", 1).await[0]["due"].as_str().unwrap().parse().unwrap();
    assert!(opens < due && due < opens + 10.minutes(), "{due}");
    drop(reaper);

    let reaper = world.run(&flags.replace("3h", "1s")).await;
    reaper.until_metric(r#"messages_total outcome="blocked""#, 3).await;
    assert!(
        world.read(&held).await["metadata"]["annotations"][DEADLINE].is_null() && !world.is_cordoned(&closed).await
    );
    let finish = async {
        world.until_cordoned(&closed).await;
        world.finish_pod("closed").await;
    };
    tokio::join!(world.cli("roll closed --yes --roll-limit 2"), finish).0.expect(0, &["closed: replaced"]);
}

#[tokio::test]
async fn a_roll_and_a_force_come_when_the_window_opens_and_not_before() {
    let world = World::with_nodepools().await;
    let (drifted, held) = (world.drifted_node("drifted", of_a_job()).await, world.node("held", plain()).await);
    world.pod("held", "held", do_not_disrupt()).await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, true).await;
    let opens = (Timestamp::now() + 45.seconds()).round(jiff::Unit::Minute).unwrap();
    let window = format!("{}-{}", opens.strftime("%H:%M"), (opens + 1.hour()).strftime("%H:%M"));
    let flags = "--roll-after 1m --force-after 1s --warn-before 1s --force-grace 2s";
    let reaper = world.run(&format!("{flags} --window {window}")).await;
    world.delete(&[&held]).await;
    world.until_events_in("default", "WillBeForced", 1).await;

    let patience = secs(150);
    let cordoned = within(patience, "it is cordoned", async || world.is_cordoned(&drifted).await.then(Timestamp::now));
    let forced = within(patience, "the pod is forced", async || {
        world.cluster.get(&format!("{PODS}/held")).await.is_none().then(Timestamp::now)
    });
    let (cordoned, forced) = tokio::join!(cordoned, forced);
    assert!(opens <= cordoned && opens <= forced, "it opens at {opens}, against {cordoned} and {forced}");
    assert_eq!(reaper.record_of(&held).await["forcedPods"], json!(["default/held"]));
}

#[tokio::test]
async fn a_window_that_cannot_be_read_or_cannot_hold_a_force_is_refused_with_an_example() {
    let scratch = Scratch::new();
    let example = "Mon-Fri 22:00-06:00 Europe/Berlin";
    for (file, phrases) in [
        ("window = 'weekends'", ["weekends", example]),
        ("window = 'Mon 9-17:61'", ["17:61", example]),
        ("window = ['Sat,Sun', 'Mon 9:00-17:00 Mars/Olympus']", ["Mars/Olympus", example]),
        ("[roll.nodepools.web]\nwindow = 'Mon 9:00'", ["9:00", example]),
        ("force_after = '1h'\nforce_grace = '30m'\nwindow = '2:00-2:20'", ["force_grace", "window"]),
        ("window = '2:00-2:20'\n[force.nodepools.db]\nforce_after = '1h'\nforce_grace = '1h'", ["force_grace", "db"]),
    ] {
        let mut command = binary();
        command.args(["run", "--cluster-name", "blue", "--config", &scratch.write("reaper.toml", file)]);
        Ran::of(command).await.expect(2, &phrases);
    }
}
