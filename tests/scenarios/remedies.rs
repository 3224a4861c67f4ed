//! Each printed remedy, pasted into a shell, lifts its block.

use crate::{
    prelude::*,
    support::tenants::{budgets_in, roomy},
};
use futures::future::join_all;

/// Takes the command from the story as a person would, and checks that the condition ends with the same.
async fn paste_remedy(world: &World, claim: &Claim, reason: &str, why: &str) {
    let message = eventually(&format!("{} is blocked because {why}", claim.name), async || {
        Some(world.until_blocked(claim, reason).await).filter(|message| message.contains(why))
    })
    .await;
    let story = world.cli(&format!("status {}", claim.name)).await.stdout;
    let remedy = story.split("To lift it:\n").nth(1).unwrap_or_else(|| panic!("{story}")).lines().next().unwrap();
    // A claim does not know the operator's names for its cluster.
    let unaimed = remedy.replace(&format!(" {}", world.aim()), "").replace("blue --region us-west-2", "blue");
    assert!(message.ends_with(unaimed.trim()), "{message}\n{story}");
    world.paste(remedy).await.expect(0, &[]);
}

#[tokio::test]
async fn those_for_budgets() {
    let world = World::start().await;
    world.namespace("shop", json!({})).await;
    let mut blocked = vec![];
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    let bare = [
        ("bare", json!({}), json!({"minAvailable": 1}), "there is one replica"),
        ("uncounted", json!({}), json!({"maxUnavailable": 1}), "no replica count"),
        ("both", unready.clone(), json!({"maxUnavailable": 1}), "no replica count"),
        ("unready", unready, json!({"minAvailable": 1}), "the pod is not ready"),
    ];
    for (name, pod, spec, why) in bare {
        blocked.push((world.node(name, plain()).await, "PodDisruptionBudget", why));
        world.pod(name, name, pod).await;
        world.budget_in("default", name, name, spec).await;
    }
    // After the bare pods, or the unready one would be started too.
    let _scheduler = world.with_spare_node().await;
    let cases = [
        ("single", json!({"minAvailable": 1}), "minAvailable is 1 and there is one replica"),
        ("zero", json!({"maxUnavailable": 0}), "maxUnavailable is 0"),
        ("all", json!({"minAvailable": "100%"}), "minAvailable is 100%"),
    ];
    for (name, spec, why) in cases {
        let claim = world.node_with(name, plain(), json!({}), roomy(name)).await;
        world.deployment("shop", name, name, 1, json!({})).await;
        world.budget_in("shop", name, name, spec).await;
        blocked.push((claim, "PodDisruptionBudget", why));
    }
    blocked.push((world.node("twice", plain()).await, "EvictionRefused", "cover it together"));
    world.pod("twice", "twice", json!({})).await;
    world.budget_in("default", "a", "twice", json!({"minAvailable": 0})).await;
    // The API server takes this as a budget's name.
    world.budget_in("default", "b's; touch $HOME", "twice", json!({"minAvailable": 0})).await;

    let _reaper = world.run("--mode own --resync-interval 10s").await;
    let lift = async |(claim, reason, why): &(Claim, &str, &str)| {
        world.delete(&[claim]).await;
        paste_remedy(&world, claim, reason, why).await;
        world.until_released(&[claim]).await;
    };
    join_all(blocked.iter().map(lift)).await;
    assert_eq!(world.cluster.list(&budgets_in("default")).await.len(), 5);
}

#[tokio::test]
async fn those_for_pods_volumes_and_instances() {
    let world = World::start().await;
    let mut blocked = vec![];
    for (name, reason) in
        [("annotated", "DoNotDisrupt"), ("denied", "EvictionRefused"), ("attached", "VolumeAttachment")]
    {
        blocked.push((world.node(name, plain()).await, reason));
    }
    blocked.push((world.node("finalized", plain()).await, "Finalizer"));
    blocked.push((world.claim("protected", Machine { protected: true, ..plain() }).await, "TerminationProtection"));
    blocked
        .push((world.claim("unstoppable", Machine { stop_protected: true, ..plain() }).await, "TerminationProtection"));
    world.pod("job", "annotated", do_not_disrupt()).await;
    world.pod("hooked-db", "denied", json!({})).await;
    world.pod("kept", "finalized", json!({"metadata": {"finalizers": ["example.com/backup"]}})).await;
    world.stuck_volume("data", "attached").await;
    let _webhook = world.denying_webhook().await;

    let _reaper = world.run("--mode own --resync-interval 10s").await;
    let lift = async |(claim, reason): &(Claim, &str)| {
        world.delete(&[claim]).await;
        paste_remedy(&world, claim, reason, "").await;
        world.until_released(&[claim]).await;
    };
    join_all(blocked.iter().map(lift)).await;
    assert_eq!(world.cluster.get(&format!("{PODS}/kept")).await, None);
}

#[tokio::test]
async fn another_controllers_finalizer_is_named_fails_terminate_and_can_be_removed_as_printed() {
    let world = World::start().await;
    let theirs = json!({"metadata": {"finalizers": ["example.com/audit", FINALIZER]}});
    let claim = world.node_with("claim-kept", plain(), theirs.clone(), json!({})).await;
    let node = world.node_with("node-kept", plain(), json!({}), theirs).await;
    let ran = world.cli("terminate claim-kept node-kept --yes").await;
    let named =
        ["NodeClaim claim-kept is kept by the finalizer example.com/audit", "Node node-kept is kept by the finalizer"];
    assert!(!ran.expect(1, &named).stderr.contains("finished"));

    let story = world.cli("status claim-kept -o json").await.json();
    assert!(story["blocker"]["reason"] == "Finalizer" && story["command"].as_str().unwrap().starts_with("kubectl"));
    paste_remedy(&world, &claim, "Finalizer", "").await;
    let story = world.cli("status node-kept -o json").await.json();
    world.paste(story["blockers"][0]["remedy"].as_str().unwrap()).await.expect(0, &[]);
    world.until_released(&[&claim, &node]).await;
    assert!(world.cluster.list(NODES).await.is_empty());
}

#[tokio::test]
async fn status_shows_the_budget_that_is_left_once_two_no_longer_overlap() {
    let world = World::start().await;
    let claim = world.node("a", plain()).await;
    world.pinned_pod("web", "a").await;
    world.budget_in("default", "again", "web", json!({"minAvailable": 0})).await;
    let mut reaper = world.run("--mode own").await;
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "EvictionRefused").await;
    assert_eq!(reaper.stop().await, 0);
    world.cluster.delete(&format!("{}/again", budgets_in("default"))).await;
    let story = world.cli("status a -o json").await.json();
    assert_eq!([&story["blockers"][0]["reason"], &story["blockers"][0]["name"]], ["PodDisruptionBudget", "web"]);
    // The claim's Events have this word, but not as the name of a Node.
    world.cli("status PodDisruptionBudgets").await.expect(1, &["No Event of the last hour mentions it"]);
}
