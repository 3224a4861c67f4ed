//! Logs go to stderr: text on a terminal, JSON otherwise.

use std::io::{IsTerminal, stderr};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

pub fn init(level: LevelFilter) {
    // The clients' own logs can hold credentials and raw bodies. Their errors reach ours as faults.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let layer = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
    let layer = if stderr().is_terminal() {
        layer.with_ansi(console::colors_enabled_stderr()).boxed()
    } else {
        layer.json().flatten_event(true).with_span_list(false).boxed()
    };
    tracing_subscriber::registry().with(layer).with(ours).init();
}
