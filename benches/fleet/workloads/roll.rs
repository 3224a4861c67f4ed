//! A new AMI for Nodes of which most are held by a budget, beside the real Karpenter.

use crate::{
    arena::{Contender, Field, fleet, nodes},
    report::{Report, Target},
    support::{
        apps::{App, Apps, app},
        ec2::Machine,
        real_karpenter::set_image,
        secs, until,
    },
};
use serde_json::json;
use std::time::{Duration, Instant};

const HELD: usize = 40;
const FREE: usize = 10;
/// The NodePool's budget, and our limit.
const AT_ONCE: usize = 5;
const POD_START: Duration = secs(2);
/// A roll counts as over once no Node has gone for this long. Karpenter looks every 10 s.
const STANDSTILL: Duration = secs(60);

#[derive(Clone, Copy, PartialEq, strum::Display)]
enum Case {
    #[strum(serialize = "Karpenter alone")]
    Alone,
    #[strum(serialize = "Karpenter with terminationGracePeriod")]
    Graced,
    #[strum(serialize = "with us")]
    WithUs,
}

pub async fn roll(field: &Field, report: &mut Report) {
    if field.karpenter.is_none() {
        return eprintln!("  roll is left out, since it needs KARPENTER_BINARY");
    }
    for case in [Case::Alone, Case::Graced, Case::WithUs] {
        measure(field, case, report).await;
    }
}

async fn measure(field: &Field, case: Case, report: &mut Report) {
    let rig = field.rig().await;
    let apps = Apps::start(&rig.world).await;
    let world = &rig.world;
    // 5 s more than the pods' own grace period, so that it adds little to the time.
    let claim = if case == Case::Graced { json!({"spec": {"terminationGracePeriod": "35s"}}) } else { json!({}) };
    let all: Vec<_> = (0..HELD).map(|index| App { claim: claim.clone(), ..app(&format!("app-{index}")) }).collect();
    let mut claims = nodes(world, FREE, 1, Machine::default).await;
    for some in all.chunks(10) {
        claims.extend(apps.deploy(world, some).await);
    }
    all.iter().for_each(|app| apps.start_pods_in(&app.name, POD_START));
    for claim in &claims {
        set_image(world, claim, false).await;
    }
    let _karpenter = field.start(Contender::Karpenter, &rig).await;
    for claim in &claims {
        world.until_condition(claim, "Drifted", "True").await;
    }
    let flags = format!("--mode assist --move-pods --roll-after 0s --roll-limit {AT_ONCE}");
    let start = Instant::now();
    world.set_budgets("default", json!([{"nodes": AT_ONCE.to_string()}])).await;
    let _fleet = fleet(&rig, usize::from(case == Case::WithUs), &flags).await;

    let last_release = || claims.iter().filter_map(|claim| world.history(claim).released_at).max().unwrap_or(start);
    while world.released_count() < claims.len() && last_release().elapsed() < STANDSTILL {
        tokio::time::sleep(secs(1)).await;
    }
    until("all serve", async || all.iter().all(|app| apps.ready_pods(&app.name) == 1)).await;
    let mut add = |what, value, target| {
        let target = if case == Case::WithUs { target } else { Target::None };
        report.add(&format!("{} drifted Nodes, {case}: {what}", claims.len()), value, target);
    };
    add("Nodes rolled", world.released_count() as f64, Target::AtLeast(claims.len() as f64));
    add("time until the last of those, s", (last_release() - start).as_secs_f64(), Target::None);
    add("downtime of all Deployments together, s", apps.downtime().as_secs_f64(), Target::NeverOver(0.0));
}
