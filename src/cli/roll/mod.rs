//! `roll`: clear the way on drifted Nodes, a few at a time, and wait for Karpenter to replace them.

mod rollout;

use super::{
    output::{Format, Output, UNCHANGED, cell, count, json, print, say, span, table},
    preview::{Request, Stakes, agree_on},
    runner::Job,
    selection::{Name, Selection},
    session::{Purpose, Session},
};
use crate::{
    fleet::{Connector, Depth, DriftSurvey},
    model::{Cause, TimeExt, parse_duration, printable},
    policy::{Bar, Gate, Karpenter, Outlook, Refusal, RollDeadline, RollOrder, Rolling},
    report::{Drift, DriftState},
};
use anyhow::Context;
use rollout::Rollout;
use serde::Serialize;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub const EXAMPLES: &str = "Examples:
  # What it would do with each drifted Node
  nodeclaim-reaper roll --cluster-name prod --move-pods --dry-run

  # Roll one NodePool, three Nodes at a time
  nodeclaim-reaper roll --cluster-name prod --nodepool web --move-pods --roll-limit 3

  # After an hour, delete the claims that pods still hold
  nodeclaim-reaper roll --cluster-name prod --move-pods --deadline 1h

Ctrl-C lifts our cordons and puts detached pods back.";

#[derive(clap::Args)]
pub struct Args {
    /// NodeClaims, their Nodes or their instance ids. Without any, every drifted claim
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The time from now after which budgets and do-not-disrupt no longer hold a Node whose turn has come
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    deadline: Option<Duration>,
    /// Say what would become of each Node and pod, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// How long to go on in all. Without it, for as long as a Node is begun or replaced every roll-timeout
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

/// What the command means to do with one claim.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Intent<'a> {
    #[serde(flatten)]
    drift: &'a Drift,
    /// Whether its Node is cordoned.
    rolls: bool,
    plan: String,
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    let session = Session::open(connector, Purpose::Roll).await?;
    let survey = survey(&session, &args).await?;
    if survey.drifts.is_empty() {
        say("No drifted claim matches, other than any that is already terminating.");
        return args.output.show(&serde_json::json!({"nodes": [], "pods": []}), String::new);
    }
    session
        .cluster
        .read_karpenter()
        .await
        .map_err(|fault| Refusal::unanswered("whether Karpenter runs", &fault))
        .context(UNCHANGED)?;

    let intents = intents(&session, &survey, args.deadline);
    let jobs: Vec<_> = intents.iter().filter(|one| one.rolls).map(|one| Job::Claim(one.drift.claim.clone())).collect();
    let force = args.deadline.map_or(String::new(), |deadline| format!(", with a deadline in {}", span(deadline)));
    let limits = limits(&session.cluster.policy.rolling, &intents);
    let lead = format!("Of {}, this cordons {}, {limits}{force}.", count(intents.len(), "drifted Node"), jobs.len());
    let plans = table(
        ["NAME", "NODE", "PLAN"],
        intents.iter().map(|one| [one.drift.name.clone(), cell(one.drift.node.as_ref()), one.plan.clone()]),
    );
    if args.dry_run {
        say(lead);
        let stakes = Stakes::find(&session, &jobs, args.deadline).await?;
        return print(&match args.output.output {
            Format::Json => json(&serde_json::json!({"nodes": intents, "pods": stakes}))?,
            Format::Table if jobs.is_empty() => plans,
            Format::Table => format!("{plans}\n{}", stakes.as_text()),
        });
    }

    let request = Request {
        command: "roll",
        cause: Cause::Drifted,
        deadline: args.deadline,
        overrides_admission: false,
        yes: args.yes,
    };
    let (mut order, stakes) = agree_on(&session, &jobs, format!("{lead}\n\n{plans}").trim_end(), &request).await?;
    let deadline = order.deadline.take().zip(args.deadline);
    let deadline = deadline.map(|(at, span)| RollDeadline { at, span, shown: Arc::new(stakes.uids()) });
    order.roll = Some(RollOrder { began: session.cluster.clock.now(), deadline });
    // A moved pod may land on a Node that nothing held.
    let spared = intents.iter().filter(|one| !one.rolls && one.drift.state != DriftState::Waiting);
    let spared = spared.map(|one| one.drift.claim.meta.uid.clone()).collect();
    Rollout::new(&session.cluster, order, survey, spared).run(args.timeout).await
}

async fn survey(session: &Session, args: &Args) -> anyhow::Result<DriftSurvey> {
    let mut claims = session.cluster.cache.claims.all();
    Name::narrow(&args.names, &mut claims)?;
    for claim in claims.iter().filter(|claim| !args.names.is_empty() && claim.drifted_at().is_none()) {
        say(format_args!("Claim {} has not drifted, so it is left alone.", claim.meta.name));
    }
    claims.retain(|claim| !claim.is_terminating());
    args.selection.narrow(session.kube()?, &mut claims).await?;
    let depth = Depth::FixesForOrder(session.cluster.clock.now());
    let mut survey =
        session.cluster.survey_drift(claims, depth).await.context("nothing was changed: cannot survey the drift")?;
    if let Err(fault) = &survey.nodepools {
        return Err(Refusal::unanswered("what the NodePools' budgets allow", fault)).context(UNCHANGED);
    }
    survey.drifts.retain(|drift| args.selection.matches_any(&drift.blockers));
    Ok(survey)
}

/// A NodePool's own limit overrides the flag, and adds to the others.
fn limits(rolling: &Rolling, intents: &[Intent]) -> String {
    let claims = intents.iter().filter(|one| one.rolls).map(|one| &*one.drift.claim);
    let by_group: BTreeMap<_, _> = claims.map(|claim| (rolling.group(claim), rolling.rule(claim).limit)).collect();
    let in_words = |(group, limit): (Option<&str>, usize)| match group {
        Some(nodepool) => format!("{limit} at a time in NodePool {}", printable(nodepool)),
        None => format!("{limit} at a time"),
    };
    let parts: Vec<_> = by_group.into_iter().map(in_words).collect();
    if parts.is_empty() { in_words((None, rolling.cluster.limit)) } else { parts.join(" and ") }
}

/// In the order in which they would be begun.
fn intents<'a>(session: &Session, survey: &'a DriftSurvey, deadline: Option<Duration>) -> Vec<Intent<'a>> {
    let cluster = &session.cluster;
    let shown = Arc::new(survey.drifts.iter().flat_map(|drift| &drift.holds).map(|hold| hold.pod.clone()).collect());
    let began = cluster.clock.now();
    let order = RollOrder { began, deadline: deadline.map(|span| RollDeadline { at: began.plus(span), span, shown }) };
    let gate: Gate = cluster.gate(Some(&order));
    let begun = survey.drifts.iter().filter(|drift| drift.claim.is_rolling()).map(|drift| (drift, None));
    let intent = |(drift, bar): (&'a Drift, Option<Bar>)| {
        let rolls = matches!(bar, None | Some(Bar::PoolInUse));
        let plan = match (bar, Outlook::of_all(&drift.holds)) {
            _ if drift.state == DriftState::Rolling => "go on with its roll".into(),
            (Some(Bar::NotHeld), _) if drift.state == DriftState::Waiting && gate.karpenter != Karpenter::Expired => {
                "wait for Karpenter, and roll it if pods come to hold it".into()
            }
            (Some(bar), _) if !rolls => {
                format!("leave it: {}", rollout::why_left(drift, bar, gate).lines().next().unwrap_or_default())
            }
            (_, Some(Outlook::Stays)) => "cordon it, and delete it at the deadline".into(),
            (_, Some(Outlook::MayClear)) => "cordon it, and see whether its pods are let go".into(),
            (_, Some(Outlook::Clears) | None) => "cordon it, until its pods have ended or been moved".into(),
        };
        Intent { drift, rolls, plan }
    };
    begun.chain(cluster.line_up(survey, gate)).map(intent).collect()
}
