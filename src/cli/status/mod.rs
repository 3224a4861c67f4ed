//! `status`: where each termination stands. It assesses as the fleet does, and acts on nothing.

mod gone;
mod groups;
mod story;
mod text;

pub use story::stories;

use super::{
    clusters::{AllClusters, Clusters, Keyed},
    output::{self, print, say},
    selection::{Name, Selection},
    session::{Purpose, Session},
};
use crate::{fleet::Connector, settings::Usage};
use anyhow::bail;
use groups::By;
use jiff::Timestamp;
use story::Story;

pub const EXAMPLES: &str = "Examples:
  # The cluster of the kubeconfig's context
  nodeclaim-reaper status

  # Whose pods hold the most claims
  nodeclaim-reaper status --cluster-name prod --by owner --owner-label team

  # And in all clusters together
  nodeclaim-reaper status --config clusters.toml --all-clusters --by owner --owner-label team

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
}

pub async fn run(clusters: &Clusters, args: Args) -> anyhow::Result<()> {
    let has_owners = |connector: &Connector| connector.settings.owners.owner_label.is_some();
    if args.by == Some(By::Owner) && !clusters.entries.iter().chain([&clusters.connector]).any(has_owners) {
        bail!(Usage("--by owner needs --owner-label, the label that names a pod's owner".into()));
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
    show(format, &story, || text::story(&story, session.cluster.clock.now()))?;
    Ok(story.error)
}

async fn terminating(connector: &Connector, selection: &Selection) -> anyhow::Result<Vec<Story>> {
    let session = Session::open(connector, Purpose::Read).await?;
    let mut claims = session.cluster.cache.terminating();
    // An entry's claims may be another's, which would then be shown twice.
    if claims.is_empty() || connector.settings.entry.is_some() {
        check_identity(&session).await?;
    }
    selection.narrow(session.kube()?, &mut claims).await?;
    claims.sort_by_key(|claim| claim.meta.deleted);
    Ok(stories(&session.cluster, &claims).await)
}

async fn all(clusters: &Clusters, args: &Args) -> anyhow::Result<Option<String>> {
    let (found, unread) = clusters.read(async |connector| terminating(connector, &args.selection).await).await?;
    let (mut stories, now) = (Keyed::flatten(found), Timestamp::now());
    let error = stories.iter().find_map(|story| Some(story.lead() + story.error.as_ref()?));
    stories.retain(|story| args.selection.matches_any(&story.blockers));

    match (args.by, args.output) {
        (Some(by), format) => {
            let groups = groups::of(&stories, by);
            show(format, &groups, || groups::as_text(&groups, by))?
        }
        (None, Format::Table) if !stories.is_empty() => print(&text::table(&stories, now))?,
        (None, Format::Wide) if !stories.is_empty() => print(&text::wide_table(&stories, now))?,
        (None, format) => show(format, &stories, String::new)?,
    }
    if args.output != Format::Json && (unread.is_none() || !stories.is_empty()) {
        let none = if args.selection.is_empty() { "No claim is terminating." } else { "No terminating claim matches." };
        say(if stories.is_empty() { none.into() } else { text::summary(&stories) });
    }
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

fn show(format: Format, data: &impl serde::Serialize, as_text: impl FnOnce() -> String) -> anyhow::Result<()> {
    let output = if format == Format::Json { output::Format::Json } else { output::Format::Table };
    output::Output { output }.show(data, as_text)
}
