//! The commands with a file that lists several clusters.

use crate::{
    prelude::*,
    support::{
        cloud::{HOME, OTHER_ACCOUNT},
        estate::{Estate, Site},
        process::Scratch,
        reaper::{Ran, binary},
    },
};

fn clusters_of(ran: &Ran) -> Vec<String> {
    let rows = ran.json().as_array().unwrap().clone();
    let mut keys: Vec<_> = rows.iter().filter_map(|row| row["cluster"].as_str().map(String::from)).collect();
    keys.dedup();
    keys
}

#[tokio::test]
async fn the_commands_that_read_take_all_clusters_and_those_that_end_take_one() {
    let mut estate = Estate::start(&[("near", "blue", HOME), ("far", "blue", OTHER_ACCOUNT)]).await;
    let mut orphans = vec![];
    for site in &estate.sites {
        let claim = site.plain_node("a").await;
        site.pod("job", "a", merged(do_not_disrupt(), &json!({"metadata": {"labels": {"team": "data"}}}))).await;
        site.delete(&[&claim]).await;
        orphans.push(site.ec2.launch(site.machine()));
    }
    for (command, status) in [("status", 0), ("check", 1), ("sweep", 0), ("doctor", 0)] {
        let all = estate.cli(&format!("{command} --all-clusters -o json")).await.expect(status, &[]);
        assert_eq!(clusters_of(&all), ["far", "near"], "{command}");
        let one = estate.cli(&format!("{command} --cluster-name far -o json")).await.expect(status, &[]);
        assert!(clusters_of(&one).is_empty() && one.json()[0].is_object(), "{command}");
    }
    let table = estate.cli("status --all-clusters").await.expect(0, &["2 claims terminating"]).stdout;
    assert!(table.contains("\nfar/a ") && table.contains("\nnear/a "), "{table}");
    let owners = estate.cli("status --all-clusters --by owner --owner-label team -o json").await.json();
    assert_eq!((&owners[0]["key"], &owners[0]["claims"]), (&json!("data"), &json!(["far/a", "near/a"])));
    estate.cli("check --all-clusters").await.expect(1, &["Of 4 Karpenter Nodes: 2 never"]);
    let csv = estate.cli("sweep --all-clusters -o csv").await.stdout;
    assert!(csv.starts_with("\"cluster\",") && csv.contains(&format!("\"far\",\"{}\"", orphans[1])), "{csv}");

    let without_account_id = estate.sites[1].entry().replace("account_id", "# account_id");
    let file = estate.scratch.write("role.toml", without_account_id);
    let line = format!("teardown --config {file} --cluster-name far --role-arn= --no-cluster --yes");
    estate.cli(&line).await.expect(2, &["credentials are for account 123456789012"]);

    let story = estate.cli("status a --cluster-name far -o json").await.json();
    let command = story["command"].as_str().unwrap().strip_prefix("nodeclaim-reaper ").unwrap().replace("1m", "1s");
    estate.cli(&format!("{command} --yes")).await.expect(0, &[]);
    estate.cli("sweep --cluster-name far --terminate --yes").await.expect(0, &["210987654321"]);
    assert_eq!(estate.sites[1].ec2.state(&orphans[1]), "terminated");
    assert!(estate.sites[0].ec2.calls("TerminateInstances").is_empty());

    let away = format!(
        "[clusters.away]\nkubeconfig = {:?}",
        estate.scratch.write("away", kubeconfig("http://127.0.0.1:1", ""))
    );
    estate.list(estate.sites.iter().map(Site::entry).collect::<String>() + &away);
    for command in ["status", "check", "sweep"] {
        let ran = estate.cli(&format!("{command} --all-clusters -o json")).await.expect(1, &["error: cluster away: "]);
        assert_eq!(clusters_of(&ran), ["near"], "{command}");
    }
}

#[tokio::test]
async fn a_list_or_a_choice_that_cannot_work_names_its_cause() {
    let scratch = Scratch::new();
    let two = "[clusters.east]\ncluster_name = 'prod'\nregion = 'us-east-1'\n[clusters.west]\ncluster_name = 'prod'\nregion = 'us-west-1'";
    for (file, line, why) in [
        (two, "status", "pick one with --cluster-name: east, west"),
        (two, "teardown --yes", "pick one with --cluster-name"),
        (two, "status --cluster-name prod", "Pick one by its key: east, west"),
        (two, "run --cluster-name north", "has no cluster \"north\". It has: east, west"),
        (two, "run --region eu-west-1", "--region would override region of cluster east"),
        (two, "sweep --all-clusters --terminate", "cannot be used with"),
        (two, "terminate a --all-clusters", "unexpected argument"),
        (two, "status --all-clusters --cluster-name east", "cannot be used with"),
        ("cluster_name = 'prod'", "status --all-clusters", "needs a --config file with [clusters]"),
        ("[clusters]", "run", "[clusters] is empty"),
        ("[[clusters]]\nname = 'a'", "run", "clusters must be a table"),
        ("[clusters]\nprod = 'us-west-2'", "run", "clusters.prod must be a table"),
        ("[clusters.'a b']", "run", "\"a b\" is not a cluster name"),
        ("[clusters.a]\nregoin = 'x'", "run", "[clusters.a]: unknown key \"regoin\""),
        ("[clusters.a]\nqueue = 'q'", "run", "queue is the same for all clusters"),
        ("[clusters.a]\nmode = 'on'", "run", "cluster a: mode in the config file"),
        ("[clusters.a]\nrole_arn = 'reaper'", "run", "not a role's ARN"),
        ("[clusters.a]\neks = true\ncontext = 'a'", "run", "eks takes the place of kubeconfig"),
        ("[clusters.a]\n[clusters.b]\ncluster_name = 'a'", "run", "entries a, b have one cluster_name"),
        ("[clusters.a]\n[clusters.b]\ncluster_name = 'a'\nregion = 'us-west-2'", "run", "entries a, b have one"),
        ("cluster_name = 'a'\n[clusters.b]", "teardown --cluster-name b", "would name every cluster"),
    ] {
        let mut command = binary();
        command.env("REAPER_CONFIG", scratch.write("reaper.toml", file)).args(line.split_whitespace());
        Ran::of(command).await.expect(2, &[why]);
    }
}
