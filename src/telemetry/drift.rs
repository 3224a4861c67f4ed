//! The gauges of drifted claims, which the leader sets after each survey.

use super::{Metrics, metrics::OTHERS};
use crate::{
    model::{TimeExt, is_object_name},
    report::{Drift, DriftState},
};
use jiff::Timestamp;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};
use strum::VariantNames;

/// Beyond this many, those with the youngest drift share one series.
const MOST_SERIES: usize = 200;

#[derive(Clone, Copy, Default)]
struct Held {
    claims: i64,
    oldest: i64,
}

impl Held {
    fn and(self, other: Self) -> Self {
        Self { claims: self.claims + other.claims, oldest: self.oldest.max(other.oldest) }
    }
}

impl Metrics {
    pub fn show_drift(&self, drifts: &[Drift], now: Timestamp) {
        for state in DriftState::VARIANTS {
            let count = drifts.iter().filter(|drift| <&str>::from(drift.state) == *state).count();
            self.drifted.with_label_values(&[state]).set(count as i64);
        }
        let mut series = BTreeMap::<[&str; 3], Held>::new();
        for drift in drifts.iter().filter(|drift| drift.state == DriftState::Held) {
            let one = Held { claims: 1, oldest: now.after(drift.drifted_at).as_secs() as i64 };
            let causes = drift.blockers.iter().map(|blocker| (label(&blocker.namespace), blocker.reason.into()));
            for (namespace, reason) in causes.collect::<BTreeSet<_>>() {
                let held = series.entry([label(&drift.node_pool), namespace, reason]).or_default();
                *held = held.and(one);
            }
        }
        let mut series: Vec<_> = series.into_iter().collect();
        series.sort_by_key(|(_, held)| Reverse(held.oldest));
        let others = series.split_off(MOST_SERIES.min(series.len())).into_iter().map(|(_, held)| held);
        series.push(([OTHERS; 3], others.fold(Held::default(), Held::and)));
        self.drift_held.reset();
        self.oldest_held_drift.reset();
        for (labels, held) in series {
            self.drift_held.with_label_values(&labels).set(held.claims);
            self.oldest_held_drift.with_label_values(&labels).set(held.oldest);
        }
    }
}

fn label(name: &Option<String>) -> &str {
    name.as_deref().filter(|name| is_object_name(name)).unwrap_or_default()
}
