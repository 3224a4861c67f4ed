//! The owner label of each namespace that holds a Node, remembered for a while.

use crate::{
    cluster::Api,
    model::Code,
    runtime::{BELIEVED_FOR, Recent},
};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use tokio::time::Instant;
use tracing::debug;

#[derive(Default)]
pub struct KnownOwners(Mutex<Recent<String, (Option<String>, Instant)>>);

impl KnownOwners {
    /// By namespace, for those that have one.
    pub async fn of_all(&self, namespaces: BTreeSet<String>, label: &str, api: &dyn Api) -> BTreeMap<String, String> {
        let mut owners = BTreeMap::new();
        for namespace in namespaces {
            if let Some(owner) = self.of(&namespace, label, api).await {
                owners.insert(namespace, owner);
            }
        }
        owners
    }

    /// An owner only improves a message, so a failed read gives the last one known.
    async fn of(&self, namespace: &str, label: &str, api: &dyn Api) -> Option<String> {
        let known = self.0.lock().get(&namespace.to_owned()).cloned();
        let owner = match known {
            Some((owner, at)) if at.elapsed() < BELIEVED_FOR => return owner,
            Some((owner, _)) => owner,
            None => None,
        };
        let owner = match api.namespace_label(namespace, label).await {
            Ok(owner) => owner,
            // A fleet that is upgraded with its old RBAC keeps working, and `doctor` says what it lacks.
            Err(fault) if fault.code == Code::Denied => None,
            Err(fault) => {
                debug!(%fault, namespace, "cannot read a namespace's owner");
                return owner;
            }
        };
        self.0.lock().insert(namespace.into(), (owner.clone(), Instant::now()));
        owner
    }
}
