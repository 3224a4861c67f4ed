//! `held` in a record, and the command `report`.

use crate::{
    prelude::*,
    support::{
        apps::{Apps, app},
        process::Scratch,
        reaper::{Ran, binary},
        repository,
        tenants::pods_in,
    },
};

async fn report(flags: &str) -> Ran {
    let mut command = binary();
    command.env_clear().arg("report").args(flags.split_whitespace());
    Ran::of(command).await
}

#[tokio::test]
async fn a_fleets_log_says_who_held_a_node_for_how_long_and_whose_pods_were_moved_and_forced() {
    let world = World::start().await;
    let apps = Apps::start(&world).await;
    let mut claims = apps.deploy(&world, &[app("shop")]).await;
    world.cluster.patch("/api/v1/namespaces/shop", json!({"metadata": {"labels": {"team": "retail"}}})).await;
    world.namespace("jobs", json!({"team": "data"})).await;
    claims.push(world.node("batch", plain()).await);
    let brief = merged(do_not_disrupt(), &json!({"spec": {"terminationGracePeriodSeconds": 1}}));
    world.cluster.create(&pods_in("jobs"), merged(pod("stays", "batch"), &brief)).await;
    let of_ml = merged(brief, &json!({"metadata": {"labels": {"team": "ml"}}}));
    world.cluster.create(&pods_in("jobs"), merged(pod("ends", "batch"), &of_ml)).await;
    let reaper = world
        .run("--mode own --owner-label team --move-pods --force-after 12s --warn-before 1s --force-grace 2s")
        .await;
    world.delete(&refs(&claims)).await;
    world.until_blocked(&claims[1], "DoNotDisrupt").await;
    tokio::time::sleep(secs(3)).await;
    world.cluster.delete(&format!("{}/ends", pods_in("jobs"))).await;
    world.until_released(&refs(&claims)).await;

    let held = reaper.record_of(&claims[1]).await["held"].take();
    let seconds = |index: usize| held[index]["seconds"].as_u64().unwrap();
    let holder = |one: &Value| json!(["reason", "namespace", "workload", "owner"].map(|key| &one[key]));
    let expected = json!([["DoNotDisrupt", "jobs", "Pod/ends", "ml"], ["DoNotDisrupt", "jobs", "Pod/stays", "data"]]);
    assert_eq!(Value::from_iter(held.as_array().unwrap().iter().map(holder)), expected);
    assert!(3 <= seconds(0) && seconds(0) < seconds(1), "{held}");
    let log = world.scratch.write("fleet.log", reaper.process.log());
    let rows =
        report(&format!("{log} {log} -o json")).await.expect(0, &["Counted 2 terminations", "0 unreadable"]).json();
    let row = |row: &Value| json!(["key", "nodesHeld", "podsMoved", "podsForced"].map(|key| &row[key])).to_string();
    let rows: std::collections::BTreeSet<_> = rows.as_array().unwrap().iter().map(row).collect();
    assert_eq!(Vec::from_iter(rows), [r#"["data",1,0,1]"#, r#"["ml",1,0,0]"#, r#"["retail",0,1,0]"#]);
}

#[tokio::test]
async fn it_counts_a_repeat_once_takes_an_earlier_releases_records_and_says_what_it_skipped() {
    let record = |id: &str, released: Option<i64>, hours: u64| {
        let held = |from, seconds| json!({"reason": "New", "namespace": "shop", "owner": "=shop", "from": from, "seconds": seconds});
        let times = json!({"deleted": ago(100 * 86_400), "released": released.map(ago)});
        // The second lies inside the first, and the third follows it.
        let held = [
            held("2026-01-01T00:00:00Z", hours * 1800),
            held("2026-01-01T00:10:00Z", 60),
            held("2026-01-02T00:00:00Z", hours * 1800),
        ];
        json!({"schemaVersion": 1, "id": id, "nodePool": "web", "times": times, "held": held})
    };
    let lines = [
        format!("\u{feff}{}", record("a", None, 1)),
        format!("[pod/reaper-1/reaper] {}", json!({"level": "INFO", "termination": record("a", Some(60), 2)})),
        record("a", None, 9).to_string(),
        record("b", Some(40 * 86_400), 4).to_string(),
        String::new(),
        json!({"level": "INFO", "message": "leading"}).to_string(),
        record("c", Some(0), 1).to_string()[..50].into(),
        "x".repeat(3 << 20),
    ];
    let scratch = Scratch::new();
    let file = scratch.write("records", lines.join("\r\n"));
    let skipped = ["Skipped 5 lines: 2 repeated, 0 too old, 1 of the log with no record, 2 unreadable", "line 7 of"];
    let rows = report(&format!("{file} -o json")).await.expect(0, &skipped).json();
    assert_eq!(rows, json!([{"key": "=shop", "nodesHeld": 2, "hoursHeld": 6.0, "podsMoved": 0, "podsForced": 0}]));
    let csv = report(&format!("{file} --since 30d -o csv")).await.expect(0, &["1 too old"]).stdout;
    assert!(csv.ends_with("\"'=shop\",1,2.0,0,0\n"), "{csv}");
    assert!(report(&format!("{file} -o markdown")).await.stdout.ends_with("| `=shop` | 2 | 6.00 | 0 | 0 |\n"));

    let earlier = repository("tests/formats/log-4d54f1d.jsonl");
    let rows = report(&format!("{earlier} --by nodepool -o json")).await.expect(0, &["0 unreadable"]).json();
    assert_eq!(json!([rows[0]["key"], rows[0]["nodesHeld"], rows[0]["podsForced"]]), json!(["default", 1, 1]));
    report(&earlier).await.expect(0, &["No record names an owner"]);
    report(&scratch.write("logs.gz", [0x1f, 0x8b, 8, 0])).await.expect(2, &["not compressed"]);
    report("absent").await.expect(2, &["cannot read absent"]);
}

#[tokio::test]
async fn an_owners_hours_leave_out_a_pause_and_count_an_overlap_once() {
    let at = |hour: u8| format!("2026-01-01T0{hour}:00:00Z");
    let returns = json!([{"at": at(5), "secondsBefore": 3600}]);
    let twice = json!({"namespace": "shop", "from": at(0), "seconds": 7200, "returns": returns});
    let scratch = Scratch::new();
    for (from, hours) in [(1, 3.0), (5, 2.0)] {
        let once = json!({"namespace": "shop", "from": at(from), "seconds": 3600});
        let file = scratch.write("records", json!({"schemaVersion": 1, "id": "a", "held": [twice, once]}).to_string());
        assert_eq!(report(&format!("{file} -o json")).await.expect(0, &[]).json()[0]["hoursHeld"], hours);
    }
}
