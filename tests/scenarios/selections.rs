//! Picking many claims at once.

use crate::{
    prelude::*,
    support::{reaper::Ran, tenants::pods_in},
};

#[tokio::test]
async fn status_and_terminate_pick_the_same_claims_and_ask_once() {
    let world = World::start().await;
    world.namespace("batch", json!({})).await;
    let in_pool = |pool: &str| json!({"metadata": {"labels": {"karpenter.sh/nodepool": pool}}});
    let budgeted =
        world.node_with("budgeted", plain(), in_pool("web"), json!({"metadata": {"labels": {"gpu": "yes"}}})).await;
    let first = world.node_with("first", plain(), in_pool("jobs"), json!({})).await;
    let second = world.node_with("second", plain(), in_pool("jobs"), json!({})).await;
    let (free, healthy) =
        (world.node("free", plain()).await, world.node_with("healthy", plain(), in_pool("jobs"), json!({})).await);
    world.pinned_pod("web", "budgeted").await;
    for node in ["first", "second", "healthy"] {
        world.cluster.create(&pods_in("batch"), merged(objects::pod(node, node), &do_not_disrupt())).await;
    }
    world.delete(&[&budgeted, &first, &second, &free]).await;

    let names = async |line: &str| {
        let listed = world.cli(&format!("{line} -o json")).await.expect(0, &[]).json();
        let mut names: Vec<_> =
            listed.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap().to_owned()).collect();
        names.sort();
        names.join(" ")
    };
    for (selection, picked) in [
        ("--nodepool jobs", "first second"),
        ("-l gpu=yes", "budgeted"),
        ("-l karpenter.sh/nodepool!=jobs,karpenter.sh/nodepool", "budgeted free"),
        ("-n batch", "first second"),
        ("--blocked-by pdb", "budgeted"),
        ("--blocked-by do-not-disrupt --nodepool web", ""),
    ] {
        assert_eq!(names(&format!("status {selection}")).await, picked, "{selection}");
        assert_eq!(names(&format!("terminate --dry-run {selection}")).await, picked, "{selection}");
    }
    assert_eq!(names("terminate --dry-run --all-blocked").await, "budgeted first second");
    world
        .cli("status")
        .await
        .expect(0, &["4 claims terminating", "3 blocked (2 by DoNotDisrupt, 1 by PodDisruptionBudget)"]);
    let groups = world.cli("status --by namespace -o json").await.json();
    assert_eq!((&groups[0]["key"], &groups[0]["claims"]), (&json!("batch"), &json!(["first", "second"])));
    world.cli("status -l a=(").await.expect(2, &["--selector"]);
    world.cli("status --blocked-by nothing").await.expect(2, &["PodDisruptionBudget"]);
    world.cli("terminate --yes").await.expect(2, &["say what to terminate"]);
    assert!(!world.gateway.wrote_anything());

    let ran = Ran::typing(world.command("terminate -n batch --deadline 1s"), "blue")
        .await
        .expect(0, &["batch/first", "batch/second"]);
    assert_eq!(ran.stderr.matches("Type the cluster's name").count(), 1);
    world.until_released(&[&first, &second]).await;
    assert!(!world.is_deleting(&healthy).await && world.ec2.state(&budgeted.instance) == "running");
}

#[tokio::test]
async fn terminate_takes_one_orphan_by_its_id_under_the_orphan_rules() {
    let world = World::start().await;
    let (orphan, other) = (world.ec2.launch(plain()), world.ec2.launch(plain()));
    world.cli(&format!("terminate {orphan} --yes")).await.expect(1, &["may not be an orphan"]);
    world.claim("a", plain()).await;
    let (young, foreign) =
        (world.ec2.launch(Machine { launched: ago(1), ..plain() }), world.ec2.launch(Machine::of("green")));
    for id in [&young, &foreign] {
        world.cli(&format!("terminate {id} --yes")).await.expect(1, &["is no orphan"]);
    }
    world.cli(&format!("terminate {orphan} {other} --yes")).await.expect(1, &["Name one orphan alone"]);
    assert!(world.ec2.calls("TerminateInstances").is_empty());
    world.cli(&format!("terminate {orphan} --yes")).await.expect(0, &["finished"]);
    assert_eq!([&orphan, &other].map(|id| world.ec2.state(id)), ["terminated", "running"]);
}
