//! What a kubeconfig, a zone and instances' tags say about a cluster's name and region.

use crate::model::{ClusterName, Instance};
use std::collections::BTreeSet;

#[derive(Debug, PartialEq)]
pub struct Place {
    pub name: Option<ClusterName>,
    pub region: Option<String>,
}

impl Place {
    /// `cluster` is the kubeconfig's name for it, and `login` the arguments of its exec plugin. A name that is neither
    /// the AWS CLI's nor eksctl's is somebody's own choice, and says nothing.
    pub fn of(cluster: &str, login: &[String], server: &str) -> Self {
        let (name, region) = of_arn(cluster).or_else(|| of_eksctl(cluster)).unzip();
        let name = name.or_else(|| argument(login, &["--cluster-name", "--cluster-id", "-i"]));
        let region = region.or_else(|| server.split_once(".eks.amazonaws.com")?.0.rsplit('.').next());
        Self { name: name.and_then(|name| name.parse().ok()), region: region.and_then(region_of) }
    }
}

fn of_arn(cluster: &str) -> Option<(&str, &str)> {
    let ["arn", _, "eks", region, _, resource] = cluster.split(':').collect::<Vec<_>>()[..] else { return None };
    Some((resource.strip_prefix("cluster/")?, region))
}

fn of_eksctl(cluster: &str) -> Option<(&str, &str)> {
    cluster.strip_suffix(".eksctl.io")?.rsplit_once('.')
}

fn argument<'a>(arguments: &'a [String], flags: &[&str]) -> Option<&'a str> {
    let mut words = arguments.iter().flat_map(|argument| argument.splitn(2, '='));
    words.find(|word| flags.contains(word))?;
    words.next()
}

/// A zone of any kind starts with its region, which ends with its first number.
pub fn region_of(zone: &str) -> Option<String> {
    let (letters, rest) = zone.split_at(zone.find(|c: char| c.is_ascii_digit())?);
    let number: String = rest.chars().take_while(char::is_ascii_digit).collect();
    let is_a_region = letters.ends_with('-') && letters.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    is_a_region.then(|| format!("{letters}{number}"))
}

pub fn only_owner<'a>(instances: impl Iterator<Item = &'a Instance>) -> Option<ClusterName> {
    let owners: BTreeSet<_> = instances.flat_map(|instance| &instance.owners).collect();
    owners.first().filter(|_| owners.len() == 1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tools_kubeconfig_gives_the_place() {
        let prod = Place { name: "prod".parse().ok(), region: Some("eu-west-1".into()) };
        let endpoint = "0A1B.gr7.eu-west-1.eks.amazonaws.com";
        for (cluster, login, server) in [
            ("arn:aws:eks:eu-west-1:123456789012:cluster/prod", "", "proxy"),
            ("prod.eu-west-1.eksctl.io", "", "proxy"),
            ("mine", "eks get-token --cluster-name prod --output json", endpoint),
            ("mine", "eks get-token --cluster-name=prod", endpoint),
            ("mine", "token -i prod", endpoint),
        ] {
            let login: Vec<_> = login.split_whitespace().map(String::from).collect();
            assert_eq!(Place::of(cluster, &login, server), prod, "{cluster} {login:?}");
        }
        assert_eq!(Place::of("prod", &[], "10.0.0.1:6443"), Place { name: None, region: None });
    }

    #[test]
    fn a_zone_of_each_kind_gives_its_region() {
        for (zone, region) in [
            ("us-west-2a", Some("us-west-2")),
            ("us-west-2-lax-1a", Some("us-west-2")),
            ("us-gov-east-1b", Some("us-gov-east-1")),
            ("use1-az1", None),
            ("", None),
        ] {
            assert_eq!(region_of(zone).as_deref(), region);
        }
    }
}
