//! Two dozen claims go from deletion to release, through SQS.

use crate::support::{
    cluster::CLAIMS,
    ec2::Machine,
    objects::condition_of,
    reaper::Replica,
    secs,
    world::{Claim, World},
};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

const CLAIM_COUNT: usize = 24;
const PODS_EACH: usize = 3;
const BUDGET_HOLDS: Duration = secs(12);

/// Whether every claim went, and none too early.
pub async fn show(world: &World, reaper: &Replica) -> bool {
    crate::heading(&format!("{CLAIM_COUNT} claims are deleted, each with a Node and {PODS_EACH} pods"));
    let claims = futures::future::join_all((0..CLAIM_COUNT).map(|index| stage(world, index))).await;
    world.pinned_pod("database", "held-by-budget").await;
    world.ec2.script().throttles = 1;

    let start = Instant::now();
    world.delete(&claims.iter().collect::<Vec<_>>()).await;
    let relax = async {
        tokio::time::sleep(BUDGET_HOLDS).await;
        world.unpin("database").await;
        println!("{:5.1}s  (the budget now allows an eviction)", start.elapsed().as_secs_f64());
    };
    tokio::join!(relax, show_progress(world, start));
    summarise(world, reaper, &claims, start).await
}

async fn stage(world: &World, index: usize) -> Claim {
    let usual = Machine { shutdown: Duration::from_millis(1500 + 100 * index as u64), ..Machine::default() };
    let (name, machine) = match index {
        0 => ("slow-shutdown".into(), Machine { shutdown: secs(22), ..usual }),
        1 => ("lost-terminate".into(), Machine { lost_terminates: 1, ..usual }),
        2 => ("held-by-budget".into(), usual),
        _ => (format!("ordinary-{index:02}"), usual),
    };
    let claim = world.node(&name, machine).await;
    for pod in 0..PODS_EACH {
        world.pod(&format!("{name}-{pod}"), &name, json!({})).await;
    }
    claim
}

fn standing(claim: &Value) -> String {
    let status = |kind| condition_of(claim, kind).map(|condition| condition["status"] == "True");
    match (condition_of(claim, "TerminationBlocked"), status("InstanceTerminating"), status("Drained")) {
        (Some(block), ..) => format!("blocked by {}", block["reason"].as_str().unwrap()),
        (None, Some(true), _) => "shutting down".into(),
        (None, _, Some(true)) => "drained".into(),
        (None, _, Some(false)) => "draining".into(),
        (None, _, None) => "deleted".into(),
    }
}

async fn show_progress(world: &World, start: Instant) {
    let mut shown = String::new();
    while start.elapsed() < secs(180) {
        let claims = world.cluster.list(CLAIMS).await;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for claim in &claims {
            groups.entry(standing(claim)).or_default().push(claim["metadata"]["name"].as_str().unwrap());
        }
        let parts = groups.iter().map(|(standing, names)| match names[..] {
            [name] => format!(", {name} {standing}"),
            _ => format!(", {} {standing}", names.len()),
        });
        let line = format!("{:2} released{}", CLAIM_COUNT - claims.len(), parts.collect::<String>());
        if line != shown {
            println!("{:5.1}s  {line}", start.elapsed().as_secs_f64());
            shown = line;
        }
        if claims.is_empty() {
            return;
        }
        tokio::time::sleep(secs(1)).await;
    }
}

async fn summarise(world: &World, reaper: &Replica, claims: &[Claim], start: Instant) -> bool {
    let elapsed = start.elapsed();
    tokio::time::sleep(secs(1)).await;
    let times = claims.iter().filter_map(|claim| {
        Some((world.ec2.script().machines[&claim.instance].terminated_at, world.history(claim).released_at?))
    });
    let mut lags: Vec<_> = times.map(|(terminated, released)| released.checked_duration_since(terminated?)).collect();
    lags.sort();
    let early = lags.iter().filter(|lag| lag.is_none()).count();
    let by_event = reaper.metric(r#"shutdowns_noticed_total by="event""#).await;
    let (terminates, describes) = (world.ec2.calls("TerminateInstances"), world.ec2.calls("DescribeInstances"));
    let evicted =
        world.gateway.writes().iter().filter(|write| write.path.ends_with("/eviction") && write.status < 300).count();
    let records = reaper.records();
    let blocks = records
        .iter()
        .filter_map(|record| Some(format!("{} by {}", record["name"].as_str()?, record["blockedBy"][0].as_str()?)));

    println!(
        "\nReleased        {} of {CLAIM_COUNT} claims in {elapsed:.1?}, {early} before EC2 said terminated",
        lags.len()
    );
    println!(
        "Noticed         {by_event} by a state-change event, {} by polling",
        reaper.metric(r#"shutdowns_noticed_total by="poll""#).await
    );
    println!("Lag to release  median {:.0?}", lags.get(lags.len() / 2).copied().flatten().unwrap_or_default());
    println!("Pods evicted    {evicted}");
    println!("Blocked a while {}", blocks.collect::<Vec<_>>().join(", "));
    let throttled = terminates.iter().filter(|call| call.error.is_some()).count();
    println!("EC2 calls       {} terminates ({throttled} throttled), {} describes", terminates.len(), describes.len());
    println!("SQS messages    {} handled", reaper.metric("messages_total").await);
    lags.len() == CLAIM_COUNT && early == 0 && by_event > 0.0
}
