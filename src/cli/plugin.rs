//! Installed as `kubectl-reaper`, the binary is typed as `kubectl reaper`.
//!
//! Only what it prints changes. A command that it writes to the cluster is read by people who may not have the plugin.

use std::{path::Path, sync::LazyLock};

const OWN_NAME: &str = env!("CARGO_PKG_NAME");
const FILE_NAME: &str = "kubectl-reaper";
const TYPED_NAME: &str = "kubectl reaper";
const COMMANDS: [&str; 14] = [
    "run",
    "status",
    "check",
    "drift",
    "roll",
    "terminate",
    "put-back",
    "doctor",
    "sweep",
    "teardown",
    "audit",
    "report",
    "dlq",
    "completions",
];

static IS_PLUGIN: LazyLock<bool> =
    LazyLock::new(|| std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with(FILE_NAME)));

pub fn file_name() -> &'static str {
    if *IS_PLUGIN { FILE_NAME } else { OWN_NAME }
}

/// The text, with each of our commands as this user would type it.
pub fn as_typed(text: &str) -> String {
    if *IS_PLUGIN { renamed(text) } else { text.into() }
}

pub fn with_its_help(command: clap::Command) -> clap::Command {
    fn with_examples(command: clap::Command) -> clap::Command {
        let examples = command.get_after_help().map(|examples| renamed(&examples.to_string()).into());
        command
            .after_help(clap::builder::Resettable::<clap::builder::StyledStr>::from(examples))
            .mut_subcommands(with_examples)
    }
    if *IS_PLUGIN { with_examples(command).bin_name(TYPED_NAME) } else { command }
}

fn renamed(text: &str) -> String {
    let mut parts = text.split(OWN_NAME);
    let mut result = parts.next().unwrap_or_default().to_owned();
    for rest in parts {
        let next_word =
            rest.strip_prefix(' ').and_then(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '-').next());
        let is_part_of_a_word = result.ends_with(|c: char| c.is_alphanumeric() || "-_./=".contains(c));
        // After `kubectl exec ... --` it is the image's binary.
        let is_ours_to_type = !is_part_of_a_word && !result.ends_with("-- ");
        let is_a_command = next_word.is_some_and(|word| COMMANDS.contains(&word));
        result += if is_a_command && is_ours_to_type { TYPED_NAME } else { OWN_NAME };
        result += rest;
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    #[test]
    fn every_command_is_renamed_and_no_other_use_of_the_name() {
        for command in crate::cli::Cli::command().get_subcommands().map(clap::Command::get_name) {
            assert_eq!(renamed(&format!("`nodeclaim-reaper {command}`")), format!("`kubectl reaper {command}`"));
        }
        for text in [
            "kubectl -n nodeclaim-reaper exec deploy/nodeclaim-reaper -- nodeclaim-reaper doctor",
            "--queue nodeclaim-reaper-prod, so nodeclaim-reaper runs",
            "pod my-nodeclaim-reaper status",
        ] {
            assert_eq!(renamed(text), text);
        }
    }
}
