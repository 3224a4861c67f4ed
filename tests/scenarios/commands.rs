//! The operator commands, with no fleet running.

use crate::{
    prelude::*,
    support::{
        aws::SqsQueue,
        karpenter::Karpenter,
        process::Process,
        reaper::{Ran, binary},
    },
};

const TARGET: [&str; 3] = ["123456789012", "us-west-2", "blue"];

fn untouched(world: &World) -> bool {
    world.gateway.writes().iter().all(|write| write.path.ends_with("/selfsubjectaccessreviews"))
        && world.ec2.calls("TerminateInstances").is_empty()
}

async fn on_a_terminal(world: &World, line: &str, typed: &str) -> Ran {
    Ran::typing(world.command(line), typed).await
}

#[tokio::test]
async fn status_lists_terminations_tells_one_story_and_only_reads() {
    let world = World::start().await;
    assert_eq!(world.cli("status").await.expect(0, &["No claim is terminating"]).stdout, "");
    let held = world.node_with("held", plain(), json!({"spec": {"terminationGracePeriod": "2h"}}), json!({})).await;
    let (attached, dying) = (
        world.node("attached", plain()).await,
        world.claim("dying", Machine { state: "shutting-down", ..plain() }).await,
    );
    let (protected, _alive) =
        (world.claim("protected", Machine { protected: true, ..plain() }).await, world.claim("alive", plain()).await);
    world.pinned_pod("web", "held").await;
    world.stuck_volume("data", "attached").await;
    world.delete(&[&held, &attached, &dying, &protected]).await;

    let table = world.cli("status -o wide").await.expect(0, &[]).stdout;
    let row = |name: &str| {
        table
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap()
            .split_whitespace()
            .map(String::from)
            .collect::<Vec<_>>()
    };
    assert_eq!(row("NAME")[..7], ["NAME", "STEP", "AGE", "INSTANCE", "STATE", "BLOCKER", "DEADLINE"]);
    for (claim, expected) in [
        (&held, ["Drain", "running", "PodDisruptionBudget", "in"]),
        (&attached, ["Detach", "running", "VolumeAttachment", "<none>"]),
        (&dying, ["Shutdown", "shutting-down", "<none>", "<none>"]),
        (&protected, ["Terminate", "running", "TerminationProtection", "<none>"]),
    ] {
        assert_eq!([1, 4, 5, 6].map(|column| row(&claim.name)[column].clone()), expected);
    }
    assert!(table.lines().count() == 5 && !table.contains('\u{1b}'));
    assert_eq!(world.cli("status -o json").await.json().as_array().unwrap().len(), 4);

    for name in ["held", "node/held", &held.instance] {
        let story = world.cli(&format!("status {name}")).await.expect(0, &[]).stdout;
        let phrases = [
            "Timeline:",
            "Deleted",
            &format!("kubectl {} -n default patch pdb/web", world.aim()),
            "nodeclaim-reaper terminate held --deadline 1m --cluster-name blue",
        ];
        assert!(phrases.iter().all(|phrase| story.contains(phrase)), "{story}");
    }
    assert!(world.cli("status alive").await.stdout.contains("not being deleted"));
    assert!(
        world
            .cli(&format!("status {}", world.ec2.launch(plain())))
            .await
            .stdout
            .contains("nodeclaim-reaper terminate i-")
    );
    world.cli("status nothing").await.expect(1, &["no NodeClaim or Node is named \"nothing\""]);
    assert!(untouched(&world));

    world.ec2.script().outage = Some((403, "UnauthorizedOperation"));
    assert_eq!(
        world
            .cli("status")
            .await
            .expect(1, &["ec2:DescribeInstances answered UnauthorizedOperation"])
            .stdout
            .lines()
            .count(),
        5
    );
}

#[tokio::test]
async fn destructive_commands_show_their_target_and_need_its_name_typed_or_yes() {
    let world = World::start().await;
    let (claim, orphan) = (world.claim("a", plain()).await, world.ec2.launch(plain()));
    for line in ["terminate a", "sweep --terminate", "teardown"] {
        world.cli(line).await.expect(2, &TARGET).expect(2, &["Pass --yes"]);
        on_a_terminal(&world, line, "yes").await.expect(1, &["nothing was changed"]);
    }
    assert!(untouched(&world));

    on_a_terminal(&world, "terminate a", " blue ").await.expect(0, &TARGET);
    world.until_released(&[&claim]).await;
    assert_eq!(world.ec2.state(&orphan), "running");
}

#[tokio::test]
async fn terminate_respects_a_budget_until_its_deadline_and_keeps_the_release_rules() {
    let world = World::start().await;
    let (held, dying) = (world.node("held", plain()).await, world.claim("dying", slow()).await);
    let foreign = world.claim("foreign", Machine::of("blue-2")).await;
    world.pinned_pod("web", "held").await;
    let (waited, shutting_down, refused) = tokio::join!(
        world.cli("terminate held --yes --timeout 5s"),
        world.cli("terminate dying --yes --timeout 5s --deadline 0s"),
        world.cli("terminate foreign --yes")
    );
    waited.expect(1, &["the timeout was reached", "PodDisruptionBudget default/web"]);
    shutting_down.expect(1, &[&format!("claim dying ({}): Shutdown", dying.instance)]);
    refused.expect(1, &["tagged for cluster blue-2"]);
    assert!(world.released_count() == 0 && !world.is_deleting(&foreign).await);

    world.cli(&format!("terminate {} --yes --deadline 2s", held.instance)).await.expect(0, &["finished"]);
    world.until_released(&[&held]).await;
    assert_eq!(world.cluster.get(&held.node_path()).await, None);
}

#[tokio::test]
async fn terminate_follows_the_instance_when_someone_strips_the_finalizer() {
    let world = World::start().await;
    let stripped = async |name: &str, launched_ago, vanishes: bool| {
        let conditions = [condition("Launched", "True", launched_ago)];
        let claim = world.claim_with(name, slow(), json!({"status": {"conditions": conditions}})).await;
        let strip = async {
            world.until_condition(&claim, "InstanceTerminating", "True").await;
            world.ec2.script().machines.retain(|id, _| !vanishes || *id != claim.instance);
            world.cluster.patch(&claim.path(), json!({"metadata": {"finalizers": null}})).await;
        };
        let line = format!("terminate {name} --yes --timeout 25s");
        tokio::join!(world.cli(&line), strip).0
    };
    let (alive, old, young) =
        tokio::join!(stripped("alive", 3600, false), stripped("old", 3600, true), stripped("young", 0, true));
    alive.expect(1, &["the timeout was reached", "is shutting down"]);
    old.expect(0, &["someone else has taken care of it"]);
    // EC2 may not show a new instance, so its absence proves nothing.
    young.expect(1, &["the timeout was reached", "InstanceNotVisible"]);
}

#[tokio::test]
async fn sweep_lists_orphans_and_ends_them_on_request() {
    let world = World::start().await;
    let orphan = world.ec2.launch(plain());
    world.cli("sweep --terminate --yes").await.expect(1, &["these may not be orphans", "--account-id"]);
    let spared = [
        world.claim("a", plain()).await.instance,
        world.ec2.launch(Machine::of("blue-2")),
        world.ec2.launch(Machine { launched: ago(1), ..plain() }),
    ];
    world.cluster.create(NODES, objects::node("stray", &orphan)).await;
    world.pod("web", "stray", json!({})).await;

    let table = world.cli("sweep").await.expect(0, &[]).stdout;
    let cells: Vec<_> = table.split_whitespace().collect();
    assert_eq!(
        cells,
        [
            "INSTANCE",
            "TYPE",
            "STATE",
            "AGE",
            "NODEPOOL",
            "NODE",
            "CAPACITY",
            "$/HOUR",
            "$/MONTH",
            &orphan,
            "m5.large",
            "running",
            "1h0m",
            "default",
            "stray",
            "on-demand"
        ]
    );
    world.cli("sweep --terminate --yes --max-orphans 0").await.expect(1, &["look orphaned"]);
    assert!(untouched(&world));

    assert_eq!(world.cli("sweep --terminate --yes -o json").await.expect(0, &TARGET).json()[0]["instanceId"], orphan);
    assert_eq!((world.ec2.state(&orphan), world.cluster.list(NODES).await.len()), ("terminated", 0));
    assert!(world.gateway.writes().iter().any(|write| write.path.ends_with("web/eviction")));
    assert!(spared.iter().all(|id| world.ec2.state(id) == "running"));
}

#[tokio::test]
async fn teardown_refuses_beside_karpenter_can_be_interrupted_and_names_what_is_left() {
    let world = World::start().await;
    let karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let (held, dying) = (world.node("held", plain()).await, world.claim("dying", slow()).await);
    world.pinned_pod("web", "held").await;
    world
        .claim_with(
            "auto",
            Machine { tags: vec![], ..plain() },
            json!({"spec": {"nodeClassRef": {"kind": "NodeClass"}}}),
        )
        .await;
    let orphans: Vec<_> = (0..8).map(|_| world.ec2.launch(Machine { launched: ago(0), ..plain() })).collect();
    let (protected, other) =
        (world.ec2.launch(Machine { protected: true, ..plain() }), world.ec2.launch(Machine::of("blue-2")));
    world.cli("teardown --yes").await.expect(1, &["Karpenter is running"]);
    karpenter.set(false, false);
    tokio::time::sleep(secs(7)).await;
    world
        .cli("teardown --yes --cluster-name blue-2")
        .await
        .expect(1, &["nothing was changed", "tagged for cluster blue"]);
    assert!(untouched(&world));

    let mut first =
        Process::start(&mut world.command("teardown --yes --deadline 40s"), &world.scratch.path("teardown.log"));
    world.until_state(&dying.instance, "shutting-down").await;
    let deadline =
        world.until_condition(&held, "TerminationBlocked", "True").await["metadata"]["annotations"][DEADLINE].clone();
    first.signal(libc::SIGINT);
    assert_eq!(eventually("it exits", async || first.exit_status()).await.code(), Some(1));
    assert!(first.log().contains("interrupted") && first.log().contains("claim dying"), "{}", first.log());

    world.ec2.set_state(&dying.instance, "terminated");
    let second = world
        .cli("teardown --yes")
        .await
        .expect(1, &["1 thing left", &format!("instance {protected}: TerminationProtection")]);
    assert!(second.stdout.contains(&held.instance) && second.stdout.contains("NodeClaim auto"));
    world.until_released(&[&held, &dying]).await;
    assert_eq!(world.history(&held).versions.pop().unwrap()["metadata"]["annotations"][DEADLINE], deadline);

    world.ec2.edit(&protected, |machine| machine.protected = false);
    // No Node is left to show that this API server is the cluster's.
    world.cli("teardown --yes --account-id 123456789012").await.expect(1, &["nothing was changed", "--no-cluster"]);
    world
        .cli("teardown --yes --account-id 123456789012 --no-cluster")
        .await
        .expect(0, &["No Karpenter instance of cluster blue is left"]);
    assert!(orphans.iter().chain([&protected]).all(|id| world.ec2.state(id) == "terminated"));
    assert_eq!(world.ec2.state(&other), "running");
}

#[tokio::test]
async fn teardown_goes_by_tags_only_when_told_to_and_with_the_right_account() {
    let mut world = World::start().await;
    let (ours, other) = (world.ec2.launch(plain()), world.ec2.launch(Machine::of("blue-2")));
    world.aim_at("https://127.0.0.1:1", ADMIN_TOKEN);
    world.cli("teardown --yes --account-id 123456789012").await.expect(1, &["cannot read the cluster at 127.0.0.1:1"]);
    world.cli("teardown --yes --no-cluster").await.expect(2, &["requires --account-id"]);
    world
        .cli("teardown --yes --no-cluster --account-id 999999999999")
        .await
        .expect(2, &["but --account-id is 999999999999"]);
    assert!(untouched(&world));

    world.env.remove("KUBECONFIG");
    world.cli("teardown --yes --no-cluster --account-id 123456789012").await.expect(0, &TARGET);
    assert_eq!((world.ec2.state(&ours), world.ec2.state(&other)), ("terminated", "running"));
}

#[tokio::test]
async fn doctor_passes_a_sound_set_up_and_says_how_to_fix_each_fault() {
    let mut world = World::start().await;
    let (queue, _) = world.use_sqs().await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    let claim = world.claim("a", plain()).await;
    let sound = world.cli("doctor").await.expect(0, &[]).stdout;
    assert!(
        ["NodeClaim CRD", "RBAC pods/eviction", "allowed by dry run", "queue redrive", "Karpenter's Lease", "Identity"]
            .iter()
            .all(|check| sound.contains(check))
    );
    assert!(untouched(&world));

    let verdicts = async |world: &World, flags: &str, wanted: &[(&str, &str)]| {
        let report = world.cli(&format!("doctor -o json {flags}")).await.expect(1, &["failed"]).json();
        for (name, result) in wanted {
            let found = report
                .as_array()
                .unwrap()
                .iter()
                .any(|check| check["check"] == *name && check["result"] == *result && check["fix"].is_string());
            assert!(found, "{name} is not {result}: {report:#}");
        }
    };
    let attributes = [("MessageRetentionPeriod", "300"), ("SqsManagedSseEnabled", "false")];
    let stock = SqsQueue::create(&world.env["AWS_ENDPOINT_URL_SQS"], "", &attributes).await;
    let container = json!({"name": "controller", "image": "karpenter", "env": [{"name": "INTERRUPTION_QUEUE", "value": stock.name}]});
    world.pod("karpenter", "x", json!({"metadata": {"labels": {"app.kubernetes.io/name": "karpenter"}}, "spec": {"containers": [container]}})).await;
    world.ec2.edit(&claim.instance, |machine| machine.denied = true);
    let faults = [
        ("queue is not Karpenter's", "fail"),
        ("queue retention", "warn"),
        ("queue redrive", "warn"),
        ("queue encryption", "warn"),
        ("outcomes", "fail"),
        ("ec2:TerminateInstances", "fail"),
        ("Karpenter's Lease", "warn"),
    ];
    verdicts(&world, &format!("--queue {} --outcomes missing --karpenter-lease other", stock.name), &faults).await;
    verdicts(
        &world,
        "--cluster-name green --account-id 999999999999",
        &[("Identity", "fail"), ("AWS account", "fail")],
    )
    .await;
    world.aim_at(&world.cluster.url(), NOBODY_TOKEN);
    verdicts(
        &world,
        &format!("--queue {}", queue.name),
        &[("RBAC nodeclaims/status", "fail"), ("RBAC leases in default", "fail")],
    )
    .await;
}

#[tokio::test]
async fn kubeconfig_context_completions_and_help_follow_kubectl() {
    let mut world = World::start().await;
    let path = world.env.remove("KUBECONFIG").unwrap();
    world.cli(&format!("status --kubeconfig {path} --context test")).await.expect(0, &[]);
    world
        .cli(&format!("status --kubeconfig {path} --context other"))
        .await
        .expect(2, &["cannot load the kubeconfig", "other"]);
    let run = async |line: &str| {
        let mut command = binary();
        command.args(line.split(' '));
        Ran::of(command).await.expect(0, &[]).stdout
    };
    assert!(run("completions zsh").await.contains("--no-cluster"));
    for command in ["run", "status", "check", "terminate", "doctor", "sweep", "teardown", "audit", "dlq list"] {
        assert!(run(&format!("{command} --help")).await.contains("Examples:"));
    }
}
