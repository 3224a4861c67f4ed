//! Settings, from a flag, a variable or the file.

mod choice;
mod file;
mod groups;
mod sources;
pub mod values;

pub use choice::{Choice, Scope};
pub use sources::{flags, unknown_variables};

use crate::{
    model::{Aim, ClusterName, printable},
    policy::{
        After, Force, ForceOverride, ForceRule, Interruptions, MoveOverride, MoveRule, Moving, Policy, RollOverride,
        RollRule, Rolling,
    },
    queue::Address,
};
use std::{collections::BTreeMap, path::PathBuf};

/// Wrong usage or configuration, which exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

#[derive(clap::Parser)]
#[command(no_binary_name = true)]
pub struct Settings {
    #[command(flatten)]
    pub general: groups::General,
    #[command(flatten)]
    pub fleet: groups::Fleet,
    #[command(flatten)]
    pub queues: groups::Queues,
    #[command(flatten)]
    pub records: groups::Records,
    #[command(flatten)]
    pub access: groups::Access,
    #[command(flatten)]
    pub karpenter: groups::Karpenter,
    #[command(flatten)]
    pub replica: groups::Replica,
    #[command(flatten)]
    pub orphans: groups::Orphans,
    #[command(flatten)]
    pub ending: groups::Ending,
    #[command(flatten)]
    pub owners: groups::Owners,
    #[command(flatten)]
    pub escalation: groups::Escalation,
    #[command(flatten)]
    moves: groups::Moves,
    #[command(flatten)]
    rolls: groups::Rolls,
    /// Only the file sets these.
    #[arg(skip)]
    interruptions: Interruptions,
    #[arg(skip)]
    force_by_nodepool: BTreeMap<String, ForceOverride>,
    #[arg(skip)]
    moves_by_nodepool: BTreeMap<String, MoveOverride>,
    #[arg(skip)]
    rolls_by_nodepool: BTreeMap<String, RollOverride>,
    /// The key under `[clusters]` that these are for.
    #[arg(skip)]
    pub entry: Option<ClusterName>,
    /// By a flag, a variable or the file, and not by default.
    #[arg(skip)]
    pub mode_is_set: bool,
    /// The file that these were read from.
    #[arg(skip)]
    pub file: Option<PathBuf>,
    /// Whether the file has `[clusters]`.
    #[arg(skip)]
    pub has_entries: bool,
    /// That of the top level, since an entry's region is its cluster's alone.
    #[arg(skip)]
    pub queue_region: Option<String>,
}

/// What a queue is for, by the name of its setting.
#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum QueueRole {
    #[strum(serialize = "queue")]
    Work,
    Events,
    DeadLetter,
    Outcomes,
}

impl Settings {
    fn check(&self) -> Result<(), Usage> {
        let access = &self.access;
        if access.eks && (access.kubeconfig.is_some() || access.context.is_some()) {
            return Err(Usage(
                "eks takes the place of kubeconfig and context. Leave those out, or set --eks=false".into(),
            ));
        }
        self.check_windows()?;
        self.check_queues()
    }

    /// A force's deadline falls inside the window, so with one that is too short nothing would ever be forced.
    fn check_windows(&self) -> Result<(), Usage> {
        let policy = self.policy_without_aws();
        let nodepools = self.force_by_nodepool.keys().chain(self.rolls_by_nodepool.keys());
        for nodepool in std::iter::once(None).chain(nodepools.map(|name| Some(name.as_str()))) {
            let (rule, window) = (policy.force.rule_of(nodepool), policy.force_window(nodepool));
            if rule.after != After::Off && !window.ever_holds(rule.grace) {
                let whose = nodepool.map_or(String::new(), |name| format!(" of NodePool {}", printable(name)));
                return Err(Usage(format!(
                    "the window{whose}, \"{window}\", is too short for a force to end inside it. Make it at least a \
                     minute longer than force_grace, which is {}",
                    humantime::format_duration(rule.grace)
                )));
            }
        }
        Ok(())
    }

    /// Those that are set.
    pub fn queue_addresses(&self) -> Vec<(QueueRole, Address)> {
        let all = [
            (QueueRole::Work, self.queues.queue.clone()),
            (QueueRole::Events, self.queues.events.clone().map(Address::Sqs)),
            (QueueRole::DeadLetter, self.queues.dead_letter.clone()),
            (QueueRole::Outcomes, self.records.outcomes.clone()),
        ];
        all.into_iter().filter_map(|(role, address)| Some((role, address?))).collect()
    }

    fn check_queues(&self) -> Result<(), Usage> {
        if let (Some(Address::Amqp(_)), Some(Address::Sqs(_))) = (&self.queues.queue, &self.queues.dead_letter) {
            return Err(Usage(
                "dead-letter: SQS cannot hold every RabbitMQ message, so give an amqp[s]:// URL or leave it unset"
                    .into(),
            ));
        }
        let queues = self.queue_addresses();
        for (index, (role, address)) in queues.iter().enumerate() {
            if let Some((other, _)) = queues[..index].iter().find(|(_, other)| address.is_same_queue(other)) {
                return Err(Usage(format!("{role} and {other} name the same queue; each needs its own")));
            }
        }
        Ok(())
    }

    pub fn cluster(&self) -> Result<&ClusterName, Usage> {
        self.general.cluster_name.as_ref().ok_or_else(|| {
            Usage("--cluster-name is required (or REAPER_CLUSTER_NAME, or cluster_name in the config file)".into())
        })
    }

    /// A mode or a queue says that somebody means to run one.
    pub fn are_a_fleets(&self) -> bool {
        self.mode_is_set || self.queues.queue.is_some()
    }

    pub fn policy(&self, region: &str) -> Result<Policy, Usage> {
        Ok(self.policy_of(self.cluster()?, region))
    }

    /// For a question that the cluster alone answers, for which neither its name nor its region matters.
    pub fn policy_without_aws(&self) -> Policy {
        self.policy_of(&self.general.cluster_name.clone().unwrap_or_else(ClusterName::unknown), "")
    }

    pub fn policy_of(&self, cluster: &ClusterName, region: &str) -> Policy {
        Policy {
            cluster: cluster.clone(),
            entry: self.entry.clone(),
            region: region.into(),
            aim: Aim::default(),
            mode: self.fleet.mode,
            event_source: self.queues.events.is_some() || matches!(self.queues.queue, Some(Address::Sqs(_))),
            resync_interval: self.replica.resync_interval,
            sweep_interval: self.replica.sweep_interval,
            concurrency: self.replica.concurrency,
            karpenter_lease: self.karpenter.karpenter_lease.clone(),
            takeover_after: self.replica.takeover_after,
            orphan_min_age: self.orphans.orphan_min_age,
            terminate_orphans: self.replica.terminate_orphans,
            max_orphans: self.orphans.max_orphans,
            delete_stopped: self.replica.delete_stopped,
            release_volumes: self.ending.release_volumes,
            deregistration_delay: self.ending.deregistration_delay,
            interruptions: self.interruptions.clone(),
            force: self.force(),
            moving: self.moving(),
            rolling: self.rolling(),
            window: self.escalation.window.clone().unwrap_or_default(),
            owner_label: self.owners.owner_label.clone(),
            notify_after: self.escalation.notify_after,
            has_webhook: self.escalation.webhook.is_some(),
        }
    }

    pub fn moving(&self) -> Moving {
        let cluster = MoveRule { is_on: self.moves.move_pods, timeout: self.moves.move_timeout };
        Moving { cluster, nodepools: self.moves_by_nodepool.clone() }
    }

    pub fn rolling(&self) -> Rolling {
        let groups::Rolls { roll_limit: limit, roll_timeout: timeout } = self.rolls;
        let cluster = RollRule { after: self.escalation.roll_after, limit, timeout };
        Rolling { cluster, nodepools: self.rolls_by_nodepool.clone() }
    }

    pub fn force(&self) -> Force {
        let groups::Escalation { force_after, warn_before, force_grace, force_limit, max_delay, .. } = self.escalation;
        let cluster = ForceRule { after: force_after, warn_before, grace: force_grace, limit: force_limit, max_delay };
        Force { cluster, nodepools: self.force_by_nodepool.clone() }
    }
}
