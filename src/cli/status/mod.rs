//! `status`: where each termination stands. It assesses as the fleet does, and acts on nothing.

mod gone;
mod story;
mod text;
mod view;

pub use story::stories;

use super::{
    clusters::{AllClusters, Clusters, Keyed},
    drift,
    groups::{self, By, Member},
    markdown,
    output::{print, say},
    selection::{Name, Selection},
    session::{Purpose, Session},
};
use crate::fleet::Connector;
use anyhow::bail;
use jiff::Timestamp;
use story::Story;

pub const EXAMPLES: &str = "Examples:
  # The cluster of the kubeconfig's context
  nodeclaim-reaper status

  # Whose pods hold the most claims
  nodeclaim-reaper status --cluster-name prod --by owner --owner-label team

  # And in all clusters together
  nodeclaim-reaper status --config clusters.toml --all-clusters --by owner --owner-label team

  # Follow the terminations as they go
  nodeclaim-reaper status --watch

  # All that holds this one, and what would free it
  nodeclaim-reaper status ip-10-0-1-23.ec2.internal --cluster-name prod

  nodeclaim-reaper status --cluster-name prod -n payments -o json | jq -r '.[].blockers[].remedy'";

#[derive(clap::Args)]
pub struct Args {
    /// A NodeClaim, a Node or an instance id
    #[arg(conflicts_with_all = ["by", "Selection", "all_clusters"])]
    name: Option<String>,
    /// Count the blockers by this, in place of listing claims
    #[arg(long, ignore_case = true)]
    by: Option<By>,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    output: Format,
    /// Go on showing each change: redrawn on a terminal, and a line for each in a pipe
    #[arg(short, long, conflicts_with_all = ["by", "all_clusters"])]
    watch: bool,
    #[command(flatten)]
    pub all: AllClusters,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Wide,
    Json,
    Markdown,
}

impl From<Format> for markdown::Format {
    fn from(format: Format) -> Self {
        match format {
            Format::Table | Format::Wide => Self::Table,
            Format::Json => Self::Json,
            Format::Markdown => Self::Markdown,
        }
    }
}

pub async fn run(clusters: &Clusters, args: Args) -> anyhow::Result<()> {
    args.by.map(|by| by.check(clusters)).transpose()?;
    if args.watch {
        return view::follow(&clusters.connector, &args).await;
    }
    let error = match &args.name {
        Some(name) => one(&Session::open(&clusters.connector, Purpose::Read).await?, name, args.output).await?,
        None => all(clusters, &args).await?,
    };
    match error {
        Some(error) => bail!("this is incomplete: {error}"),
        None => Ok(()),
    }
}

/// Answers the first read that failed.
async fn one(session: &Session, name: &str, format: Format) -> anyhow::Result<Option<String>> {
    let story = match session.find(name) {
        Ok(subject) => {
            let is_only_an_id = subject.claim.is_none() && subject.node.is_none();
            let story = Story::of(&session.cluster, subject).await;
            let past = if is_only_an_id {
                gone::story(session.kube()?, Name::new(name).bare).await.ok().flatten()
            } else {
                None
            };
            story.after(past)
        }
        Err(unknown) => match gone::story(session.kube()?, Name::new(name).bare).await {
            Ok(Some(story)) => story,
            Ok(None) => bail!("{unknown}. No Event of the last hour mentions it"),
            Err(fault) => bail!("{unknown}. Its Events cannot be read: {fault}"),
        },
    };
    let (stories, now) = ([Keyed { cluster: None, item: story }], session.cluster.clock.now());
    show(format, &stories[0], || text::story(&stories[0], now), || text::as_markdown(&stories, now))?;
    Ok(stories[0].error.clone())
}

/// With the line about held drift, if there is one.
async fn terminating(connector: &Connector, args: &Args) -> anyhow::Result<(Vec<Story>, Option<String>)> {
    let selection = &args.selection;
    let session = Session::open(connector, Purpose::Read).await?;
    let mut claims = session.cluster.cache.terminating();
    // An entry's claims may be another's, which would then be shown twice.
    if claims.is_empty() || connector.settings.entry.is_some() {
        check_identity(&session).await?;
    }
    selection.narrow(session.kube()?, &mut claims).await?;
    claims.sort_by_key(|claim| claim.meta.deleted);
    let stories = stories(&session.cluster, &claims).await;
    Ok((stories, if args.output == Format::Json { None } else { drift::mention(&session, selection).await }))
}

async fn all(clusters: &Clusters, args: &Args) -> anyhow::Result<Option<String>> {
    let (found, unread) = clusters.read(async |connector| terminating(connector, args).await).await?;
    let drift: Vec<_> = found.iter().filter_map(|found| Some(found.lead() + found.1.as_ref()?)).collect();
    let found = found.into_iter().map(|Keyed { cluster, item: (item, _) }| Keyed { cluster, item });
    let (mut stories, now) = (Keyed::flatten(found), Timestamp::now());
    let error = stories.iter().find_map(|story| Some(story.lead() + story.error.as_ref()?));
    stories.retain(|story| args.selection.matches_any(&story.blockers));

    match (args.by, args.output) {
        (Some(by), format) => {
            let groups = groups::of(&stories, by, |story| Member {
                name: story.name.as_deref(),
                age_seconds: story.age_seconds.unwrap_or(0),
                blockers: &story.blockers,
            });
            show(format, &groups, || groups::as_text(&groups, by), || groups::as_markdown(&groups, by))?
        }
        (None, Format::Table) if !stories.is_empty() => print(&text::table(&stories, now))?,
        (None, Format::Wide) if !stories.is_empty() => print(&text::wide_table(&stories, now))?,
        (None, format) => show(format, &stories, String::new, || text::as_markdown(&stories, now))?,
    }
    if args.output != Format::Json && (unread.is_none() || !stories.is_empty()) {
        let none = if args.selection.is_empty() { "No claim is terminating." } else { "No terminating claim matches." };
        say(if stories.is_empty() { none.into() } else { text::summary(&stories) });
    }
    drift.iter().for_each(say);
    unread.as_result().map(|()| error)
}

/// With no claim to show it, a wrong name would look like a quiet cluster.
async fn check_identity(session: &Session) -> anyhow::Result<()> {
    match session.cluster.identity().await {
        Ok(identity) if identity.mismatch().is_some() => bail!(identity.doubt(&session.cluster.policy)),
        Ok(_) => {}
        Err(fault) => say(format_args!(
            "warning: cannot confirm that this is cluster {}: {fault}",
            session.cluster.policy.cluster
        )),
    }
    Ok(())
}

fn show(
    format: Format,
    data: &impl serde::Serialize,
    as_text: impl FnOnce() -> String,
    as_markdown: impl FnOnce() -> String,
) -> anyhow::Result<()> {
    markdown::Output { output: format.into() }.show(data, as_text, as_markdown)
}
