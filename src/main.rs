//! nodeclaim-reaper finishes the termination of Karpenter NodeClaims, or names what blocks it.
//!
//! There is no library. The interface is the command line, the settings, the metrics and the stored formats.

mod batch;
mod classify;
mod cli;
mod clock;
mod cloud;
mod cluster;
mod event;
mod queue;
mod recent;
mod settings;
mod telemetry;
mod termination;
mod text;
mod worker;

fn main() -> std::process::ExitCode {
    cli::main()
}
