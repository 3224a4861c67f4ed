//! `report` on a million lines of a fleet's log, each with a record.

use super::check::timed;
use crate::{
    report::{Report, Target},
    support::{ago, process::Scratch, reaper::binary},
};
use serde_json::json;
use std::io::{BufWriter, Write};

const LINES: usize = 1_000_000;

pub async fn costs(report: &mut Report) {
    let times = ["deleted", "cordoned", "drained", "volumesDetached", "terminating", "gone", "released"];
    let held = json!({"reason": "DoNotDisrupt", "namespace": "payments", "workload": "StatefulSet/ledger", "owner": "team-TEAM", "seconds": 5000, "from": ago(9000)});
    let record = json!({
        "schemaVersion": 1, "id": "prod/6f1c1f0e-52a3-4c1b-9d57-NUMBER", "cluster": "prod", "uid": "6f1c1f0e-52a3-4c1b-9d57-NUMBER",
        "name": "default-x7k2p", "nodePool": "default", "instanceId": "i-0123456789abcdef0", "cause": "Drifted",
        "times": serde_json::Value::from_iter(times.map(|time| (time, ago(60)))), "blockedBy": ["DoNotDisrupt"],
        "finishedBy": "reaper", "ending": "terminated", "node": "ip-10-0-1-23.ec2.internal", "held": [held],
    });
    let line = json!({"timestamp": ago(0), "level": "INFO", "message": "termination finished", "record": record.to_string(), "termination": record});
    let (line, scratch) = (line.to_string(), Scratch::new());
    for distinct in [1000, LINES] {
        let mut file = BufWriter::new(std::fs::File::create(scratch.path("log")).unwrap());
        for number in (0..distinct).cycle().take(LINES) {
            let line = line.replace("NUMBER", &format!("{number:012}")).replace("TEAM", &(number % 100).to_string());
            writeln!(file, "{line}").unwrap();
        }
        file.into_inner().unwrap().sync_all().unwrap();
        let mut command = binary();
        command.args(["report", &scratch.path("log")]);
        let (time, peak) = timed(command, 0).await;
        report.add(&format!("report, {distinct} distinct records: time, s"), time, Target::AtMost(10.0));
        report.add(&format!("report, {distinct} distinct records: peak memory, MiB"), peak, Target::None);
    }
}
