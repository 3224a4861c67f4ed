//! Every top-level setting. Its flag, its `REAPER_*` variable and its key in the file all follow from its name.

use clap::{Arg, ArgAction};

pub struct Setting {
    pub name: &'static str,
    /// Empty for a switch.
    pub value: &'static str,
    pub default: Option<&'static str>,
    /// The commands whose help shows it; empty for all. Every command accepts every setting.
    pub commands: &'static [&'static str],
    pub help: &'static str,
}

const ALL: &[&str] = &[];
const RUN: &[&str] = &["run"];
const FLEET: &[&str] = &["run", "doctor"];
const QUEUES: &[&str] = &["run", "doctor", "dlq", "list", "replay"];
const CLUSTER: &[&str] = &["run", "doctor", "status", "terminate", "sweep", "teardown"];
const ENDING: &[&str] = &["run", "terminate", "sweep", "teardown"];
const ORPHANS: &[&str] = &["run", "sweep"];

macro_rules! settings {
    ($($name:literal $value:literal $default:expr, $commands:expr, $help:literal;)*) => {
        &[$(Setting { name: $name, value: $value, default: $default, commands: $commands, help: $help }),*]
    };
}

pub const SETTINGS: &[Setting] = settings! {
    "cluster-name" "NAME" None, ALL, "The cluster's name, as in its instances' kubernetes.io/cluster/<name> tag";
    "mode" "MODE" Some("assist"), FLEET, "own, assist or observe";
    "listen" "ADDR" Some(":8080"), RUN, "Where /metrics, /healthz and /readyz are served. With no host, on every IPv4 and IPv6 address";
    "queue" "QUEUE" None, QUEUES, "The work queue: an SQS name, URL or ARN, or an amqp[s]:// URL. Without it, in memory";
    "events" "QUEUE" None, QUEUES, "A further SQS queue that EventBridge fills";
    "dead-letter" "QUEUE" None, QUEUES, "Where bad messages go. Without it, the redrive target or RabbitMQ's <queue>.dead";
    "outcomes" "QUEUE" None, &["run", "doctor", "terminate", "sweep", "teardown"], "A queue for one record of each finished termination";
    "account-id" "ID" None, CLUSTER, "The AWS account that the credentials must belong to";
    "kubeconfig" "FILE" None, CLUSTER, "The kubeconfig to use in place of the standard chain";
    "context" "NAME" None, CLUSTER, "The kubeconfig's context to use";
    "karpenter-lease" "NAME" Some("karpenter-leader-election"), &["run", "doctor", "teardown"], "The name of Karpenter's Lease";
    "takeover-after" "DURATION" Some("60s"), RUN, "How long that Lease must have been expired before assist drives every claim";
    "lease-name" "NAME" Some("nodeclaim-reaper"), FLEET, "The name of the bridge's Lease";
    "lease-namespace" "NAME" None, FLEET, "The namespace of the bridge's Lease. Without it, the client's default";
    "resync-interval" "DURATION" Some("5m"), RUN, "How often every terminating claim is published again";
    "sweep-interval" "DURATION" Some("5m"), RUN, "How often EC2 is searched for orphans";
    "orphan-min-age" "DURATION" Some("5m"), ORPHANS, "How old an instance without a claim must be to count as an orphan";
    "terminate-orphans" "" Some("false"), RUN, "Let the periodic sweep terminate orphans";
    "max-orphans" "COUNT" None, ORPHANS, "With more orphans than this none is terminated. Without it, a fifth of the instances, at least 5";
    "delete-stopped" "" Some("false"), RUN, "Delete the claim of an instance that has been stopped";
    "deregistration-delay" "DURATION" Some("0s"), ENDING, "A hold between drain and terminate, for load balancers";
    "skip-os-shutdown" "" Some("false"), ENDING, "Terminate without a graceful shutdown, where the instance type allows it";
    "concurrency" "COUNT" Some("256"), RUN, "How many passes a replica runs at once";
    "ec2-share" "FRACTION" Some("0.2"), ENDING, "This process's share of the account's default EC2 rate limits";
    "log-level" "LEVEL" None, ALL, "error, warn, info or debug. Without it, run logs at info and other commands at error";
};

impl Setting {
    pub fn variable(&self) -> String {
        format!("REAPER_{}", self.key().to_uppercase())
    }

    pub fn key(&self) -> String {
        self.name.replace('-', "_")
    }

    /// Values stay text here, because the parser's errors and help would repeat a password.
    pub fn flag(&self, command: &str) -> Arg {
        let default = self
            .default
            .filter(|_| !self.value.is_empty())
            .map_or(String::new(), |default| format!(" [default: {default}]"));
        let flag = (Arg::new(self.name).long(self.name).action(ArgAction::Set).overrides_with(self.name))
            .help(format!("{}{default} [env: {}]", self.help, self.variable()))
            .help_heading("Settings")
            .hide(!self.commands.is_empty() && !self.commands.contains(&command));
        match self.value {
            "" => flag.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
            value => flag.value_name(value),
        }
    }
}
