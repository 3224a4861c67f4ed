//! Every setting, grouped by the commands that use it. A field's name gives its flag, its `REAPER_*` variable and its
//! key in the file, and its comment is its help.

use super::values::{self, Listen, within};
use crate::{
    aws::{OsShutdown, Share},
    model::{ClusterName, Windows, parse_duration},
    policy::{After, Mode},
    queue::{Address, SqsAddress},
    webhook::WebhookUrl,
};
use clap::{ArgAction::Set, Args};
use std::{path::PathBuf, time::Duration};
use tracing::level_filters::LevelFilter;

#[derive(Args)]
pub struct General {
    /// The cluster's name, as in its instances' kubernetes.io/cluster/<name> tag, or its key under [clusters] in the file
    #[arg(long, value_name = "NAME")]
    pub cluster_name: Option<ClusterName>,
    /// error, warn, info or debug. Without it, run logs at info and other commands at error
    #[arg(long, value_name = "LEVEL", value_parser = values::log_level)]
    pub log_level: Option<LevelFilter>,
}

#[derive(Args)]
pub struct Fleet {
    /// own (drive every termination), assist (explain Karpenter's, and take over when it stops) or observe (change nothing)
    #[arg(long, value_name = "MODE", default_value = "assist", value_parser = values::mode)]
    pub mode: Mode,
    /// The name of the Lease with which the replicas elect their leader
    #[arg(long, value_name = "NAME", default_value = "nodeclaim-reaper", value_parser = values::object_name)]
    pub lease_name: String,
    /// The namespace of that Lease. Without it, the pod's own or the kubeconfig's
    #[arg(long, value_name = "NAME", value_parser = values::object_name)]
    pub lease_namespace: Option<String>,
}

#[derive(Args)]
pub struct Queues {
    /// The work queue: an SQS name, URL or ARN, or an amqp[s]:// URL. Without it, in memory
    #[arg(long, value_name = "QUEUE", value_parser = values::work_queue)]
    pub queue: Option<Address>,
    /// A further SQS queue that EventBridge fills
    #[arg(long, value_name = "QUEUE")]
    pub events: Option<SqsAddress>,
    /// Where bad messages go. Without it, the redrive target or RabbitMQ's <queue>.dead
    #[arg(long, value_name = "QUEUE")]
    pub dead_letter: Option<Address>,
}

#[derive(Args)]
pub struct Records {
    /// A queue for one record of each finished termination
    #[arg(long, value_name = "QUEUE")]
    pub outcomes: Option<Address>,
}

#[derive(Args)]
pub struct Access {
    /// The AWS account that the credentials must belong to
    #[arg(long, value_name = "ID", value_parser = values::account)]
    pub account_id: Option<String>,
    /// The cluster's AWS region, in place of AWS_REGION or the profile's
    #[arg(long, value_name = "NAME", value_parser = values::region)]
    pub region: Option<String>,
    /// A role to assume for the cluster's account. The queues are used without it
    #[arg(long, value_name = "ARN", value_parser = values::role_arn)]
    pub role_arn: Option<String>,
    /// The external id that the role asks for
    #[arg(long, value_name = "ID")]
    pub external_id: Option<String>,
    /// Get the API server's address and a token from EKS, in place of a kubeconfig
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = values::switch)]
    pub eks: bool,
    /// The kubeconfig to use, in place of KUBECONFIG, ~/.kube/config or the pod's service account
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl Access {
    /// The account, where the settings tell it.
    pub fn account(&self) -> Option<&str> {
        self.account_id.as_deref().or_else(|| account_of(self.role_arn.as_ref()?))
    }
}

pub fn account_of(arn: &str) -> Option<&str> {
    arn.split(':').nth(4)
}

#[derive(Args)]
pub struct Owners {
    /// The label that names a pod's owner, such as team. It is read from the pod, or else from its namespace
    #[arg(long, value_name = "KEY")]
    pub owner_label: Option<String>,
}

#[derive(Args)]
pub struct Escalation {
    /// How long a block must last before its pods and budgets get an Event, and the webhook a post
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    pub(super) notify_after: Duration,
    /// A URL that gets a JSON post for each block, warning, force, takeover and orphan. Pass it in the variable
    #[arg(long, value_name = "URL")]
    pub webhook: Option<WebhookUrl>,
    /// Override the budgets and do-not-disrupt pods that still hold a claim this long after its deletion
    #[arg(long, value_name = "DURATION", default_value = "off", value_parser = |text: &str| After::try_from(text.to_owned()))]
    pub(super) force_after: After,
    /// How long each of those pods must have had a warning first
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    pub(super) warn_before: Duration,
    /// The time that a forced Node's pods get to shut down
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    pub(super) force_grace: Duration,
    /// How many claims may be in that time at once
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = within(1..=1_000_000_usize))]
    pub(super) force_limit: usize,
    /// How long a pod's or a namespace's annotations may put a force off
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    pub(super) max_delay: Duration,
    /// Clear the way for Karpenter on a Node that pods still hold this long after it has drifted
    #[arg(long, value_name = "DURATION", default_value = "off", value_parser = |text: &str| After::try_from(text.to_owned()))]
    pub(super) roll_after: After,
    /// When a roll or a force may begin, such as "Mon-Fri 22:00-06:00 Europe/Berlin". Repeat it, or separate several by semicolons. Without it, at any time
    #[arg(long, value_name = "WINDOW")]
    pub(super) window: Option<Windows>,
}

#[derive(Args)]
pub struct Rolls {
    /// How many drifted claims may be between our cordon and their release at once
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = within(1..=1_000_000_usize))]
    pub(super) roll_limit: usize,
    /// How long a Node stays cordoned for Karpenter, before its roll is undone
    #[arg(long, value_name = "DURATION", default_value = "2h", value_parser = values::interval)]
    pub(super) roll_timeout: Duration,
}

#[derive(Args)]
pub struct Moves {
    /// Free a Deployment's pod from a budget that never opens, by starting its replacement first
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = values::switch)]
    pub(super) move_pods: bool,
    /// How long a replacement gets to become available, before the move is undone
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = values::interval)]
    pub(super) move_timeout: Duration,
}

#[derive(Args)]
pub struct Karpenter {
    /// The name of Karpenter's Lease
    #[arg(long, value_name = "NAME", default_value = "karpenter-leader-election", value_parser = values::object_name)]
    pub karpenter_lease: String,
}

#[derive(Args)]
pub struct Replica {
    /// How long Karpenter's Lease must have been expired before assist drives every claim
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    pub takeover_after: Duration,
    /// Where /metrics, /healthz and /readyz are served. With no host, on every IPv4 and IPv6 address
    #[arg(long, value_name = "ADDR", default_value = ":8080", value_parser = values::listen)]
    pub listen: Listen,
    /// How often the leader queues every terminating claim again, in case its message was lost
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::interval)]
    pub resync_interval: Duration,
    /// How often EC2 is searched for orphans, which are this cluster's instances that have no claim
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::interval)]
    pub sweep_interval: Duration,
    /// Terminate the orphans that this search finds
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = values::switch)]
    pub(super) terminate_orphans: bool,
    /// Delete the claim of an instance that has been stopped
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = values::switch)]
    pub(super) delete_stopped: bool,
    /// How long one of [clusters] must have given no answer before its instances are reported as left behind
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = values::interval)]
    pub gone_after: Duration,
    /// How many claims a replica works on at once
    #[arg(long, value_name = "COUNT", default_value = "256", value_parser = within(1..=4096_usize))]
    pub concurrency: usize,
}

#[derive(Args)]
pub struct Orphans {
    /// How old an instance without a claim must be to count as an orphan
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    pub(super) orphan_min_age: Duration,
    /// With more orphans than this none is terminated. Without it, a fifth of the instances, at least 5
    #[arg(long, value_name = "COUNT", value_parser = within(0..=1_000_000_usize))]
    pub(super) max_orphans: Option<usize>,
}

#[derive(Args)]
pub struct Ending {
    /// How long to wait between drain and terminate, for load balancers
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    pub(super) deregistration_delay: Duration,
    /// Free at once the volumes that are still attached to a terminated instance. On unless set to false
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = values::switch)]
    pub(super) release_volumes: bool,
    /// Terminate without a graceful shutdown, where the instance type allows it
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = values::switch)]
    skip_os_shutdown: bool,
    /// The most that this process uses of the account's default EC2 rate limits. Without it 0.2, and all of the limit on terminating in mode own, a takeover or a command
    #[arg(long, value_name = "FRACTION", value_parser = within(0.01..=1000.0_f64))]
    ec2_share: Option<f64>,
}

impl Ending {
    pub fn share(&self) -> Share {
        self.ec2_share.map_or(Share::Unset, Share::AtMost)
    }

    pub fn os_shutdown(&self) -> OsShutdown {
        if self.skip_os_shutdown { OsShutdown::Skipped } else { OsShutdown::Graceful }
    }
}
