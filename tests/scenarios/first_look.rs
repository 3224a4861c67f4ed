//! The commands with no flags, and as a kubectl plugin.

use crate::{prelude::*, support::reaper::Ran};

async fn with_no_region(world: &World, line: &str) -> Ran {
    let mut command = world.command(line);
    command.env_remove("AWS_REGION");
    Ran::of(command).await
}

#[tokio::test]
async fn the_commands_that_read_infer_the_name_and_region_and_say_how() {
    let mut world = World::start().await;
    world.env.remove("REAPER_CLUSTER_NAME");
    world.cli("status").await.expect(2, &["--cluster-name is required: neither Karpenter"]);

    let arn = "arn:aws:eks:us-west-2:123456789012:cluster/blue";
    let contexts = json!([{"name": "mine", "context": {"cluster": arn}}]);
    let file = json!({"clusters": [{"name": arn, "cluster": {"server": world.gateway.url}}], "contexts": contexts});
    let user = json!({"users": [{"name": "me", "user": {"token": ADMIN_TOKEN}}]});
    let mut file = merged(file, &user);
    file["contexts"][0]["context"]["user"] = json!("me");
    let line = format!("status --kubeconfig {} --context mine", world.scratch.write("eks", file.to_string()));
    let said = ["--region us-west-2 from the kubeconfig", "--cluster-name blue from the kubeconfig"];
    with_no_region(&world, &line).await.expect(0, &said);
    world.gateway.intercept(|_, path| path.starts_with("/api/v1/nodes").then_some(403));
    let report = with_no_region(&world, &line.replacen("status", "doctor", 1)).await.expect(1, &said).stdout;
    assert!(report.contains("FAIL"), "{report}");
    world.cli("doctor").await.expect(1, &["cannot be inferred: cannot read the cluster"]);
    world.gateway.stop_intercepting();

    let (claim, orphan) = (world.node("a", plain()).await, world.ec2.launch(plain()));
    // The shell is set up for another cluster.
    world.env.insert("AWS_REGION", "eu-west-1".into());
    let said = ["--region us-west-2 from its instances' zone", "--cluster-name blue from its instances' tags"];
    assert_eq!(world.cli("sweep -o json").await.expect(0, &said).json()[0]["instanceId"], orphan);
    let story = world.cli(&format!("status {orphan} -o json")).await.expect(0, &[]).json();
    assert_eq!(
        story["command"],
        format!("nodeclaim-reaper terminate {orphan} --cluster-name blue --region us-west-2 {}", world.aim())
    );
    world.env.remove("AWS_REGION");

    let container =
        json!({"name": "controller", "image": "karpenter", "env": [{"name": "CLUSTER_NAME", "value": "blue"}]});
    let labels = json!({"app.kubernetes.io/name": "karpenter"});
    world.pod("karpenter", "x", json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}})).await;
    with_no_region(&world, "status a").await.expect(0, &["--cluster-name blue from Karpenter's settings"]);

    for line in ["sweep --terminate --yes", "terminate a --yes", "teardown --yes", "run"] {
        world.cli(line).await.expect(2, &["--cluster-name is required"]);
    }
    assert!(world.gateway.writes().iter().all(|asked| asked.path.contains("/selfsubjectaccessreviews")));
    assert!(world.ec2.calls("TerminateInstances").is_empty());
    with_no_region(&world, "terminate a --cluster-name blue --yes").await.expect(0, &["Inferred --region us-west-2"]);
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn kubectl_runs_it_as_a_plugin_whose_printed_commands_can_be_pasted() {
    let world = World::start().await;
    std::os::unix::fs::symlink(world.command("").get_program(), world.scratch.path("kubectl-reaper")).unwrap();
    let paste = async |line: &str| world.paste(&format!("PATH=$HOME:$PATH; {line}")).await.expect(0, &[]);
    let help = paste("kubectl reaper doctor --help").await.stdout;
    for part in ["Usage: kubectl reaper doctor", "  kubectl reaper doctor --cluster-name", "-- nodeclaim-reaper doctor"]
    {
        assert!(help.contains(part), "{help}");
    }

    let claim = world.node("a", plain()).await;
    world.pod("job", "a", do_not_disrupt()).await;
    world.delete(&[&claim]).await;
    let story = paste("kubectl reaper status a -o json").await.json();
    let command = story["command"].as_str().unwrap();
    assert!(command.starts_with("kubectl reaper terminate a "), "{command}");
    let coloured = paste("CLICOLOR_FORCE=1 kubectl reaper status a").await.stdout;
    assert!(coloured.contains("\x1b[1mkubectl reaper terminate a "), "{coloured}");
    paste(&command.replace("1m", "1s")).await;
    world.until_released(&[&claim]).await;
    assert!(!json!(world.history(&claim).versions).to_string().contains("kubectl reaper"));
}
