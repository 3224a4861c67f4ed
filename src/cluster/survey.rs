//! Reads that only the commands make, across the whole cluster.

use super::{
    Call, Kube, Selection,
    client::{CLAIMS, EVENTS, NODES, PODS},
    wire::{Labelled, read_time_of_event},
};
use crate::model::{Budget, Fault, Pod, printable};
use jiff::Timestamp;
use serde_json::Value;
use std::collections::BTreeSet;

/// An Event about a claim or a Node.
pub struct PastEvent {
    pub kind: String,
    pub name: String,
    pub time: Timestamp,
    pub reason: String,
    pub message: String,
}

impl Kube {
    pub async fn all_budgets(&self) -> Result<Vec<Budget>, Fault> {
        self.budgets_at("/apis/policy/v1/poddisruptionbudgets").await
    }

    /// Holds one page at a time.
    pub async fn for_each_pod(&self, take: impl FnMut(Pod)) -> Result<(), Fault> {
        self.for_each(Call::LIST, PODS, Selection::All, take).await.map(drop)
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
