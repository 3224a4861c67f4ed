//! Where a setting's text comes from: a flag, a variable or the file, in that order of precedence.
//!
//! The command line takes each setting as plain text, because the parser's own errors and help would repeat a
//! password. The text that wins is then parsed into `Settings`.

use super::{Settings, Usage, file::File, groups};
use crate::model::printable;
use clap::{Arg, ArgMatches, Args, Command, CommandFactory, Parser, builder::ValueParser};
use std::{any::TypeId, error::Error};

const CONFIG: &str = "config";

/// The flags to add to a command. Every command accepts every setting, and its help shows those that it uses.
pub fn flags(command: &str) -> Vec<Arg> {
    let is = |names: &[&str]| names.contains(&command);
    let shown_by_group = [
        (group::<groups::General>(), true),
        (group::<groups::Fleet>(), is(&["run", "doctor"])),
        (group::<groups::Queues>(), is(&["run", "doctor", "dlq", "list", "replay"])),
        (group::<groups::Records>(), is(&["run", "doctor", "terminate", "sweep", "teardown"])),
        (group::<groups::Access>(), is(&["run", "doctor", "status", "check", "terminate", "sweep", "teardown"])),
        (group::<groups::Karpenter>(), is(&["run", "doctor", "teardown"])),
        (group::<groups::Replica>(), is(&["run"])),
        (group::<groups::Owners>(), is(&["run", "doctor", "status", "check", "terminate", "sweep", "teardown"])),
        (group::<groups::Escalation>(), is(&["run"])),
        (group::<groups::Orphans>(), is(&["run", "sweep"])),
        (group::<groups::Ending>(), is(&["run", "terminate", "sweep", "teardown"])),
    ];
    let config_help = format!("A TOML file of settings [env: {}]", variable_name(CONFIG));
    let mut flags = vec![Arg::new(CONFIG).long(CONFIG).value_name("FILE").help(config_help)];
    for (group, is_shown) in shown_by_group {
        flags.extend(group.get_arguments().map(|setting| as_text(setting).hide(!is_shown)));
    }
    flags.into_iter().enumerate().map(|(index, flag)| flag.display_order(index).help_heading("Settings")).collect()
}

fn group<T: Args>() -> Command {
    T::augment_args(Command::default())
}

fn as_text(setting: &Arg) -> Arg {
    let key = setting.get_id();
    let mut help = setting.get_help().map(ToString::to_string).unwrap_or_default();
    let mut flag = setting.clone().value_parser(ValueParser::string()).default_value(None).overrides_with(key);
    if setting.get_value_parser().type_id() == TypeId::of::<bool>() {
        flag = flag.num_args(0..=1).require_equals(true).default_missing_value("true");
    } else if let [default] = setting.get_default_values() {
        help += &format!(" [default: {}]", default.display());
    }
    help += &format!(" [env: {}]", variable_name(key.as_str()));
    flag.help(help)
}

/// `levels` are the matches of the command and of those around it, the innermost first.
pub fn load(levels: &[&ArgMatches]) -> Result<Settings, Usage> {
    let flag = |key: &str| levels.iter().find_map(|level| level.get_one::<String>(key)).cloned();
    let definition = Settings::command();
    let file = match flag(CONFIG).or_else(|| variable(CONFIG)) {
        Some(path) => File::read(path.as_ref(), &keys()).map_err(Usage)?,
        None => File::default(),
    };
    let mut arguments = vec![];
    for setting in definition.get_arguments() {
        let key = setting.get_id().as_str();
        let (origin, text) = if let Some(text) = flag(key) {
            (format!("--{}", flag_name(key)), text)
        } else if let Some(text) = variable(key) {
            (variable_name(key), text)
        } else if let Some(text) = file.values.get(key) {
            (format!("{key} in the config file"), text.clone())
        } else {
            continue;
        };
        // An empty flag or key unsets a setting that has no default.
        if text.trim().is_empty() && setting.get_default_values().is_empty() {
            continue;
        }
        let argument = format!("--{}={}", flag_name(key), text.trim());
        // Alone first, so that an error can say where the text came from.
        parse(&[&argument]).map_err(|why| Usage(format!("{origin}: {why}")))?;
        arguments.push(argument);
    }
    Ok(Settings {
        interruptions: file.interruptions,
        force_by_nodepool: file.force_by_nodepool,
        ..parse(&arguments).map_err(Usage)?
    })
}

fn parse(arguments: &[impl AsRef<str>]) -> Result<Settings, String> {
    Settings::try_parse_from(arguments.iter().map(AsRef::as_ref)).map_err(|error| match error.source() {
        Some(cause) => cause.to_string(),
        None => error.kind().to_string(),
    })
}

/// Misspelt variables. They are no error, because Kubernetes makes such names for a Service called `reaper`.
pub fn unknown_variables() -> Vec<String> {
    let known: Vec<_> = keys().iter().map(|key| variable_name(key)).chain([variable_name(CONFIG)]).collect();
    let names = std::env::vars_os().map(|(name, _)| printable(&name.to_string_lossy()));
    names.filter(|name| name.starts_with("REAPER_") && !known.contains(name)).collect()
}

fn keys() -> Vec<String> {
    Settings::command().get_arguments().map(|setting| setting.get_id().to_string()).collect()
}

fn flag_name(key: &str) -> String {
    key.replace('_', "-")
}

fn variable_name(key: &str) -> String {
    format!("REAPER_{}", key.to_uppercase())
}

fn variable(key: &str) -> Option<String> {
    let text = std::env::var_os(variable_name(key))?.to_string_lossy().into_owned();
    (!text.trim().is_empty()).then_some(text)
}
