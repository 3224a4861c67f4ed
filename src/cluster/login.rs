//! A time limit for a kubeconfig's exec plugin.
//!
//! The client runs the plugin by itself, at first and for each renewal, and would wait for ever. So we have it run this
//! binary in its place, which runs the plugin and ends it when its time is up.

use crate::model::{mins, printable, secs};
use kube::{client::AuthError, config::ExecConfig};
use std::{
    ffi::OsString,
    io::{IsTerminal, Write},
    process::{ExitCode, Stdio},
    time::Duration,
};
use tokio::{process::Command, time::timeout};

/// As the first argument, it makes this binary run the rest.
pub const ARGUMENT: &str = "--run-login";
const UNATTENDED: Duration = secs(20);
/// Someone may be logging in with a browser.
const ATTENDED: Duration = mins(2);

pub(super) fn limit(exec: &mut ExecConfig) -> std::io::Result<()> {
    let this_binary = std::env::current_exe()?.display().to_string();
    let plugin = exec.command.replace(this_binary).into_iter().chain(exec.args.take().into_iter().flatten());
    exec.args = Some(std::iter::once(ARGUMENT.into()).chain(plugin).collect());
    Ok(())
}

/// What `run` said, if that is the cause of the error.
pub(super) fn failure(error: &kube::Error) -> Option<String> {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let AuthError::AuthExecRun { out, .. } = causes.find_map(|cause| cause.downcast_ref())? else { return None };
    Some(printable(&String::from_utf8_lossy(&[&out.stdout[..], b" ", &out.stderr].concat())))
}

/// Prints the plugin's credential, or else why there is none.
pub fn run(words: &[OsString]) -> ExitCode {
    let Some((program, arguments)) = words.split_first() else { return ExitCode::FAILURE };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let credential = runtime.and_then(|runtime| runtime.block_on(log_in(Command::new(program).args(arguments))));
    let code = if credential.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    // Its arguments may hold a secret, and so may what it has printed.
    let failure = |why| format!("the login command `{}` failed: {why}", program.display()).into_bytes();
    std::io::stdout().write_all(&credential.unwrap_or_else(failure)).map_or(ExitCode::FAILURE, |()| code)
}

async fn log_in(plugin: &mut Command) -> std::io::Result<Vec<u8>> {
    let is_attended = std::io::stdin().is_terminal();
    // A group of its own lets us end its children too, but would keep it from reading the terminal.
    if !is_attended {
        plugin.process_group(0);
    }
    let child = plugin.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let (id, patience) = (child.id(), if is_attended { ATTENDED } else { UNATTENDED });
    let Ok(output) = timeout(patience, child.wait_with_output()).await else {
        if let Some(group) = id.and_then(|id| rustix::process::Pid::from_raw(id as i32)).filter(|_| !is_attended) {
            let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
        }
        return Err(std::io::Error::other(format!("it did not finish in {} s", patience.as_secs())));
    };
    let output = output?;
    if output.status.success() { Ok(output.stdout) } else { Err(std::io::Error::other(output.status.to_string())) }
}
