//! What the clusters of one account and region share at EC2: the rate limits and, with the same role, the calls.

use crate::{
    aws::{Buckets, Ec2},
    fleet::connector::Connector,
    telemetry::{Health, Metrics, Telemetry},
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};

/// A role's ARN and external id.
type Role = (Option<String>, Option<String>);

struct Place {
    buckets: Arc<Buckets>,
    by_role: BTreeMap<Role, Ec2>,
}

pub struct Accounts {
    /// By account and region.
    places: Mutex<BTreeMap<(String, String), Place>>,
    metrics: Arc<Metrics>,
}

impl Accounts {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { places: Mutex::default(), metrics }
    }

    pub fn ec2(&self, connector: &Connector, account: &str, region: &str) -> Ec2 {
        let (settings, mut places) = (&connector.settings, self.places.lock());
        let Place { buckets, by_role } = places
            .entry((account.into(), region.into()))
            .or_insert_with(|| Place { buckets: Buckets::new(settings.ending.share()), by_role: BTreeMap::new() });
        let role = (settings.access.role_arn.clone(), settings.access.external_id.clone());
        let first = by_role.entry(role).or_insert_with(|| {
            let health = Arc::new(Health::of(format!("account {account} in {region}")));
            let ec2 = connector.ec2_within(buckets.clone(), Telemetry { metrics: self.metrics.clone(), health });
            tokio::spawn(ec2.for_another_cluster().probe_while_down());
            ec2
        });
        first.for_another_cluster()
    }
}
