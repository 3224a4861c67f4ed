//! The same terminations, by `own` and by the real Karpenter.

use crate::{
    arena::{Field, nodes, requests, times_to_terminate},
    meter::{Served, cpu_seconds},
    report::{Report, Target, quantile},
    support::{
        ec2::Machine,
        objects::{exits_after, merged, of_a_daemon_set},
        real_karpenter::node,
        secs,
        world::Claim,
    },
};
use serde_json::json;
use std::{
    ops::Range,
    time::{Duration, Instant},
};

fn shutting_down_in(milliseconds: Range<u64>) -> impl Fn() -> Machine {
    move || Machine { shutdown: Duration::from_millis(fastrand::u64(milliseconds.clone())), ..Machine::default() }
}

pub async fn tiers(field: &Field, report: &mut Report) {
    let critical = json!({"spec": {"priorityClassName": "system-cluster-critical"}});
    let tiers = [(20, json!({})), (8, of_a_daemon_set()), (3, critical)];
    for contender in field.contenders_unless_quick() {
        let rig = field.rig().await;
        let claim = node(&rig.world, "tiers", Machine::default()).await;
        for (exit, patch) in &tiers {
            rig.world.pod(&format!("pod-{exit}"), &claim.name, merged(exits_after(secs(*exit)), patch)).await;
        }
        let _running = field.start(contender, &rig).await;
        let beyond = times_to_terminate(&rig, &[claim]).await[0] - 31.0;
        assert!(beyond > 0.0, "the tiers did not leave one after another");
        contender.add(report, "Three tiers: time beyond the pods' 31 s, s", beyond, Target::AtMost(1.0));
    }
}

pub async fn hundred(field: &Field, report: &mut Report) {
    for contender in field.contenders() {
        let rig = field.rig().await;
        // Spread over Karpenter's polling interval, so that it is not favoured or punished by its phase.
        let claims = nodes(&rig.world, 100, 3, shutting_down_in(5000..10_000)).await;
        let _running = field.start(contender, &rig).await;
        let times = times_to_terminate(&rig, &claims).await;
        let lag = |claim: &Claim| {
            let terminated = rig.world.ec2.script().machines[&claim.instance].terminated_at.unwrap();
            (rig.world.history(claim).released_at.unwrap() - terminated).as_secs_f64()
        };
        let lags: Vec<_> = claims.iter().map(lag).collect();
        let mut add = |what, values: &[f64], times| {
            let name = format!("100 Nodes of 3 pods: {what}, median, s");
            contender.add(report, &name, quantile(values, 0.5), Target::TimesKarpenter(times));
        };
        add("deletion to terminate", &times, 1.0);
        add("terminated to release", &lags, 0.1);
    }
}

pub async fn wave(field: &Field, report: &mut Report) {
    const COUNT: usize = 600;
    for contender in field.contenders() {
        let rig = field.rig().await;
        let claims = nodes(&rig.world, COUNT, 1, shutting_down_in(15_000..25_000)).await;
        let running = field.start(contender, &rig).await;
        let process = running.karpenter.as_ref().map_or_else(|| &running.fleet[0].process, |real| &real.0);
        let (before, cpu_before, start) = (requests(&rig.world).await, cpu_seconds(process.id()), Instant::now());
        let served = Served::now(&rig.world.cluster).await;
        rig.delete(&claims).await;
        let took = rig.last_release(&claims).await - start;
        // Events follow a release.
        tokio::time::sleep(secs(3)).await;
        let requests = (requests(&rig.world).await - before) / COUNT as f64;
        for (kind, count) in Served::now(&rig.world.cluster).await.requests_since(&served) {
            eprintln!("    {kind}: {count}");
        }

        let mut add = |what, value, target| contender.add(report, &format!("600 Nodes: {what}"), value, target);
        add("until all are released, s", took.as_secs_f64(), Target::TimesKarpenter(0.6));
        add("API requests a claim", requests, Target::TimesKarpenter(1.25));
        add("CPU, s", cpu_seconds(process.id()) - cpu_before, Target::None);
        add("peak memory, MiB", process.mebibytes("VmHWM"), Target::TimesKarpenter(0.25));
    }
}
