//! The chart, the stack, the alerts, the dashboard, compose and the reference pages.

use crate::{
    prelude::*,
    support::{
        aws::Moto,
        http_client, http_get,
        process::{Process, free_port, output_of, tool},
        rabbitmq::Rabbit,
        reaper::Ran,
        repository,
    },
};

fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

async fn run(group: &'static str, program: &str, line: &str) -> Ran {
    let mut command = tool(group, program);
    command.current_dir(repository("")).env("KUBECONFIG", "/nonexistent").args(line.split_whitespace());
    Ran::of(command).await
}

async fn render(values: &str) -> Ran {
    run("packaging", "helm", &format!("template nodeclaim-reaper config/helm --namespace reaper {values}")).await
}

/// Applies the chart, and gives the product its ConfigMap and its ServiceAccount's token.
async fn install(world: &mut World, values: &str) {
    world.cluster.reusable = false;
    let manifest = world
        .scratch
        .write("chart.yaml", render(&format!("--set clusterName=blue {values}")).await.expect(0, &[]).stdout);
    let admin = world.scratch.write("admin", kubeconfig(&world.cluster.url(), ADMIN_TOKEN));
    let kubectl = async |line: &str| {
        let line = format!("--kubeconfig {admin} --cache-dir {} {line}", world.scratch.path("cache"));
        run("kubernetes", "kubectl", &line).await.expect(0, &[])
    };
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    world.cluster.create("/api/v1/namespaces", json!({"metadata": {"name": "reaper", "labels": labels}})).await;
    assert_eq!(kubectl(&format!("apply -f {manifest}")).await.stderr, "");
    let token = kubectl("-n reaper create token nodeclaim-reaper").await.stdout;
    let config = world.cluster.get("/api/v1/namespaces/reaper/configmaps/nodeclaim-reaper").await.unwrap();
    world
        .env
        .insert("REAPER_CONFIG", world.scratch.write("reaper.toml", config["data"]["reaper.toml"].as_str().unwrap()));
    world.env.remove("REAPER_CLUSTER_NAME");
    world.aim_at(&world.cluster.url(), token.trim());
}

#[tokio::test]
async fn the_charts_service_account_can_run_every_step_of_a_termination() {
    let mut world = World::start().await;
    install(&mut world, "--set mode=own,settings.concurrency=64,interruptions.nodepools.a.rebalance_limit=2").await;
    let claim = world.node_with("a", plain(), json!({"spec": {"terminationGracePeriod": "10s"}}), json!({})).await;
    world.pod("evicted", "a", json!({"spec": {"terminationGracePeriodSeconds": 1}})).await;
    world.pod("deleted", "a", json!({})).await;
    let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]);
    world.pod("stays", "a", json!({"spec": {"tolerations": [{"operator": "Exists"}], "volumes": volumes}})).await;
    world.stuck_volume("data", "a").await;
    world.cli("doctor").await.expect(0, &[]);
    let mut reaper = world.run("").await;
    world.cluster.delete(&claim.node_path()).await;
    world.until_released(&[&claim]).await;
    world.until_event("a", "Released").await;
    assert_eq!(reaper.metric(r#"api_calls_total result="denied""#).await, 0.0);
    assert_eq!(reaper.stop().await, 0);
}

#[tokio::test]
async fn the_chart_grants_observe_only_reads() {
    let mut world = World::start().await;
    install(&mut world, "--set mode=observe").await;
    world.claim("a", plain()).await;
    world.cli("doctor").await.expect(0, &[]);
    world.run("").await.until_metric("leader", 1).await;
    let needed = world.cli("doctor --mode assist").await.expect(1, &[]).stdout;
    assert_eq!(needed.lines().filter(|line| line.starts_with("FAIL")).count(), 7, "{needed}");
}

#[tokio::test]
async fn the_chart_renders_its_options_and_refuses_what_cannot_work() {
    let production = "-f config/helm/values-production.yaml --set clusterName=blue,queue=q,aws.region=us-west-2,autoscaling.enabled=true";
    let all = render(production).await.expect(0, &[]).stdout;
    assert!(
        ["kind: ServiceMonitor", "alert: ReaperOrphans", "aws-sqs-queue", "minReplicaCount: 1"]
            .iter()
            .all(|part| all.contains(part))
    );
    let rabbit = render("--set clusterName=blue,rabbitmq.secretName=broker,autoscaling.enabled=true")
        .await
        .expect(0, &[])
        .stdout;
    assert!(
        rabbit.contains("secretKeyRef: {name: \"broker\"") && rabbit.contains("queueName: \"nodeclaim-reaper.blue\"")
    );
    for (values, why) in [
        ("mode=own", "clusterName"),
        ("clusterName=blue,replicas=2", "cannot share the in-memory queue"),
        ("clusterName=blue,queue=q,replicas=4", "exceed the EC2 budget, which allows 3"),
        ("clusterName=blue,queue=q,autoscaling.enabled=true,autoscaling.maxReplicas=9", "exceed the EC2 budget"),
        ("clusterName=blue,autoscaling.minReplicas=0", "minReplicas"),
        ("clusterName=blue,queue=amqp://user:password@host", "queue"),
        ("clusterName=blue,replicaCount=2", "replicaCount"),
    ] {
        render(&format!("--set {values}")).await.expect(1, &[why]);
    }
}

#[tokio::test]
async fn the_stack_lints_deploys_and_routes_each_kind_of_event_to_a_worker() {
    run("moto", "cfn-lint", "config/aws/stack.yaml").await.expect(0, &[]);
    let (mut world, moto, id) = (World::start().await, Moto::start().await, "i-0123456789abcdef0");
    let mut events = vec![
        state_change(id, "stopped"),
        spot_warning(id),
        reservation_warning(id, 60),
        rebalance(id),
        lifecycle(id),
        maintenance(&[id], 60, "upcoming"),
    ];
    let examples = std::env::var("EXAMPLE_EVENTS").into_iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let examples =
        examples.map(|file| serde_json::from_slice::<Value>(&std::fs::read(file.unwrap().path()).unwrap()).unwrap());
    events
        .extend(examples.map(|event| {
            event["Message"].as_str().map_or(event.clone(), |inner| serde_json::from_str(inner).unwrap())
        }));
    let expected = events.len();
    events.push(event("aws.ec2", "EBS Volume Notification", json!({})));

    let mut deploy = tool("moto", "python");
    deploy.args([
        repository("tests/support/moto_stack.py"),
        moto.url.clone(),
        repository("config/aws/stack.yaml"),
        json!(events).to_string(),
    ]);
    deploy.env("AWS_EC2_METADATA_DISABLED", "true");
    let outputs: Value = serde_json::from_str(&output_of(deploy).await).unwrap();
    world.env.extend([
        ("AWS_ENDPOINT_URL_SQS", moto.url.clone()),
        ("REAPER_QUEUE", outputs["QueueUrl"].as_str().unwrap().into()),
    ]);
    let reaper = world.run("").await;
    reaper.until_metric("messages_total", expected).await;
    for kind in ["state_change", "warning", "rebalance", "maintenance", "lifecycle"] {
        assert!(reaper.metric(&format!("messages_total kind=\"{kind}\"")).await >= 1.0, "{kind}");
    }
    assert_eq!(
        reaper.metric(r#"messages_total kind="other""#).await
            + reaper.metric(r#"messages_total kind="malformed""#).await,
        0.0
    );
    assert!(world.cli("doctor").await.stdout.contains("to nodeclaim-reaper-blue-dead after 10 receives"));
}

#[tokio::test]
async fn each_alert_has_a_passing_case_and_a_runbook_entry() {
    run("prometheus", "promtool", "test rules config/prometheus/rules_test.yaml").await.expect(0, &[]);
    let (rules, cases, runbook) =
        (read("config/prometheus/rules.yaml"), read("config/prometheus/rules_test.yaml"), read("docs/runbook.md"));
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(
            cases.contains(&format!("- alertname: {alert}\n")) && runbook.contains(&format!("### {alert}\n")),
            "{alert}"
        );
    }
}

#[tokio::test]
async fn every_panel_has_data_from_a_fleet_at_work_and_counts_nothing_twice() {
    let mut world = World::start().await;
    world.use_sqs().await;
    let fleet = futures::future::join_all([(); 2].map(|()| world.run("--mode own"))).await;
    let targets: Vec<_> = fleet.iter().map(|replica| format!("127.0.0.1:{}", replica.port)).collect();
    let scrape = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [{"job_name": "reaper", "static_configs": [{"targets": targets}]}]});
    let (mut command, address) = (tool("prometheus", "prometheus"), format!("127.0.0.1:{}", free_port()));
    command.args([
        "--config.file",
        &world.scratch.write("prometheus.yml", scrape.to_string()),
        "--web.listen-address",
        &address,
    ]);
    let _prometheus = Process::start(
        command.args(["--storage.tsdb.path", &world.scratch.path("tsdb")]),
        &world.scratch.path("prometheus.log"),
    );
    let client = http_client(&format!("http://{address}"), None);
    let values = async |query: &str| -> Vec<f64> {
        let query = query.replace("$cluster", "blue").replace("$__rate_interval", "5m");
        let path = format!(
            "/api/v1/query?{}",
            url::form_urlencoded::Serializer::new(String::new()).append_pair("query", &query).finish()
        );
        let answer: Value = serde_json::from_str(&http_get(&client, &path).await.1).unwrap_or_default();
        let samples = answer["data"]["result"].as_array().cloned().unwrap_or_default();
        samples
            .iter()
            .map(|sample| sample["value"][1].as_str().unwrap().parse().unwrap())
            .filter(|value: &f64| !value.is_nan())
            .collect()
    };
    until("both replicas are scraped", async || values("sum(up)").await == [2.0]).await;
    let (blocked, finished) = (world.claim("blocked", Machine::of("green")).await, many(&world, 4, plain()).await);
    world.delete(&[refs(&finished), vec![&blocked]].concat()).await;
    world.until_released(&refs(&finished)).await;

    let dashboard: Value = serde_json::from_str(&read("config/grafana/dashboard.json")).unwrap();
    for panel in dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row") {
        for query in panel["targets"].as_array().unwrap().iter().map(|target| target["expr"].as_str().unwrap()) {
            let is_one = panel["title"] == "Terminating" || panel["title"] == "Blocked";
            until(query, async || if is_one { values(query).await == [1.0] } else { !values(query).await.is_empty() })
                .await;
        }
    }
    until("four are counted", async || values("sum(reaper_terminations_total)").await == [4.0]).await;
}

#[tokio::test]
async fn compose_is_valid_and_its_workers_and_seed_job_work_natively() {
    let compose = run("packaging", "docker-compose", "config --format json").await.expect(0, &[]).json();
    let services = &compose["services"];
    for (name, service) in services.as_object().unwrap() {
        assert!(service["ports"].as_array().into_iter().flatten().all(|port| port["host_ip"] == "127.0.0.1"), "{name}");
        assert!(
            service["image"].as_str().is_none_or(|image| image.contains(':') && !image.ends_with("latest")),
            "{name}"
        );
    }
    assert!(API_SERVER_FLAGS.iter().all(|flag| services["apiserver"]["command"][2].as_str().unwrap().contains(flag)));
    assert_eq!(services["worker"]["deploy"]["replicas"], 3);

    let (world, moto, rabbit) = (World::start().await, Moto::start().await, Rabbit::shared().await);
    let natively = |text: &str| {
        let text =
            text.replace("http://moto:5000", &moto.url).replace("rabbitmq:5672", &format!("127.0.0.1:{}", rabbit.port));
        let text = text
            .replace("https://apiserver:6443", &world.cluster.url())
            .replace("/etc/kubeconfig", &world.scratch.path("compose"));
        text.replace("/crd.yaml", &repository("tests/support/nodeclaim-crd.yaml"))
    };
    world.scratch.write("compose", natively(&read("config/compose/kubeconfig.yaml")));
    let environment = |service: &str| {
        services[service]["environment"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| (name.clone(), natively(value.as_str().unwrap())))
            .collect::<Vec<_>>()
    };
    let seed = async |arguments: &[&str]| {
        let mut python = tool("moto", "python");
        python.arg(repository("config/compose/seed.py")).args(arguments).envs(environment("seed"));
        output_of(python).await
    };
    seed(&["setup"]).await;
    let mut worker = world.command("run");
    worker.envs(environment("worker"));
    let worker = crate::support::reaper::Replica::start(worker, &world.scratch.path("worker.log")).ready().await;
    seed(&["churn", "1"]).await;
    worker.until_metric(r#"messages_total kind="state_change""#, 5).await;
    until("its claims are released", async || world.released_count() == 5).await;
}

#[tokio::test]
async fn the_reference_pages_match_the_product() {
    let world = World::start().await;
    let exported = world.run("").await.get("/metrics").await.1;
    let documented = read("docs/metrics.md");
    let mut rows: Vec<_> = documented
        .lines()
        .filter_map(|line| line.strip_prefix("| `reaper_"))
        .map(|row| row.split('|').take(2).collect::<String>())
        .collect();
    rows.iter_mut().for_each(|row| *row = row.replace('`', "").split_whitespace().collect::<Vec<_>>().join(" "));
    rows.sort();
    assert_eq!(rows, exported.lines().filter_map(|line| line.strip_prefix("# TYPE reaper_")).collect::<Vec<_>>());

    let runbook = read("docs/runbook.md");
    for line in exported.lines().filter(|line| line.starts_with("reaper_claims_blocked{")) {
        let reason = line.split("reason=\"").nth(1).unwrap().split('"').next().unwrap();
        assert!(runbook.contains(&format!("### {reason}\n")), "{reason}");
    }
    let (settings, example) = (read("docs/settings.md"), read("config/reaper.example.toml"));
    for variable in world.cli("run --help").await.stdout.split("REAPER_").skip(2) {
        let key = variable.split(']').next().unwrap().to_lowercase();
        assert!(settings.contains(&format!("| `{key}` |")) && example.contains(&format!("{key} = ")), "{key}");
    }
}

#[tokio::test]
async fn a_fleet_with_the_previous_rbac_keeps_working_forces_nothing_and_doctor_says_why() {
    let mut world = World::start().await;
    install(
        &mut world,
        "--set mode=own,settings.owner_label=team,settings.notify_after=0s,force.nodepools.default.force_after=1s",
    )
    .await;
    world.claim("anchor", plain()).await;
    world.cli("doctor").await.expect(0, &[]);
    let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodeclaim-reaper";
    let mut rules = world.cluster.get(path).await.unwrap()["rules"].take();
    rules
        .as_array_mut()
        .unwrap()
        .retain(|rule| rule["resources"] != json!(["events"]) && rule["resources"] != json!(["namespaces"]));
    world.cluster.patch(path, json!({"rules": rules})).await;
    let report =
        eventually("doctor fails", async || Some(world.cli("doctor").await).filter(|ran| ran.status == 1)).await.stdout;
    assert!(
        report.contains("force_after forces nothing") && report.contains("resources: [namespaces], verbs: [get]"),
        "{report}"
    );

    world.namespace("shop", json!({})).await;
    let claim = world.node("a", plain()).await;
    let pods = crate::support::tenants::pods_in("shop");
    world.cluster.create(&pods, merged(objects::pod("job", "a"), &do_not_disrupt())).await;
    let reaper = world.run("--warn-before 1s --resync-interval 2s").await;
    world.delete(&[&claim]).await;
    world.until_blocked(&claim, "DoNotDisrupt").await;
    reaper.until_logged("cannot warn the pods at stake").await;
    reaper.until_metric(r#"messages_total outcome="blocked""#, 4).await;
    assert!(world.read(&claim).await["metadata"]["annotations"][DEADLINE].is_null());
    world.cluster.delete(&format!("{pods}/job")).await;
    world.until_released(&[&claim]).await;
}
