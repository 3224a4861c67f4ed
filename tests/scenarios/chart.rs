//! The Helm chart, on a real API server.

use crate::{
    prelude::*,
    shipping::{read, run},
    support::reaper::Ran,
};

async fn render(values: &str) -> Ran {
    run("packaging", "helm", &format!("template nodeclaim-reaper config/helm --namespace reaper {values}")).await
}

pub async fn kubectl(world: &World, line: &str) -> Ran {
    let admin = world.scratch.write("admin", kubeconfig(&world.cluster.url(), ADMIN_TOKEN));
    let line = format!("--kubeconfig {admin} --cache-dir {} {line}", world.scratch.path("cache"));
    run("kubernetes", "kubectl", &line).await.expect(0, &[])
}

pub async fn apply_chart(world: &World, values: &str) {
    let manifest = world.scratch.write("chart.yaml", render(values).await.expect(0, &[]).stdout);
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    world.cluster.create("/api/v1/namespaces", json!({"metadata": {"name": "reaper", "labels": labels}})).await;
    assert_eq!(kubectl(world, &format!("apply -f {manifest}")).await.stderr, "");
}

/// Applies the chart, and gives the product its ConfigMap and its ServiceAccount's token.
pub async fn install(world: &mut World, values: &str) {
    install_with(world, &format!("--set clusterName=blue {values}")).await;
}

async fn install_with(world: &mut World, values: &str) {
    apply_chart(world, values).await;
    let token = kubectl(world, "-n reaper create token nodeclaim-reaper").await.stdout;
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
    let claim = world.claim("a", plain()).await;
    world.cli("doctor").await.expect(0, &[]);
    world.run("").await.until_metric("leader", 1).await;
    let needed = world.cli("doctor --mode assist").await.expect(1, &[]).stdout;
    assert_eq!(needed.lines().filter(|line| line.starts_with("FAIL")).count(), 1, "{needed}");

    // As a person with the same rights, who has set no mode and may not terminate.
    world.env.remove("REAPER_CONFIG");
    world.ec2.edit(&claim.instance, |machine| machine.denied = true);
    let report = world.cli("doctor").await.expect(0, &["Inferred --cluster-name blue"]).stdout;
    assert!(report.contains("read-only; that is enough for status, check, drift, sweep"), "{report}");
    for command in ["status", "check", "sweep"] {
        world.cli(command).await.expect(0, &[]);
    }
    let report = world.cli("doctor --queue any -o json").await.expect(1, &[]).json();
    assert!(report.as_array().unwrap().iter().any(|check| check["check"] == "Access" && check["result"] == "fail"));

    world.aim_at(&world.cluster.url(), NOBODY_TOKEN);
    let report = world.cli("doctor --cluster-name blue").await.expect(1, &[]).stdout;
    assert!(report.contains("cannot get, list, watch\n") && !report.contains("patch"), "{report}");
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
    let relabelled = format!(r"{production},serviceMonitor.labels.app\.kubernetes\.io/instance=theirs");
    assert!(render(&relabelled).await.expect(0, &[]).stdout.contains("app.kubernetes.io/instance: theirs"));
    let rabbit = render("--set clusterName=blue,rabbitmq.secretName=broker,autoscaling.enabled=true")
        .await
        .expect(0, &[])
        .stdout;
    assert!(
        rabbit.contains("secretKeyRef: {name: \"broker\"") && rabbit.contains("queueName: \"nodeclaim-reaper.blue\"")
    );
    for (values, share) in [("", "0.2"), (",ec2.sharePerReplica=null", "\"\"")] {
        let rendered = render(&format!("--set clusterName=blue{values}")).await.expect(0, &[]).stdout;
        assert!(rendered.contains(&format!("ec2_share = {share}\n")), "{rendered}");
    }
    for (values, why) in [
        ("mode=own", "clusterName"),
        ("clusterName=blue,replicas=2", "cannot share the in-memory queue"),
        ("clusterName=blue,queue=q,replicas=4", "exceed the EC2 budget, which allows 3"),
        ("clusterName=blue,queue=q,autoscaling.enabled=true,autoscaling.maxReplicas=9", "exceed the EC2 budget"),
        ("clusterName=blue,autoscaling.minReplicas=0", "minReplicas"),
        ("clusterName=blue,queue=amqp://user:password@host", "queue"),
        ("clusterName=blue,serviceAccount.create=false,aws.roleArn=arn:aws:iam::1:role/a", "Annotate yours"),
        ("clusterName=blue,image.digest=abc", "digest"),
        ("clusterName=blue,replicaCount=2", "replicaCount"),
    ] {
        render(&format!("--set {values}")).await.expect(1, &[why]);
    }
}

#[tokio::test]
async fn a_hub_has_rights_in_its_own_cluster_only_if_that_is_listed_and_a_served_cluster_gets_only_rbac() {
    let kinds = async |values: &str| {
        let rendered = render(values).await.expect(0, &[]).stdout;
        let mut kinds: Vec<_> =
            rendered.lines().filter_map(|line| line.strip_prefix("kind: ").map(String::from)).collect();
        kinds.sort();
        kinds.dedup();
        kinds
    };
    let served = kinds("--set rbacFor[0].kind=Group,rbacFor[0].name=hub,serviceMonitor.enabled=true").await;
    assert_eq!(served, ["ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"]);
    let hub = kinds("--set clusters.far.eks=true,kubeconfigSecret=all").await;
    assert_eq!(hub, ["ConfigMap", "Deployment", "PodDisruptionBudget", "Service", "ServiceAccount"]);
    render("--set clusterName=blue,clusters.far.eks=true").await.expect(1, &["exactly one of"]);
    render("--set clusters.far.queue=q").await.expect(1, &["queue"]);

    let mut world = World::start().await;
    let home = "clusters.home.cluster_name=blue,clusters.home.mode=own,clusters.home.interruptions.rebalance_limit=2";
    let far = "clusters.far.kubeconfig=/etc/kubeconfigs/far,clusters.far.force.nodepools.a.force_limit=2";
    install_with(
        &mut world,
        &format!("--set mode=observe,kubeconfigSecret=all,interruptions.rebalance=delete,{home},{far}"),
    )
    .await;
    let claim = world.node("a", plain()).await;
    let reaper = world.run("").await;
    reaper.until_readyz_says("cluster far: kubernetes: cannot load the kubeconfig").await;
    world.delete(&[&claim]).await;
    world.until_released(&[&claim]).await;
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
    for rule in rules.as_array_mut().unwrap() {
        if rule["resources"][0].as_str().unwrap().starts_with("pod") {
            rule["verbs"].as_array_mut().unwrap().retain(|verb| verb != "watch");
        }
    }
    world.cluster.patch(path, json!({"rules": rules})).await;
    let report =
        eventually("doctor fails", async || Some(world.cli("doctor").await).filter(|ran| ran.status == 1)).await.stdout;
    assert!(
        report.contains("force_after forces nothing") && report.contains("resources: [namespaces], verbs: [get]"),
        "{report}"
    );
    for resource in ["pods", "poddisruptionbudgets"] {
        assert!(report.contains(&format!("resources: [{resource}], verbs: [watch]")), "{report}");
    }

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

pub async fn helm(world: &World, line: &str) {
    let admin = world.scratch.write("admin", kubeconfig(&world.cluster.url(), ADMIN_TOKEN));
    run("packaging", "helm", &format!("{line} --kubeconfig {admin} -n reaper")).await.expect(0, &[]);
}

async fn installed(world: &World, kinds: &str) -> Vec<Value> {
    let list = kubectl(world, &format!("get {kinds} -A -l app.kubernetes.io/instance=ops -o json")).await.json();
    list["items"].as_array().unwrap().clone()
}

#[tokio::test]
async fn the_last_releases_chart_upgrades_and_keeps_its_objects_pods_and_settings() {
    let world = World::start().await;
    let values = "--set clusterName=blue,mode=own,queue=q,replicas=2,aws.roleArn=arn:aws:iam::1:role/a,\
        settings.concurrency=9,interruptions.rebalance=delete,extraEnv[0].name=A,extraEnv[0].value=b";
    let state = async || {
        let mut objects = installed(&world, "deployments,serviceaccounts,configmaps,poddisruptionbudgets").await;
        let essence = |object: &mut Value| {
            let role = object["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].take();
            let settings = object["data"]["reaper.toml"].as_str().map(|text| toml::from_str::<Value>(text).unwrap());
            // The checksum of the settings' text.
            object.pointer_mut("/spec/template/metadata/annotations").map(Value::take);
            json!([object["metadata"]["uid"].take(), role, object["spec"].take(), settings])
        };
        objects.iter_mut().map(essence).collect::<Vec<_>>()
    };
    helm(&world, &format!("install ops tests/formats/chart-4d54f1d.tgz --create-namespace {values}")).await;
    let before = state().await;
    assert_eq!(before.len(), 4);
    for values in ["--reuse-values", values] {
        helm(&world, &format!("upgrade ops config/helm {values}")).await;
        assert_eq!(state().await, before, "{values}");
    }
    let account = "--as system:serviceaccount:reaper:ops-nodeclaim-reaper";
    kubectl(&world, &format!("auth can-i watch poddisruptionbudgets -A {account}")).await;
    helm(&world, "rollback ops 1").await;
    assert_eq!(state().await, before);
}

#[tokio::test]
async fn the_values_that_charts_usually_take_reach_the_objects() {
    let world = World::start().await;
    let (digest, in_zone) = (format!("sha256:{}", "0".repeat(64)), json!({"key": "zone", "operator": "Exists"}));
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]});
    let values = json!({
        "clusterName": "blue",
        "serviceMonitor": {"enabled": false},
        "prometheusRule": {"enabled": false},
        "mode": "assist",
        "nameOverride": "reaper",
        "fullnameOverride": "full",
        "commonLabels": {"team": "platform", "app.kubernetes.io/name": "loses"},
        "podLabels": {"cost-centre": 12345678, "app.kubernetes.io/name": "loses"},
        "podAnnotations": {"prometheus.io/scrape": true},
        "serviceAccount": {"annotations": {"note": "a: b"}},
        "image": {"digest": digest},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        "topologySpreadConstraints": [{"maxSkew": 2, "topologyKey": "rack", "whenUnsatisfiable": "DoNotSchedule"}],
        "podSecurityContext": {"runAsUser": 1000},
        "securityContext": {"readOnlyRootFilesystem": false},
        "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
        "envFrom": [{"secretRef": {"name": "proxy"}}],
        "webhook": {"secretName": "slack"},
        "networkPolicy": {"enabled": true, "ingressFrom": [{"namespaceSelector": {"matchLabels": {"a": "b"}}}]},
        "dashboard": {"namespace": "default"},
    });
    let file = world.scratch.write("values.json", values.to_string());
    helm(
        &world,
        &format!("install ops config/helm --create-namespace -f config/helm/values-production.yaml -f {file}"),
    )
    .await;
    let kinds = "deploy,sa,cm,pdb,svc,netpol,roles,rolebindings,clusterroles,clusterrolebindings";
    let objects = installed(&world, kinds).await;
    assert_eq!(objects.len(), 13);
    for labels in objects.iter().map(|object| &object["metadata"]["labels"]) {
        assert_eq!([&labels["team"], &labels["app.kubernetes.io/name"]], ["platform", "reaper"]);
    }
    let (pod, container) = ("/spec/template/spec", "/spec/template/spec/containers/0");
    let required = "affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution";
    let off_karpenter = json!({"key": "karpenter.sh/nodepool", "operator": "DoesNotExist"});
    for (kind, parent, field, wanted) in [
        ("Deployment", "", "metadata/name", json!("full")),
        ("Deployment", "/spec/template", "metadata/labels/cost-centre", json!("12345678")),
        ("Deployment", "/spec/template", "metadata/annotations/prometheus.io~1scrape", json!("true")),
        ("Deployment", pod, "serviceAccountName", json!("nodeclaim-reaper")),
        (
            "Deployment",
            pod,
            &format!("{required}/nodeSelectorTerms/0/matchExpressions"),
            json!([in_zone, off_karpenter]),
        ),
        ("Deployment", pod, "topologySpreadConstraints/0/maxSkew", json!(2)),
        (
            "Deployment",
            pod,
            "topologySpreadConstraints/0/labelSelector/matchLabels/app.kubernetes.io~1instance",
            json!("ops"),
        ),
        ("Deployment", pod, "securityContext/runAsUser", json!(1000)),
        ("Deployment", pod, "securityContext/runAsNonRoot", json!(true)),
        ("Deployment", pod, "volumes/1/name", json!("ca")),
        ("Deployment", container, "image", json!(format!("nodeclaim-reaper:0.1.0@{digest}"))),
        ("Deployment", container, "securityContext/readOnlyRootFilesystem", json!(false)),
        ("Deployment", container, "volumeMounts/1/mountPath", json!("/ca")),
        ("Deployment", container, "envFrom", values["envFrom"].clone()),
        ("Deployment", container, "env/1/valueFrom/secretKeyRef", json!({"name": "slack", "key": "url"})),
        ("ServiceAccount", "", "metadata/name", json!("nodeclaim-reaper")),
        ("ServiceAccount", "", "metadata/annotations/note", json!("a: b")),
        ("ClusterRoleBinding", "", "subjects/0/name", json!("nodeclaim-reaper")),
        ("NetworkPolicy", "", "spec/ingress/0/from", values["networkPolicy"]["ingressFrom"].clone()),
        ("ConfigMap", "", "metadata/labels/grafana_dashboard", json!("1")),
        ("ConfigMap", "", "data/nodeclaim-reaper.json", json!(read("config/grafana/dashboard.json"))),
    ] {
        let object = objects.iter().find(|object| object["kind"] == kind).unwrap();
        assert_eq!(object.pointer(&format!("{parent}/{field}")), Some(&wanted), "{kind} {field}");
    }

    helm(&world, "upgrade ops config/helm --reuse-values --set rbac.create=false,serviceAccount.create=false").await;
    assert_eq!(installed(&world, "sa,roles,rolebindings,clusterroles,clusterrolebindings").await, [] as [Value; 0]);
}
