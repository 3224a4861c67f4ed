//! The inside of the `nodeclaim-reaper` binary, open to its tests. It promises no API: the interface is the command
//! line, the settings, the metrics and the stored formats. docs/architecture.md has the map.
#![doc(hidden)]

pub mod aws;
pub mod cli;
pub mod cluster;
pub mod fixtures;
pub mod fleet;
pub mod manifests;
pub mod message;
pub mod model;
pub mod policy;
pub mod queue;
pub mod report;
pub mod runtime;
pub mod settings;
pub mod telemetry;
pub mod webhook;
