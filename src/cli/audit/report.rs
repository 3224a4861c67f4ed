//! What an audit has found, as rows and as text.

use super::gather::{AuditedCluster, Eks, Item};
use crate::{
    cli::{
        cost::{self, Cost},
        output::{count, span, table},
    },
    model::{ClusterName, Detail, Kind, NODE_CLASS, NODEPOOL, Remedy, TimeExt, printable, secs},
};
use jiff::Timestamp;
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row<'a> {
    account: &'a str,
    region: Option<String>,
    cluster: String,
    eks: &'a str,
    kind: Kind,
    id: String,
    name: Option<String>,
    r#type: Option<String>,
    state: Option<String>,
    created: Option<Timestamp>,
    age_seconds: Option<u64>,
    node_pool: Option<String>,
    node_class: Option<String>,
    orphan: Option<bool>,
    #[serde(flatten)]
    cost: &'a Cost,
    teardown: Option<Remedy>,
}

pub fn columns() -> Vec<&'static str> {
    let place = ["account", "region", "cluster", "eks"];
    let resource = ["kind", "id", "name", "type", "state", "created", "ageSeconds", "nodePool", "nodeClass", "orphan"];
    [&place[..], &resource, &Cost::COLUMNS, &["teardown"]].concat()
}

pub fn most_costly_first(mut clusters: Vec<AuditedCluster>) -> Vec<AuditedCluster> {
    for cluster in &mut clusters {
        cluster.items.sort_by_key(|item| (item.resource.kind(), item.resource.id.clone()));
        cluster.items.sort_by(|a, b| cost::hourly([&b.cost]).total_cmp(&cost::hourly([&a.cost])));
    }
    clusters.sort_by_key(|cluster| (cluster.account.clone(), cluster.region.clone(), cluster.name.clone()));
    clusters.sort_by(|a, b| cost::hourly(b.costs()).total_cmp(&cost::hourly(a.costs())));
    clusters
}

impl AuditedCluster {
    fn costs(&self) -> impl Iterator<Item = &Cost> + Clone {
        self.items.iter().map(|item| &item.cost)
    }

    fn in_eks(&self) -> &str {
        match &self.eks {
            Eks::Has(cluster) => &cluster.status,
            Eks::HasNone => "unknown to EKS",
            Eks::NotAsked => "EKS not asked",
        }
    }

    fn place(&self) -> String {
        let region = self.region.as_deref().map_or("an unknown region".into(), printable);
        format!("{} in {region} of account {}", printable(&self.name), self.account)
    }

    /// With its region and name. `None` where the tags hold no name that a command would take.
    fn command(&self, command: &str, further: &[&str]) -> Option<Remedy> {
        let name = self.name.parse::<ClusterName>().ok().filter(|name| !name.as_str().starts_with('-'))?;
        let place = [command, "--cluster-name", name.as_str(), "--region", self.region.as_ref()?];
        Remedy::reaper(&[&place, further].concat())?.aimed(&self.aim)
    }

    /// For one that nothing shows to be at work, and that has something which a teardown removes.
    fn teardown(&self) -> Option<Remedy> {
        let is_suspect = match &self.eks {
            Eks::HasNone => true,
            Eks::Has(cluster) => cluster.is_defunct(),
            Eks::NotAsked => false,
        };
        let has_more_than_volumes = self.items.iter().any(|item| item.resource.kind() != Kind::Volume);
        let further = ["--account-id", &self.account, "--no-cluster", "--all"];
        self.command("teardown", &further).filter(|_| is_suspect && self.orphans.is_none() && has_more_than_volumes)
    }

    fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let teardown = self.teardown();
        self.items.iter().map(move |item| self.row(item, teardown.clone()))
    }

    fn row<'a>(&'a self, Item { resource, cost }: &'a Item, teardown: Option<Remedy>) -> Row<'a> {
        let (tag, instance) = (|key| resource.tag(key).map(printable), resource.instance());
        Row {
            account: &self.account,
            region: self.region.as_deref().map(printable),
            cluster: printable(&self.name),
            eks: self.in_eks(),
            kind: resource.kind(),
            id: printable(&resource.id),
            name: tag("Name"),
            r#type: match &resource.detail {
                Detail::Volume { kind, gibibytes, .. } => Some(format!("{kind} {gibibytes} GiB")),
                _ => instance.map(|instance| instance.kind.clone()),
            },
            state: instance.map(|instance| instance.state.to_string()),
            created: resource.created_at(),
            age_seconds: resource.created_at().map(|created| Timestamp::now().after(created).as_secs()),
            node_pool: tag(NODEPOOL),
            node_class: tag(NODE_CLASS),
            orphan: instance.zip(self.orphans.as_ref()).map(|(instance, orphans)| orphans.contains(&instance.id)),
            cost,
            teardown,
        }
    }
}

pub fn rows(clusters: &[AuditedCluster]) -> Vec<Row<'_>> {
    clusters.iter().flat_map(AuditedCluster::rows).collect()
}

pub fn as_text(clusters: &[AuditedCluster]) -> String {
    let cells = |row: Row| {
        let [capacity, hourly, monthly] = row.cost.cells();
        let state = if row.orphan == Some(true) { Some("orphan".into()) } else { row.state };
        let age = row.age_seconds.map(|age| span(secs(age)));
        let [kind, state, age] = [row.r#type, state, age].map(Option::unwrap_or_default);
        [format!("  {}", row.kind), row.id, kind, state, capacity, age, hourly, monthly]
    };
    let section = |cluster: &AuditedCluster| {
        let orphans = cluster.orphans.as_ref().map_or(String::new(), |all| format!(", {}", count(all.len(), "orphan")));
        let header = ["  KIND", "ID", "TYPE", "STATE", "CAPACITY", "AGE", "$/HOUR", "$/MONTH"];
        let rows = table(header, cluster.rows().map(cells));
        let rows: String = rows.lines().map(|line| format!("{}\n", line.trim_end())).collect();
        format!("{}: {}{orphans}; {}\n{rows}\n", cluster.place(), cluster.in_eks(), cost::total(cluster.costs()))
    };
    clusters.iter().map(section).collect()
}

/// The commands to run next.
pub fn advice(clusters: &[AuditedCluster]) -> String {
    let list = |heading: &str, command: fn(&AuditedCluster) -> Option<Remedy>| {
        let entry = |cluster: &AuditedCluster| {
            let role =
                cluster.role.as_ref().map_or(String::new(), |role| format!("  # with the credentials of {role}"));
            Some(format!("  {}{role}\n", command(cluster)?))
        };
        let entries: String = clusters.iter().filter_map(entry).collect();
        if entries.is_empty() { entries } else { format!("\n{heading}\n{entries}") }
    };
    let sweep = |cluster: &AuditedCluster| {
        cluster.orphans.as_ref().filter(|orphans| !orphans.is_empty())?;
        cluster.command("sweep", &["--terminate"])
    };
    list("To end the orphans:", sweep)
        + &list(
            "A cluster that is unknown to EKS may be self-managed. For one that has gone:",
            AuditedCluster::teardown,
        )
}
