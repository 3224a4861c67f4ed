//! `terminate`: finish claims now.

use super::{
    output::{Output, cell, count, say, span},
    preview::{Request, Stakes, agree},
    runner::{Attended, Job, Runner},
    selection::Selection,
    session::{Purpose, Session},
    status::stories,
};
use crate::{
    fleet::Connector,
    model::{Cause, InstanceId, parse_duration, printable},
    policy::answered,
    settings::Usage,
};
use anyhow::{Context, bail, ensure};
use std::time::Duration;

pub const EXAMPLES: &str = "Examples:
  # Drain it, terminate its instance, and release it once EC2 says terminated
  nodeclaim-reaper terminate default-x7k2p --cluster-name prod

  # The same, where a budget never opens: start each held pod's replacement first
  nodeclaim-reaper terminate default-x7k2p --cluster-name prod --move-pods

  # See which pods a deadline would override, on every claim that one team holds
  nodeclaim-reaper terminate -n payments --cluster-name prod --deadline 10m --dry-run

  # After two minutes, stop waiting for budgets and do-not-disrupt
  nodeclaim-reaper terminate i-0a1b2c3d4e5f60718 --cluster-name prod --deadline 2m --yes

A selection picks only among claims that are already being deleted, or among those that are named.";

#[derive(clap::Args)]
pub struct Args {
    /// NodeClaims, their Nodes or their instance ids, or the id of one orphan
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Every claim that is being deleted and is blocked
    #[arg(long, conflicts_with = "names")]
    all_blocked: bool,
    /// The time from now after which budgets and do-not-disrupt no longer hold a Node, unless its claim has an earlier deadline
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    deadline: Option<Duration>,
    /// List each pod at stake and when it would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    attended: Attended,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    if args.names.is_empty() && args.selection.is_empty() && !args.all_blocked {
        bail!(Usage("say what to terminate: a name, a selection or --all-blocked".into()));
    }
    let session = Session::open(connector, if args.dry_run { Purpose::Read } else { Purpose::End }).await?;
    let jobs = jobs(&session, &args).await?;
    let force = args.deadline.map_or(String::new(), |deadline| format!(", with a deadline in {}", span(deadline)));
    let names: Vec<_> = jobs.iter().map(Job::name).collect();
    let intent = match &names[..] {
        [] => "No claim matches.".into(),
        [name] => format!("This drains and terminates {name}{force}."),
        _ => format!("This drains and terminates {}{force}:\n  {}", count(names.len(), "claim"), names.join("\n  ")),
    };
    if args.dry_run || jobs.is_empty() {
        say(intent);
        let stakes = Stakes::find(&session, &jobs, args.deadline).await?;
        return args.output.show(&stakes, || if jobs.is_empty() { String::new() } else { stakes.as_text() });
    }

    let Attended { timeout, yes } = args.attended;
    let request = Request {
        command: "terminate",
        cause: Cause::Operator,
        deadline: args.deadline,
        overrides_admission: true,
        yes,
    };
    let order = agree(&session, &jobs, &intent, &request).await?;
    let mut runner = Runner::new(&session.cluster, order, timeout);
    runner.run(&jobs).await?;
    runner.conclude()
}

async fn jobs(session: &Session, args: &Args) -> anyhow::Result<Vec<Job>> {
    let mut claims = if args.names.is_empty() { session.cluster.cache.terminating() } else { vec![] };
    for name in &args.names {
        let subject = session.find(name)?;
        let Some(claim) = subject.claim else {
            let is_alone = args.names.len() == 1 && args.selection.is_empty();
            let id = subject.instance.filter(|_| is_alone).with_context(|| {
                let sweep = cell(session.cluster.policy.aimed_command(&["sweep", "--terminate"]));
                format!("{} has no NodeClaim. Name one orphan alone, or use: {sweep}", printable(name))
            })?;
            return orphan(session, id).await.map(|job| vec![job]);
        };
        ensure!(claim.is_ec2, "claim {} is not of an EC2NodeClass, so it is left alone", claim.meta.name);
        if claims.iter().all(|known| known.meta.uid != claim.meta.uid) {
            claims.push(claim);
        }
    }
    args.selection.narrow(session.kube()?, &mut claims).await?;
    if args.all_blocked || args.selection.is_by_blocker() {
        let stories = stories(&session.cluster, &claims).await;
        if let Some(error) = stories.iter().find_map(|story| story.error.as_ref()) {
            bail!("nothing was changed: cannot tell what blocks each claim: {error}");
        }
        let mut stories = stories.iter();
        claims.retain(|_| {
            stories.next().is_some_and(|story| story.blockers.iter().any(|found| args.selection.matches(found)))
        });
    }
    Ok(claims.into_iter().map(Job::Claim).collect())
}

/// The same rules as for a sweep, but for the limit on their number.
async fn orphan(session: &Session, id: InstanceId) -> anyhow::Result<Job> {
    let cluster = &session.cluster;
    let survey = answered("whether it has a claim", cluster.survey().await)?;
    let is_orphan = survey.orphans.iter().any(|orphan| orphan.id == id) || survey.shutting_down.contains(&id);
    ensure!(
        is_orphan,
        "{id} has no NodeClaim, and is no orphan either: it is gone, lacks cluster {}'s tags, or was launched too \
         recently to tell. `nodeclaim-reaper status {id}` says more",
        cluster.policy.cluster
    );
    let identity = answered("whose instance this is", cluster.identity().await)?;
    ensure!(identity.is_confirmed(), "{id} may not be an orphan: {}", identity.doubt(&cluster.policy));
    Ok(Job::Orphan(id))
}
