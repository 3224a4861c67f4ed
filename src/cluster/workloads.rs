//! Reads what stands behind a budget that holds a pod, and remembers it, since a block may last for weeks.

use super::{Api, errors::apart_from_denial};
use crate::{
    model::{Autoscaler, Budget, Coverage, Fault, Scaler, Uid, Workload, WorkloadSpec, mins},
    runtime::Recent,
};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// A budget's version changes with the number and health of its pods, which has them read again at once.
const READ_AGAIN_AFTER: Duration = mins(30);
const LIST_AUTOSCALERS_AFTER: Duration = mins(1);
/// Each costs a call. Under a wider budget, the pods alone must do.
const MOST_WORKLOADS: usize = 20;

/// `None` where they may not be listed.
type Autoscalers = Option<Arc<[Autoscaler]>>;

struct Covered {
    coverage: Arc<Coverage>,
    budget_version: String,
    at: Instant,
}

#[derive(Default)]
pub struct Workloads {
    coverage: Mutex<Recent<Uid, Covered>>,
    autoscalers: Mutex<Recent<String, (Autoscalers, Instant)>>,
}

impl Workloads {
    pub async fn coverage(&self, api: &dyn Api, budget: &Budget) -> Result<Arc<Coverage>, Fault> {
        if let Some(known) = self.coverage.lock().get(&budget.uid)
            && known.budget_version == budget.version
            && known.at.elapsed() < READ_AGAIN_AFTER
        {
            return Ok(known.coverage.clone());
        }
        let coverage = self.with_specs(api, &budget.namespace, api.covered_by(budget).await?).await?;
        let covered =
            Covered { coverage: coverage.clone(), budget_version: budget.version.clone(), at: Instant::now() };
        self.coverage.lock().insert(budget.uid.clone(), covered);
        Ok(coverage)
    }

    pub async fn with_specs(
        &self,
        api: &dyn Api,
        namespace: &str,
        mut coverage: Coverage,
    ) -> Result<Arc<Coverage>, Fault> {
        let workloads: Vec<_> = coverage.workloads().into_iter().filter(|one| one.has_replicas()).cloned().collect();
        if workloads.len() <= MOST_WORKLOADS {
            for workload in workloads {
                let Some(spec) = Self::spec(api, namespace, &workload).await? else { continue };
                let scaler = self.scaler(api, namespace, &workload).await?;
                coverage.specs.insert(workload, WorkloadSpec { scaler, ..spec });
            }
        }
        Ok(Arc::new(coverage))
    }

    /// Without its scaler. `None` where it is of another kind, is absent or may not be read.
    pub async fn spec(api: &dyn Api, namespace: &str, workload: &Workload) -> Result<Option<WorkloadSpec>, Fault> {
        Ok(if_allowed(api.workload(namespace, workload).await)?.flatten())
    }

    async fn scaler(&self, api: &dyn Api, namespace: &str, workload: &Workload) -> Result<Scaler, Fault> {
        let known = self.autoscalers.lock().get(&namespace.to_owned()).cloned();
        let autoscalers = match known.filter(|(_, at)| at.elapsed() < LIST_AUTOSCALERS_AFTER) {
            Some((known, _)) => known,
            None => {
                let listed: Autoscalers = if_allowed(api.autoscalers(namespace).await)?.map(Into::into);
                self.autoscalers.lock().insert(namespace.into(), (listed.clone(), Instant::now()));
                listed
            }
        };
        let Some(autoscalers) = autoscalers else { return Ok(Scaler::Unknown) };
        let its_own = autoscalers.iter().find(|autoscaler| autoscaler.target == *workload);
        Ok(its_own.cloned().map_or(Scaler::Nothing, Scaler::Autoscaler))
    }
}

/// These permissions are optional. Without them, no fix that depends on the answer is offered.
fn if_allowed<T>(answer: Result<T, Fault>) -> Result<Option<T>, Fault> {
    Ok(apart_from_denial(answer)?.ok())
}
