//! SIGTERM and SIGINT.

use tokio::signal::unix::{SignalKind, signal};

/// Starts listening at once, and resolves on SIGTERM or SIGINT.
pub fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
        }
    })
}
