//! What Karpenter, the CNI and the CSI driver leave in a region, with the tags that each really gives.

use super::Account;
use crate::support::{
    cluster::{CRDS, Cluster},
    until,
};
use aws_sdk_ec2::types::{
    IamInstanceProfileSpecification, InstanceMarketOptionsRequest, MarketType, Placement, RequestLaunchTemplateData,
    ResourceType, Tag, TagSpecification, VolumeType,
};
use serde_json::{Value, json};

pub const NODE_POOLS: &str = "/apis/karpenter.sh/v1/nodepools";
pub const NODE_CLASSES: &str = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses";
const CLASS: &str = "karpenter.k8s.aws/ec2nodeclass";

pub type Tags = Vec<(String, String)>;

pub struct Seed {
    pub ec2: aws_sdk_ec2::Client,
    pub iam: aws_sdk_iam::Client,
    eks: aws_sdk_eks::Client,
    region: String,
}

#[derive(Clone)]
pub struct Launch<'a> {
    pub kind: &'a str,
    pub spot: bool,
    pub profile: Option<&'a str>,
    pub tags: Tags,
}

impl Launch<'_> {
    pub fn of(cluster: &str) -> Self {
        Self { kind: "m5.large", spot: false, profile: None, tags: karpenters(cluster) }
    }
}

pub fn tags(pairs: &[(&str, &str)]) -> Tags {
    pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
}

/// What Terraform modules put on everything of a cluster.
pub fn owned_by(cluster: &str) -> Tags {
    tags(&[(&format!("kubernetes.io/cluster/{cluster}"), "owned")])
}

/// Of an instance or a launch template.
pub fn karpenters(cluster: &str) -> Tags {
    [
        owned_by(cluster),
        tags(&[("eks:eks-cluster-name", cluster), (CLASS, "default"), ("karpenter.sh/nodepool", "default")]),
    ]
    .concat()
}

pub fn of_profile(cluster: &str, region: &str) -> Tags {
    let own = tags(&[("eks:eks-cluster-name", cluster), (CLASS, "default"), ("topology.kubernetes.io/region", region)]);
    [owned_by(cluster), own].concat()
}

pub fn of_cni(cluster: Option<&str>, instance: &str) -> Tags {
    let named = cluster.map(|cluster| ("cluster.k8s.amazonaws.com/name", cluster));
    tags(&named.into_iter().chain([("node.k8s.amazonaws.com/instance_id", instance)]).collect::<Vec<_>>())
}

/// Of a trunk or branch interface.
pub fn of_trunk(cluster: &str) -> Tags {
    [owned_by(cluster), tags(&[("eks:eni:owner", "eks-vpc-resource-controller")])].concat()
}

fn tagged(kind: ResourceType, tags: Tags) -> TagSpecification {
    let tags = tags.into_iter().map(|(key, value)| Tag::builder().key(key).value(value).build());
    TagSpecification::builder().resource_type(kind).set_tags(Some(tags.collect())).build()
}

impl Account {
    pub async fn seed(&self, region: &str) -> Seed {
        self.seed_of(&self.id, region).await
    }

    pub async fn seed_of(&self, account: &str, region: &str) -> Seed {
        let config = self.config(account, region).await;
        let (ec2, iam) = (aws_sdk_ec2::Client::new(&config), aws_sdk_iam::Client::new(&config));
        Seed { ec2, iam, eks: aws_sdk_eks::Client::new(&config), region: region.into() }
    }
}

impl Seed {
    fn zone(&self) -> String {
        format!("{}a", self.region)
    }

    pub async fn instance(&self, launch: Launch<'_>) -> String {
        let spot = InstanceMarketOptionsRequest::builder().market_type(MarketType::Spot).build();
        let profile = launch.profile.map(|name| IamInstanceProfileSpecification::builder().name(name).build());
        let request = (self.ec2.run_instances().image_id("ami-12345678").min_count(1).max_count(1))
            .instance_type(launch.kind.into())
            .placement(Placement::builder().availability_zone(self.zone()).build())
            .set_instance_market_options(launch.spot.then_some(spot))
            .set_iam_instance_profile(profile)
            .tag_specifications(tagged(ResourceType::Instance, launch.tags));
        request.send().await.unwrap().instances()[0].instance_id().unwrap().into()
    }

    pub async fn template(&self, tags: Tags) -> String {
        self.template_named(&format!("karpenter.k8s.aws/{}", fastrand::u64(..)), tags).await
    }

    pub async fn template_named(&self, name: &str, tags: Tags) -> String {
        let request = (self.ec2.create_launch_template())
            .launch_template_name(name)
            .launch_template_data(RequestLaunchTemplateData::builder().image_id("ami-12345678").build())
            .tag_specifications(tagged(ResourceType::LaunchTemplate, tags));
        request.send().await.unwrap().launch_template.unwrap().launch_template_id.unwrap()
    }

    pub async fn role(&self, name: &str) {
        self.iam.create_role().role_name(name).assume_role_policy_document("{}").send().await.unwrap();
    }

    pub async fn profile(&self, name: &str, path: &str, role: &str, tags: Tags) -> String {
        let tag = |(key, value)| aws_sdk_iam::types::Tag::builder().key(key).value(value).build().unwrap();
        let request = self.iam.create_instance_profile().instance_profile_name(name).path(path);
        request.set_tags(Some(tags.into_iter().map(tag).collect())).send().await.unwrap();
        self.iam.add_role_to_instance_profile().instance_profile_name(name).role_name(role).send().await.unwrap();
        name.into()
    }

    /// As the CNI makes one. In that subnet, or else in one of the default VPC.
    pub async fn interface(&self, subnet: Option<&str>, tags: Tags) -> String {
        self.interface_described("aws-K8S-i-0123456789abcdef0", subnet, tags).await
    }

    pub async fn interface_described(&self, description: &str, subnet: Option<&str>, tags: Tags) -> String {
        let any = self.ec2.describe_subnets().send().await.unwrap().subnets()[0].subnet_id.clone().unwrap();
        let request = self.ec2.create_network_interface().subnet_id(subnet.unwrap_or(&any)).description(description);
        let made = request.tag_specifications(tagged(ResourceType::NetworkInterface, tags)).send().await.unwrap();
        made.network_interface.unwrap().network_interface_id.unwrap()
    }

    /// 100 GiB of gp3.
    pub async fn volume(&self, tags: Tags) -> String {
        let request = self.ec2.create_volume().availability_zone(self.zone()).size(100).volume_type(VolumeType::Gp3);
        request.tag_specifications(tagged(ResourceType::Volume, tags)).send().await.unwrap().volume_id.unwrap()
    }

    pub async fn eks_cluster(&self, name: &str) {
        let network = aws_sdk_eks::types::VpcConfigRequest::builder().build();
        let request = self.eks.create_cluster().name(name).role_arn("arn:aws:iam::123456789012:role/eks");
        request.resources_vpc_config(network).send().await.unwrap();
    }

    pub async fn delete_eks_cluster(&self, name: &str) {
        self.eks.delete_cluster().name(name).send().await.unwrap();
    }

    /// Those of `ids` that still exist, and if they are instances are not terminated.
    pub async fn existing<'a>(&self, ids: &[&'a String]) -> Vec<&'a String> {
        let reservations = self.ec2.describe_instances().send().await.unwrap().reservations.unwrap();
        let instances = reservations.iter().flat_map(|reservation| reservation.instances());
        let alive = instances.filter(|one| one.state().unwrap().name().unwrap().as_str() != "terminated");
        let templates = self.ec2.describe_launch_templates().max_results(200).send().await.unwrap();
        let interfaces = self.ec2.describe_network_interfaces().send().await.unwrap();
        let volumes = self.ec2.describe_volumes().send().await.unwrap();
        let profiles = self.iam.list_instance_profiles().send().await.unwrap();
        let all: Vec<_> = (alive.filter_map(|one| one.instance_id()))
            .chain(templates.launch_templates().iter().filter_map(|one| one.launch_template_id()))
            .chain(interfaces.network_interfaces().iter().filter_map(|one| one.network_interface_id()))
            .chain(volumes.volumes().iter().filter_map(|one| one.volume_id()))
            .chain(profiles.instance_profiles().iter().map(|one| one.instance_profile_name()))
            .collect();
        ids.iter().copied().filter(|id| all.contains(&id.as_str())).collect()
    }
}

impl Cluster {
    /// Definitions that take any fields.
    pub async fn install_nodepools_and_classes(&self) {
        for (collection, kind) in [(NODE_POOLS, "NodePool"), (NODE_CLASSES, "EC2NodeClass")] {
            let [_, _, group, _, plural] = collection.split('/').collect::<Vec<_>>()[..] else { unreachable!() };
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            let versions = [json!({"name": "v1", "served": true, "storage": true, "schema": schema})];
            let spec = json!({"group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural}, "versions": versions});
            self.create(CRDS, json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec})).await;
            until("the definition is served", async || self.get(collection).await.is_some()).await;
        }
    }

    pub async fn nodepool(&self, name: &str, group: &str, kind: &str) {
        let spec = json!({"template": {"spec": {"nodeClassRef": {"group": group, "kind": kind, "name": "default"}}}});
        let pool =
            json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec});
        self.create(NODE_POOLS, pool).await;
    }

    pub async fn node_class(&self, name: &str, spec: Value) {
        let metadata = json!({"name": name, "finalizers": ["karpenter.k8s.aws/termination"]});
        let class =
            json!({"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": metadata, "spec": spec});
        self.create(NODE_CLASSES, class).await;
    }

    pub async fn names(&self, collection: &str) -> Vec<String> {
        self.list(collection).await.iter().map(|object| object["metadata"]["name"].as_str().unwrap().into()).collect()
    }
}
