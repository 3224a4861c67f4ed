//! Logs go to stderr: text on a terminal, JSON otherwise.

use serde_json::Value;
use std::io::{IsTerminal, stderr};
use tracing::{Event, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    filter::Targets,
    fmt::{self, FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

pub fn init(level: LevelFilter) {
    // The clients' own logs can hold credentials and raw bodies. Their errors reach ours as faults.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let layer = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
    let layer = if stderr().is_terminal() {
        layer.with_ansi(console::colors_enabled_stderr()).boxed()
    } else {
        layer.json().flatten_event(true).with_span_list(false).map_event_format(WithRecordObject).boxed()
    };
    tracing_subscriber::registry().with(layer).with(ours).init();
}

/// A field can only be text. This repeats the JSON in the field `record` as the object `termination`, which a log
/// store can index.
struct WithRecordObject<F>(F);

impl<S, N, F> FormatEvent<S, N> for WithRecordObject<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        if event.metadata().fields().field("record").is_none() {
            return self.0.format_event(context, writer, event);
        }
        let mut text = String::new();
        self.0.format_event(context, Writer::new(&mut text), event)?;
        let mut line: Value = serde_json::from_str(&text).map_err(|_| std::fmt::Error)?;
        line["termination"] = serde_json::from_str(line["record"].as_str().unwrap_or_default()).unwrap_or_default();
        writeln!(writer, "{line}")
    }
}
