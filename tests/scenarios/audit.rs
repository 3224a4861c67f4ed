//! `audit`, and the costs in `sweep`, on moto and with the actions of the shipped policy.

use crate::{
    prelude::*,
    support::{
        REGION,
        account::{Account, new_account_id, price_list, seed::*},
        cluster, repository,
    },
};

const REGIONS: &str = "--regions us-west-2,eu-west-1";

/// With no cluster name, and a kubeconfig only if it is asked for.
async fn start(has_kubeconfig: bool) -> (World, Account) {
    let mut world = World::start().await;
    world.env.retain(|name, _| *name == "KUBECONFIG" && has_kubeconfig);
    let account = Account::open(&mut world, "audit-policy.json").await;
    (world, account)
}

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

fn read_csv(text: &str) -> Vec<std::collections::BTreeMap<String, String>> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect()
}

#[tokio::test]
async fn it_prices_every_cluster_across_regions_and_roles_and_its_teardown_works_as_printed() {
    let ((world, account), other) = (start(true).await, new_account_id());
    let (west, europe) = (account.seed(REGION).await, account.seed("eu-west-1").await);
    west.eks_cluster("blue").await;
    let (claimed, orphan) = (west.instance(Launch::of("blue")).await, west.instance(Launch::of("blue")).await);
    world.cluster.create(CLAIMS, objects::claim("a", &claimed)).await;
    west.instance(Launch { tags: owned_by("blue"), ..Launch::of("") }).await;
    // A namesake of the live cluster.
    europe.role("nodes").await;
    let forgotten = [
        europe.instance(Launch { kind: "m5.4xlarge", ..Launch::of("blue") }).await,
        europe.volume(owned_by("blue")).await,
        europe.template(karpenters("blue")).await,
        europe.profile("blue_170412785369140852", "/", "nodes", of_profile("blue", "eu-west-1")).await,
        europe.interface(None, of_cni(Some("blue"), "i-0123456789abcdef0")).await,
    ];
    let spot = account.seed_of(&other, REGION).await.instance(Launch { spot: true, ..Launch::of("ci") }).await;
    let line = format!("audit {REGIONS} --role-arn arn:aws:iam::{other}:role/audit --orphan-min-age 0s");

    let rows = world
        .cli(&format!("{line} -o json"))
        .await
        .expect(0, &["Total in 4 regions of 2 accounts: $1.42 an hour"])
        .json();
    let mut live = [&claimed, &orphan];
    live.sort();
    assert_eq!(column(&rows, "id"), json!(forgotten.iter().chain(live).chain([&spot]).collect::<Vec<_>>()));
    assert_eq!(column(&rows, "dollarsPerHour"), json!([1.2, 0.015, null, null, null, 0.1, 0.1, 0.00001]));
    assert_eq!(
        [&rows[0]["dollarsPerMonth"], &rows[0]["capacityType"], &rows[0]["eks"]],
        [&json!(876.0), &json!("on-demand"), &json!("unknown to EKS")]
    );
    assert_eq!([&rows[7]["account"], &rows[7]["capacityType"], &rows[5]["eks"]], [&other, "spot", "ACTIVE"]);
    assert_eq!(
        column(&rows, "orphan"),
        json!([null, null, null, null, null, *live[0] == orphan, *live[1] == orphan, null])
    );

    let text = world.cli(&line).await.expect(0, &[]).stdout;
    assert!(
        text.contains(&format!("blue in us-west-2 of account {}: ACTIVE, 1 orphan; $0.20 an hour", account.id)),
        "{text}"
    );
    let teardowns: Vec<_> = text.lines().filter(|line| line.contains(" teardown ")).collect();
    assert!(teardowns.len() == 2 && text.ends_with(":role/audit\n") && !text.contains("dead"), "{text}");
    assert!(!world.gateway.wrote_anything());

    account.rules().allowed = None;
    world.paste(&format!("{} --yes", teardowns[0])).await.expect(0, &[]);
    assert_eq!(europe.existing(&forgotten.each_ref()).await, [&forgotten[1]]);
    assert_eq!(west.existing(&live).await, live);
}

#[tokio::test]
async fn what_fails_is_named_and_the_rest_is_reported() {
    let (world, account) = start(false).await;
    let seed = account.seed(REGION).await;
    let (priced, rare) =
        (seed.instance(Launch::of("ci")).await, seed.instance(Launch { kind: "c5.metal", ..Launch::of("ci") }).await);
    let role = "arn:aws:iam::210987654321:role/audit";
    account.rules().denied = vec!["eu-west-1".into(), role.into()];
    let ran = world.cli(&format!("audit {REGIONS} --role-arn {role} -o json")).await.expect(
        1,
        &[
            &format!("eu-west-1 of account {}: ec2:DescribeInstances answered UnauthorizedOperation", account.id),
            &format!("role {role}: "),
            "No price for 1 resource: AWS's Price List has no price in dollars for it",
            "$73.00 a month, and 1 resource with no price",
        ],
    );
    assert_eq!(
        (column(&ran.json(), "id"), column(&ran.json(), "dollarsPerHour")),
        (json!([priced, rare]), json!([0.1, null]))
    );

    account.rules().denied = vec!["pricing:GetProducts".into()];
    let ran = world.cli("audit --regions US-WEST-2,").await.expect(0, &["pricing:GetProducts answered AccessDenied"]);
    assert!(ran.stdout.contains("cost unknown") && !ran.stdout.contains("0.00"), "{}", ran.stdout);
    account.rules().denied = vec!["eks:DescribeCluster".into()];
    let ran = world.cli("audit --regions us-west-2").await.expect(1, &["eks:DescribeCluster"]);
    assert!(ran.stdout.contains("EKS not asked") && !ran.stdout.contains("teardown"), "{}", ran.stdout);
    world.cli("audit --regions oregon").await.expect(2, &["is not a region"]);
    world.cli("audit --role-arn audit").await.expect(2, &["not a role's ARN"]);
}

#[tokio::test]
async fn with_no_flag_and_no_region_it_reads_every_region_that_is_enabled() {
    let world = World::start().await;
    let instance = world.ec2.launch(plain());
    world.ec2.script().catalogue = Some(crate::support::ec2::catalogue::of_an_empty_account);
    let mut command = world.command("audit -o csv");
    command.env_remove("AWS_REGION").env_remove("KUBECONFIG");
    // The scripted EC2 shows the same instance in each.
    let rows = read_csv(&crate::support::reaper::Ran::of(command).await.expect(0, &["17 regions of 1 account"]).stdout);
    assert!(rows.len() == 17 && rows.iter().all(|row| row["id"] == instance));
}

#[tokio::test]
async fn a_tag_is_never_a_formula_a_command_or_an_escape() {
    let (mut world, account) = start(true).await;
    let seed = account.seed(REGION).await;
    let hostile = |cluster: &str| {
        let further = [("Name", "\t@SUM(A1),\"x\"\n\u{9b}31m"), ("karpenter.sh/nodepool", "=cmd|'/c calc'!A1")];
        Launch { tags: [owned_by(cluster), tags(&further)].concat(), ..Launch::of("") }
    };
    seed.instance(hostile("+1; reboot")).await;
    let orphan = seed.instance(hostile("blue")).await;
    let audit = world.cli("audit --regions us-west-2 -o csv").await.expect(0, &[]);
    let rows = read_csv(&audit.stdout);
    assert_eq!(
        [&rows[0]["cluster"], &rows[0]["nodePool"], &rows[0]["teardown"]],
        ["'+1; reboot", "'=cmd|'/c calc'!A1", ""]
    );
    assert!(
        rows[0]["name"].starts_with("'@SUM(A1),\"x\"")
            && !audit.stdout.contains('\u{9b}')
            && !audit.stderr.contains("reboot")
    );
    let json = world.cli("audit --regions us-west-2 -o json").await.json();
    assert!(json[0].as_object().unwrap().keys().eq(rows[0].keys()), "the CSV has every field of the JSON");

    world.env.extend([("REAPER_CLUSTER_NAME", "blue".into()), ("REAPER_ACCOUNT_ID", account.id.clone())]);
    let sweep =
        world.cli("sweep --orphan-min-age 0s -o csv").await.expect(0, &["1 orphan: $0.10 an hour, $73.00 a month"]);
    let row = read_csv(&sweep.stdout).remove(0);
    let cells = ["instanceId", "nodePool", "capacityType", "dollarsPerMonth"].map(|field| &row[field]);
    assert_eq!(cells, [&orphan, "'=cmd|'/c calc'!A1", "on-demand", "73.0"]);
    account.rules().denied = vec!["pricing:GetProducts".into()];
    let unpriced = world.cli("sweep --orphan-min-age 0s -o json").await.expect(0, &["No price for 1 resource"]).json();
    assert!(unpriced[0].as_object().unwrap().keys().eq(row.keys()) && unpriced[0]["dollarsPerHour"].is_null());
}

#[tokio::test]
async fn a_cluster_with_no_instance_is_known_by_its_profile_and_a_login_that_hangs_is_left() {
    let (mut world, account) = start(true).await;
    let seed = account.seed(REGION).await;
    seed.role("nodes").await;
    let profile = seed.profile("blue_170412785369140852", "/", "nodes", of_profile("blue", REGION)).await;
    world.cluster.install_nodepools_and_classes().await;
    world.cluster.node_class("default", json!({})).await;
    world.cluster.patch(&format!("{NODE_CLASSES}/default"), json!({"status": {"instanceProfile": profile}})).await;
    let ran = world.cli("audit --regions us-west-2").await.expect(0, &[]);
    assert!(ran.stdout.contains("blue_170412785369140852") && !ran.stdout.contains("teardown"), "{ran:#?}");

    let mut kubeconfig: Value = serde_json::from_str(&cluster::kubeconfig(&world.cluster.url(), "")).unwrap();
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": ["-c", "exec /bin/sleep 40 2>&-"]});
    kubeconfig["users"][0]["user"] = json!({"exec": exec});
    world.env.insert("KUBECONFIG", world.scratch.write("login", kubeconfig.to_string()));
    let ran = world
        .cli("audit --regions us-west-2")
        .await
        .expect(0, &["the login command `/bin/sh` failed: it did not finish"]);
    assert!(ran.stdout.contains("teardown"), "{ran:#?}");
}

#[tokio::test]
async fn more_instance_types_than_the_price_lists_quota_all_get_a_price() {
    let (world, account) = start(false).await;
    let (seed, kinds) = (account.seed(REGION).await, price_list::many_kinds());
    for kind in &kinds {
        seed.instance(Launch { kind, ..Launch::of("ci") }).await;
    }
    let rows = world.cli("audit --regions us-west-2 -o json").await.expect(0, &[]).json();
    assert_eq!(column(&rows, "dollarsPerHour"), json!(vec![0.5; kinds.len()]));
}

#[tokio::test]
async fn in_another_partition_a_price_is_blank_with_its_reason_and_the_policies_fit() {
    let (world, account) = start(false).await;
    for region in ["us-gov-west-1", "cn-north-1"] {
        account.seed(region).await.volume(owned_by("ci")).await;
        let reason = format!("cannot be asked from the partition of {region}");
        let rows = world.cli(&format!("audit --regions {region} -o json")).await.expect(0, &[&reason]).json();
        assert_eq!(column(&rows, "dollarsPerHour"), json!([null]));
    }
    assert!(!account.rules().asked.contains("pricing:GetProducts"));
    for policy in ["audit-policy.json", "teardown-policy.json"] {
        let text = std::fs::read_to_string(repository(&format!("config/aws/{policy}"))).unwrap();
        assert!(!text.contains("arn:aws:") && !text.contains("DescribeInstanceAttribute"), "{policy}");
    }
}
