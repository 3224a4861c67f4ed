//! The production workers, leader, `decide` and writer, run from a seed in virtual time against a
//! modelled cluster, EC2 and queue. `checks.rs` holds the promises; docs/testing.md has the method.

mod api;
mod checks;
mod ec2;
mod forcing;
mod history;
mod isolation;
mod karpenter;
mod line;
mod many;
mod moving;
mod promptness;
mod queue;
mod replica;
mod rolling;
mod scenario;
mod troubles;
mod watches;
mod world;

use nodeclaim_reaper::model::{mins, secs};
use std::{
    hash::{DefaultHasher, Hasher},
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use tokio::time::{Instant, sleep};
use world::{Shared, World};

const STORM: Duration = mins(2);
/// The longest chain, which follows an orphan that cannot be drained, lasts 65 minutes.
const RECOVERY: Duration = mins(90);
/// How long the result must last.
const STABLE: Duration = secs(70);
const TICK: Duration = secs(10);

fn in_virtual_time<T>(seed: u64, run: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(run)
}

/// `digest` with every effect and its time added, or the first broken promise.
fn simulate(seed: u64, digest: Option<DefaultHasher>) -> Result<Option<DefaultHasher>, String> {
    in_virtual_time(seed, async {
        let world = Shared::new();
        world.lock().digest = digest;
        let worlds = if seed % 8 == 7 {
            many::stage(&world)
        } else {
            scenario::stage(&world);
            vec![world]
        };
        sleep(STORM).await;
        worlds.iter().for_each(|world| world.lock().calm_down());
        let (calm, mut unsettled) = (Instant::now(), Instant::now());
        while unsettled.elapsed() < STABLE {
            sleep(TICK).await;
            for world in &worlds {
                let world = world.lock();
                let named = |why| format!("{}: {why}", world.policy.key());
                if !has_settled(&world, calm.elapsed()).map_err(named)? {
                    unsettled = Instant::now();
                }
            }
        }
        let digests = worlds.iter().filter_map(|world| world.lock().digest.take());
        Ok(digests.reduce(|mut all, digest| {
            all.write_u64(digest.finish());
            all
        }))
    })
}

fn has_settled(world: &World, calm_for: Duration) -> Result<bool, String> {
    world.violation.clone().map_or(Ok(()), Err)?;
    if world.now() >= world.unreachable_from {
        return in_the_end(checks::nothing_is_put_back(world), calm_for);
    }
    checks::not_held_up(world)?;
    checks::not_fooled(world, calm_for)?;
    in_the_end(
        checks::nothing_is_put_back(world)
            .and(moving::converged(world))
            .and(rolling::converged(world))
            .and_then(|()| checks::converged(world)),
        calm_for,
    )
}

/// Whether it holds yet. It is a fault if it does not within `RECOVERY`.
fn in_the_end(check: Result<(), String>, calm_for: Duration) -> Result<bool, String> {
    match check {
        Err(why) if calm_for > RECOVERY => Err(why),
        result => Ok(result.is_ok()),
    }
}

/// From `SEEDS`: a count, or a range such as `41..42`.
fn seeds() -> Range<u64> {
    let text = std::env::var("SEEDS").unwrap_or("1000".into());
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("SEEDS is a count, or a range such as 41..42");
    number(start)..number(end)
}

#[test]
fn every_seed_keeps_the_promises_and_converges() {
    let (seeds, started) = (seeds(), std::time::Instant::now());
    let prints_digests = std::env::var_os("DIGESTS").is_some();
    let (next, failures) = (AtomicU64::new(seeds.start), parking_lot::Mutex::new(vec![]));
    let work_through_seeds = || {
        loop {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= seeds.end || failures.lock().len() >= 5 {
                return;
            }
            let run = || simulate(seed, prints_digests.then(DefaultHasher::new));
            match std::panic::catch_unwind(run).unwrap_or(Err("a panic".into())) {
                Ok(Some(digest)) => println!("digest {seed} {:016x}", digest.finish()),
                Ok(None) => {}
                Err(why) => {
                    let replay = format!("SEEDS={seed}..{} TRACE=1 cargo test every_seed", seed + 1);
                    failures.lock().push(format!("seed {seed}: {why}\n  replay: {replay}"));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work_through_seeds);
        }
    });
    let failures = failures.into_inner();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    println!("{} seeds in {:.1?}", seeds.count(), started.elapsed());
}

#[test]
fn a_seed_always_plays_out_the_same() {
    let digests = || {
        (0..40).map(|seed| simulate(seed, Some(DefaultHasher::new())).unwrap().unwrap().finish()).collect::<Vec<_>>()
    };
    let first = digests();
    assert_eq!(first, digests());
    assert_ne!(first[0], first[1]);
}

#[test]
fn the_digest_tells_two_effects_of_one_moment_apart() {
    let digest = |effect: &str| {
        in_virtual_time(0, async {
            let shared = Shared::new();
            let mut world = shared.lock();
            world.digest = Some(DefaultHasher::new());
            world.note(format_args!("{effect}"));
            world.digest.take().unwrap().finish()
        })
    };
    assert_ne!(digest("terminate i-1"), digest("terminate i-2"));
}

#[test]
fn a_ten_minute_shutdown_takes_one_terminate_and_a_sixth_of_the_describes_of_polling() {
    let calls = async |event_source| {
        let world = Shared::new();
        scenario::stage_long_shutdown(&world, event_source);
        sleep(mins(16)).await;
        let world = world.lock();
        assert!(world.violation.is_none() && world.claims.values().all(|claim| !claim.meta.has_finalizer()));
        (world.terminates, world.describes)
    };
    for seed in 0..3 {
        let ((terminates, describes), (_, polling)) =
            (in_virtual_time(seed, calls(true)), in_virtual_time(seed, calls(false)));
        // The benchmark reads this line.
        println!("\ncalls {:?}", [terminates, describes, polling]);
        assert!(terminates == 1 && describes * 6 <= polling);
    }
}

#[test]
fn a_sweep_waits_for_the_list_of_a_very_large_cluster() {
    in_virtual_time(0, async {
        let world = Shared::new();
        scenario::launch(&mut world.lock(), "claimed", mins(60), false);
        world.lock().listing = mins(2);
        let cluster = replica::cluster(&line::Line::new(world, Default::default()));
        let survey = cluster.survey().await.unwrap();
        assert_eq!((survey.alive, survey.orphans.len()), (1, 0));
    });
}
