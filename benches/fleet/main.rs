//! `cargo bench [-- NAME...]`: the release binary against a real API server. docs/performance.md has the method.

#[path = "../../tests/support/mod.rs"]
mod support;

mod arena;
mod floor;
mod meter;
mod real_size;
mod report;
mod rig;
mod workloads;

use arena::Field;
use report::Report;
use rig::Rig;
use std::num::NonZeroUsize;
use support::real_karpenter::{Release, go_on_in_isolation};

const WORKLOADS: &[&str] = &[
    "tiers",
    "hundred",
    "wave",
    "dead",
    "race",
    "healthy",
    "held",
    "held_assist",
    "moves",
    "roll",
    "burst",
    "lag",
    "drain",
    "foreign",
    "replicas",
    "bursts",
    "scale",
    "trouble",
    "loaded",
    "check",
    "costs",
    "audit",
    "clusters",
    "shutdown",
];
/// What `quick` runs, once each, unless others are named.
const QUICK: [&str; 6] = ["tiers", "hundred", "wave", "dead", "healthy", "held"];

fn main() {
    let karpenter = std::env::var_os("KARPENTER_BINARY").map(|_| {
        let release = Release::from_environment().unwrap_or_else(|why| panic!("{why}"));
        go_on_in_isolation(&["kubernetes", "rabbitmq"]);
        release
    });
    let mut names: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_quick = names.extract_if(.., |name| name == "quick").count() > 0;
    if is_quick && names.is_empty() {
        names = QUICK.map(String::from).into();
    }
    for name in &names {
        assert!(WORKLOADS.contains(&name.as_str()), "no workload is named {name}; there are {}", WORKLOADS.join(", "));
    }
    run(&names, &Field { karpenter, is_quick });
}

#[tokio::main(flavor = "current_thread")]
async fn run(names: &[String], field: &Field) {
    let wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    let runs = std::env::var("RUNS").map_or(if field.is_quick { 1 } else { 3 }, |runs| {
        runs.parse::<NonZeroUsize>().expect("RUNS is 1 or more").get()
    });
    let mut report = Report::default();
    for run in 1..=runs {
        eprintln!("run {run} of {runs}");

        macro_rules! measure {
            ($given:expr; $($name:ident),*) => {$(
                if wanted(stringify!($name)) {
                    workloads::$name($given, &mut report).await;
                }
            )*};
        }
        measure!(field; tiers, hundred, wave, dead, race, healthy, held, held_assist, moves, roll);
        measure!(&Rig::start().await; burst, lag, drain, foreign, replicas, bursts, scale);
        if wanted("audit") {
            workloads::audit(&mut report).await;
        }
        if wanted("costs") {
            workloads::costs(&mut report).await;
        }
        if wanted("clusters") {
            workloads::clusters(&mut report).await;
        }
        if wanted("trouble") {
            workloads::trouble(&mut report).await;
        }
    }
    if wanted("loaded") {
        workloads::loaded(&Rig::start().await, &mut report, runs).await;
    }
    if wanted("check") {
        workloads::check(&mut report, runs).await;
    }
    if wanted("shutdown") {
        workloads::shutdown(&mut report).await;
    }
    print!("{}", report.table());
    if let Some(plot) = report.plot() {
        let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/lag.svg");
        std::fs::write(path, plot).unwrap();
        eprintln!("the plot of the lag is in {path}");
    }
}
