//! Where a setting's text comes from: a flag, a variable or the file, in that order of precedence.
//!
//! The command line takes each setting as plain text, because the parser's own errors and help would repeat a
//! password. The text that wins is then parsed into `Settings`.

use super::{
    Settings, Usage,
    file::{File, LIST},
    groups::{self, account_of},
};
use crate::model::{ClusterName, printable};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, CommandFactory, Parser, builder::ValueParser};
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
        (
            group::<groups::Access>(),
            is(&[
                "run",
                "doctor",
                "status",
                "check",
                "drift",
                "roll",
                "terminate",
                "sweep",
                "put-back",
                "teardown",
                "audit",
            ]),
        ),
        (group::<groups::Karpenter>(), is(&["run", "doctor", "roll", "teardown"])),
        (group::<groups::Replica>(), is(&["run"])),
        (
            group::<groups::Owners>(),
            is(&["run", "doctor", "status", "check", "drift", "roll", "terminate", "sweep", "teardown"]),
        ),
        (group::<groups::Escalation>(), is(&["run"])),
        (group::<groups::Moves>(), is(&["run", "doctor", "check", "roll", "terminate", "sweep"])),
        (group::<groups::Rolls>(), is(&["run", "roll"])),
        (group::<groups::Orphans>(), is(&["run", "sweep"])),
        (group::<groups::Ending>(), is(&["run", "terminate", "sweep", "teardown"])),
    ];
    let config_help = format!("A TOML file of settings [env: {}]", variable_name(CONFIG));
    let mut flags = vec![Arg::new(CONFIG).long(CONFIG).value_name("FILE").help(config_help)];
    for (group, is_shown) in shown_by_group {
        flags.extend(group.get_arguments().map(|setting| as_text(setting).hide(!is_shown)));
    }
    // It has a flag of that name for the further accounts that it reads.
    flags.retain(|flag| command != "audit" || flag.get_id() != "role_arn");
    flags.into_iter().enumerate().map(|(index, flag)| flag.display_order(index).help_heading("Settings")).collect()
}

fn group<T: Args>() -> Command {
    T::augment_args(Command::default())
}

fn as_text(setting: &Arg) -> Arg {
    let key = setting.get_id();
    let mut help = setting.get_help().map(ToString::to_string).unwrap_or_default();
    let mut flag = setting.clone().value_parser(ValueParser::string()).default_value(None);
    flag = if key == LIST { flag.action(ArgAction::Append) } else { flag.overrides_with(key) };
    if setting.get_value_parser().type_id() == TypeId::of::<bool>() {
        flag = flag.num_args(0..=1).require_equals(true).default_missing_value("true");
    } else if let [default] = setting.get_default_values() {
        help += &format!(" [default: {}]", default.display());
    }
    help += &format!(" [env: {}]", variable_name(key.as_str()));
    flag.help(help)
}

/// The flags and the variables, which outrank the file.
pub struct Given<'a> {
    /// The matches of the command and of those around it, the innermost first.
    pub levels: &'a [&'a ArgMatches],
}

impl Given<'_> {
    /// The text, with the name of the flag or variable that has it.
    pub fn get(&self, key: &str) -> Option<(String, String)> {
        let flag = self.levels.iter().find_map(|level| level.try_get_many::<String>(key).ok().flatten());
        let flag = flag.map(|texts| (format!("--{}", flag_name(key)), texts.cloned().collect::<Vec<_>>().join(";")));
        flag.or_else(|| Some((variable_name(key), variable(key)?)))
    }

    pub fn file(&self) -> Result<File, Usage> {
        let named = self.get(CONFIG).filter(|(_, path)| !path.is_empty());
        named.map_or(Ok(File::default()), |(_, path)| File::read(path.as_ref(), &keys()).map_err(Usage))
    }

    /// For an entry, a flag or variable with the cluster's name has only picked it.
    pub fn over(&self, file: &File, entry: Option<&ClusterName>) -> Result<Settings, Usage> {
        let mut arguments = vec![];
        for setting in Settings::command().get_arguments() {
            let key = setting.get_id().as_str();
            let given = self.get(key).filter(|_| entry.is_none() || key != "cluster_name");
            let in_file = || Some((format!("{key} in the config file"), file.values.get(key)?.clone()));
            let Some((origin, text)) = given.or_else(in_file) else { continue };
            // An empty flag or key unsets a setting that has no default.
            if text.trim().is_empty() && setting.get_default_values().is_empty() {
                continue;
            }
            let argument = format!("--{}={}", flag_name(key), text.trim());
            // Alone first, so that an error can say where the text came from.
            parse(&[&argument]).map_err(|why| Usage(format!("{origin}: {why}")))?;
            arguments.push(argument);
        }
        let mut settings = parse(&arguments).map_err(Usage)?;
        settings.general.cluster_name = settings.general.cluster_name.or(entry.cloned());
        // Other credentials may take the place of an entry's role, but not of its account.
        let role = entry.and(file.values.get("role_arn"));
        settings.access.account_id =
            settings.access.account_id.or(role.and_then(|role| account_of(role)).map(Into::into));
        settings.interruptions = file.interruptions.clone();
        settings.force_by_nodepool = file.force_by_nodepool.clone();
        settings.moves_by_nodepool = file.moves_by_nodepool.clone();
        settings.rolls_by_nodepool = file.rolls_by_nodepool.clone();
        settings.mode_is_set = self.get("mode").is_some() || file.values.contains_key("mode");
        settings.file = self.get(CONFIG).filter(|(_, path)| !path.is_empty()).map(|(_, path)| path.into());
        settings.entry = entry.cloned();
        settings.has_entries = entry.is_some() || !file.clusters.is_empty();
        settings.queue_region = settings.access.region.clone();
        settings.check()?;
        Ok(settings)
    }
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
