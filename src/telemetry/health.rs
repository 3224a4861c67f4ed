//! What `/healthz` and `/readyz` answer from.

use super::METRICS;
use crate::termination::Fault;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use tracing::{error, info, warn};

pub static HEALTH: Health = Health { troubles: Mutex::new(BTreeMap::new()), dead: Mutex::new(None) };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantNames)]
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
}

const STARTING: &str = "starting";

pub struct Health {
    troubles: Mutex<BTreeMap<Dependency, String>>,
    dead: Mutex<Option<String>>,
}

impl Health {
    pub fn starting(&self, dependency: Dependency) {
        self.troubles.lock().insert(dependency, STARTING.into());
    }

    /// Logs only changes, so that an outage takes two lines however many calls it fails.
    pub fn report(&self, dependency: Dependency, fault: Option<&Fault>) {
        let mut troubles = self.troubles.lock();
        let name: &str = dependency.into();
        let before = match fault {
            Some(fault) => troubles.insert(dependency, fault.message.clone()),
            None => troubles.remove(&dependency),
        };
        match (before.is_some_and(|before| before != STARTING), fault) {
            (false, Some(fault)) => warn!(parent: None, dependency = name, %fault, "dependency is failing"),
            (true, None) => info!(parent: None, dependency = name, "dependency has recovered"),
            _ => {}
        }
    }

    pub fn is_up(&self, dependency: Dependency) -> bool {
        !self.troubles.lock().contains_key(&dependency)
    }

    pub fn task_died(&self, what: String) {
        error!(parent: None, task = what, "a background task died; this replica needs a restart");
        self.dead.lock().get_or_insert(what);
    }

    pub fn liveness(&self) -> Result<(), String> {
        self.dead.lock().as_ref().map_or(Ok(()), |task| Err(format!("task died: {task}\n")))
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.liveness()?;
        let troubles = self.troubles.lock();
        let lines: String =
            troubles.iter().map(|(dependency, why)| format!("{}: {why}\n", <&str>::from(dependency))).collect();
        if lines.is_empty() { Ok(()) } else { Err(lines) }
    }

    pub fn export(&self) {
        let troubles = self.troubles.lock();
        for name in <Dependency as strum::VariantNames>::VARIANTS {
            let failing = troubles.keys().any(|dependency| <&str>::from(dependency) == *name);
            METRICS.dependency_up.with_label_values(&[name]).set((!failing).into());
        }
    }
}
