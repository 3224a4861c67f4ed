//! A blocker in words, as `status`, `check` and the webhook show it. Its JSON is a stored format.

use super::{Aim, Block, Claim, MAX_CHARS, Node, Pod, Reason, Remedy, TO_LIFT_IT, Uid, is_inert, printable};
use serde::{Deserialize, Serialize};

const LONGEST_REMEDY: usize = 4 * MAX_CHARS;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub reason: Reason,
    /// With `namespace` and `name`, the object at fault.
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    pub pod: Option<String>,
    /// Such as `Deployment/web`.
    pub workload: Option<String>,
    pub owner: Option<String>,
    pub why: String,
    pub remedy: Option<Remedy>,
    /// Whether a move would lift it. Only `status` and `check` ask.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub movable: Option<bool>,
    #[serde(rename = "notMovable", skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub not_movable: Option<String>,
    /// Where its owners would look for an Event: the pod, then any budgets.
    #[serde(skip)]
    pub objects: Vec<ObjectRef>,
}

/// What an Event is about.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectRef {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub namespace: Option<String>,
    pub name: String,
    pub uid: Uid,
}

impl From<&Claim> for ObjectRef {
    fn from(Claim { meta, .. }: &Claim) -> Self {
        Self {
            api_version: "karpenter.sh/v1",
            kind: "NodeClaim",
            namespace: None,
            name: meta.name.clone(),
            uid: meta.uid.clone(),
        }
    }
}

impl From<&Node> for ObjectRef {
    fn from(Node { meta, .. }: &Node) -> Self {
        Self { api_version: "v1", kind: "Node", namespace: None, name: meta.name.clone(), uid: meta.uid.clone() }
    }
}

impl From<&Pod> for ObjectRef {
    fn from(pod: &Pod) -> Self {
        let namespace = Some(pod.namespace.clone());
        Self { api_version: "v1", kind: "Pod", namespace, name: pod.name.clone(), uid: pod.uid.clone() }
    }
}

impl Finding {
    /// One that is about no pod, and has no remedy.
    pub fn new(reason: Reason, kind: &str, name: &str, why: impl AsRef<str>) -> Self {
        Self {
            reason,
            kind: kind.into(),
            namespace: None,
            name: printable(name),
            pod: None,
            workload: None,
            owner: None,
            why: printable(why.as_ref()),
            remedy: None,
            movable: None,
            not_movable: None,
            objects: vec![],
        }
    }

    pub fn aimed(self, aim: &Aim) -> Self {
        Self { remedy: self.remedy.and_then(|remedy| remedy.aimed(aim)), ..self }
    }

    /// With whether a move would lift it, which it would if nothing is in the way.
    pub fn judged(self, obstacle: Option<impl ToString>) -> Self {
        let not_movable = obstacle.map(|obstacle| printable(&obstacle.to_string()));
        Self { movable: Some(not_movable.is_none()), not_movable, ..self }
    }

    pub fn pod_uid(&self) -> Option<&Uid> {
        self.objects.first().map(|pod| &pod.uid)
    }

    pub fn sentence(&self) -> String {
        let (Some(namespace), Some(pod)) = (&self.namespace, &self.pod) else { return self.why.clone() };
        let workload = self.workload.as_deref().unwrap_or("no workload");
        let owner = self.owner.as_ref().map_or(String::new(), |owner| format!(", owner {owner}"));
        format!("Pod {namespace}/{pod} ({workload}{owner}) holds the Node: {}", self.why)
    }

    /// What follows a sentence. Empty where no fix is known.
    pub fn to_lift_it(&self) -> String {
        self.remedy.as_ref().map_or(String::new(), |remedy| format!("{TO_LIFT_IT}{remedy}"))
    }

    /// What follows a sentence about its pod.
    pub fn cause_and_fix(&self) -> String {
        format!(". It holds the Node because {}{}", self.why, self.to_lift_it())
    }

    /// The first, and that there are more. The remedy comes last and whole, so that it can be pasted.
    pub fn block(findings: &[Self]) -> Option<Block> {
        Self::block_listed_by("status", findings)
    }

    pub fn block_listed_by(command: &str, findings: &[Self]) -> Option<Block> {
        let (first, others) = findings.split_first()?;
        let mut message = first.sentence();
        if !others.is_empty() {
            message += &format!(". There are more blockers, which `nodeclaim-reaper {command}` lists");
        }
        let fix = first.to_lift_it();
        if message.len() + fix.len() <= MAX_CHARS {
            message += &fix;
        }
        Some(Block::new(first.reason, message))
    }

    /// With each text cut to the size that we would have written.
    pub fn bounded(self) -> Self {
        let is_fit = |line: &str| line.len() <= LONGEST_REMEDY && is_inert(line);
        let cut = |text: Option<String>| text.as_deref().map(printable);
        Self {
            kind: printable(&self.kind),
            namespace: cut(self.namespace),
            name: printable(&self.name),
            pod: cut(self.pod),
            workload: cut(self.workload),
            owner: cut(self.owner),
            why: printable(&self.why),
            remedy: self.remedy.filter(|remedy| is_fit(&remedy.to_string())),
            ..self
        }
    }
}
