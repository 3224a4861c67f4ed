//! What blocks have cost, summed from records. It keeps a little of each distinct record, and nothing of other lines.

use crate::model::{Reason, Return, TimeExt, printable, secs};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub enum CostsBy {
    Owner,
    Namespace,
    Nodepool,
}

/// A record, or a line of the log that may have one. Values that a later release adds are read as text.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Line<'a> {
    #[serde(borrow)]
    termination: Option<Box<Line<'a>>>,
    schema_version: Option<u32>,
    #[serde(borrow)]
    id: Cow<'a, str>,
    level: Option<IgnoredAny>,
    node_pool: Option<String>,
    times: Times,
    blocked_by: Vec<String>,
    held: Vec<Held>,
    forced_pods: Vec<String>,
    moved_pods: Vec<String>,
    pod_owners: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct Times {
    deleted: Option<Timestamp>,
    drained: Option<Timestamp>,
    terminating: Option<Timestamp>,
    gone: Option<Timestamp>,
    released: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Held {
    namespace: String,
    owner: Option<String>,
    seconds: u64,
    from: Option<Timestamp>,
    #[serde(default)]
    returns: Vec<Return>,
}

impl Held {
    /// The start and end of each time that it held the claim.
    fn spans(&self) -> Vec<(Timestamp, Timestamp)> {
        let first = Return { at: self.from.unwrap_or_default(), seconds_before: 0 };
        let totals = self.returns.iter().map(|next| next.seconds_before).chain([self.seconds]);
        let span = |(start, total): (&Return, u64)| {
            (start.at, start.at.plus(secs(total.saturating_sub(start.seconds_before))))
        };
        [&first].into_iter().chain(&self.returns).zip(totals).map(span).collect()
    }
}

/// What one record adds to one row.
#[derive(Default)]
struct Share {
    /// `None` where it has not held the Node.
    seconds: Option<u64>,
    moved: u64,
    forced: u64,
}

struct Counted {
    is_final: bool,
    is_recent: bool,
    shares: Box<[(Option<String>, Share)]>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    /// `None` where the records do not say.
    pub key: Option<String>,
    pub nodes_held: u64,
    pub hours_held: f64,
    pub pods_moved: u64,
    pub pods_forced: u64,
}

#[derive(Default)]
pub struct LineCounts {
    pub repeats: usize,
    /// Of the fleet's log, with no record.
    pub others: usize,
    pub unreadable: usize,
}

pub struct Costs {
    by: CostsBy,
    since: Option<Timestamp>,
    records: HashMap<Box<str>, Counted>,
    pub lines: LineCounts,
}

impl Costs {
    pub fn new(by: CostsBy, since: Option<Timestamp>) -> Self {
        Self { by, since, records: HashMap::new(), lines: LineCounts::default() }
    }

    /// Says whether it could be read.
    pub fn add(&mut self, line: &[u8]) -> bool {
        // kubectl and log stores put a pod's name or a time in front.
        let json = line.iter().position(|byte| *byte == b'{').map(|start| &line[start..]);
        let read = json.and_then(|json| serde_json::from_slice::<Line>(json).ok());
        match read.map(|mut line| line.termination.take().map_or(line, |record| *record)) {
            Some(record) if record.schema_version == Some(1) && !record.id.is_empty() => self.count(&record),
            Some(other) if other.level.is_some() => self.lines.others += 1,
            None if line.trim_ascii().is_empty() => {}
            Some(_) | None => {
                self.lines.unreadable += 1;
                return false;
            }
        }
        true
    }

    /// Of records with one id, the one with the release counts.
    fn count(&mut self, record: &Line) {
        let Times { deleted, terminating, gone, released, .. } = record.times;
        if let Some(known) = self.records.get(&*record.id) {
            self.lines.repeats += 1;
            if known.is_final || released.is_none() {
                return;
            }
        }
        let ended = released.or(gone).or(terminating).or(deleted);
        let counted =
            Counted { is_final: released.is_some(), is_recent: ended >= self.since, shares: self.shares(record) };
        self.records.insert(record.id.as_ref().into(), counted);
    }

    fn shares(&self, record: &Line) -> Box<[(Option<String>, Share)]> {
        let key = |namespace: Option<&str>, owner: Option<&String>| match self.by {
            CostsBy::Owner => owner.cloned(),
            CostsBy::Namespace => namespace.map(Into::into),
            CostsBy::Nodepool => record.node_pool.clone(),
        };
        let key_of_pod = |pod: &String| key(pod.split('/').next(), record.pod_owners.get(pod));
        let mut shares = BTreeMap::<_, Share>::new();
        // Where holds of one row overlap, the time counts once.
        let spans = record.held.iter().flat_map(|held| held.spans().into_iter().map(move |span| (span, held)));
        let (mut spans, mut counted_until) = (Vec::from_iter(spans), BTreeMap::new());
        spans.sort_by_key(|(span, _)| *span);
        for ((start, end), held) in spans {
            let key = key(Some(&held.namespace), held.owner.as_ref());
            let until = counted_until.entry(key.clone()).or_insert(start);
            *shares.entry(key).or_default().seconds.get_or_insert(0) += end.after(start.max(*until)).as_secs();
            *until = end.max(*until);
        }
        if let Some(seconds) = record.unaccounted_hold() {
            shares.entry(key(None, None)).or_default().seconds = Some(seconds);
        }
        record.moved_pods.iter().for_each(|pod| shares.entry(key_of_pod(pod)).or_default().moved += 1);
        record.forced_pods.iter().for_each(|pod| shares.entry(key_of_pod(pod)).or_default().forced += 1);
        shares.into_iter().collect()
    }

    /// How many distinct ones have been read, and how many of those are recent enough to count.
    pub fn records(&self) -> (usize, usize) {
        (self.records.len(), self.records.values().filter(|counted| counted.is_recent).count())
    }

    /// The most hours first.
    pub fn rows(&self) -> Vec<Cost> {
        let mut sums = BTreeMap::<_, (Cost, u64)>::new();
        for (key, share) in self.records.values().filter(|counted| counted.is_recent).flat_map(|one| &one.shares) {
            let (cost, seconds) = sums.entry(key).or_default();
            cost.nodes_held += u64::from(share.seconds.is_some());
            cost.pods_moved += share.moved;
            cost.pods_forced += share.forced;
            *seconds = seconds.saturating_add(share.seconds.unwrap_or(0));
        }
        let row = |(key, (cost, seconds)): (&Option<String>, (Cost, u64))| Cost {
            key: key.as_deref().map(printable),
            hours_held: (seconds as f64 / 36.0).round() / 100.0,
            ..cost
        };
        let mut rows: Vec<_> = sums.into_iter().map(row).collect();
        rows.sort_by(|a, b| b.hours_held.total_cmp(&a.hours_held));
        rows
    }
}

impl Line<'_> {
    /// An earlier release's record says that a tenant held the claim, but not who. Its whole drain then counts.
    fn unaccounted_hold(&self) -> Option<u64> {
        let is_tenants = |reason: &String| reason.parse().is_ok_and(Reason::is_tenants_choice);
        let Times { deleted, drained, terminating, gone, .. } = self.times;
        let drain = deleted.zip(drained.or(terminating).or(gone)).map(|(start, end)| end.after(start).as_secs());
        (self.held.is_empty() && self.blocked_by.iter().any(is_tenants)).then_some(drain.unwrap_or(0))
    }
}
