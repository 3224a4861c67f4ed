//! The Kubernetes objects among the documents, each as the API server would store it.

use super::{
    Broken,
    yaml::{Lines, Tree},
};
use crate::model::{Workload, printable};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serde_path_to_error::Segment;
use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

/// Those that bear on a verdict, with their API groups.
const READ: [(&str, &str); 14] = [
    ("", "Pod"),
    ("", "ReplicationController"),
    ("", "Namespace"),
    ("", "Service"),
    ("", "PersistentVolumeClaim"),
    ("apps", "Deployment"),
    ("apps", "StatefulSet"),
    ("apps", "ReplicaSet"),
    ("apps", "DaemonSet"),
    ("batch", "Job"),
    ("batch", "CronJob"),
    ("policy", "PodDisruptionBudget"),
    ("autoscaling", "HorizontalPodAutoscaler"),
    ("networking.k8s.io", "NetworkPolicy"),
];

/// The groups of which each kind is in `READ` or `UNREAD`, so that any other is a slip.
const FULLY_KNOWN: [&str; 4] = ["apps", "autoscaling", "batch", "policy"];
const UNREAD: [&str; 2] = ["ControllerRevision", "PodSecurityPolicy"];
/// Kubernetes' own groups under `k8s.io`. Other projects name theirs so too.
const BUILT_IN: [&str; 14] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

pub struct Object {
    /// Unique among the objects. It stands in for a UID.
    pub number: usize,
    pub namespace: String,
    pub id: Workload,
    pub value: Value,
    pub file: String,
    lines: Lines,
}

pub struct Objects {
    /// Those of `READ`, by namespace, kind and name.
    known: BTreeMap<(String, Workload), Object>,
    /// Those of groups that are not Kubernetes' own.
    pub custom: Vec<Object>,
}

impl Objects {
    pub fn new(documents: Vec<(String, Tree)>, namespace: Option<&str>) -> Result<Self, Broken> {
        let mut all = vec![];
        documents.into_iter().try_for_each(|(file, document)| collect(&file, document, &mut all))?;
        // A chart often names its namespace on only some of its objects.
        let in_question = all
            .iter()
            .filter(|one| ["Pod", "ScaledObject"].contains(&&*one.id.kind) || FULLY_KNOWN.contains(&one.group()));
        let (unplaced, placed): (Vec<_>, Vec<_>) = in_question.partition(|one| one.namespace.is_empty());
        // Helm writes `default` where it is given no namespace, which would part a budget from its workload.
        if let Some(asked) = namespace.filter(|asked| *asked != "default" && !unplaced.is_empty())
            && let Some(stray) = placed.iter().find(|one| one.namespace == "default")
        {
            let why = format!("it is in default, while -n puts others in {asked}. Give `helm template` the same -n");
            return Err(stray.broken(["metadata", "namespace"], &why));
        }
        let named: BTreeSet<_> = placed.iter().map(|one| one.namespace.clone()).collect();
        let default = namespace.or(named.first().filter(|_| named.len() == 1).map(String::as_str)).unwrap_or("default");
        let mut objects = Self { known: BTreeMap::new(), custom: vec![] };
        for mut object in all {
            if object.id.kind == "Namespace" {
                object.namespace = object.id.name.clone();
            } else if object.namespace.is_empty() {
                object.namespace = default.into();
            }
            objects.add(object)?;
        }
        Ok(objects)
    }

    fn add(&mut self, object: Object) -> Result<(), Broken> {
        let (group, kind) = (object.group(), object.id.kind.as_str());
        if group.contains('.') && !group.strip_suffix(".k8s.io").is_some_and(|name| BUILT_IN.contains(&name)) {
            self.custom.push(object);
            return Ok(());
        }
        if !READ.contains(&(group, kind)) {
            let is_a_slip =
                FULLY_KNOWN.contains(&group) || READ.iter().any(|(_, read)| read.eq_ignore_ascii_case(kind));
            let why = format!("apiVersion {} has no such kind", object.value["apiVersion"]);
            return if is_a_slip && !UNREAD.contains(&kind) { Err(object.broken(["kind"], &why)) } else { Ok(()) };
        }
        match self.known.entry((object.namespace.clone(), object.id.clone())) {
            Entry::Vacant(place) => _ = place.insert(object),
            Entry::Occupied(first) if first.get().value == object.value || object.id.kind == "Namespace" => {}
            Entry::Occupied(first) => {
                let (file, line) = (&first.get().file, first.get().line(["kind"]));
                let why = format!(
                    "{file}:{line} defines it otherwise. Check each environment or overlay by itself, as it is built"
                );
                return Err(object.broken(["kind"], &why));
            }
        }
        Ok(())
    }

    pub fn all(&self) -> impl Iterator<Item = &Object> {
        self.known.values()
    }

    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = &Object> {
        self.all().filter(move |object| object.id.kind == kind)
    }

    pub fn get(&self, namespace: &str, kind: &str, name: &str) -> Option<&Object> {
        self.known.get(&(namespace.into(), Workload { kind: kind.into(), name: name.into() }))
    }
}

/// Takes lists apart, and passes over what is no object, such as a chart's values.
fn collect(file: &str, Tree { mut value, mut lines }: Tree, all: &mut Vec<Object>) -> Result<(), Broken> {
    let text = |value: &Value| value.as_str().map(String::from);
    let kind = text(&value["kind"]).unwrap_or_default();
    // The API server leaves the kind out of a list's items.
    let of_all = json!({"apiVersion": value["apiVersion"], "kind": kind.trim_end_matches("List")});
    if kind.ends_with("List") && value["items"].is_array() {
        (value, lines) = (value["items"].take(), lines.inside.remove("items").unwrap_or_default());
    }
    if let Value::Array(items) = value {
        let mut item = |index: usize, value| Tree {
            value: with_defaults(value, &of_all),
            lines: lines.inside.remove(&index.to_string()).unwrap_or_default(),
        };
        return items.into_iter().enumerate().try_for_each(|(index, value)| collect(file, item(index, value), all));
    }
    let (number, metadata) = (all.len(), &value["metadata"]);
    let name = text(&metadata["name"]).or_else(|| Some(format!("{}{number}", text(&metadata["generateName"])?)));
    let (id, namespace) = (Workload { kind, name: name.unwrap_or_default() }, text(&metadata["namespace"]));
    let object = Object { number, namespace: namespace.unwrap_or_default(), id, value, file: file.into(), lines };
    let has_version = object.value["apiVersion"].is_string();
    let has = [
        ("apiVersion", has_version),
        ("kind", !object.id.kind.is_empty()),
        ("metadata.name", !object.id.name.is_empty()),
    ];
    let is_meant_as_one =
        READ.iter().any(|(_, kind)| *kind == object.id.kind) || (has_version && object.id.kind.is_empty());
    match has.into_iter().find(|(_, has)| !has) {
        None => all.push(object),
        Some((field, _)) if is_meant_as_one && object.value["spec"].is_object() => {
            return Err(object.broken(["kind"], &format!("it has no {field}")));
        }
        Some(_) => {}
    }
    Ok(())
}

impl Object {
    fn group(&self) -> &str {
        self.value["apiVersion"].as_str().and_then(|text| text.split_once('/')).map_or("", |(group, _)| group)
    }

    pub fn line<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> u64 {
        self.lines.of(path)
    }

    pub fn broken<'a>(&self, path: impl IntoIterator<Item = &'a str>, why: &str) -> Broken {
        Broken(format!("{}:{}: {}", self.file, self.line(path), printable(&format!("{}: {why}", self.id))))
    }

    /// As the cluster's own reader has it.
    pub fn read<T: DeserializeOwned>(&self, defaults: Value, now: Timestamp) -> Result<T, Broken> {
        self.read_part(&[], with_defaults(self.value.clone(), &defaults), now)
    }

    /// The same, for an object that is made from what stands at that path.
    pub fn read_part<T: DeserializeOwned>(&self, at: &[&str], value: Value, now: Timestamp) -> Result<T, Broken> {
        let stored = json!({"name": self.id.name, "namespace": self.namespace, "uid": self.number.to_string(), "resourceVersion": "1", "generation": 0, "creationTimestamp": now});
        let mut value = with_defaults(value, &json!({"metadata": {}}));
        if let Some(metadata) = value.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.extend(stored.as_object().cloned().unwrap_or_default());
        }
        // How it is doing now says nothing of how it is meant to run.
        value.as_object_mut().map(|fields| fields.remove("status"));
        serde_path_to_error::deserialize(value).map_err(|error| {
            let key = |segment: &Segment| match segment {
                Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            };
            let path: Vec<_> = at.iter().map(ToString::to_string).chain(error.path().iter().map(key)).collect();
            let why = error.inner().to_string();
            let hint = if why.ends_with("expected a string") { ". Put it in quotes" } else { "" };
            self.broken(path.iter().map(String::as_str), &format!("{}: {why}{hint}", path.join(".")))
        })
    }
}

/// With what it lacks taken from `defaults`, at any depth.
fn with_defaults(mut value: Value, defaults: &Value) -> Value {
    if let (Some(fields), Some(defaults)) = (value.as_object_mut(), defaults.as_object()) {
        for (key, default) in defaults {
            let given = fields.remove(key).map(|given| with_defaults(given, default));
            fields.insert(key.clone(), given.unwrap_or(default.clone()));
        }
    }
    value
}
