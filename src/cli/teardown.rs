//! `teardown`: end every Karpenter instance of a cluster that is being destroyed.

use super::{
    finish::{Attended, Finisher, Job},
    output::{Output, cell, count, say, table},
    session::{Purpose, Session, connect},
    sweep::Row,
};
use crate::{
    cloud::Urgency,
    cluster::{Api, Kube, Selection},
    settings::{Settings, Usage},
    termination::{Cause, Claim, Instance, Order, State, TimeExt, parse_duration},
    text::printable,
    worker::Engine,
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
    async fn find(engine: &Engine) -> anyhow::Result<Self> {
        let mut instances =
            engine.cloud.instances_of(&engine.policy.cluster).await.context("cannot list the cluster's instances")?;
        instances.retain(|instance| instance.state != State::Terminated);
        Ok(Self { claims: engine.fresh_claims().await.context("cannot list the claims")?, instances })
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

    fn preview(&self, engine: &Engine, output: &Output) -> anyhow::Result<()> {
        let claims: Vec<_> = self.claims.iter().filter(|claim| claim.is_ec2).collect();
        let rows: Vec<_> = self.instances.iter().map(|instance| Row::of(instance, engine)).collect();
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

pub async fn run(settings: Settings, args: Args) -> anyhow::Result<()> {
    if args.no_cluster && settings.account_id.is_none() {
        bail!(Usage(
            "--no-cluster requires --account-id, since without a cluster nothing else confirms the account".into()
        ));
    }
    let session = Session::open(&settings, Purpose::Teardown { cluster: !args.no_cluster }).await?;
    let engine = &session.engine;
    let mut remains = Remains::find(engine).await?;
    refuse_beside_karpenter(engine, &remains, &settings, &args).await?;
    let identity = engine.identity().await.context("cannot confirm whose instances these are")?;
    if identity.mismatch().is_some() || !remains.instances.is_empty() && !identity.is_confirmed() {
        bail!("nothing was changed: {}", identity.doubt(&engine.policy));
    }
    remains.preview(engine, &args.output)?;
    let jobs = remains.jobs();
    if !jobs.is_empty() {
        let claims = jobs.iter().filter(|job| matches!(job, Job::Claim(_))).count();
        let intent = format!(
            "This deletes {} and terminates {}.",
            count(claims, "claim"),
            count(remains.instances.len(), "instance")
        );
        session.confirm(&intent, args.attended.yes).await?;
        if !args.attended.yes {
            // The question may have waited for hours.
            refuse_beside_karpenter(engine, &remains, &settings, &args).await?;
        }
    }

    let order = Order {
        cause: Cause::Teardown,
        deadline: Some(engine.clock.now().plus(args.deadline)),
        overrides_admission: true,
    };
    let mut finisher = Finisher::new(engine, order, args.attended.timeout);
    let (mut tried, mut seen) = (BTreeSet::new(), BTreeSet::new());
    // Each round can uncover more, such as the instance of a claim that never recorded it.
    while finisher.cut_short.is_none() {
        let jobs: Vec<_> = (remains.jobs().into_iter())
            .filter(|job| {
                tried.insert(job.name())
                    && job.instance().is_none_or(|id| seen.insert(id.clone()) || matches!(job, Job::Claim(_)))
            })
            .collect();
        if jobs.is_empty() {
            name_leftovers(&remains, &finisher, engine).await;
            break;
        }
        finisher.run(&jobs).await?;
        match Remains::find(engine).await {
            Ok(found) => remains = found,
            Err(error) => {
                finisher.leave("the final check".into(), &format!("{error:#}"));
                break;
            }
        }
    }
    let result = finisher.conclude();
    if let Some(kube) = &session.kube {
        mention_others(kube).await;
    }
    result.inspect(|()| {
        say(format_args!(
            "No Karpenter instance of cluster {} is left in {}.",
            engine.policy.cluster, engine.policy.region
        ))
    })
}

async fn refuse_beside_karpenter(
    engine: &Engine,
    remains: &Remains,
    settings: &Settings,
    args: &Args,
) -> anyhow::Result<()> {
    if args.no_cluster {
        return if args.even_if_live { Ok(()) } else { refuse_a_live_cluster(engine, remains, settings).await };
    }
    let lease = engine
        .api
        .freshest_lease(&settings.karpenter_lease)
        .await
        .context("cannot tell whether Karpenter is running")?;
    if let Some(lease) = lease.filter(|lease| lease.is_fresh(engine.clock.now())) {
        bail!(
            "Karpenter is running and would launch replacements. Uninstall it or scale it to zero first; \
             if you just have, its Lease expires at {}",
            lease.at.plus(lease.lasts).whole()
        );
    }
    Ok(())
}

/// `--no-cluster` drains nothing, so it must not be aimed at a cluster that is at work.
async fn refuse_a_live_cluster(engine: &Engine, remains: &Remains, settings: &Settings) -> anyhow::Result<()> {
    let kube = match connect(settings).await {
        Ok(kube) => kube,
        Err(usage) if settings.context.is_some() || settings.kubeconfig.is_some() => bail!(usage),
        Err(_) => return Ok(()),
    };
    let claims: Vec<_> = match kube.claims().await {
        Ok(claims) => claims.into_iter().map(Arc::new).collect(),
        Err(fault) if crate::classify::is_answer(&fault) => bail!(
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
    let karpenter = match kube.freshest_lease(&settings.karpenter_lease).await {
        Ok(lease) if lease.is_some_and(|lease| lease.is_fresh(engine.clock.now())) => "is running".into(),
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

async fn name_leftovers(remains: &Remains, finisher: &Finisher<'_>, engine: &Engine) {
    for claim in remains.claims.iter().filter(|claim| claim.is_ec2) {
        let why = format!("still exists, with finalizers [{}]", claim.meta.finalizers.join(", "));
        finisher.leave(Job::Claim(claim.clone()).name(), &why);
    }
    let own_claims: Vec<_> =
        remains.claims.iter().filter(|claim| claim.is_ec2).filter_map(|claim| claim.instance()).collect();
    for instance in remains.instances.iter().filter(|instance| !own_claims.contains(&&instance.id)) {
        // The list may lag behind an instance that was seen terminated.
        let sighting = engine.cloud.sight(&instance.id, None, Urgency::Prompt).await;
        if !sighting
            .is_ok_and(|(sighting, _)| sighting.instance().is_some_and(|instance| instance.state == State::Terminated))
        {
            finisher.leave(Job::Orphan(instance.id.clone()).name(), &format!("still {}", instance.state));
        }
    }
}

/// Their finalizers can hang the removal of the CRDs, but they do not bill, so they are only mentioned.
async fn mention_others(kube: &Kube) {
    let mut names = vec![];
    for (kind, path) in OTHER_OBJECTS {
        let objects: Vec<Value> = kube.list("list", path, Selection::All).await.unwrap_or_default();
        names.extend(
            objects
                .iter()
                .filter_map(|object| Some(format!("{kind} {}", printable(object["metadata"]["name"].as_str()?)))),
        );
    }
    let foreign = kube.claims().await.unwrap_or_default().into_iter().filter(|claim| !claim.is_ec2);
    names.extend(foreign.map(|claim| format!("NodeClaim {} (not of an EC2NodeClass)", claim.meta.name)));
    let nodes = kube.nodes().await.unwrap_or_default();
    names.extend(nodes.iter().filter(|node| node.meta.is_held()).map(|node| format!("Node {}", node.meta.name)));
    if !names.is_empty() {
        say(format_args!("Other Karpenter objects remain: {}.", names.join(", ")));
    }
}
