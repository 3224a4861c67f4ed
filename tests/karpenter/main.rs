//! `cargo karpenter [-- NAME...]`: the binary beside a real Karpenter. docs/testing.md says what it needs.

#[path = "../support/mod.rs"]
mod support;

mod cases;
mod drift;

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream};
use std::{panic::AssertUnwindSafe, process::ExitCode};
use support::real_karpenter::{Release, go_on_in_isolation};

/// Each has an API server and a Karpenter.
const AT_ONCE: usize = 3;

type Case = fn(Release) -> LocalBoxFuture<'static, ()>;

macro_rules! cases {
    ($($file:ident::$name:ident),*) => { [$((stringify!($name), (|release| $file::$name(release).boxed_local()) as Case)),*] };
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
        cases::healthy_claims_cost_no_write_and_no_terminate,
        cases::a_block_is_named_with_no_fight,
        cases::it_evicts_the_pods_that_check_calls_unprotected,
        cases::a_kill_in_mid_drain_is_taken_over_and_handed_back,
        cases::an_instance_that_is_released_on_a_stale_not_found_is_ended,
        cases::a_dead_instance_under_a_budget_is_released,
        cases::a_force_is_enforced_by_it,
        cases::it_evicts_a_moved_pod_with_no_dip,
        cases::own_finishes_claims_beside_it,
        drift::drift_calls_held_exactly_what_it_leaves_alone,
        drift::a_policy_rolls_what_budgets_hold_with_no_dip_and_nothing_else,
        drift::roll_frees_what_budgets_hold_with_no_dip_and_nothing_else,
        drift::a_stream_of_jobs_no_longer_pins_a_node_and_none_is_interrupted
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
