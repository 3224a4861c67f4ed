//! An audit of every region against one of a single region, with AWS 100 ms away.

use crate::{
    report::{Report, Target},
    support::{
        ec2::{Ec2, Machine, catalogue::of_an_empty_account},
        reaper::{Ran, binary},
    },
};
use std::time::{Duration, Instant};

pub async fn audit(report: &mut Report) {
    let ec2 = Ec2::start().await;
    // Each region shows all of them.
    for index in 0..30 {
        ec2.launch(Machine::of(&format!("cluster-{}", index % 3)));
    }
    ec2.script().catalogue = Some(of_an_empty_account);
    ec2.script().latency = Duration::from_millis(100);
    // The first run reads the binary from disk, which would flatter the ratio.
    seconds_to_audit(&ec2, "us-west-2", "1 region ").await;
    let one = seconds_to_audit(&ec2, "us-west-2", "1 region ").await;
    let all = seconds_to_audit(&ec2, "all", "17 regions").await;
    report.add("audit of 17 regions: time, s", all, Target::None);
    report.add("audit of 17 regions: time over that of one", all / one, Target::AtMost(3.0));
}

async fn seconds_to_audit(ec2: &Ec2, regions: &str, says: &str) -> f64 {
    let (mut command, start) = (binary(), Instant::now());
    command.env("AWS_ENDPOINT_URL", &ec2.url).args(["audit", "-o", "json", "--regions", regions]);
    Ran::of(command).await.expect(0, &[says]);
    start.elapsed().as_secs_f64()
}
