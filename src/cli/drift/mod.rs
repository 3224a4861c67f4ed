//! `drift`: the drifted claims, and all that keeps Karpenter from each.

mod reader;
mod text;

use super::{
    clusters::{AllClusters, Clusters, Keyed},
    groups::{self, By, Member},
    markdown::Output,
    output::{cell, count, say, span},
    selection::Selection,
    session::Session,
};
use crate::{
    fleet::Depth,
    model::{TimeExt, parse_duration},
    report::{Drift, DriftState},
};
use anyhow::ensure;
use jiff::Timestamp;
use reader::Reader;
use std::time::Duration;

pub const EXAMPLES: &str = "Examples:
  # After a new AMI: which Nodes still have the old one, and why
  nodeclaim-reaper drift --owner-label team

  # Whose pods hold the most, in all clusters together
  nodeclaim-reaper drift --config clusters.toml --all-clusters --by owner --owner-label team

  # Follow a roll
  nodeclaim-reaper drift --watch

  # In CI. It exits 1 if a Node has been out of date for two weeks
  nodeclaim-reaper drift --max-age 14d

States:
  waiting       Nothing keeps Karpenter from it
  held          Karpenter will not begin on it
  rolling       We have cordoned it, so that its pods leave
  terminating   It has been deleted. `nodeclaim-reaper status` has the rest";

#[derive(clap::Args)]
pub struct Args {
    /// A NodeClaim, a Node or an instance id
    #[arg(conflicts_with = "all_clusters")]
    name: Option<String>,
    /// Count the blockers by this, in place of listing claims
    #[arg(long, ignore_case = true)]
    by: Option<By>,
    /// Exit 1 if a listed claim has been drifted for longer than this
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_age: Option<Duration>,
    /// Go on showing each change: redrawn on a terminal, and a line for each in a pipe
    #[arg(short, long, conflicts_with_all = ["by", "max_age", "all_clusters"])]
    watch: bool,
    #[command(flatten)]
    pub all: AllClusters,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(clusters: &Clusters, args: Args) -> anyhow::Result<()> {
    args.by.map(|by| by.check(clusters)).transpose()?;
    if args.watch {
        return Reader::open(&clusters.connector, &args).await?.follow().await;
    }
    let (found, unread) = clusters.read(async |connector| Reader::open(connector, &args).await?.once().await).await?;
    let (claims, current) = found.iter().fold((0, 0), |sums, found| (sums.0 + found.claims, sums.1 + found.current));
    for found in &found {
        found.warnings.iter().for_each(|warning| say(format_args!("warning: {}{warning}", found.lead())));
    }
    let drifts = Keyed::flatten(found.into_iter().map(|Keyed { cluster, item }| Keyed { cluster, item: item.drifts }));
    let now = Timestamp::now();
    let age = |drift: &Drift| now.after(drift.drifted_at);

    match args.by {
        Some(by) => {
            let groups = groups::of(&drifts, by, |drift| Member {
                name: Some(&drift.name),
                age_seconds: age(drift).as_secs(),
                blockers: &drift.blockers,
            });
            args.output.show(&groups, || groups::as_text(&groups, by), || groups::as_markdown(&groups, by))?
        }
        None => args.output.show(&drifts, || text::list(&drifts, now), || text::as_markdown(&drifts, now))?,
    }
    say(text::summary(&drifts, claims, current, now));
    if let Some(most) = args.max_age {
        let old = drifts.iter().filter(|drift| age(drift) > most).count();
        ensure!(old == 0, "{} drifted more than {} ago", count(old, "Node"), span(most));
    }
    unread.as_result()
}

/// One line for `status`, if any drift is held.
pub async fn mention(session: &Session, selection: &Selection) -> Option<String> {
    let (cluster, now) = (&session.cluster, session.cluster.clock.now());
    let mut claims = cluster.cache.claims.all();
    claims.retain(|claim| claim.drifted_at().is_some() && !claim.is_terminating());
    if claims.is_empty() {
        return None;
    }
    selection.narrow(session.kube().ok()?, &mut claims).await.ok()?;
    let survey = cluster.survey_drift(claims, Depth::Causes).await;
    let mut held = match survey {
        Ok(survey) => survey.drifts,
        Err(fault) => return Some(format!("warning: cannot tell whether drifted Nodes are held: {fault}")),
    };
    held.retain(|drift| drift.state == DriftState::Held && selection.matches_any(&drift.blockers));
    let oldest = text::in_words(now.after(held.first()?.drifted_at));
    let command = cell(cluster.policy.aimed_command(&["drift"]));
    Some(format!("{} held, the oldest for {oldest}. To see why: {command}", count(held.len(), "drifted Node")))
}
