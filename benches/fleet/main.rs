//! `cargo bench [-- NAME...]`: the release binary against a real API server. docs/performance.md has the method.

#[path = "../../tests/support/mod.rs"]
mod support;

mod floor;
mod meter;
mod real_size;
mod report;
mod rig;
mod workloads;

use report::Report;
use rig::Rig;
use std::num::NonZeroUsize;

const WORKLOADS: [&str; 11] =
    ["burst", "lag", "drain", "foreign", "replicas", "bursts", "scale", "trouble", "loaded", "check", "shutdown"];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let names: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for name in &names {
        assert!(WORKLOADS.contains(&name.as_str()), "no workload is named {name}; there are {}", WORKLOADS.join(", "));
    }
    let wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    let runs = std::env::var("RUNS").map_or(3, |runs| runs.parse::<NonZeroUsize>().expect("RUNS is 1 or more").get());
    let mut report = Report::default();
    for run in 1..=runs {
        eprintln!("run {run} of {runs}");

        macro_rules! measure {
            ($($name:ident),*) => {$(
                if wanted(stringify!($name)) {
                    workloads::$name(&Rig::start().await, &mut report).await;
                }
            )*};
        }
        measure!(burst, lag, drain, foreign, replicas, bursts, scale);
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
