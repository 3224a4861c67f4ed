//! `cargo karpenter [-- NAME...]`: the binary beside a real Karpenter. docs/testing.md says what it needs.

#[path = "../support/mod.rs"]
mod support;

mod cases;

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream};
use std::{panic::AssertUnwindSafe, process::ExitCode};
use support::real_karpenter::{Release, go_on_in_isolation};

/// Each has an API server and a Karpenter.
const AT_ONCE: usize = 3;

type Case = fn(Release) -> LocalBoxFuture<'static, ()>;

macro_rules! cases {
    ($($name:ident),*) => { [$((stringify!($name), (|release| cases::$name(release).boxed_local()) as Case)),*] };
}

fn main() -> ExitCode {
    let release = match Release::from_environment() {
        Ok(release) => release,
        Err(why) => {
            eprintln!("error: {why}");
            return ExitCode::FAILURE;
        }
    };
    go_on_in_isolation(&["kubernetes"]);
    run(release)
}

#[tokio::main(flavor = "current_thread")]
async fn run(release: Release) -> ExitCode {
    let all = cases!(
        healthy_claims_cost_no_write_and_no_terminate,
        a_block_is_named_with_no_fight,
        it_evicts_the_pods_that_check_calls_unprotected,
        a_kill_in_mid_drain_is_taken_over_and_handed_back,
        an_instance_that_is_released_on_a_stale_not_found_is_ended,
        a_dead_instance_under_a_budget_is_released,
        a_force_is_enforced_by_it,
        it_evicts_a_moved_pod_with_no_dip,
        own_finishes_claims_beside_it
    );
    let names: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = all.into_iter().filter(|(name, _)| names.is_empty() || names.iter().any(|part| name.contains(part)));
    let results = stream::iter(wanted).map(async |(name, case)| {
        let passed = AssertUnwindSafe(case(release.clone())).catch_unwind().await.is_ok();
        println!("{name} ... {}", if passed { "ok" } else { "FAILED" });
        passed
    });
    let results: Vec<bool> = results.buffer_unordered(AT_ONCE).collect().await;
    let passed = results.iter().filter(|passed| **passed).count();
    println!("{passed} passed, {} failed", results.len() - passed);
    if passed > 0 && passed == results.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
