//! What Karpenter, the CNI and the CSI driver keep in one region's EC2.

use super::{
    account::ask,
    sdk::{PAGE_SIZE, WholeAnswer, convert, filter, of_cluster, time},
};
use crate::model::{
    CNI_CLUSTER, CNI_INSTANCE, Capacity, ClusterName, Detail, Fault, InstanceId, NODE_CLASS, NODEPOOL, Offering,
    Resource, TRUNK_OWNER, if_found, printable,
};
use aws_config::SdkConfig;
use aws_sdk_ec2::types::{self, InstanceLifecycleType, Tag};
use std::collections::BTreeMap;

/// The most that a filter takes, and the most launch templates on a page.
const MOST_VALUES: usize = 200;
const NOT_TERMINATED: [&str; 5] = ["pending", "running", "shutting-down", "stopping", "stopped"];

pub struct Region {
    pub name: String,
    pub(super) ec2: aws_sdk_ec2::Client,
    pub(super) eks: aws_sdk_eks::Client,
}

pub enum Instances<'a> {
    OfKarpenter,
    OfCluster(&'a ClusterName),
    WithIds(&'a [InstanceId]),
    /// Those that were launched from one of these templates, or have one of these profiles.
    Using(&'a [&'a Resource]),
}

fn tags(tags: &[Tag]) -> BTreeMap<String, String> {
    tags.iter().filter_map(|tag| Some((tag.key()?.into(), tag.value().unwrap_or_default().into()))).collect()
}

impl Region {
    pub(super) fn new(name: &str, aws: &SdkConfig) -> Self {
        let ec2 = aws_sdk_ec2::config::Builder::from(aws).interceptor(WholeAnswer).build();
        Self { name: name.into(), ec2: aws_sdk_ec2::Client::from_conf(ec2), eks: aws_sdk_eks::Client::new(aws) }
    }

    /// Terminated ones are among them for about an hour.
    pub async fn instances(&self, which: Instances<'_>) -> Result<Vec<Resource>, Fault> {
        let queries = match which {
            Instances::OfKarpenter => vec![vec![filter("tag-key", &[NODEPOOL])]],
            Instances::OfCluster(name) => vec![of_cluster(name)],
            Instances::WithIds(ids) => {
                let ids: Vec<_> = ids.iter().map(InstanceId::as_str).collect();
                ids.chunks(MOST_VALUES).map(|some| vec![filter("instance-id", some)]).collect()
            }
            Instances::Using([]) => vec![],
            Instances::Using(_) => vec![vec![filter("instance-state-name", &NOT_TERMINATED)]],
        };
        let is_wanted = |instance: &Result<Resource, Fault>| match (&which, instance) {
            (Instances::Using(used), Ok(instance)) => used.iter().any(|used| instance.uses(used)),
            _ => true,
        };
        let mut found = vec![];
        for filters in queries {
            let request = self.ec2.describe_instances().set_filters(Some(filters)).max_results(PAGE_SIZE);
            // A page at a time, since the SDK's instances are large.
            let all_pages = async {
                let mut pages = request.into_paginator().send();
                while let Some(page) = pages.try_next().await? {
                    let instances = page.reservations().iter().flat_map(|group| group.instances()).map(instance);
                    found.extend(instances.filter(is_wanted));
                }
                Ok(())
            };
            ask("ec2:DescribeInstances", all_pages).await?;
        }
        found.into_iter().collect()
    }

    pub async fn launch_templates(&self) -> Result<Vec<Resource>, Fault> {
        let request = self.ec2.describe_launch_templates().filters(filter("tag-key", &[NODE_CLASS]));
        let all = request.max_results(MOST_VALUES as i32).into_paginator().items().send().try_collect();
        let read = |raw: types::LaunchTemplate| {
            let (created, tags) = (raw.create_time().and_then(time), tags(raw.tags()));
            let detail = Detail::LaunchTemplate { name: raw.launch_template_name.unwrap_or_default() };
            Some(Resource { id: raw.launch_template_id?, created, tags, detail })
        };
        Ok(ask("ec2:DescribeLaunchTemplates", all).await?.into_iter().filter_map(read).collect())
    }

    /// The detached ones that the CNI has tagged, and detached trunks and branches.
    pub async fn network_interfaces(&self) -> Result<Vec<Resource>, Fault> {
        let request = self.ec2.describe_network_interfaces().filters(filter("status", &["available"]));
        let all = request.max_results(PAGE_SIZE).into_paginator().items().send().try_collect();
        let read = |raw: types::NetworkInterface| {
            let tags = tags(raw.tag_set());
            let is_cnis = [CNI_CLUSTER, CNI_INSTANCE, TRUNK_OWNER].iter().any(|key| tags.contains_key(*key));
            let id = raw.network_interface_id.filter(|_| is_cnis && raw.requester_managed != Some(true))?;
            let detail = Detail::NetworkInterface { description: raw.description.unwrap_or_default() };
            Some(Resource { id, created: None, tags, detail })
        };
        Ok(ask("ec2:DescribeNetworkInterfaces", all).await?.into_iter().filter_map(read).collect())
    }

    /// The detached ones.
    pub async fn volumes(&self) -> Result<Vec<Resource>, Fault> {
        let request = self.ec2.describe_volumes().filters(filter("status", &["available"]));
        let all = request.max_results(PAGE_SIZE).into_paginator().items().send().try_collect();
        let read = |raw: types::Volume| {
            let detail = Detail::Volume {
                kind: printable(raw.volume_type().map_or("", |kind| kind.as_str())),
                gibibytes: raw.size().unwrap_or_default().unsigned_abs(),
                zone: printable(raw.availability_zone().unwrap_or_default()),
            };
            let (created, tags) = (raw.create_time().and_then(time), tags(raw.tags()));
            Some(Resource { id: raw.volume_id?, created, tags, detail })
        };
        Ok(ask("ec2:DescribeVolumes", all).await?.into_iter().filter_map(read).collect())
    }

    pub async fn delete_launch_template(&self, id: &str) -> Result<(), Fault> {
        let call = self.ec2.delete_launch_template().launch_template_id(id).send();
        if_found(ask("ec2:DeleteLaunchTemplate", call).await).map(drop)
    }

    /// EC2 refuses if it has been attached since it was listed.
    pub async fn delete_network_interface(&self, id: &str) -> Result<(), Fault> {
        let call = self.ec2.delete_network_interface().network_interface_id(id).send();
        if_found(ask("ec2:DeleteNetworkInterface", call).await).map(drop)
    }
}

fn instance(raw: &types::Instance) -> Result<Resource, Fault> {
    let instance = convert(raw)?;
    let placement = raw.placement();
    let offering = Offering {
        kind: instance.kind.clone(),
        zone: printable(placement.and_then(|placement| placement.availability_zone()).unwrap_or_default()),
        capacity: match raw.instance_lifecycle() {
            Some(InstanceLifecycleType::Spot) => Capacity::Spot,
            Some(InstanceLifecycleType::CapacityBlock) => Capacity::CapacityBlock,
            _ if raw.capacity_reservation_id().is_some() => Capacity::Reserved,
            _ => Capacity::OnDemand,
        },
        platform: printable(raw.platform_details().unwrap_or(if raw.platform().is_some() {
            "Windows"
        } else {
            "Linux/UNIX"
        })),
        tenancy: printable(
            placement.and_then(|placement| placement.tenancy()).map_or("default", |tenancy| tenancy.as_str()),
        ),
    };
    let profile_arn = raw.iam_instance_profile().and_then(|profile| profile.arn()).map(Into::into);
    Ok(Resource {
        id: instance.id.to_string(),
        created: instance.launched,
        tags: tags(raw.tags()),
        detail: Detail::Instance { instance, offering, profile_arn },
    })
}
