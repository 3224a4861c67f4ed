//! Counts the orphans of the clusters that the kubeconfig reaches.

use super::gather::{AuditedCluster, Eks};
use crate::{
    cli::{aim, output::say},
    cluster::{Api, Kube, NoKubeconfig, kubeconfig},
    fleet::Connector,
    model::{Claim, Fault, Instance, InstanceId, Kind, Node, printable},
    policy::Survey,
};
use futures::future::join_all;
use jiff::Timestamp;
use std::{collections::BTreeSet, sync::Arc};

struct Reached {
    context: Option<String>,
    server: String,
    claims: Vec<Arc<Claim>>,
    /// Of its claims and Nodes.
    instances: BTreeSet<InstanceId>,
    /// Those that its Karpenter has made, by which it is known while it has no instance.
    profiles: BTreeSet<String>,
}

/// The claims are listed after the instances were, or a launch in between would look like a leak.
pub async fn count(clusters: &mut [AuditedCluster], connector: &Connector) -> anyhow::Result<()> {
    let access = &connector.settings.access;
    if access.context.is_some()
        || access.kubeconfig.is_some() && kubeconfig::contexts(access.kubeconfig.as_deref()).is_empty()
    {
        connector.kube().await?;
    }
    if clusters.is_empty() {
        return Ok(());
    }
    let reached = join_all(contexts(clusters, connector).into_iter().map(|context| reach(context, connector))).await;
    for cluster in clusters {
        let instances = instances(cluster);
        let is_it = |reached: &&Reached| {
            instances.iter().any(|instance| reached.instances.contains(&instance.id))
                || cluster.items.iter().any(|item| reached.profiles.contains(&item.resource.id))
                || matches!(&cluster.eks, Eks::Has(eks) if eks.is_at(&reached.server))
        };
        if let (Some(reached), Ok(name), Some(region)) =
            (reached.iter().flatten().find(is_it), cluster.name.parse(), &cluster.region)
        {
            let survey = Survey::take(
                &instances,
                &reached.claims,
                &connector.settings.policy_of(&name, region),
                Timestamp::now(),
            );
            cluster.orphans = Some(survey.orphans.into_iter().map(|orphan| orphan.id).collect());
            (cluster.aim.kubeconfigs, cluster.aim.context) = (aim::kubeconfigs(connector), reached.context.clone());
        }
    }
    Ok(())
}

fn instances(cluster: &AuditedCluster) -> Vec<Instance> {
    cluster.items.iter().filter_map(|item| item.resource.instance().cloned()).collect()
}

/// The current one, and those that are named after a cluster. Trying any other could start a login for nothing.
fn contexts(clusters: &[AuditedCluster], connector: &Connector) -> Vec<Option<String>> {
    let access = &connector.settings.access;
    if access.context.is_some() {
        return vec![access.context.clone()];
    }
    // As `aws eks update-kubeconfig` and eksctl write them, or plainly.
    let is_named = |text: &str| text.split(['/', '@', '.']).any(|word| clusters.iter().any(|found| found.name == word));
    let named = kubeconfig::contexts(access.kubeconfig.as_deref()).into_iter();
    let named = named.filter(|(context, cluster)| is_named(context) || is_named(cluster));
    named.map(|(context, _)| Some(context)).chain([None]).collect()
}

async fn reach(context: Option<String>, connector: &Connector) -> Option<Reached> {
    let kube = connect(context, connector).await?;
    let unreadable = |fault: Fault| say(format_args!("No orphans are counted at {}: {fault}", printable(&kube.server)));
    let (claims, nodes) = tokio::try_join!(kube.claims(), kube.nodes()).map_err(unreadable).ok()?;
    let instances = claims.iter().filter_map(Claim::instance).chain(nodes.iter().filter_map(Node::instance));
    let classes = kube.karpenter_objects(Kind::NodeClass).await.unwrap_or_default();
    Some(Reached {
        context: kube.context,
        profiles: classes.iter().filter_map(|class| class.own_profile().map(Into::into)).collect(),
        instances: instances.cloned().collect(),
        claims: claims.into_iter().map(Arc::new).collect(),
        server: kube.server,
    })
}

async fn connect(context: Option<String>, connector: &Connector) -> Option<Kube> {
    let name = context.as_deref().map_or("the current context".into(), |name| format!("context {}", printable(name)));
    let setting = connector.settings.access.kubeconfig.as_deref();
    let kube = Kube::connect(setting, context.as_deref(), connector.telemetry.clone()).await;
    if let Some(error) = kube.as_ref().err().filter(|error| !error.is::<NoKubeconfig>()) {
        say(format_args!("No orphans are counted in {name}: {error}"));
    }
    kube.ok()
}
