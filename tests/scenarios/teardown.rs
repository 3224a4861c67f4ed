//! What `teardown` does after the instances, on moto and with the actions of its shipped policy.

use crate::{
    prelude::*,
    support::{
        REGION,
        account::{Account, seed::*},
        karpenter::Karpenter,
        process::{Process, tool},
        reaper::Ran,
        repository,
    },
};

const LONG_GONE: &str = "i-0123456789abcdef0";

/// What Karpenter and the CNI of cluster blue have left.
struct Left {
    instance: String,
    template: String,
    profile: String,
    interface: String,
}

impl Left {
    fn ids(&self) -> [&String; 4] {
        [&self.instance, &self.template, &self.profile, &self.interface]
    }
}

async fn start() -> (World, Account, Seed) {
    let mut world = World::start().await;
    world.cluster.install_nodepools_and_classes().await;
    let account = Account::open(&mut world, "teardown-policy.json").await;
    let seed = account.seed(REGION).await;
    (world, account, seed)
}

async fn leave(world: &World, seed: &Seed, subnet: Option<&str>) -> Left {
    world.cluster.node_class("default", json!({"role": "nodes"})).await;
    world.cluster.nodepool("default", "karpenter.k8s.aws", "EC2NodeClass").await;
    let profile = seed
        .profile("blue_123470412785369140", "/karpenter/us-west-2/blue/uid/", "nodes", of_profile("blue", REGION))
        .await;
    world.cluster.patch(&format!("{NODE_CLASSES}/default"), json!({"status": {"instanceProfile": profile}})).await;
    let instance = seed.instance(Launch { profile: Some(&profile), ..Launch::of("blue") }).await;
    world.cluster.create(CLAIMS, objects::claim("a", &instance)).await;
    let interface = seed.interface(subnet, of_cni(Some("blue"), &instance)).await;
    Left { template: seed.template(karpenters("blue")).await, instance, profile, interface }
}

fn listed(list: &Value) -> Vec<String> {
    let name = |one: &Value| format!("{} {}", one["kind"].as_str().unwrap(), one["name"].as_str().unwrap());
    let mut names: Vec<_> = list.as_array().unwrap().iter().map(name).collect();
    names.sort();
    names
}

#[tokio::test]
async fn all_removes_what_is_provably_the_clusters_and_nothing_else_as_its_dry_run_says() {
    let (world, account, seed) = start().await;
    seed.role("nodes").await;
    let left = leave(&world, &seed, None).await;
    let managed = seed.instance(Launch { tags: owned_by("blue"), ..Launch::of("") }).await;
    let also_ours = [
        seed.profile("blue_567870412785369140", "/", "nodes", of_profile("blue", REGION)).await,
        seed.interface(None, of_cni(None, &left.instance)).await,
        seed.interface(None, of_cni(Some("blue"), LONG_GONE)).await,
        seed.interface_described("aws-k8s-trunk-eni", None, of_trunk("blue")).await,
        seed.interface_described("aws-k8s-branch-eni", None, of_trunk("blue")).await,
    ];
    let only_listed = [
        seed.volume(owned_by("blue")).await,
        seed.profile("supplied", "/", "nodes", of_profile("blue", REGION)).await,
        seed.profile("blue_970412785369140852", "/", "nodes", karpenters("blue")).await,
    ];
    let strangers = [
        seed.instance(Launch::of("blue-2")).await,
        seed.template(karpenters("blue-2")).await,
        seed.template(owned_by("blue")).await,
        seed.template([karpenters("blue-2"), owned_by("blue")].concat()).await,
        seed.profile("blue-2_1", "/", "nodes", of_profile("blue-2", REGION)).await,
        seed.profile(
            "blue_270412785369140852",
            "/karpenter/eu-west-1/blue/uid/",
            "nodes",
            of_profile("blue", "eu-west-1"),
        )
        .await,
        seed.profile("terraform", "/", "nodes", owned_by("blue")).await,
        seed.interface(None, of_cni(Some("blue"), &managed)).await,
        seed.interface(None, of_cni(Some("blue-2"), LONG_GONE)).await,
        seed.interface(None, of_cni(None, LONG_GONE)).await,
        seed.interface_described("aws-k8s-trunk-eni", None, of_trunk("blue-2")).await,
        seed.volume(owned_by("blue-2")).await,
        managed,
    ];
    world.cluster.node_class("custom", json!({"instanceProfile": "supplied"})).await;
    world.cluster.nodepool("auto", "eks.amazonaws.com", "NodeClass").await;
    let ours: Vec<_> = left.ids().into_iter().chain(&also_ours).collect();

    let foreseen = world.cli("teardown --all --dry-run -o json").await.expect(0, &["nothing was changed"]).json();
    assert!(!world.gateway.wrote_anything() && seed.existing(&ours).await == ours);
    world.cli("teardown --all").await.expect(2, &["It then removes 11 other things", "no terminal"]);
    let done = world.cli("teardown --all --yes -o json").await.expect(0, &[]).json();

    assert_eq!(seed.existing(&ours).await, [""; 0]);
    let spared: Vec<_> = only_listed.iter().chain(&strangers).collect();
    assert_eq!(seed.existing(&spared).await, spared);
    assert_eq!(
        (world.cluster.names(NODE_POOLS).await, world.cluster.names(NODE_CLASSES).await),
        (vec!["auto".into()], vec![])
    );
    let volume = format!("Volume {}", only_listed[0]);
    assert_eq!(
        listed(&done["left"]),
        ["InstanceProfile blue_970412785369140852", "InstanceProfile supplied", "NodePool auto", &volume]
    );
    for list in ["removed", "left"] {
        assert_eq!(listed(&foreseen[list]), listed(&done[list]), "{list}");
    }
    assert_eq!((&done["claims"][0]["name"], &done["instances"][0]["instanceId"]), (&json!("a"), &json!(left.instance)));
    let mut unused = account.rules().allowed.clone().unwrap();
    unused.retain(|action| !account.rules().asked.contains(action));
    assert_eq!(Vec::from_iter(unused), ["eks:DescribeCluster"]);
}

#[tokio::test]
async fn what_may_be_the_users_is_listed_and_left_however_often_it_runs_with_or_without_the_cluster() {
    let (world, account, seed) = start().await;
    seed.role("nodes").await;
    let left = leave(&world, &seed, None).await;
    world.cluster.node_class("custom", json!({"instanceProfile": "supplied"})).await;
    let once_tagged = || of_cni(Some("blue"), LONG_GONE);
    let hands_off = [once_tagged(), tags(&[("node.k8s.amazonaws.com/no_manage", "true")])].concat();
    let mut theirs = [
        seed.profile("supplied", "/", "nodes", of_profile("blue", REGION)).await,
        seed.profile("blue_20261229", "/", "nodes", of_profile("blue", REGION)).await,
        seed.profile("blue_370412785369140852", "/teams/", "nodes", of_profile("blue", REGION)).await,
        seed.template_named("copied-from-karpenter", karpenters("blue")).await,
        seed.interface_described("fixed address for the licence server", None, once_tagged()).await,
        seed.interface_described("copied tags", None, of_trunk("blue")).await,
        seed.interface(None, hands_off).await,
    ];
    theirs.sort();
    for flags in ["", "", "--no-cluster"] {
        let line = format!("teardown --all --yes -o json --account-id {} {flags}", account.id);
        let report = world.cli(&line).await.expect(0, &[]).json();
        let listed = report["left"].as_array().unwrap();
        let mut names: Vec<_> = listed.iter().map(|one| one["name"].as_str().unwrap()).collect();
        names.sort();
        assert!(names == theirs && listed.iter().all(|one| one["command"].is_null()), "{report}");
        assert_eq!(seed.existing(&theirs.each_ref()).await, theirs.each_ref());
        assert!(seed.existing(&left.ids()).await.is_empty() && world.cluster.names(NODE_CLASSES).await.is_empty());
    }
}

#[tokio::test]
async fn without_all_it_exits_0_and_each_command_that_it_prints_works() {
    let (world, account, seed) = start().await;
    seed.role("nodes").await;
    let (left, volume) = (leave(&world, &seed, None).await, seed.volume(owned_by("blue")).await);
    let text = world.cli("teardown --yes").await.expect(0, &[]).stdout;
    assert_eq!(seed.existing(&left.ids()).await, left.ids()[1..]);
    let listing = world.cli(&format!("teardown -o json --account-id {}", account.id)).await.expect(0, &[]).json();
    assert_eq!(listing["left"].as_array().unwrap().len(), 6);

    account.rules().allowed = None;
    for leftover in listing["left"].as_array().unwrap() {
        let command = leftover["command"].as_str().unwrap();
        assert!(text.contains(command), "{text}");
        world.paste(command).await.expect(0, &[]);
    }
    assert_eq!(seed.existing(&[&left.template, &left.profile, &left.interface, &volume]).await, [""; 0]);
    assert_eq!(world.cli("teardown -o json").await.expect(0, &[]).json()["left"], json!([]));
}

#[tokio::test]
async fn what_is_in_use_denied_or_unknown_keeps_the_finalizer_and_the_rest_goes_on() {
    let (world, account, seed) = start().await;
    seed.role("nodes").await;
    let left = leave(&world, &seed, None).await;
    let borrower = seed
        .instance(Launch { profile: Some(&left.profile), tags: tags(&[("Name", "debug")]), ..Launch::of("") })
        .await;
    let keeps_its_finalizer = async || world.cluster.list(NODE_CLASSES).await[0]["metadata"]["finalizers"].is_array();
    account.rules().denied = vec!["ec2:DeleteNetworkInterface".into()];
    let uses_it = format!("InstanceProfile blue_123470412785369140: instance {borrower} uses it");
    world.cli("teardown --all --yes").await.expect(1, &[&uses_it, "ec2:DeleteNetworkInterface answered Unauthorized"]);
    assert_eq!(seed.existing(&left.ids()).await, [&left.profile, &left.interface]);
    assert!(keeps_its_finalizer().await && world.cluster.names(NODE_POOLS).await.is_empty());

    seed.ec2.terminate_instances().instance_ids(borrower).send().await.unwrap();
    account.rules().denied = vec!["iam:ListInstanceProfiles".into()];
    world
        .cli("teardown --all --yes")
        .await
        .expect(1, &["any InstanceProfile: iam:ListInstanceProfiles answered AccessDenied"]);
    assert_eq!(seed.existing(&left.ids()).await, [&left.profile]);
    assert!(keeps_its_finalizer().await);

    account.rules().denied.clear();
    account.rules().hangs = Some("iam:DeleteInstanceProfile");
    let mut interrupted =
        Process::start(&mut world.command("teardown --all --yes -o json"), &world.scratch.path("teardown.log"));
    until("it is half through the profile", async || account.rules().asked.contains("iam:DeleteInstanceProfile")).await;
    interrupted.signal(libc::SIGINT);
    assert_eq!(eventually("it exits", async || interrupted.exit_status()).await.code(), Some(1));
    assert!(interrupted.log().contains(r#""left": null"#), "{}", interrupted.log());
    assert!(keeps_its_finalizer().await);

    account.rules().hangs = None;
    world.cli("teardown --all --yes").await.expect(0, &[]);
    assert!(seed.existing(&left.ids()).await.is_empty() && world.cluster.names(NODE_CLASSES).await.is_empty());
}

#[tokio::test]
async fn a_class_stays_until_both_the_kubeconfig_and_the_account_are_shown_to_be_the_clusters() {
    let (world, account, _) = start().await;
    world.cluster.node_class("default", json!({})).await;
    world.cluster.nodepool("default", "karpenter.k8s.aws", "EC2NodeClass").await;
    let with_account = format!("teardown --all --yes --account-id {}", account.id);
    world.cli(&with_account).await.expect(1, &["NodePool default", "shows that the kubeconfig is this cluster's"]);
    assert!(!world.gateway.wrote_anything());

    world
        .cluster
        .patch(&format!("{NODE_CLASSES}/default"), json!({"status": {"instanceProfile": "blue_170412785369140852"}}))
        .await;
    world.cli("teardown --all --yes").await.expect(1, &["EC2NodeClass default", "set --account-id"]);
    world.cli(&with_account).await.expect(0, &[]);
    assert!(world.cluster.names(NODE_CLASSES).await.is_empty());
}

#[tokio::test]
async fn a_wrong_name_or_a_namesakes_account_removes_nothing() {
    let (world, account, seed) = start().await;
    seed.role("nodes").await;
    let profile = seed.profile("blue_170412785369140852", "/", "nodes", of_profile("blue", REGION)).await;
    world.cluster.node_class("default", json!({})).await;
    world.cluster.nodepool("default", "karpenter.k8s.aws", "EC2NodeClass").await;
    seed.eks_cluster("blue").await;
    let line = format!("teardown --all --yes --account-id {}", account.id);
    world.cli(&line).await.expect(1, &["nothing was changed", "EKS names another API server"]);

    world.cluster.patch(&format!("{NODE_CLASSES}/default"), json!({"status": {"instanceProfile": profile}})).await;
    world
        .cli(&format!("{line} --cluster-name blu"))
        .await
        .expect(1, &["blue_170412785369140852, which is of another cluster name"]);

    seed.delete_eks_cluster("blue").await;
    let _karpenter = Karpenter::start(&world.cluster, &world.ec2, false).await;
    world
        .cli(&format!("{line} --no-cluster"))
        .await
        .expect(1, &["the instance profile blue_170412785369140852, and its Karpenter is running"]);
    assert!(!world.gateway.wrote_anything() && seed.existing(&[&profile]).await == [&profile]);
}

#[tokio::test]
async fn a_claim_whose_instance_lives_is_listed_with_a_command_that_waits_for_it() {
    let world = World::start().await;
    let claim = world.claim("a", Machine { protected: true, ..plain() }).await;
    let ran = world.cli("teardown --yes --timeout 20s -o json").await.expect(1, &["claim a"]).json();
    let commands: Vec<_> = ran["left"].as_array().unwrap().iter().filter_map(|left| left["command"].as_str()).collect();
    assert!(
        commands.iter().any(|line| line.starts_with(&format!("nodeclaim-reaper terminate {}", claim.name))),
        "{ran}"
    );
    assert!(!commands.iter().any(|line| line.contains("finalizers")), "{ran}");
}

#[tokio::test]
async fn it_waits_for_the_lease_of_a_karpenter_that_is_stopping() {
    let world = World::start().await;
    let (karpenter, claim) =
        (Karpenter::start(&world.cluster, &world.ec2, false).await, world.claim("a", plain()).await);
    world.cli("teardown --dry-run").await.expect(0, &["A real run would stop here: Karpenter is running"]);
    let mut teardown = Process::start(&mut world.command("teardown --yes"), &world.scratch.path("teardown.log"));
    until("it waits", async || teardown.log().contains("Waiting for Karpenter's Lease")).await;
    karpenter.set(false, false);
    assert!(!world.is_deleting(&claim).await);
    assert_eq!(eventually("it exits", async || teardown.exit_status()).await.code(), Some(0), "{}", teardown.log());
    world.until_released(&[&claim]).await;
}

#[tokio::test]
async fn without_the_cluster_it_clears_aws_unless_eks_calls_the_cluster_active() {
    let (mut world, account, seed) = start().await;
    seed.role("nodes").await;
    let left = leave(&world, &seed, None).await;
    world.env.remove("KUBECONFIG");
    seed.eks_cluster("blue").await;
    let line = format!("teardown --all --no-cluster --account-id {}", account.id);
    world.cli(&format!("{line} --yes")).await.expect(1, &["EKS says that cluster blue is ACTIVE", "--even-if-live"]);
    account.rules().denied = vec!["eks:DescribeCluster".into()];
    world.cli(&line).await.expect(1, &["eks:DescribeCluster answered AccessDenied", "--even-if-live"]);
    assert_eq!(seed.existing(&left.ids()).await, left.ids());

    account.rules().denied.clear();
    seed.delete_eks_cluster("blue").await;
    let ran = world.cli(&format!("{line} --yes")).await.expect(0, &[]);
    assert!(!ran.stderr.contains("EKS") && seed.existing(&left.ids()).await.is_empty(), "{ran:#?}");
}

#[tokio::test]
async fn destroy_fails_without_all_and_passes_with_it() {
    let (world, account, seed) = start().await;
    let tofu = tool("opentofu", "tofu");
    let program = std::path::Path::new(tofu.get_program());
    world.scratch.write("main.tf", std::fs::read(repository("tests/destroy/main.tf")).unwrap());
    let run = async |flags: &str, arguments: &str| -> Ran {
        let variables = format!(
            "TEARDOWN_FLAGS={flags} TF_VAR_account={} AWS_ACCESS_KEY_ID={}",
            account.id,
            Account::administrator(&account.id)
        );
        world.paste(&format!("{variables} {} -chdir={} {arguments}", program.display(), world.scratch.path(""))).await
    };
    run("", &format!("init -plugin-dir={}", program.with_file_name("../plugins").display())).await.expect(0, &[]);
    run("", "apply -auto-approve").await.expect(0, &[]);
    let subnet = run("", "output -raw subnet").await.expect(0, &[]).stdout;
    let left = leave(&world, &seed, Some(&subnet)).await;

    let failures = ["DependencyViolation", "timed out waiting for the condition on ec2nodeclasses"];
    let failed = run("", "destroy -auto-approve -no-color").await.expect(1, &[]).stderr;
    let failed = failed.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(failures.iter().all(|failure| failed.contains(failure)), "{failed}");
    // The destroy step has been spent, so it is put back.
    run("", "apply -auto-approve").await.expect(0, &[]);
    run("--all", "destroy -auto-approve").await.expect(0, &[]);
    assert_eq!(run("", "state list").await.stdout, "");
    assert!(seed.existing(&left.ids()).await.is_empty() && world.cluster.names(NODE_CLASSES).await.is_empty());
}
