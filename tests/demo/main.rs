//! `cargo demo`: the real binary at work on a real API server. With `-- --keep` it all stays up afterwards.

mod burst;
#[path = "../support/mod.rs"]
mod support;
mod tour;

use clap::Parser;
use std::{path::Path, process::ExitCode, time::Instant};
use support::{
    aws::{Moto, SqsQueue},
    cluster::Cluster,
    process::tool,
    world::World,
};

/// Only the NodePool `batch` is ever forced, and much sooner than anyone would set.
const SETTINGS: &str = r#"
mode = "own"
owner_label = "team"

[force.nodepools.batch]
force_after = "12s"
warn_before = "6s"
force_grace = "3s"
"#;

#[derive(Parser)]
#[command(bin_name = "cargo demo --")]
struct Options {
    /// Keep the cluster and the fleet up afterwards, to try commands against them
    #[arg(long)]
    keep: bool,
    /// Cargo passes its own on.
    #[arg(long, short, hide = true)]
    quiet: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    // Dropping the demo stops its servers.
    tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => ExitCode::from(130),
        succeeded = demo(Options::parse()) => ExitCode::from(u8::from(!succeeded)),
    }
}

fn heading(text: &str) {
    println!("\n{}\n", console::style(format!("== {text}")).bold());
}

async fn demo(options: Options) -> bool {
    println!("Starting a Kubernetes control plane, moto (SQS) and a scripted EC2 on loopback...");
    let start = Instant::now();
    let (cluster, moto) = tokio::join!(Cluster::fresh(), Moto::start());
    let mut world = World::around(cluster, false).await;
    world.run_kubelet().await;
    world.add_nodepools().await;
    let (queue, _) = SqsQueue::with_redrive(&moto.url, 10).await;
    world.ec2.script().events = Some(queue.feed());
    let settings = world.scratch.write("reaper.toml", format!("queue = {:?}{SETTINGS}", queue.name));
    world.env.extend([("AWS_ENDPOINT_URL_SQS", moto.url.clone()), ("REAPER_CONFIG", settings)]);
    let reaper = world.run("").await;
    println!("nodeclaim-reaper run --mode own is ready; its metrics are at http://127.0.0.1:{}/metrics", reaper.port);

    let succeeded = burst::show(&world, &reaper).await;
    let _scheduler = tour::show(&mut world).await;
    println!("\nThat took {:.0?}.", start.elapsed());
    if options.keep {
        stay_up(&world).await;
    } else {
        println!("To try commands against this cluster, run: cargo demo -- --keep");
    }
    succeeded
}

/// The shell has nothing of the user's environment, so that no command in it can reach a real account.
async fn stay_up(world: &World) {
    let (product, kubectl) = (world.command(""), tool("kubernetes", "kubectl"));
    let folders = [&product, &kubectl].map(|program| Path::new(program.get_program()).parent().unwrap().display());
    let variables: String = (product.get_envs())
        .filter_map(|(name, value)| Some(format!("{}='{}' ", name.display(), value?.display())))
        .collect();
    let path = format!("'{}:{}':\"$PATH\"", folders[0], folders[1]);
    let shell = format!("exec env -i {variables}PATH={path} TERM=\"$TERM\" PS1='demo$ ' bash --norc \"$@\"\n");
    tour::leave_things_to_try(world).await;
    println!(
        "\nIt stays up until Ctrl-C. In another terminal:\n
  sh {}
  nodeclaim-reaper status
  nodeclaim-reaper drift
  nodeclaim-reaper roll --move-pods
  nodeclaim-reaper sweep
  kubectl get nodeclaims",
        world.scratch.write("shell", shell)
    );
    std::future::pending().await
}
