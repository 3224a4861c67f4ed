//! Commands that lift a block or remove a leftover. They become a line for a shell only when they are shown.

use super::{Workload, is_inert, printable};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;
use std::fmt;

/// To be run in order. Its JSON is the line, which is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remedy(Vec<Command>, Vec<Edit>);

/// What a command does, as a change to the manifest of an object in the pod's namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edit {
    pub object: Workload,
    /// Its path, with dots between the keys.
    pub field: &'static str,
    pub change: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Command {
    Kubectl(Vec<String>),
    Aws(Vec<String>),
    Reaper(Vec<String>),
    /// One that has been aimed, or read from a message.
    Line(String),
}

/// What makes a command reach the cluster and account that were read, whichever the shell has as its current ones.
///
/// A claim or an Event names none of it: whoever reads those is in that cluster, under names of their own.
#[derive(Clone, Debug, Default)]
pub struct Aim {
    pub kubeconfigs: Vec<String>,
    pub context: Option<String>,
    pub profile: Option<String>,
    /// The AWS CLI has no flag for one.
    pub role: Option<String>,
    /// For our own commands, in place of a kubeconfig and context.
    pub through_eks: bool,
    /// Further flags for our own commands.
    pub flags: Vec<String>,
}

impl Remedy {
    pub fn kubectl(words: &[&str]) -> Option<Self> {
        Self::of(Command::Kubectl, words)
    }

    pub fn aws(words: &[&str]) -> Option<Self> {
        Self::of(Command::Aws, words)
    }

    pub fn reaper(words: &[&str]) -> Option<Self> {
        Self::of(Command::Reaper, words)
    }

    /// `None` where a word cannot be shown on a terminal as it is. A budget's name, for one, may hold any character.
    fn of(command: fn(Vec<String>) -> Command, words: &[&str]) -> Option<Self> {
        let owned = words.iter().map(|word| is_inert(word).then(|| (*word).into()));
        Some(Self(vec![command(owned.collect::<Option<_>>()?)], vec![]))
    }

    pub fn editing(mut self, kind: &str, name: &str, field: &'static str, change: &str) -> Self {
        self.1.push(Edit {
            object: Workload { kind: kind.into(), name: name.into() },
            field,
            change: printable(change),
        });
        self
    }

    pub fn edits(&self) -> &[Edit] {
        &self.1
    }

    /// `None` unless there is a step, and each can be written.
    pub fn in_turn(steps: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let steps: Vec<_> = steps.into_iter().collect::<Option<_>>()?;
        steps
            .into_iter()
            .reduce(|Self(commands, edits), next| Self([commands, next.0].concat(), [edits, next.1].concat()))
    }

    pub fn aimed(&self, aim: &Aim) -> Option<Self> {
        let line = self.line(aim);
        is_inert(&line).then(|| Self(vec![Command::Line(line)], vec![]))
    }

    fn line(&self, aim: &Aim) -> String {
        let line = self.0.iter().map(|command| command.line(aim)).collect::<Vec<_>>().join(" && ");
        match aim.role.as_ref().filter(|_| self.0.iter().any(|command| matches!(command, Command::Aws(_)))) {
            Some(role) => format!("{line}  # with the credentials of {role}"),
            None => line,
        }
    }
}

impl Command {
    fn line(&self, aim: &Aim) -> String {
        let flag = |name: &str, value: Option<&String>| value.map(|value| format!("{name} {}", quoted(value)));
        let variable = |name: &str, value: Option<String>| value.map(|value| format!("{name}={}", quoted(&value)));
        let all = |words: &[String]| {
            (!words.is_empty()).then(|| words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" "))
        };
        let are_merged = aim.kubeconfigs.len() > 1;
        let kubeconfigs = variable("KUBECONFIG", are_merged.then(|| aim.kubeconfigs.join(":")));
        let kubeconfig = flag("--kubeconfig", aim.kubeconfigs.first().filter(|_| !are_merged));
        let context = flag("--context", aim.context.as_ref());
        let parts = match self {
            Self::Line(line) => return line.clone(),
            Self::Kubectl(words) => vec![kubeconfigs, Some("kubectl".into()), kubeconfig, context, all(words)],
            Self::Aws(words) => {
                vec![
                    Some("aws".into()),
                    all(words),
                    flag("--profile", aim.profile.as_ref().filter(|_| aim.role.is_none())),
                ]
            }
            Self::Reaper(words) => {
                let (profile, name) = (variable("AWS_PROFILE", aim.profile.clone()), env!("CARGO_PKG_NAME").into());
                let cluster = if aim.through_eks { Some("--eks".into()) } else { context };
                vec![profile, kubeconfigs, Some(name), all(words), all(&aim.flags), kubeconfig, cluster]
            }
        };
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:@".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// A JSON patch that removes that finalizer, and fails if another has taken its place.
pub fn finalizer_removal(finalizer: &str, index: usize) -> String {
    let path = format!("/metadata/finalizers/{index}");
    json!([{"op": "test", "path": path, "value": finalizer}, {"op": "remove", "path": path}]).to_string()
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.line(&Aim::default()))
    }
}

impl Serialize for Remedy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Remedy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(vec![Command::Line(String::deserialize(deserializer)?)], vec![]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_program_is_aimed_in_its_own_way() {
        let (kubeconfigs, context) = (vec!["/my files/a".into()], Some("prod".into()));
        let one = Aim { kubeconfigs, context, profile: Some("ops".into()), ..Aim::default() };
        let merged = Aim { kubeconfigs: vec!["/a".into(), "/b".into()], ..one.clone() };
        let by_role = Aim { role: Some("arn:role".into()), ..one.clone() };
        for (remedy, aim, line) in [
            (
                Remedy::kubectl(&["get", "it's"]),
                &one,
                r"kubectl --kubeconfig '/my files/a' --context prod get 'it'\''s'",
            ),
            (Remedy::kubectl(&["get"]), &merged, "KUBECONFIG=/a:/b kubectl --context prod get"),
            (Remedy::aws(&["ec2"]), &one, "aws ec2 --profile ops"),
            (Remedy::aws(&["ec2"]), &by_role, "aws ec2  # with the credentials of arn:role"),
            (
                Remedy::reaper(&["sweep"]),
                &merged,
                "AWS_PROFILE=ops KUBECONFIG=/a:/b nodeclaim-reaper sweep --context prod",
            ),
        ] {
            assert_eq!(remedy.unwrap().aimed(aim).unwrap().to_string(), line);
        }
        assert_eq!(Remedy::kubectl(&["\u{1b}[2J"]), None);
    }
}
