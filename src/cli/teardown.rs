//! `teardown`: end every Karpenter instance of a cluster that is being destroyed.

use super::{
    output::{Output, cell, count, say, table},
    preview::{Request, agree},
    runner::{Attended, Job, Runner},
    session::{Purpose, Session},
    sweep::Row,
};
use crate::{
    aws::Urgency,
    cluster::{
        Api, Call, Kube, Selection,
        errors::{is_answer, is_not_served},
    },
    fleet::{Cluster, Connector},
    model::{Cause, Claim, Fault, Instance, InstanceState, Node, TimeExt, parse_duration, printable},
    settings::Usage,
};
use anyhow::{Context, bail};
use serde_json::{Value, json};
use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub const EXAMPLES: &str = "Examples:
  # After Karpenter has been uninstalled
  nodeclaim-reaper teardown --cluster-name prod

  # After the API server is gone too
  nodeclaim-reaper teardown --cluster-name prod --no-cluster --account-id 123456789012 --yes";

const OTHER_OBJECTS: [(&str, &str); 2] =
    [("NodePool", "/apis/karpenter.sh/v1/nodepools"), ("EC2NodeClass", "/apis/karpenter.k8s.aws/v1/ec2nodeclasses")];

#[derive(clap::Args)]
pub struct Args {
    /// Go by tags alone and drain nothing, for when the API server is gone. Requires --account-id
    #[arg(long)]
    no_cluster: bool,
    /// With --no-cluster, go on although the kubeconfig's cluster has a live Karpenter with claims on these instances
    #[arg(long, requires = "no_cluster")]
    even_if_live: bool,
    /// The time from now after which budgets and do-not-disrupt no longer hold a Node
    #[arg(long, visible_alias = "drain-deadline", value_name = "DURATION", value_parser = parse_duration, default_value = "5m")]
    deadline: Duration,
    #[command(flatten)]
    attended: Attended,
    #[command(flatten)]
    output: Output,
}

struct Remains {
    claims: Vec<Arc<Claim>>,
    instances: Vec<Instance>,
}

impl Remains {
    async fn find(cluster: &Cluster) -> anyhow::Result<Self> {
        let mut instances =
            cluster.ec2.instances_of(&cluster.policy.cluster).await.context("cannot list the cluster's instances")?;
        instances.retain(|instance| instance.state != InstanceState::Terminated);
        Ok(Self { claims: cluster.fresh_claims().await.context("cannot list the claims")?, instances })
    }

    /// An instance that a claim stands for is left to that claim.
    fn jobs(&self) -> Vec<Job> {
        let orphans = self
            .instances
            .iter()
            .filter(|instance| !instance.is_claimed(&self.claims) && !instance.may_be_launching_for(&self.claims));
        let claims = self.claims.iter().filter(|claim| claim.is_ec2).cloned().map(Job::Claim);
        claims.chain(orphans.map(|instance| Job::Orphan(instance.id.clone()))).collect()
    }

    fn preview(&self, cluster: &Cluster, output: &Output) -> anyhow::Result<()> {
        let claims: Vec<_> = self.claims.iter().filter(|claim| claim.is_ec2).collect();
        let rows: Vec<_> = self.instances.iter().map(|instance| Row::of(instance, cluster)).collect();
        let named: Vec<_> =
            claims.iter().map(|claim| json!({"name": claim.meta.name, "instanceId": claim.instance()})).collect();
        output.show(&json!({"claims": named, "instances": rows}), || {
            let cells = claims
                .iter()
                .map(|claim| [claim.meta.name.clone(), cell(claim.instance()), cell(claim.node_name.as_ref())]);
            let claims = (!claims.is_empty()).then(|| table(["CLAIM", "INSTANCE", "NODE"], cells) + "\n");
            let instances = (!rows.is_empty()).then(|| table(Row::HEADER, rows.iter().map(Row::cells)) + "\n");
            claims.into_iter().chain(instances).collect()
        })
    }
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    if args.no_cluster && connector.settings.access.account_id.is_none() {
        bail!(Usage(
            "--no-cluster requires --account-id, since without a cluster nothing else confirms the account".into()
        ));
    }
    let purpose = if args.no_cluster { Purpose::TeardownWithoutCluster } else { Purpose::Teardown };
    let session = Session::open(connector, purpose).await?;
    let cluster = &session.cluster;
    let mut remains = Remains::find(cluster).await?;
    refuse_beside_karpenter(cluster, &remains, connector, &args).await?;
    let identity = cluster.identity().await.context("cannot confirm whose instances these are")?;
    if identity.mismatch().is_some() || !remains.instances.is_empty() && !identity.is_confirmed() {
        bail!("nothing was changed: {}", identity.doubt(&cluster.policy));
    }
    remains.preview(cluster, &args.output)?;
    let jobs = remains.jobs();
    let (deadline, yes) = (Some(args.deadline), args.attended.yes);
    let request = Request { command: "teardown", cause: Cause::Teardown, deadline, overrides_admission: true, yes };
    let mut order = request.order(&session, None);
    if !jobs.is_empty() {
        let claims = jobs.iter().filter(|job| matches!(job, Job::Claim(_))).count();
        let intent = format!(
            "This deletes {} and terminates {}.",
            count(claims, "claim"),
            count(remains.instances.len(), "instance")
        );
        order = agree(&session, &jobs, &intent, &request).await?;
        if !args.attended.yes {
            // The question may have waited for hours.
            refuse_beside_karpenter(cluster, &remains, connector, &args).await?;
        }
    }

    let mut runner = Runner::new(cluster, order, args.attended.timeout);
    let (mut tried, mut seen) = (BTreeSet::new(), BTreeSet::new());
    // Each round can uncover more, such as the instance of a claim that never recorded it.
    while runner.cut_short.is_none() {
        let mut jobs = remains.jobs();
        jobs.retain(|job| tried.insert(job.name()));
        // An instance whose claim has been tried is not tried again as an orphan.
        jobs.retain(|job| {
            let is_new_instance = job.instance().is_none_or(|id| seen.insert(id.clone()));
            is_new_instance || matches!(job, Job::Claim(_))
        });
        if jobs.is_empty() {
            name_leftovers(&remains, &runner, cluster).await;
            break;
        }
        runner.run(&jobs).await?;
        match Remains::find(cluster).await {
            Ok(found) => remains = found,
            Err(error) => {
                runner.leave("the final check".into(), &format!("{error:#}"));
                break;
            }
        }
    }
    let result = runner.conclude();
    if let Some(kube) = &session.kube {
        mention_others(kube).await;
    }
    result.inspect(|()| {
        say(format_args!(
            "No Karpenter instance of cluster {} is left in {}.",
            cluster.policy.cluster, cluster.policy.region
        ))
    })
}

async fn refuse_beside_karpenter(
    cluster: &Cluster,
    remains: &Remains,
    connector: &Connector,
    args: &Args,
) -> anyhow::Result<()> {
    if args.no_cluster {
        return if args.even_if_live { Ok(()) } else { refuse_a_live_cluster(cluster, remains, connector).await };
    }
    let lease = cluster
        .api
        .freshest_lease(&connector.settings.karpenter.karpenter_lease)
        .await
        .context("cannot tell whether Karpenter is running")?;
    if let Some(lease) = lease.filter(|lease| lease.is_fresh(cluster.clock.now())) {
        bail!(
            "Karpenter is running and would launch replacements. Uninstall it or scale it to zero first; \
             if you just have, its Lease expires at {}",
            lease.at.plus(lease.lasts).whole()
        );
    }
    Ok(())
}

/// `--no-cluster` drains nothing, so it must not be aimed at a cluster that is at work.
async fn refuse_a_live_cluster(cluster: &Cluster, remains: &Remains, connector: &Connector) -> anyhow::Result<()> {
    let settings = &connector.settings;
    let kube = match connector.kube().await {
        Ok(kube) => kube,
        Err(usage) if settings.access.context.is_some() || settings.access.kubeconfig.is_some() => bail!(usage),
        Err(_) => return Ok(()),
    };
    let claims: Vec<_> = match kube.claims().await {
        Ok(claims) => claims.into_iter().map(Arc::new).collect(),
        Err(fault) if is_answer(&fault) => bail!(
            "nothing was changed: the cluster at {} is reachable and its claims cannot be read ({fault}). \
             Correct that, or pass --even-if-live to end the instances undrained",
            kube.server
        ),
        Err(fault) => {
            say(format_args!("The kubeconfig's cluster at {} shows no claims: {fault}", kube.server));
            return Ok(());
        }
    };
    let claimed = remains.instances.iter().filter(|instance| instance.is_claimed(&claims)).count();
    if claimed == 0 {
        return Ok(());
    }
    let karpenter = match kube.freshest_lease(&settings.karpenter.karpenter_lease).await {
        Ok(lease) if lease.is_some_and(|lease| lease.is_fresh(cluster.clock.now())) => "is running".into(),
        Ok(_) => return Ok(()),
        Err(fault) => format!("may be running ({fault})"),
    };
    bail!(
        "nothing was changed: the cluster at {} is reachable and has claims on {}, and its Karpenter {karpenter}. \
         Stop Karpenter and leave out --no-cluster, or pass --even-if-live to end them undrained",
        kube.server,
        count(claimed, "instance")
    )
}

async fn name_leftovers(remains: &Remains, runner: &Runner<'_>, cluster: &Cluster) {
    for claim in remains.claims.iter().filter(|claim| claim.is_ec2) {
        let why = format!("still exists, with finalizers [{}]", claim.meta.finalizers.join(", "));
        runner.leave(Job::Claim(claim.clone()).name(), &why);
    }
    let own_claims: Vec<_> =
        remains.claims.iter().filter(|claim| claim.is_ec2).filter_map(|claim| claim.instance()).collect();
    for instance in remains.instances.iter().filter(|instance| !own_claims.contains(&&instance.id)) {
        // The list may lag behind an instance that was seen terminated.
        let description = cluster.ec2.describe(&instance.id, None, Urgency::Prompt).await;
        if !description.is_ok_and(|(description, _)| {
            description.instance().is_some_and(|instance| instance.state == InstanceState::Terminated)
        }) {
            runner.leave(Job::Orphan(instance.id.clone()).name(), &format!("still {}", instance.state));
        }
    }
}

/// Their finalizers can hang the removal of the CRDs, but they do not bill, so they are only mentioned.
async fn mention_others(kube: &Kube) {
    let mut names = vec![];
    let mut mention = |kinds: &str, found: Result<Vec<String>, Fault>| match found {
        Ok(found) => names.extend(found),
        Err(fault) if is_not_served(&fault) => {}
        Err(fault) => say(format_args!("Whether any {kinds} remain is unknown: {fault}")),
    };
    for (kind, path) in OTHER_OBJECTS {
        let name =
            |object: &Value| format!("{kind} {}", printable(object["metadata"]["name"].as_str().unwrap_or_default()));
        let objects = kube.list(Call::LIST, path, Selection::All).await;
        mention(&format!("{kind} objects"), objects.map(|objects| objects.iter().map(name).collect()));
    }
    let foreign =
        |claim: &Claim| (!claim.is_ec2).then(|| format!("NodeClaim {} (not of an EC2NodeClass)", claim.meta.name));
    mention("other claims", kube.claims().await.map(|claims| claims.iter().filter_map(foreign).collect()));
    let held = |node: &Node| node.meta.has_finalizer().then(|| format!("Node {}", node.meta.name));
    mention("Nodes", kube.nodes().await.map(|nodes| nodes.iter().filter_map(held).collect()));
    if !names.is_empty() {
        say(format_args!("Other Karpenter objects remain: {}.", names.join(", ")));
    }
}
