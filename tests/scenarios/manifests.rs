//! `check -f`, with no cluster.

use crate::{
    prelude::*,
    shipping::run,
    support::{
        process::Scratch,
        reaper::{Ran, binary},
    },
};

const WEB: &str = "\
# The shop's front end.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  annotations:
spec:
  replicas: 1 # It is small.
  selector:
    matchLabels: &labels {app: web}
  template:
    metadata:
      labels:
        <<: *labels
        team: shop
    spec:
      containers: [{name: web, image: web}]
---
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web, namespace: shop}
spec:
  minAvailable: 1
  selector: {matchLabels: {app: web}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: web}
spec: {80: .inf, null: !!binary /w==}
";

async fn check(scratch: &Scratch, flags: &str) -> Ran {
    let mut command = binary();
    command.env_clear().current_dir(scratch.path("")).arg("check").args(flags.split_whitespace());
    Ran::of(command).await
}

async fn check_text(text: impl AsRef<[u8]>, flags: &str) -> Ran {
    let scratch = Scratch::new();
    scratch.write("app.yaml", text);
    check(&scratch, &format!("-f app.yaml {flags}")).await
}

/// Each verdict, with its workload, its line and those of its changes.
fn verdicts(ran: &Ran) -> Vec<String> {
    let row = |one: &Value| {
        let changes = one["changes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|change| format!("; {} {}", change["line"], change["change"]));
        format!("{} {} {}{}", one["verdict"], one["workload"], one["line"], changes.collect::<String>())
            .replace('"', "")
    };
    ran.json().as_array().unwrap().iter().map(row).collect()
}

#[tokio::test]
async fn it_names_the_line_and_the_change_however_the_file_is_saved_and_passes_once_that_is_made() {
    let text = check_text(WEB, "").await.expect(1, &["1 workload would keep", "not checked: Certificate"]).stdout;
    assert!(text.starts_with("app.yaml:25: never: Deployment/web in shop\n"), "{text}");
    assert!(text.contains("Fix at app.yaml:9: Set replicas to 2\n") && !text.contains("kubectl"), "{text}");
    let utf16: Vec<u8> = format!("\u{feff}{WEB}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [WEB.replace('\n', "\r\n").into(), format!("\u{feff}{WEB}").into(), WEB.trim_end().into(), utf16] {
        assert_eq!(check_text(saved, "").await.expect(1, &[]).stdout, text);
    }
    assert_eq!(check_text(WEB, "--owner-label team -o json").await.json()[0]["owner"], "shop");
    assert_eq!(check_text(WEB.replace("replicas: 1", "replicas: 2"), "").await.expect(0, &["0 never"]).stdout, "");
    check_text(WEB, "--move-pods").await.expect(0, &["1 moves"]);
    let recreated = WEB.replace("  replicas: 1", "  strategy: {type: Recreate}");
    check_text(recreated, "--move-pods").await.expect(1, &["1 never"]);
}

#[tokio::test]
async fn each_cause_has_its_change_and_what_cannot_be_counted_is_unknown() {
    let scaled = |kind: &str, spec: &str| {
        let text = format!(
            "---\n{kind}\nmetadata: {{name: web}}\nspec:\n  scaleTargetRef: {{kind: Deployment, name: web}}\n  {spec}"
        );
        WEB.replace("replicas: 1", "replicas: 5") + &text
    };
    let hpa = "apiVersion: autoscaling/v2\nkind: HorizontalPodAutoscaler";
    let keda = "apiVersion: keda.sh/v1alpha1\nkind: ScaledObject";
    let open = WEB.replace("minAvailable", "maxUnavailable");
    let annotated = |value: &str| {
        open.replace(
            "    spec:\n",
            &format!("      annotations:\n        karpenter.sh/do-not-disrupt: {value}\n    spec:\n"),
        )
    };
    let tolerant = "      tolerations: [{operator: Exists}]\n      containers";
    let second = "---\napiVersion: policy/v1\nkind: PodDisruptionBudget\nmetadata: {name: two}\nspec: {maxUnavailable: 1, selector: {matchLabels: {team: shop}}}";
    let database = "---\napiVersion: postgresql.cnpg.io/v1\nkind: Cluster\nmetadata: {name: db}";
    let migration = "---\napiVersion: batch/v1\nkind: Job\nmetadata: {name: migrate}\nspec: {template: {metadata: {labels: {app: web}}, spec: {restartPolicy: Never}}}";
    let elsewhere = "---\napiVersion: v1\nkind: Service\nmetadata: {name: web, namespace: kube-system}";
    let helm_test =
        "---\napiVersion: v1\nkind: Pod\nmetadata: {name: test, labels: {app: web}}\nspec: {restartPolicy: Never}";
    let by_hand = "---\napiVersion: v1\nkind: Pod\nmetadata:\n  name: web-abc-x\n  labels: {app: web, pod-template-hash: abc}\n  annotations: {karpenter.sh/do-not-disrupt: 'true'}\n  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web-abc, uid: u, controller: true}]\nspec: {}";
    let custom = |version: &str, kind: &str| {
        format!("{open}---\napiVersion: {version}\nkind: {kind}\nmetadata: {{name: x}}\nspec: {{replicas: 1}}")
    };
    let nightly = "---\napiVersion: batch/v1\nkind: CronJob\nmetadata: {name: nightly}\nspec: {jobTemplate: {spec: {template: {metadata: {labels: {app: web}}, spec: {restartPolicy: Never}}}}}";
    let without = |label: &str| {
        let expressions = format!("{{app: web}}, matchExpressions: [{{key: {label}, operator: DoesNotExist}}]}}");
        open.replace("{app: web}}", &expressions)
    };
    let rollout = "---\napiVersion: argoproj.io/v1alpha1\nkind: Rollout\nmetadata: {name: next}\nspec: {replicas: 3, template: {metadata: {labels: {app: web}}}}";
    let hook = "{name: migrate, annotations: {helm.sh/hook-delete-policy: 'before-hook-creation,hook-succeeded'}}";
    let only_the_autoscaler_is_placed = scaled(hpa, "minReplicas: 1\n  maxReplicas: 9")
        .replace(", namespace: shop", "")
        .replace("Autoscaler\nmetadata: {name: web", "Autoscaler\nmetadata: {namespace: shop, name: web");
    for (text, status, expected) in [
        (
            WEB.replace("minAvailable: 1", "maxUnavailable: 0") + helm_test,
            1,
            "never Deployment/web 25; 25 Make its only limit maxUnavailable: 1\nnot-now null 25",
        ),
        (
            open.clone() + by_hand,
            1,
            "never Deployment/web 38; 38 Remove karpenter.sh/do-not-disrupt, or give it a duration such as \\4h\\",
        ),
        (custom("sparkoperator.k8s.io/v1beta2", "SparkApplication"), 0, "unknown SparkApplication/x 34"),
        (custom("kafka.strimzi.io/v1beta2", "KafkaNodePool"), 0, "unknown KafkaNodePool/x 34"),
        (custom("rbac.authorization.k8s.io/v1", "Role"), 0, ""),
        (only_the_autoscaler_is_placed, 1, "never Deployment/web 25; 38 Set minReplicas to 2"),
        (WEB.to_owned() + migration, 1, "never Deployment/web 25; 9 Set replicas to 2\nnot-now Job/migrate 25"),
        (without("job-name") + nightly, 0, ""),
        (without("batch.kubernetes.io/controller-uid") + migration, 0, ""),
        (open.clone() + &migration.replace("spec: {template", "spec: {ttlSecondsAfterFinished: 60, template"), 0, ""),
        (open.clone() + &migration.replace("{name: migrate}", hook), 0, ""),
        (WEB.to_owned() + rollout, 0, "unknown PodDisruptionBudget/web 22\nunknown Rollout/next 34"),
        (
            WEB.replace("minAvailable: 1", "maxUnavailable: 0") + rollout,
            1,
            "never Deployment/web 25; 25 Make its only limit maxUnavailable: 1\nunknown Rollout/next 34",
        ),
        (scaled(hpa, "maxReplicas: 9").replace("replicas: 5", "replicas: 0"), 0, ""),
        (WEB.to_owned() + elsewhere, 1, "never Deployment/web 25; 9 Set replicas to 2"),
        (scaled(hpa, "minReplicas: 1\n  maxReplicas: 9"), 1, "never Deployment/web 25; 38 Set minReplicas to 2"),
        (scaled(hpa, "maxReplicas: 1"), 1, "never Deployment/web 25; 36 Set minReplicas and maxReplicas to 2"),
        (scaled(hpa, "minReplicas: 2\n  maxReplicas: 9"), 0, ""),
        (scaled(keda, "maxReplicaCount: 9"), 1, "never Deployment/web 25; 25 Make its only limit maxUnavailable: 1"),
        (
            open.replace("maxUnavailable: 1", "maxUnavailable: 0%"),
            1,
            "never Deployment/web 25; 25 Make its only limit maxUnavailable: 1",
        ),
        (
            annotated("'true'"),
            1,
            "never Deployment/web 18; 18 Remove karpenter.sh/do-not-disrupt, or give it a duration such as \\4h\\",
        ),
        (annotated("4h"), 0, "not-now Deployment/web 18"),
        (annotated("4h").replace("      containers", tolerant), 0, "holds-drift Deployment/web 18"),
        (
            annotated("4h").replace("Deployment", "StatefulSet").replace("replicas: 1", "replicas: 3").replace(
                "maxUnavailable: 1\n  selector: {matchLabels: {app: web}}",
                "minAvailable: 0\n  selector: {matchLabels: {statefulset.kubernetes.io/pod-name: web-0}}",
            ),
            0,
            "not-now StatefulSet/web 18",
        ),
        (annotated("7d"), 0, "unprotected Deployment/web 18"),
        (open.clone() + second, 1, "never Deployment/web 26; 22 Remove this budget"),
        (open.clone() + database, 0, "unknown Cluster/db 34"),
        (WEB.replace("{matchLabels: {app: web}}", "{matchLabels: {app: db}}"), 0, "unknown PodDisruptionBudget/web 22"),
        (WEB.replace("kind: Deployment", "kind: DaemonSet"), 0, "unknown PodDisruptionBudget/web 22"),
    ] {
        assert_eq!(verdicts(&check_text(&text, "-o json").await.expect(status, &[])).join("\n"), expected, "{text}");
    }
}

#[tokio::test]
async fn the_changes_for_workloads_under_one_budget_can_all_be_made() {
    let deployment = |name: &str| {
        let template = json!({"metadata": {"labels": {"app": name, "part-of": "shop"}}, "spec": {}});
        let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": template});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
    };
    let budget = |name: &str, most: u8, selector: Value| {
        let spec = json!({"maxUnavailable": most, "selector": selector});
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec})
    };
    let shared = |expressions| json!({"matchLabels": {"part-of": "shop"}, "matchExpressions": expressions});
    let mut objects = vec![budget("shop", 0, shared(vec![])), deployment("web"), deployment("worker")];
    let found = check_text(json!(objects).to_string(), "-o json").await.expect(1, &["2 never"]).json();
    let mut expressions: Vec<Value> = vec![];
    for (one, name) in found.as_array().unwrap().iter().zip(["web", "worker"]) {
        let [exclusion, addition] = [0, 1].map(|index| one["changes"][index]["change"].as_str().unwrap());
        let expression = exclusion.strip_prefix("Add ").unwrap().strip_suffix(" to its selector's matchExpressions");
        expressions.push(serde_json::from_str(expression.unwrap()).unwrap());
        assert_eq!(
            addition,
            format!("Add a budget {name}-own with maxUnavailable: 1 that selects part-of=shop,app in ({name})")
        );
        objects.push(budget(&format!("{name}-own"), 1, json!({"matchLabels": {"part-of": "shop", "app": name}})));
    }
    objects[0] = budget("shop", 0, shared(expressions));
    check_text(json!(objects).to_string(), "").await.expect(0, &["0 never"]);
}

#[tokio::test]
async fn it_reads_folders_json_lists_and_what_helm_and_kustomize_print() {
    let scratch = Scratch::new();
    for folder in ["base/more", "base/.git"] {
        std::fs::create_dir_all(scratch.path(folder)).unwrap();
    }
    let (workload, rest) = WEB.split_once("---\n---\n").unwrap();
    scratch.write("base/web.yml", workload);
    scratch.write("base/more/budget.YAML", rest.split("---").next().unwrap());
    scratch.write("base/kustomization.yaml", "namespace: shop\nresources: [web.yml, more/budget.YAML]");
    for ignored in ["base/README.md", "base/.git/config.json"] {
        scratch.write(ignored, "{{ not: [yaml");
    }
    let found = check(&scratch, "-f base -f base/web.yml -o json").await.expect(1, &[]).json();
    assert_eq!([&found[0]["file"], &found[0]["changes"][0]["file"]], ["base/more/budget.YAML", "base/web.yml"]);

    let piped = async |text: &str| {
        let mut command = binary();
        command.args(["check", "-f", "-"]);
        Ran::reading(command, std::fs::File::open(scratch.write("piped", text)).unwrap().into()).await
    };
    let built = run("kubernetes", "kubectl", &format!("kustomize {}", scratch.path("base"))).await.expect(0, &[]);
    assert!(piped(&built.stdout).await.expect(1, &["1 never"]).stdout.starts_with("<stdin>:"));
    scratch.write("base/kustomization.yaml", "resources: [web.yml]\nreplicas: [{name: web, count: 2}]");
    check(&scratch, "-f base").await.expect(2, &["base/kustomization.yaml:2: ", "kustomize build"]);
    let chart = "template ours config/helm --set clusterName=blue,queue=q,replicas=2,dashboard.enabled=true";
    piped(&run("packaging", "helm", chart).await.expect(0, &[]).stdout).await.expect(0, &["1 workload: 0 never"]);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [
        merged(pod("web", "a"), &json!({"apiVersion": "v1", "kind": "Pod"})),
        merged(budget("web"), &json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"})),
    ]});
    piped(&list["items"].to_string()).await.expect(1, &["1 never"]);
    let list = serde_json::to_string_pretty(&list).unwrap().replace("  ", "\t");
    let line = list.lines().position(|line| line.contains("minAvailable")).unwrap() + 1;
    assert!(piped(&list).await.expect(1, &[]).stdout.starts_with(&format!("<stdin>:{line}: never: Pod/web")));
    let typed =
        json!({"apiVersion": "v1", "kind": "PodList", "items": [merged(pod("job", "a"), &do_not_disrupt()), null]});
    piped(&typed.to_string()).await.expect(1, &["1 never"]);
    piped("---\n# Source: chart/templates/off.yaml\n").await.expect(0, &["Checked 0 workloads"]);
    piped("NAME   READY   AGE\nweb    1/1     5d\n").await.expect(2, &["<stdin>:1: ", "-o yaml"]);
    piped("").await.expect(2, &["is empty"]);
}

#[tokio::test]
async fn a_broken_file_is_named_with_its_line_and_one_past_a_limit_is_refused() {
    let laughs: String =
        (1..30).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9))).collect();
    for (text, phrases) in [
        (WEB.replace("  replicas", "\treplicas"), ["app.yaml:9: ", ""]),
        (WEB.replace("*labels", "*lables"), ["app.yaml:15: ", ""]),
        (WEB.replace("replicas: 1", "replicas: one"), ["app.yaml:9: ", "spec.replicas"]),
        (WEB.replace("team: shop", "team: true"), ["app.yaml:16: ", "Put it in quotes"]),
        (WEB.replace("replicas: 1", "replicas: {{ .Values.replicas }}"), ["app.yaml:9: ", "helm template"]),
        (WEB.replace("minAvailable: 1", "minAvailable: half"), ["app.yaml:25: ", "such as 50%"]),
        (WEB.replace("minAvailable: 1", "minAvailable: 1\n  maxUnavailable: 1"), ["app.yaml:26: ", "both"]),
        (WEB.replace("kind: Deployment", "kind: deployment"), ["app.yaml:4: ", "no such kind"]),
        (WEB.replace("Disruption", "Distruption"), ["app.yaml:22: ", "no such kind"]),
        (WEB.replace("policy/v1", "v1"), ["app.yaml:22: ", "no such kind"]),
        (WEB.replace("kind: Deployment", "kind:"), ["app.yaml:4: ", "no kind"]),
        (WEB.replace("  name: web\n", ""), ["app.yaml:4: ", "no metadata.name"]),
        (WEB.to_owned() + &WEB.replace("replicas: 1", "replicas: 3"), ["app.yaml:35: ", "app.yaml:4 defines it"]),
        (WEB.replace("replicas: 1", "replicas: 2000000000"), ["app.yaml:9: ", "150000 pods"]),
        ("kind: Secret\ndata: {key: hunter2\n".into(), ["app.yaml:", ""]),
        (format!("a: {}", "[".repeat(100_000)), ["app.yaml:1: ", "100 levels"]),
        (format!("a0: &a0 x\n{laughs}"), ["app.yaml:", "alias"]),
        ("#".repeat(33 << 20), ["app.yaml", "32 MiB"]),
    ] {
        let ran = check_text(text, "").await.expect(2, &phrases);
        assert!(ran.stdout.is_empty() && ran.stderr.lines().count() == 1 && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
    check_text(WEB.replace("  name: web\n", "  name: web\n  namespace: shop\n"), "-n cart")
        .await
        .expect(2, &["no workload of these manifests is in cart", "is in shop"]);
    check_text(WEB.replace("namespace: shop", "namespace: default"), "-n shop")
        .await
        .expect(2, &["app.yaml:23: ", "Give `helm template` the same -n"]);
    check(&Scratch::new(), "-f absent.yaml").await.expect(2, &["cannot read absent.yaml"]);
}

#[tokio::test]
async fn outside_text_stays_text_in_markdown() {
    let hostile = WEB.replace("team: shop", r#"team: "@all | [x](http://a.example) `<b>\e[2J\n#1""#);
    let table = check_text(hostile, "--owner-label team -o markdown").await.expect(1, &[]).stdout;
    let [header, _, row] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    assert_eq!(row.replace(r"\|", "").matches('|').count(), header.matches('|').count());
    assert!(row.contains(r"| `` @all \| [x](http://a.example) `<b>\u{1b}[2J\n#1 `` |"), "{row}");
}
