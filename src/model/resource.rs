//! What a cluster has in AWS, and what each kind's tags prove about whose it is.

use super::{Instance, InstanceId, InstanceState, read_time};
use jiff::Timestamp;
use serde::Serialize;
use std::collections::BTreeMap;

pub const NODE_CLASS: &str = "karpenter.k8s.aws/ec2nodeclass";
pub const CNI_CLUSTER: &str = "cluster.k8s.amazonaws.com/name";
pub const CNI_INSTANCE: &str = "node.k8s.amazonaws.com/instance_id";
pub const TRUNK_OWNER: &str = "eks:eni:owner";
const CNI_HANDS_OFF: &str = "node.k8s.amazonaws.com/no_manage";
const LAUNCHED_FROM: &str = "aws:ec2launchtemplate:id";

/// All that a cluster can leave behind, in AWS and in its API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
pub enum Kind {
    Instance,
    NodeClaim,
    Node,
    NodePool,
    LaunchTemplate,
    InstanceProfile,
    NetworkInterface,
    #[serde(rename = "EC2NodeClass")]
    #[strum(serialize = "EC2NodeClass")]
    NodeClass,
    Volume,
}

/// Its texts are as AWS has them, since calls are made with them.
#[derive(Clone, Debug)]
pub struct Resource {
    /// For an instance profile, its name.
    pub id: String,
    pub created: Option<Timestamp>,
    pub tags: BTreeMap<String, String>,
    pub detail: Detail,
}

#[derive(Clone, Debug)]
pub enum Detail {
    Instance {
        instance: Instance,
        offering: Offering,
        profile_arn: Option<String>,
    },
    LaunchTemplate {
        name: String,
    },
    InstanceProfile {
        arn: String,
        path: String,
        roles: Vec<String>,
    },
    /// One that is detached.
    NetworkInterface {
        description: String,
    },
    /// One that is detached.
    Volume {
        kind: String,
        gibibytes: u32,
        zone: String,
    },
}

/// What an instance's price depends on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offering {
    pub kind: String,
    pub zone: String,
    pub capacity: Capacity,
    /// Such as `Linux/UNIX`.
    pub platform: String,
    pub tenancy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Capacity {
    OnDemand,
    Spot,
    Reserved,
    CapacityBlock,
}

impl Resource {
    pub fn kind(&self) -> Kind {
        match self.detail {
            Detail::Instance { .. } => Kind::Instance,
            Detail::LaunchTemplate { .. } => Kind::LaunchTemplate,
            Detail::InstanceProfile { .. } => Kind::InstanceProfile,
            Detail::NetworkInterface { .. } => Kind::NetworkInterface,
            Detail::Volume { .. } => Kind::Volume,
        }
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.get(key).map(String::as_str)
    }

    pub fn instance(&self) -> Option<&Instance> {
        if let Detail::Instance { instance, .. } = &self.detail { Some(instance) } else { None }
    }

    pub fn is_terminated(&self) -> bool {
        self.instance().is_some_and(|instance| instance.state == InstanceState::Terminated)
    }

    /// The cluster whose Karpenter, CNI or CSI driver made it. `None` where the tags do not say, or disagree.
    pub fn cluster(&self) -> Option<&str> {
        let further_keys: &[&str] = match &self.detail {
            Detail::Instance { instance, .. } => {
                return instance.owners.first().map(String::as_str).filter(|_| instance.nodepool.is_some());
            }
            Detail::NetworkInterface { .. } if self.is_trunk_or_branch() => &[CNI_CLUSTER],
            Detail::NetworkInterface { .. } => return self.tag(CNI_CLUSTER),
            // Terraform modules give the cluster's tag to their own templates and profiles too.
            Detail::LaunchTemplate { .. } | Detail::InstanceProfile { .. } if self.tag(NODE_CLASS).is_none() => {
                return None;
            }
            Detail::LaunchTemplate { .. } | Detail::InstanceProfile { .. } => {
                &["eks:eks-cluster-name", "karpenter.k8s.aws/cluster"]
            }
            Detail::Volume { .. } => &["eks:eks-cluster-name", "KubernetesCluster", "ebs.csi.aws.com/cluster-name"],
        };
        let owners = self.tags.iter().filter(|(_, value)| *value == "owned");
        let owners = owners.filter_map(|(key, _)| key.strip_prefix("kubernetes.io/cluster/"));
        the_one(owners.chain(further_keys.iter().filter_map(|key| self.tag(key))))
    }

    /// For a network interface: whether it serves security groups for pods.
    pub fn is_trunk_or_branch(&self) -> bool {
        self.tag(TRUNK_OWNER).is_some()
    }

    /// Why the user may have made it. Tags prove nothing: people copy them, and the CNI tags whatever is attached.
    pub fn may_be_the_users(&self) -> Option<&'static str> {
        let unless = |is_proved: bool, why| (!is_proved).then_some(why);
        match &self.detail {
            Detail::Instance { .. } | Detail::Volume { .. } => None,
            Detail::LaunchTemplate { name } => unless(
                name.strip_prefix("karpenter.k8s.aws/").is_some_and(is_hash),
                "its name is not one that Karpenter gives",
            ),
            Detail::InstanceProfile { path, .. } => {
                let has_its_name = self.cluster().is_some_and(|cluster| is_karpenters_profile(&self.id, cluster));
                let has_its_path = path == "/" || path.starts_with("/karpenter/");
                unless(has_its_name && has_its_path, "its name or path is not one that Karpenter gives")
            }
            Detail::NetworkInterface { .. } if self.tag(CNI_HANDS_OFF).is_some_and(|value| value != "false") => {
                Some("it is tagged no_manage")
            }
            Detail::NetworkInterface { description } => unless(
                description.starts_with(if self.is_trunk_or_branch() { "aws-k8s-" } else { "aws-K8S-" }),
                "its description is not one that the CNI gives",
            ),
        }
    }

    /// For an instance profile, which IAM shows in every region: that of its cluster.
    pub fn home_region(&self) -> Option<&str> {
        let Detail::InstanceProfile { path, .. } = &self.detail else { return None };
        let in_path = path.strip_prefix("/karpenter/").and_then(|rest| rest.split_once('/')).map(|(region, _)| region);
        the_one(self.tag("topology.kubernetes.io/region").into_iter().chain(in_path))
    }

    /// For a network interface: the instance for which the CNI made it.
    pub fn host(&self) -> Option<InstanceId> {
        self.tag(CNI_INSTANCE)?.parse().ok()
    }

    /// Whether this instance was launched from that template, or has that profile.
    pub fn uses(&self, other: &Self) -> bool {
        match (&self.detail, &other.detail) {
            (Detail::Instance { .. }, Detail::LaunchTemplate { .. }) => self.tag(LAUNCHED_FROM) == Some(&other.id),
            (Detail::Instance { profile_arn, .. }, Detail::InstanceProfile { arn, .. }) => {
                profile_arn.as_ref() == Some(arn)
            }
            _ => false,
        }
    }

    /// EC2 does not say when a network interface was made, but the CNI does.
    pub fn created_at(&self) -> Option<Timestamp> {
        self.created.or_else(|| read_time(self.tag("node.k8s.amazonaws.com/createdAt")?))
    }
}

/// Whether that cluster's Karpenter would give an instance profile this name.
pub fn is_karpenters_profile(name: &str, cluster: &str) -> bool {
    name.rsplit_once('_').is_some_and(|(start, end)| start == cluster && is_hash(end))
}

/// Karpenter's are of 64 bits, in decimal. All but one in 18 million are longer than a date or an account id.
fn is_hash(text: &str) -> bool {
    text.len() > 12 && text.parse::<u64>().is_ok()
}

fn the_one<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let first = names.next()?;
    names.all(|name| name == first).then_some(first)
}
