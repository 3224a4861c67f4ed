//! Reads that only the commands make, across the whole cluster.

use super::{
    Call, Kube, Selection,
    client::{CLAIMS, EVENTS, NODE_CLASSES, NODE_POOLS, NODES, PODS},
    errors::is_not_served,
    routes::pod_path,
    wire::{AnyObject, Labelled, read_time_of_event},
};
use crate::model::{Fault, KarpenterObject, Kind, Pod, PodPhase, Provider, printable};
use http::Method;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;

const DEPLOYMENTS: &str = "/apis/apps/v1/deployments";

fn items<'a>(object: &'a Value, pointer: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    object.pointer(pointer).and_then(Value::as_array).into_iter().flatten()
}

/// An Event about a claim or a Node.
pub struct PastEvent {
    pub kind: String,
    pub name: String,
    pub time: Timestamp,
    pub reason: String,
    pub message: String,
}

impl Kube {
    /// Those of a few Nodes and claims, however large the cluster is.
    pub async fn some_providers(&self) -> Result<Vec<Provider>, Fault> {
        let mut providers = vec![];
        for (path, field) in [(NODES, "/spec/providerID"), (CLAIMS, "/status/providerID")] {
            let list = self.get::<Value>(Call::LIST, &format!("{path}?limit=20")).await?.unwrap_or_default();
            providers
                .extend(items(&list, "/items").filter_map(|item| item.pointer(field)?.as_str()).map(Provider::parse));
        }
        Ok(providers)
    }

    /// As Karpenter's Deployment or pods have it, where we may see them.
    pub async fn karpenter_variable(&self, name: &str) -> Option<String> {
        for (path, containers) in [(DEPLOYMENTS, "/spec/template/spec/containers"), (PODS, "/spec/containers")] {
            let path = format!("{path}?labelSelector=app.kubernetes.io/name%3Dkarpenter");
            let Ok(Some(list)) = self.get::<Value>(Call::LIST, &path).await else { continue };
            let containers = items(&list, "/items").flat_map(|object| items(object, containers));
            let mut variables = containers.flat_map(|container| items(container, "/env"));
            if let Some(variable) = variables.find(|variable| variable["name"] == name) {
                return variable["value"].as_str().map(Into::into);
            }
        }
        None
    }

    pub async fn pods_labelled(&self, selector: &str) -> Result<Vec<Pod>, Fault> {
        self.list(Call::LIST, PODS, Selection::Label(selector)).await
    }

    pub async fn has_karpenter_pod(&self) -> Result<bool, Fault> {
        let pods = self.pods_labelled("app.kubernetes.io/name=karpenter").await?;
        Ok(pods.iter().any(|pod| pod.phase == PodPhase::Running && pod.deleted.is_none()))
    }

    /// A dry run, which changes nothing, of a patch that a move never makes. False where there is no pod.
    pub async fn try_labelling_a_pod(&self) -> Result<bool, Fault> {
        let list = self.get::<Value>(Call::LIST, &format!("{PODS}?limit=1")).await?.unwrap_or_default();
        let Ok(pod) = Pod::deserialize(&list["items"][0]) else { return Ok(false) };
        let patch = json!({"metadata": {"labels": {"nodeclaim-reaper/doctor": "dry-run"}}});
        self.call(Call::REVIEW, Method::PATCH, &(pod_path(&pod) + "?dryRun=All"), Some(&patch)).await?;
        Ok(true)
    }

    pub async fn claims_labelled(&self, selector: &str) -> Result<BTreeSet<String>, Fault> {
        self.names(CLAIMS, selector).await
    }

    pub async fn nodes_labelled(&self, selector: &str) -> Result<BTreeSet<String>, Fault> {
        self.names(NODES, selector).await
    }

    async fn names(&self, path: &str, selector: &str) -> Result<BTreeSet<String>, Fault> {
        let mut names = BTreeSet::new();
        self.for_each(Call::LIST, path, Selection::Label(selector), |object: Labelled| _ = names.insert(object.name()))
            .await?;
        Ok(names)
    }

    /// NodePools, EC2NodeClasses, claims, or the Nodes that have Karpenter's finalizer. A kind whose CRD is not
    /// installed has none.
    pub async fn karpenter_objects(&self, kind: Kind) -> Result<Vec<KarpenterObject>, Fault> {
        let path = match kind {
            Kind::NodePool => NODE_POOLS,
            Kind::NodeClass => NODE_CLASSES,
            Kind::NodeClaim => CLAIMS,
            _ => NODES,
        };
        let mut objects = vec![];
        match self.for_each(Call::LIST, path, Selection::All, |object: AnyObject| objects.push(object.read(kind))).await
        {
            Err(fault) if !is_not_served(&fault) => return Err(fault),
            Ok(_) | Err(_) => objects.retain(|object| kind != Kind::Node || object.meta.has_finalizer()),
        }
        Ok(objects)
    }

    /// The API server keeps them for an hour.
    pub async fn past_events(&self) -> Result<Vec<PastEvent>, Fault> {
        let mut events = vec![];
        for kind in ["NodeClaim", "Node"] {
            let selection = Selection::Field("involvedObject.kind", kind);
            self.for_each(Call::LIST, EVENTS, selection, |event: Value| events.extend(past_event(kind, &event)))
                .await?;
        }
        Ok(events)
    }
}

fn past_event(kind: &str, event: &Value) -> Option<PastEvent> {
    let text = |value: &Value| printable(value.as_str().unwrap_or_default());
    let times = [&event["firstTimestamp"], &event["eventTime"], &event["metadata"]["creationTimestamp"]];
    Some(PastEvent {
        kind: kind.into(),
        name: text(&event["involvedObject"]["name"]),
        time: times.into_iter().find_map(|time| read_time_of_event(time.as_str()?))?,
        reason: text(&event["reason"]),
        message: text(&event["message"]),
    })
}
