//! Stands for a cluster whose API server the operator has declared gone.

use super::{Api, Changes, Collection, PodList, Write, Written};
use crate::model::{
    Autoscaler, Budget, Claim, Coverage, Deployment, Fault, Node, NodePool, Pod, Renewal, Restraints, Say, Shift, Uid,
    Workload, WorkloadSpec,
};
use async_trait::async_trait;
use jiff::Timestamp;
use serde_json::Value;
use std::time::Duration;
use tokio::time::Instant;

pub struct NoCluster;

#[async_trait]
impl Api for NoCluster {
    async fn claim(&self, _: &str) -> Result<Option<Claim>, Fault> {
        Ok(None)
    }

    async fn claims(&self) -> Result<Vec<Claim>, Fault> {
        Ok(vec![])
    }

    async fn node(&self, _: &str) -> Result<Option<Node>, Fault> {
        Ok(None)
    }

    async fn pods(&self, _: &str) -> Result<PodList, Fault> {
        Ok(PodList::default())
    }

    async fn all_pods(&self, _: &mut (dyn FnMut(Pod) + Send)) -> Result<(), Fault> {
        Ok(())
    }

    async fn all_budgets(&self) -> Result<Vec<Budget>, Fault> {
        Ok(vec![])
    }

    async fn nodepools(&self) -> Result<Vec<NodePool>, Fault> {
        Ok(vec![])
    }

    async fn lacks_of_room(&self) -> Result<Vec<(Uid, Timestamp, String)>, Fault> {
        Ok(vec![])
    }

    async fn watch_pods(&self, _: &str, _: &str) -> Result<Changes<Pod>, Fault> {
        Err(Fault::permanent("there is no cluster to watch"))
    }

    async fn budgets(&self, _: &str) -> Result<Vec<Budget>, Fault> {
        Ok(vec![])
    }

    async fn covered_by(&self, _: &Budget) -> Result<Coverage, Fault> {
        Ok(Coverage::default())
    }

    async fn workload(&self, _: &str, _: &Workload) -> Result<Option<WorkloadSpec>, Fault> {
        Ok(None)
    }

    async fn deployment(&self, _: &str, _: &str) -> Result<Option<Deployment>, Fault> {
        Ok(None)
    }

    async fn restraints(&self) -> Result<Restraints, Fault> {
        Ok(Restraints::default())
    }

    async fn autoscalers(&self, _: &str) -> Result<Vec<Autoscaler>, Fault> {
        Ok(vec![])
    }

    async fn namespace_label(&self, _: &str, _: &str) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    async fn namespace_say(&self, _: &str) -> Result<Say, Fault> {
        Ok(Say::default())
    }

    async fn volume(&self, _: &str, _: &str) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    async fn freshest_lease(&self, _: &str) -> Result<Option<Renewal>, Fault> {
        Ok(None)
    }

    async fn zonal_shifts(&self) -> Result<Vec<(String, Shift)>, Fault> {
        Ok(vec![])
    }

    async fn event_messages(&self, _: &str) -> Result<Vec<String>, Fault> {
        Ok(vec![])
    }

    async fn write(&self, _: Write<'_>, _: Value, _: Option<Instant>) -> Result<Written, Fault> {
        Err(Fault::permanent("there is no cluster to write to"))
    }
}

#[async_trait]
impl<T> Collection<T> for NoCluster {
    async fn list_all(&self, _: &mut (dyn FnMut(T) + Send)) -> Result<String, Fault> {
        Ok(String::new())
    }

    async fn latest_version(&self) -> Result<String, Fault> {
        Ok(String::new())
    }

    async fn watch_from(&self, _: &str, _: Duration) -> Result<Changes<T>, Fault> {
        Err(Fault::permanent("there is no cluster to watch"))
    }
}
