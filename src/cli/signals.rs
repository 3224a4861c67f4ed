//! The signals on which a command undoes what is unfinished.

use std::io::{IsTerminal, stderr};
use tokio::signal::unix::{SignalKind, signal};

/// Starts listening at once, and resolves on SIGTERM, on SIGINT, or when the terminal closes.
pub fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // `nohup` takes the terminal away, and its SIGHUP must stay ignored.
    let mut hangup = stderr().is_terminal().then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
    })
}
