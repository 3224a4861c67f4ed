//! The command line: one file for each command.

mod aim;
mod audit;
mod blockers;
mod check;
mod clusters;
mod cost;
mod dlq;
mod doctor;
mod drift;
mod groups;
mod infer;
mod markdown;
mod output;
mod plugin;
mod preview;
mod put_back;
mod report;
mod roll;
mod rows;
mod run;
mod runner;
mod selection;
mod session;
mod signals;
mod status;
mod sweep;
mod teardown;
mod terminate;
mod watch;

use crate::{
    cluster::{NoKubeconfig, login},
    fleet::Connector,
    model::printable,
    settings::{self, Choice, Scope, Usage, unknown_variables},
    telemetry::{Telemetry, logs},
};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use clusters::Clusters;
use std::process::ExitCode;
use tracing::level_filters::LevelFilter;

/// Finishes the termination of Karpenter NodeClaims, or names what blocks it
#[derive(Parser)]
#[command(
    version,
    max_term_width = 110,
    after_help = "Exit status: 0 success, 1 failure or leftovers, 2 wrong usage or configuration."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one replica of the fleet
    #[command(after_help = run::EXAMPLES)]
    Run,
    /// List terminating claims, or tell the story of one. It only reads
    #[command(after_help = status::EXAMPLES)]
    Status(status::Args),
    /// Say which Nodes could not be drained, before anything is deleted or, with -f, deployed. It only reads, and needs no AWS access
    #[command(after_help = check::EXAMPLES)]
    Check(check::Args),
    /// List the drifted claims, and all that keeps Karpenter from each. It only reads, and needs no AWS access
    #[command(after_help = drift::EXAMPLES)]
    Drift(drift::Args),
    /// Clear the way on drifted Nodes that pods hold, and wait for Karpenter to replace them
    #[command(after_help = roll::EXAMPLES)]
    Roll(roll::Args),
    /// Finish claims now, in place of stripping their finalizers
    #[command(after_help = terminate::EXAMPLES)]
    Terminate(terminate::Args),
    /// Undo every move and roll, so that no pod stays detached and no Node cordoned
    #[command(after_help = put_back::EXAMPLES)]
    PutBack,
    /// Check the cluster, the permissions and the queues
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::Args),
    /// List instances that have no claim, and end them on request
    #[command(after_help = sweep::EXAMPLES)]
    Sweep(sweep::Args),
    /// End every Karpenter instance of a cluster that is being destroyed, and list or remove what else is left
    #[command(after_help = teardown::EXAMPLES)]
    Teardown(teardown::Args),
    /// Find and price the Karpenter instances and leftovers of every cluster, across regions and accounts. It only reads
    #[command(after_help = audit::EXAMPLES)]
    Audit(audit::Args),
    /// Sum up from records or logs what blocks have cost, for each owner. It needs no cluster
    #[command(after_help = report::EXAMPLES)]
    Report(report::Args),
    /// List or replay dead letters
    #[command(subcommand, after_help = dlq::EXAMPLES)]
    Dlq(dlq::Command),
    /// Print a shell completion script
    #[command(after_help = "Example:\n  source <(nodeclaim-reaper completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn scope(&self) -> Scope {
        let all = match self {
            Self::Run => return Scope::OneOrAll,
            Self::Audit(_) | Self::Report(_) | Self::Dlq(_) | Self::Completions { .. } => return Scope::OneOrNone,
            Self::Check(args) if !args.files.is_empty() => return Scope::OneOrNone,
            Self::Terminate(_) | Self::Roll(_) | Self::PutBack | Self::Teardown(_) => return Scope::One,
            Self::Status(args) => &args.all,
            Self::Check(args) => &args.all,
            Self::Drift(args) => &args.all,
            Self::Doctor(args) => &args.all,
            Self::Sweep(args) => &args.all,
        };
        if all.all_clusters { Scope::All } else { Scope::One }
    }
}

/// Settings are accepted before and after a command's name, as kubectl's flags are.
fn with_settings(command: clap::Command) -> clap::Command {
    let name = command.get_name().to_owned();
    if name == "completions" || name == "report" {
        return command;
    }
    command.args(settings::flags(&name)).mut_subcommands(with_settings)
}

pub fn main() -> ExitCode {
    if let [_, first, plugin @ ..] = &std::env::args_os().collect::<Vec<_>>()[..]
        && first == login::ARGUMENT
    {
        return login::run(plugin);
    }
    let matches = plugin::with_its_help(with_settings(Cli::command())).get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    match execute(command, &matches) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let text = error.chain().map(ToString::to_string).collect::<Vec<_>>().join(": ");
            let lines: Vec<_> = text.lines().map(printable).collect();
            output::say(format_args!("{} {}", console::style("error:").for_stderr().red().bold(), lines.join("\n  ")));
            ExitCode::from(if error.is::<Usage>() || error.is::<NoKubeconfig>() { 2 } else { 1 })
        }
    }
}

fn execute(command: Command, matches: &ArgMatches) -> anyhow::Result<()> {
    if let Command::Completions { shell } = command {
        let mut script = vec![];
        clap_complete::generate(shell, &mut with_settings(Cli::command()), plugin::file_name(), &mut script);
        return output::print_verbatim(&String::from_utf8_lossy(&script));
    }
    if let Command::Report(args) = command {
        return report::run(args);
    }
    let mut levels: Vec<_> = std::iter::successors(Some(matches), |matches| Some(matches.subcommand()?.1)).collect();
    levels.reverse();
    let choice = Choice::load(&levels, command.scope())?;
    let is_service = matches!(command, Command::Run);
    logs::init(choice.settings.general.log_level.unwrap_or(if is_service {
        LevelFilter::INFO
    } else {
        LevelFilter::ERROR
    }));
    for name in unknown_variables() {
        if is_service {
            tracing::warn!(name, "this variable is not a setting, and is ignored");
        } else {
            output::say(format_args!("warning: {name} is not a setting, and is ignored"));
        }
    }
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();

    // One core outruns EC2's limits, and handing tasks between threads took a sixth of the CPU.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let clusters = connect(choice, &command).await?;
        let connector = &clusters.connector;
        match command {
            Command::Run => run::run(clusters).await,
            Command::Status(args) => status::run(&clusters, args).await,
            Command::Check(args) => check::run(&clusters, args).await,
            Command::Drift(args) => drift::run(&clusters, args).await,
            Command::Roll(args) => roll::run(connector, args).await,
            Command::Terminate(args) => terminate::run(connector, args).await,
            Command::PutBack => put_back::run(connector).await,
            Command::Doctor(args) => doctor::run(&clusters, args).await,
            Command::Sweep(args) => sweep::run(&clusters, args).await,
            Command::Teardown(args) => teardown::run(connector, args).await,
            Command::Audit(args) => audit::run(connector, args).await,
            Command::Dlq(command) => dlq::run(connector, command).await,
            Command::Report(_) | Command::Completions { .. } => Ok(()),
        }
    });
    // A hung name lookup must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn connect(choice: Choice, command: &Command) -> anyhow::Result<Clusters> {
    let uses_eks = choice.entries.iter().chain([&choice.settings]).any(|settings| settings.access.eks);
    let is_found_by_kubeconfig = !uses_eks && !choice.settings.has_entries;
    let is_named = choice.settings.cluster().is_ok();
    let connector = match command {
        Command::Check(args) if !args.files.is_empty() => Connector::without_aws(choice.settings),
        Command::Check(_) | Command::Drift(_) if !uses_eks => Connector::without_aws(choice.settings),
        Command::Status(_) | Command::Doctor(_) | Command::PutBack if is_found_by_kubeconfig => {
            infer::connector(choice.settings).await?
        }
        Command::Sweep(sweep::Args { terminate, .. }) if is_found_by_kubeconfig && (is_named || !terminate) => {
            infer::connector(choice.settings).await?
        }
        Command::Roll(roll::Args { dry_run, .. }) if is_found_by_kubeconfig && (is_named || *dry_run) => {
            infer::connector(choice.settings).await?
        }
        Command::Terminate(_) if is_found_by_kubeconfig && is_named => infer::connector(choice.settings).await?,
        _ => Connector::new(choice.settings, Telemetry::default()).await,
    };
    let mut entries = vec![];
    for settings in choice.entries {
        entries.push(connector.for_entry(settings).await);
    }
    Ok(Clusters { connector, entries })
}
