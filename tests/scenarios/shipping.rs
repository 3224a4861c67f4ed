//! The alerts, the dashboard, compose, the release workflow and the reference pages.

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

pub fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

pub async fn run(group: &'static str, program: &str, line: &str) -> Ran {
    let mut command = tool(group, program);
    command.current_dir(repository("")).env("KUBECONFIG", "/nonexistent").args(line.split_whitespace());
    Ran::of(command).await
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
    every_panel_has_data(World::start().await).await;
}

#[tokio::test]
async fn every_panel_has_data_from_a_hub() {
    let mut world = World::start().await;
    world.claim("anchor", plain()).await;
    let clusters = "[clusters.blue]\n[clusters.away]\nkubeconfig = '/nonexistent'";
    world.env.insert("REAPER_CONFIG", world.scratch.write("hub.toml", clusters));
    world.env.remove("REAPER_CLUSTER_NAME");
    every_panel_has_data(world).await;
}

async fn every_panel_has_data(mut world: World) {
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
    assert_eq!(services["worker"]["build"]["args"], json!({"PROFILE": "release", "CARGO_BUILD_JOBS": "1"}));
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
async fn the_workflows_lint() {
    run(
        "packaging",
        "actionlint",
        ".github/workflows/release.yml .github/workflows/test.yml config/ci/check-manifests.yml",
    )
    .await
    .expect(0, &[]);
}
