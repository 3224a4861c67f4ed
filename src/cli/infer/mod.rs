//! Finds the cluster's name and region where the settings leave them out, and says how.

mod clues;

use super::output::say;
use crate::{
    cluster::{Kube, kubeconfig},
    fleet::Connector,
    model::{ClusterName, Provider},
    settings::{Settings, Usage},
    telemetry::Telemetry,
};
use anyhow::Context;
use clues::Place;

const KUBECONFIG: &str = "the kubeconfig";
const NO_NAME: &str = "--cluster-name is not set, and cannot be inferred";

/// A value, and where it is from.
type Inferred<T> = Option<(T, &'static str)>;

pub async fn connector(settings: Settings) -> anyhow::Result<Connector> {
    let is_named = settings.cluster().is_ok();
    // With no name given, the shell's region may be meant for another cluster.
    let given =
        if is_named { Connector::new(settings, Telemetry::default()).await } else { Connector::without_aws(settings) };
    if given.region().is_ok() {
        return Ok(given);
    }
    let kube = match given.kube().await {
        Ok(kube) => kube,
        // The command will name what is missing.
        Err(_) if is_named => return Ok(given),
        Err(error) => return Err(error.context(NO_NAME)),
    };
    let providers = kube.some_providers().await;
    let mut settings = given.settings;
    let access = &settings.access;
    let written = kubeconfig::names(access.kubeconfig.as_deref(), access.context.as_deref());
    let place = Place::of(&written.cluster, &written.login, &kube.server);

    let of_zone = providers.iter().flatten().find_map(|provider| clues::region_of(provider.zone()?));
    let region =
        of_zone.map(|region| (region, "its instances' zone")).or(place.region.map(|region| (region, KUBECONFIG)));
    if let Some((region, source)) = region.filter(|_| access.region.is_none()) {
        say(format_args!("Inferred --region {region} from {source}."));
        (settings.access.region, settings.queue_region) = (Some(region.clone()), Some(region));
    }
    let mut connector = Connector::new(settings, Telemetry::default()).await;
    if !is_named {
        let found = match providers {
            Ok(providers) => name(&kube, place.name, &providers, &connector).await,
            // With the name, `doctor` can go on to say why.
            Err(_) if place.name.is_some() => place.name.map(|name| (name, KUBECONFIG)),
            Err(fault) => return Err(fault).context(format!("{NO_NAME}: cannot read the cluster at {}", kube.server)),
        };
        let (name, source) = found.ok_or_else(|| {
            Usage("--cluster-name is required: neither Karpenter, the kubeconfig nor an instance's tags tell it".into())
        })?;
        say(format_args!("Inferred --cluster-name {name} from {source}."));
        connector.settings.general.cluster_name = Some(name);
    }
    Ok(connector)
}

/// Karpenter's own setting comes first, since that is what it tags instances with.
async fn name(
    kube: &Kube,
    in_kubeconfig: Option<ClusterName>,
    providers: &[Provider],
    connector: &Connector,
) -> Inferred<ClusterName> {
    if let Some(name) = kube.karpenter_variable("CLUSTER_NAME").await.and_then(|name| name.parse().ok()) {
        return Some((name, "Karpenter's settings"));
    }
    if let Some(name) = in_kubeconfig {
        return Some((name, KUBECONFIG));
    }
    connector.region().ok()?;
    let wanted: Vec<_> =
        providers.iter().filter_map(|provider| Some((provider.instance()?, provider.zone()))).collect();
    let descriptions = connector.ec2().describe_all(&wanted).await;
    let instances = descriptions.iter().flatten().filter_map(|description| description.instance());
    Some((clues::only_owner(instances)?, "its instances' tags"))
}
