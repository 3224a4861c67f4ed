//! Reads every region of every account at once. What fails is noted, and stops nothing else.

use super::Regions;
use crate::{
    aws::{Account, EksCluster, Instances, PriceList, in_region},
    cli::{
        aim,
        cost::Cost,
        output::{progress_bar, say},
    },
    model::{Aim, Code, Fault, InstanceId, Price, Resource},
};
use aws_config::SdkConfig;
use futures::future::join_all;
use indicatif::ProgressBar;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};
use tokio::sync::Semaphore;

/// Each takes up to four connections.
const PARALLEL_REGIONS: usize = 40;

#[derive(Default)]
pub struct Audit {
    pub clusters: Vec<AuditedCluster>,
    pub failures: Vec<String>,
    pub accounts_read: usize,
    pub regions_read: usize,
}

pub struct AuditedCluster {
    pub account: String,
    /// The role through which the account was read.
    pub role: Option<String>,
    /// `None` for instance profiles whose tags name none.
    pub region: Option<String>,
    /// As the tags have it, which may be any text.
    pub name: String,
    pub eks: Eks,
    /// `None` where no context of the kubeconfig reaches it.
    pub orphans: Option<BTreeSet<InstanceId>>,
    pub aim: Aim,
    pub items: Vec<Item>,
}

pub enum Eks {
    Has(EksCluster),
    HasNone,
    NotAsked,
}

pub struct Item {
    pub resource: Resource,
    pub cost: Cost,
}

struct Reader<'a> {
    wanted: &'a Regions,
    prices: PriceList,
    slots: Semaphore,
    bar: ProgressBar,
    audit: Mutex<Audit>,
}

/// An account whose credentials work.
struct Opened {
    account: Account,
    id: String,
    role: Option<String>,
}

pub async fn gather(aws: &SdkConfig, wanted: &Regions, roles: &[String]) -> Audit {
    // Credentials work in one partition only.
    let own = match wanted {
        Regions::Named(names) if let (None, [first, ..]) = (aws.region(), &names[..]) => {
            Account::new(&in_region(aws, first))
        }
        Regions::Named(_) | Regions::All => Account::new(aws),
    };
    let slots = Semaphore::new(PARALLEL_REGIONS);
    let mut reader = Reader { wanted, prices: own.price_list(), slots, bar: progress_bar(), audit: Mutex::default() };
    reader.bar.enable_steady_tick(Duration::from_millis(120));
    // The roles come first, so that one in the caller's own account is the way in which that is read.
    let ways = roles.iter().map(Some).chain([None]);
    let mut accounts: Vec<_> = join_all(ways.map(|role| reader.open(&own, role))).await.into_iter().flatten().collect();
    let mut seen = BTreeSet::new();
    accounts.retain(|opened| seen.insert(opened.id.clone()));
    if let Some(first) = accounts.first() {
        // The caller may have no right but to assume the roles.
        reader.prices = first.account.price_list();
    }
    join_all(accounts.iter().map(|opened| reader.read_account(opened, !roles.is_empty()))).await;
    reader.bar.finish_and_clear();
    let mut audit = reader.audit.into_inner();
    audit.failures.sort();
    audit
}

impl Reader<'_> {
    fn or_note<T>(&self, place: &str, result: Result<T, Fault>) -> Option<T> {
        let note = |fault| {
            let (failure, failures) = (format!("{place}: {fault}"), &mut self.audit.lock().failures);
            if !failures.contains(&failure) {
                failures.push(failure);
            }
        };
        result.map_err(note).ok()
    }

    async fn open(&self, own: &Account, role: Option<&String>) -> Option<Opened> {
        let account = match role {
            Some(role) => own.assume(role).await,
            None => own.clone(),
        };
        let place = role.map_or("the AWS credentials".into(), |role| format!("role {role}"));
        let id = self.or_note(&place, account.id().await)?;
        Some(Opened { account, id, role: role.cloned() })
    }

    async fn read_account(&self, opened: &Opened, has_roles: bool) {
        let place = format!("account {}", opened.id);
        if has_roles
            && opened.role.is_none()
            && let Err(fault) = opened.account.regions().await
            && fault.code == Code::Denied
        {
            // They are only there to assume the roles with.
            return self.bar.suspend(|| say(format_args!("The credentials' own {place} is left out: {fault}")));
        }
        let regions = match self.wanted {
            Regions::Named(names) => Ok(names.clone()),
            Regions::All => opened.account.regions().await,
        };
        let Some(regions) = self.or_note(&place, regions) else { return };
        self.audit.lock().accounts_read += 1;
        self.bar.inc_length(regions.len() as u64);

        let iam = opened.account.iam();
        let read_regions = join_all(regions.iter().map(|region| self.read_region(opened, region)));
        let (profiles, resources) = tokio::join!(iam.profiles(), read_regions);
        let mut by_region: BTreeMap<_, _> = regions.iter().cloned().map(Some).zip(resources).collect();
        by_region.insert(None, vec![]);
        for profile in self.or_note(&place, profiles).unwrap_or_default() {
            if let Some(items) = by_region.get_mut(&profile.home_region().map(String::from)) {
                items.push(Item { cost: Cost::new(None, Price::NotBilled), resource: profile });
            }
        }
        let clusters = by_region.into_iter().flat_map(|(region, items)| group(opened, region, items));
        let clusters = join_all(clusters.map(|cluster| self.ask_eks(opened, cluster))).await;
        self.audit.lock().clusters.extend(clusters);
    }

    async fn read_region(&self, opened: &Opened, name: &str) -> Vec<Item> {
        let _slot = self.slots.acquire().await;
        let (region, place) = (opened.account.region(name), format!("{name} of account {}", opened.id));
        let (instances, templates, interfaces, volumes) = tokio::join!(
            region.instances(Instances::OfKarpenter),
            region.launch_templates(),
            region.network_interfaces(),
            region.volumes(),
        );
        self.audit.lock().regions_read += usize::from(instances.is_ok());
        let lists = [instances, templates, interfaces, volumes].map(|listed| self.or_note(&place, listed));
        let mut resources: Vec<_> = lists.into_iter().flatten().flatten().collect();
        resources.retain(|resource| resource.cluster().is_some() || resource.host().is_some());
        let prices = self.prices.of(&resources, &region).await;
        self.bar.inc(1);
        self.bar.set_message(place);
        let item = |(resource, price)| Item { cost: Cost::new(Some(&resource), price), resource };
        resources.into_iter().zip(prices).map(item).collect()
    }

    async fn ask_eks(&self, opened: &Opened, mut cluster: AuditedCluster) -> AuditedCluster {
        let Some(region) = &cluster.region else { return cluster };
        let _slot = self.slots.acquire().await;
        let answer = match cluster.name.parse() {
            Ok(name) => opened.account.region(region).eks_cluster(&name).await,
            Err(_) => Ok(None),
        };
        if let Some(answer) = self.or_note(&format!("{region} of account {}", opened.id), answer) {
            cluster.eks = answer.map_or(Eks::HasNone, Eks::Has);
        }
        cluster
    }
}

fn group(opened: &Opened, region: Option<String>, items: Vec<Item>) -> Vec<AuditedCluster> {
    let instances = items.iter().map(|item| &item.resource).filter(|resource| resource.instance().is_some());
    let hosts: BTreeMap<_, _> =
        instances.filter_map(|host| Some((host.id.clone(), host.cluster()?.to_owned()))).collect();
    let mut by_name = BTreeMap::<String, Vec<Item>>::new();
    for item in items.into_iter().filter(|item| !item.resource.is_terminated()) {
        let of_host = || hosts.get(item.resource.host()?.as_str()).cloned();
        if let Some(name) = item.resource.cluster().map(String::from).or_else(of_host) {
            by_name.entry(name).or_default().push(item);
        }
    }
    let cluster = |(name, items)| AuditedCluster {
        account: opened.id.clone(),
        role: opened.role.clone(),
        region: region.clone(),
        name,
        eks: Eks::NotAsked,
        orphans: None,
        aim: aim::of_profile(),
        items,
    };
    by_name.into_iter().map(cluster).collect()
}
