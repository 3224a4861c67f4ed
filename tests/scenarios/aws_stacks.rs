//! The CloudFormation stacks and the Terraform modules, on moto.
//!
//! The provider waits minutes for queues to settle, so this file's name has its tests start early.

use crate::{
    prelude::*,
    shipping::run,
    support::{
        aws::{self, Moto, SqsQueue},
        process::{output_of, tool},
        repository,
    },
};
use std::path::Path;

const OIDC: &str = "oidc.example.com/id/1";
const INSTANCE: &str = "i-0123456789abcdef0";

async fn on_moto(moto: &Moto, arguments: &[&str]) -> Value {
    let mut python = tool("moto", "python");
    python.args([&repository("tests/support/moto_stack.py"), &moto.url]).args(arguments);
    python.env("AWS_EC2_METADATA_DISABLED", "true");
    serde_json::from_str(&output_of(python).await).unwrap()
}

/// Returns its outputs.
async fn deploy(moto: &Moto, region: &str, stack: &str, parameters: Value) -> Value {
    let template = repository(&format!("config/aws/{stack}.yaml"));
    on_moto(moto, &[region, "deploy", &template, &parameters.to_string()]).await
}

/// One of each kind that the rules take, and the examples that are at hand.
fn events() -> Vec<Value> {
    let ours = [
        state_change(INSTANCE, "stopped"),
        spot_warning(INSTANCE),
        reservation_warning(INSTANCE, 60),
        rebalance(INSTANCE),
        lifecycle(INSTANCE),
        maintenance(&[INSTANCE], 60, "upcoming"),
    ];
    let files = std::env::var("EXAMPLE_EVENTS").into_iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let examples = files.map(|file| {
        let event: Value = serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap();
        event["Message"].as_str().map_or(event.clone(), |inner| serde_json::from_str(inner).unwrap())
    });
    ours.into_iter().chain(examples).collect()
}

async fn send_with_strays(moto: &Moto, region: &str, events: &[Value]) {
    let strays = [event("aws.ec2", "EBS Volume Notification", json!({})), task(json!({}), "")];
    on_moto(moto, &[region, "send", &json!([events, &strays].concat()).to_string()]).await;
}

async fn each_event_reaches_a_worker(world: &mut World, moto: &Moto, queue: &Value) {
    send_with_strays(moto, "us-west-2", &events()).await;
    world.env.extend([("AWS_ENDPOINT_URL_SQS", moto.url.clone()), ("REAPER_QUEUE", queue.as_str().unwrap().into())]);
    let reaper = world.run("").await;
    reaper.until_metric("messages_total", events().len()).await;
    let mut known = 0.0;
    for kind in ["state_change", "warning", "rebalance", "maintenance", "lifecycle"] {
        let count = reaper.metric(&format!("messages_total kind=\"{kind}\"")).await;
        assert!(count >= 1.0, "{kind}");
        known += count;
    }
    assert_eq!([known, reaper.metric("messages_total").await], [events().len() as f64; 2]);
    assert!(world.cli("doctor").await.stdout.contains("to nodeclaim-reaper-blue-dead after 10 receives"));
}

async fn a_spokes_events_reach(moto: &Moto, queue: &Value) {
    let mut forwarded = events();
    forwarded.retain(|event| event["source"] != "aws.autoscaling");
    send_with_strays(moto, "eu-west-1", &forwarded).await;
    let client = aws_sdk_sqs::Client::new(&aws::config(&moto.url).await);
    let queue = SqsQueue { name: String::new(), url: queue.as_str().unwrap().into(), client };
    let arrived = queue.take().await.iter().map(|body| serde_json::from_str(body).unwrap()).collect();
    let details = |events: Vec<Value>| {
        let mut details: Vec<_> = events.iter().map(|event| event["detail"].to_string()).collect();
        details.sort();
        details
    };
    assert_eq!(details(arrived), details(forwarded));
}

#[tokio::test]
async fn the_stack_lints_deploys_and_routes_each_kind_of_event_to_a_worker() {
    run("moto", "cfn-lint", "config/aws/stack.yaml config/aws/spoke.yaml").await.expect(0, &[]);
    let (mut world, moto) = (World::start().await, Moto::start().await);
    let outputs = deploy(&moto, "us-west-2", "stack", json!({"ClusterName": "blue", "OidcProvider": OIDC})).await;
    each_event_reaches_a_worker(&mut world, &moto, &outputs["QueueUrl"]).await;
}

#[tokio::test]
async fn a_spoke_forwards_its_events_to_the_hubs_queue_and_its_role_ends_only_the_listed_clusters() {
    let moto = Moto::start().await;
    let parameters = json!({"ClusterName": "blue", "OidcProvider": OIDC, "SpokeAccounts": "123456789012,210987654321"});
    let hub = deploy(&moto, "us-west-2", "stack", parameters).await;
    let parameters =
        json!({"ClusterNames": "red,green", "HubRoleArn": hub["RoleArn"], "HubBusArn": hub["SpokeBusArn"]});
    deploy(&moto, "eu-west-1", "spoke", parameters).await;
    a_spokes_events_reach(&moto, &hub["QueueUrl"]).await;

    let policy = on_moto(&moto, &["eu-west-1", "policy", "nodeclaim-reaper-spoke-eu-west-1"]).await;
    let terminate = &policy["Statement"][1];
    assert_eq!(terminate["Action"], "ec2:TerminateInstances");
    assert_eq!(terminate["Condition"]["StringEquals"]["aws:ResourceTag/eks:eks-cluster-name"], json!(["red", "green"]));
}

/// A configuration in a copy of the repository, so that its state stays out of the original.
struct Tofu {
    folder: String,
    variables: Vec<(&'static str, String)>,
}

impl Tofu {
    async fn init(world: &World, moto: &Moto, folder: &str) -> Self {
        let mut copy = std::process::Command::new("cp");
        copy.current_dir(repository("")).args([
            "-rL",
            "--parents",
            "config",
            "tests/terraform",
            &world.scratch.path(""),
        ]);
        output_of(copy).await;
        let variables = vec![("AWS_ENDPOINT_URL", moto.url.clone()), ("HOME", world.scratch.path(""))];
        let tofu = Self { folder: world.scratch.path(folder), variables };
        let plugins = Path::new(tool("opentofu", "tofu").get_program()).with_file_name("../plugins");
        tofu.run(&format!("init -plugin-dir={}", plugins.display())).await;
        tofu
    }

    async fn run(&self, line: &str) -> String {
        let (mut command, sealed) = (tool("opentofu", "tofu"), crate::support::reaper::binary());
        command.env_clear().envs(sealed.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.envs(self.variables.clone()).current_dir(&self.folder).args(line.split_whitespace()).arg("-no-color");
        output_of(command).await
    }

    async fn destroy(&self, moto: &Moto) {
        self.run("destroy -auto-approve").await;
        let queues = aws_sdk_sqs::Client::new(&aws::config(&moto.url).await).list_queues().send().await.unwrap();
        assert!(queues.queue_urls().is_empty() && self.run("state list").await.is_empty());
    }
}

#[tokio::test]
async fn the_terraform_example_installs_the_chart_on_a_queue_that_gets_each_event_and_destroys_both() {
    run("opentofu", "tofu", "fmt -check -diff -recursive config/terraform tests").await.expect(0, &[]);
    let (mut world, moto) = (World::start().await, Moto::start().await);
    let mut tofu = Tofu::init(&world, &moto, "config/terraform/example").await;
    tofu.variables.extend([
        ("TF_VAR_cluster_name", "blue".into()),
        ("TF_VAR_image", "reaper".into()),
        ("TF_VAR_kubeconfig", world.scratch.write("admin", kubeconfig(&world.cluster.url(), ADMIN_TOKEN))),
        // moto has no Pod Identity, and no kubelet starts the pod.
        ("TF_VAR_irsa", json!({"oidc_provider": OIDC}).to_string()),
        ("TF_VAR_wait", "false".into()),
    ]);
    tofu.run("apply -auto-approve").await;
    let path = "/api/v1/namespaces/nodeclaim-reaper/configmaps/nodeclaim-reaper";
    let config = world.cluster.get(path).await.unwrap();
    let settings: Value = toml::from_str(config["data"]["reaper.toml"].as_str().unwrap()).unwrap();
    each_event_reaches_a_worker(&mut world, &moto, &settings["queue"]).await;
    tofu.destroy(&moto).await;
    assert_eq!(world.cluster.get(path).await, None);
}

#[tokio::test]
async fn the_modules_equal_the_stacks_and_both_allow_just_the_calls_that_the_code_makes() {
    let (world, moto) = (World::start().await, Moto::start().await);
    let tofu = Tofu::init(&world, &moto, "tests/terraform").await;
    tofu.run("apply -auto-approve").await;
    // The state has the policies as AWS gives them back, and a plan adds the one thing that moto cannot make.
    tofu.run("plan -var with_pod_identity=true -out plan").await;
    let shown = world.scratch.write("plan.json", tofu.run("show -json -plan=plan").await);
    let mut python = tool("moto", "python");
    python.args([repository("tests/terraform/in_step.py"), repository(""), shown]);
    output_of(python).await;

    let outputs: Value = serde_json::from_str(&tofu.run("output -json").await).unwrap();
    a_spokes_events_reach(&moto, &outputs["hub_queue"]["value"]).await;
    tofu.destroy(&moto).await;
}
