//! Settings, from a flag, a variable or the file, in that order of precedence.

mod file;
mod table;

pub use table::SETTINGS;

use crate::{
    queue::{Address, SqsAddress},
    termination::{ClusterName, Interruptions, Mode, Policy, is_object_name, parse_duration, secs},
    text::printable,
};
use clap::ArgMatches;
use file::File;
use std::{
    fmt::Display,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
    path::PathBuf,
    str::FromStr,
    time::Duration,
};
use tracing::level_filters::LevelFilter;

pub const CONFIG_VARIABLE: &str = "REAPER_CONFIG";

/// Wrong usage or configuration, which exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

pub struct Settings {
    cluster: Option<ClusterName>,
    pub mode: Mode,
    /// The first of these that can be bound.
    pub listen: Vec<SocketAddr>,
    pub queue: Option<Address>,
    pub events: Option<SqsAddress>,
    pub dead_letter: Option<Address>,
    pub outcomes: Option<Address>,
    pub account_id: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub karpenter_lease: String,
    pub takeover_after: Duration,
    pub lease_name: String,
    pub lease_namespace: Option<String>,
    pub resync_interval: Duration,
    pub sweep_interval: Duration,
    orphan_min_age: Duration,
    terminate_orphans: bool,
    max_orphans: Option<usize>,
    delete_stopped: bool,
    deregistration_delay: Duration,
    skip_os_shutdown: bool,
    pub concurrency: usize,
    pub ec2_share: f64,
    pub log_level: Option<LevelFilter>,
    interruptions: Interruptions,
}

struct Sources<'a> {
    /// The innermost command's first.
    flags: &'a [&'a ArgMatches],
    file: File,
}

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.trim().is_empty())
}

impl Sources<'_> {
    fn flag(&self, name: &str) -> Option<String> {
        self.flags.iter().find_map(|flags| flags.get_one(name)).cloned()
    }

    fn optional<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, Usage> {
        let Some(setting) = SETTINGS.iter().find(|setting| setting.name == name) else { return Ok(None) };
        let found = [
            (format!("--{name}"), self.flag(name)),
            (setting.variable(), variable(&setting.variable())),
            (format!("{} in the config file", setting.key()), self.file.values.get(&setting.key()).cloned()),
            (name.into(), setting.default.map(Into::into)),
        ];
        let Some((origin, text)) = found.into_iter().find_map(|(origin, text)| Some((origin, text?))) else {
            return Ok(None);
        };
        // An empty flag or key unsets a setting that has no default.
        if text.trim().is_empty() && setting.default.is_none() {
            return Ok(None);
        }
        parse(text.trim()).map(Some).map_err(|why| Usage(format!("{origin}: {why}")))
    }

    fn get<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Usage> {
        self.optional(name, parse)?.ok_or_else(|| Usage(format!("--{name} is required")))
    }
}

impl Settings {
    pub fn load(flags: &[&ArgMatches]) -> Result<Self, Usage> {
        let mut from = Sources { flags, file: File::default() };
        if let Some(path) = from.flag("config").or_else(|| variable(CONFIG_VARIABLE)) {
            from.file = File::read(path.as_ref()).map_err(Usage)?;
        }
        let settings = Self {
            cluster: from.optional("cluster-name", str::parse)?,
            mode: from.get("mode", |text| expect(text.parse().ok(), text, "own, assist or observe"))?,
            listen: from.get("listen", listen)?,
            queue: from.optional("queue", work_queue)?,
            events: from.optional("events", str::parse)?,
            dead_letter: from.optional("dead-letter", str::parse)?,
            outcomes: from.optional("outcomes", str::parse)?,
            account_id: from.optional("account-id", account)?,
            kubeconfig: from.optional("kubeconfig", |text| Ok(text.into()))?,
            context: from.optional("context", |text| Ok(text.into()))?,
            karpenter_lease: from.get("karpenter-lease", object_name)?,
            takeover_after: from.get("takeover-after", parse_duration)?,
            lease_name: from.get("lease-name", object_name)?,
            lease_namespace: from.optional("lease-namespace", object_name)?,
            resync_interval: from.get("resync-interval", interval)?,
            sweep_interval: from.get("sweep-interval", interval)?,
            orphan_min_age: from.get("orphan-min-age", parse_duration)?,
            terminate_orphans: from.get("terminate-orphans", switch)?,
            max_orphans: from.optional("max-orphans", within(0..=1_000_000))?,
            delete_stopped: from.get("delete-stopped", switch)?,
            deregistration_delay: from.get("deregistration-delay", parse_duration)?,
            skip_os_shutdown: from.get("skip-os-shutdown", switch)?,
            concurrency: from.get("concurrency", within(1..=4096))?,
            ec2_share: from.get("ec2-share", within(0.01..=1000.0))?,
            log_level: from
                .optional("log-level", |text| expect(text.parse().ok(), text, "error, warn, info or debug"))?,
            interruptions: from.file.interruptions,
        };
        settings.check_queues()?;
        Ok(settings)
    }

    fn check_queues(&self) -> Result<(), Usage> {
        if let (Some(Address::Amqp(_)), Some(Address::Sqs(_))) = (&self.queue, &self.dead_letter) {
            return Err(Usage(
                "dead-letter: SQS cannot hold every RabbitMQ message, so give an amqp[s]:// URL or leave it unset"
                    .into(),
            ));
        }
        let events = self.events.clone().map(Address::Sqs);
        let queues = [
            ("queue", &self.queue),
            ("events", &events),
            ("dead-letter", &self.dead_letter),
            ("outcomes", &self.outcomes),
        ];
        for (index, (name, address)) in queues.iter().enumerate() {
            let is_same =
                |other: &Option<Address>| address.as_ref().zip(other.as_ref()).is_some_and(|(a, b)| a.is_same_queue(b));
            if let Some((other, _)) = queues[..index].iter().find(|(_, other)| is_same(other)) {
                return Err(Usage(format!("{name} and {other} name the same queue; each needs its own")));
            }
        }
        Ok(())
    }

    pub fn cluster(&self) -> Result<&ClusterName, Usage> {
        self.cluster.as_ref().ok_or_else(|| {
            Usage("--cluster-name is required (or REAPER_CLUSTER_NAME, or cluster_name in the config file)".into())
        })
    }

    pub fn policy(&self, region: &str) -> Result<Policy, Usage> {
        Ok(Policy {
            cluster: self.cluster()?.clone(),
            region: region.into(),
            mode: self.mode,
            explain_only: false,
            event_source: self.events.is_some() || matches!(self.queue, Some(Address::Sqs(_))),
            orphan_min_age: self.orphan_min_age,
            terminate_orphans: self.terminate_orphans,
            max_orphans: self.max_orphans,
            delete_stopped: self.delete_stopped,
            deregistration_delay: self.deregistration_delay,
            skip_os_shutdown: self.skip_os_shutdown,
            interruptions: self.interruptions.clone(),
        })
    }
}

/// Misspelt variables. They are no error, because Kubernetes makes such names for a Service called `reaper`.
pub fn unknown_variables() -> impl Iterator<Item = String> {
    let names = std::env::vars_os().map(|(name, _)| printable(&name.to_string_lossy()));
    names.filter(|name| {
        name.starts_with("REAPER_")
            && name != CONFIG_VARIABLE
            && SETTINGS.iter().all(|setting| setting.variable() != *name)
    })
}

fn expect<T>(value: Option<T>, text: &str, expected: &str) -> Result<T, String> {
    value.ok_or_else(|| format!("\"{}\" is not {expected}", printable(text)))
}

fn within<T: FromStr + PartialOrd + Display>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        expect(
            text.parse().ok().filter(|value| range.contains(value)),
            text,
            &format!("a number from {} to {}", range.start(), range.end()),
        )
    }
}

fn switch(text: &str) -> Result<bool, String> {
    let is = |words: [&str; 4]| words.contains(&text.to_lowercase().as_str());
    expect(
        is(["true", "yes", "on", "1"]).then_some(true).or(is(["false", "no", "off", "0"]).then_some(false)),
        text,
        "true or false",
    )
}

fn interval(text: &str) -> Result<Duration, String> {
    expect(Some(parse_duration(text)?).filter(|interval| *interval >= secs(1)), text, "at least 1s")
}

fn listen(text: &str) -> Result<Vec<SocketAddr>, String> {
    // The IPv6 wildcard takes IPv4 too. The second is for a host without IPv6.
    let everywhere = |port: u16| vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    let port = text.trim_start_matches(':').parse().ok().map(everywhere);
    expect(
        port.or_else(|| Some(vec![text.to_socket_addrs().ok()?.next()?])),
        text,
        "an address like :8080 or 127.0.0.1:8080",
    )
}

/// The console shows an account id with hyphens.
fn account(text: &str) -> Result<String, String> {
    let digits =
        Some(text.replace('-', "")).filter(|digits| digits.len() == 12 && digits.bytes().all(|b| b.is_ascii_digit()));
    expect(digits, text, "an AWS account id of 12 digits")
}

fn object_name(text: &str) -> Result<String, String> {
    expect(is_object_name(text).then(|| text.into()), text, "a Kubernetes name")
}

fn work_queue(text: &str) -> Result<Address, String> {
    match text.parse()? {
        Address::Sqs(address) if address.is_fifo() => Err(
            "a FIFO queue cannot be the work queue, because retries need a delay for each message and FIFO has none. \
             Use a standard queue; a FIFO queue can be given to --events"
                .into(),
        ),
        address => Ok(address),
    }
}
