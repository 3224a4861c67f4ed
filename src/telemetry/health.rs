//! What `/healthz` and `/readyz` answer from.

use crate::model::Fault;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};
use strum::IntoEnumIterator;
use tracing::{error, info, warn};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Dependency {
    Kubernetes,
    Cache,
    Lease,
    Ec2,
    Queue,
    Events,
    /// Apart from `Queue`, because a queue may let us receive and not send.
    Sending,
    /// Only a cluster among many waits for this.
    Identity,
}

#[derive(strum::Display)]
enum Unready {
    #[strum(to_string = "starting")]
    Starting,
    #[strum(to_string = "{0}")]
    Failing(String),
}

#[derive(Default)]
pub struct Health {
    /// Whose it is, where a replica has several.
    of: Option<String>,
    /// Those of what it shares with other clusters.
    shared: Mutex<Vec<Arc<Health>>>,
    unready: Mutex<BTreeMap<Dependency, Unready>>,
    dead_task: Mutex<Option<String>>,
    repeated_sends: Mutex<usize>,
}

/// Keeps `/readyz` failing for as long as any of these is held.
pub struct RepeatedSend<'a>(&'a Health);

impl Drop for RepeatedSend<'_> {
    fn drop(&mut self) {
        let mut count = self.0.repeated_sends.lock();
        *count -= 1;
        if *count == 0 {
            self.0.report(Dependency::Sending, None);
        }
    }
}

impl Health {
    pub fn of(name: String) -> Self {
        Self { of: Some(name), ..Self::default() }
    }

    pub fn rely_on(&self, shared: Arc<Self>) {
        self.shared.lock().push(shared);
    }

    pub fn dependencies(&self) -> impl Iterator<Item = Dependency> {
        Dependency::iter().filter(|dependency| *dependency != Dependency::Identity || self.of.is_some())
    }

    pub fn starting(&self, dependency: Dependency) {
        self.unready.lock().insert(dependency, Unready::Starting);
    }

    /// Logs only changes, so that an outage takes two lines however many calls it fails.
    pub fn report(&self, dependency: Dependency, fault: Option<&Fault>) {
        let mut unready = self.unready.lock();
        let name: &str = dependency.into();
        let was_failing = matches!(unready.remove(&dependency), Some(Unready::Failing(_)));
        if let Some(fault) = fault {
            unready.insert(dependency, Unready::Failing(fault.message.clone()));
            if !was_failing {
                warn!(parent: None, of = self.of, dependency = name, %fault, "dependency is failing");
            }
        } else if was_failing {
            info!(parent: None, of = self.of, dependency = name, "dependency has recovered");
        }
    }

    pub fn repeating_a_send(&self, fault: &Fault) -> RepeatedSend<'_> {
        *self.repeated_sends.lock() += 1;
        self.report(Dependency::Sending, Some(fault));
        RepeatedSend(self)
    }

    pub fn is_up(&self, dependency: Dependency) -> bool {
        !self.unready.lock().contains_key(&dependency)
            && self.shared.lock().iter().all(|shared| shared.is_up(dependency))
    }

    pub fn task_died(&self, what: String) {
        error!(parent: None, task = what, "a background task died; this replica needs a restart");
        self.dead_task.lock().get_or_insert(what);
    }

    pub fn liveness(&self) -> Result<(), String> {
        match &*self.dead_task.lock() {
            Some(task) => Err(format!("task died: {task}\n")),
            None => Ok(()),
        }
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.liveness()?;
        let unready = self.unready.lock();
        let mut lines: String =
            unready.iter().map(|(dependency, why)| format!("{}: {why}\n", <&str>::from(dependency))).collect();
        lines.extend(self.shared.lock().iter().filter_map(|shared| shared.readiness().err()));
        if lines.is_empty() { Ok(()) } else { Err(lines) }
    }
}
