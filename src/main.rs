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
mod slots;
mod telemetry;
mod termination;
mod text;
mod worker;

// These need the internals, which no library exports.
#[cfg(test)]
#[path = "../tests/internals/mod.rs"]
mod internals;
#[cfg(test)]
#[path = "../tests/simulation/mod.rs"]
mod simulation;
#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    cli::main()
}
