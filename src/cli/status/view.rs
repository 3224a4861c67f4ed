//! `status --watch`.

use super::{Args, Format, check_identity, stories, story::Story, text};
use crate::{
    cli::{
        clusters::Keyed,
        session::{Purpose, Session},
        watch::{View, Watch},
    },
    fleet::Connector,
    model::Claim,
};
use jiff::Timestamp;
use std::sync::Arc;

struct Terminations<'a> {
    session: &'a Session,
    args: &'a Args,
}

pub async fn follow(connector: &Connector, args: &Args) -> anyhow::Result<()> {
    let session = Session::open(connector, Purpose::Watch).await?;
    check_identity(&session).await?;
    let (kube, cache, format) = (session.kube()?, &session.cluster.cache, args.output.into());
    Watch { kube, cache, name: &args.name, format }.run(&Terminations { session: &session, args }).await
}

impl View for Terminations<'_> {
    type Row = Story;
    const READS_NODEPOOLS: bool = false;

    fn is_about(claim: &Claim) -> bool {
        claim.is_terminating()
    }

    async fn read(&self, mut claims: Vec<Arc<Claim>>) -> anyhow::Result<Vec<Keyed<Story>>> {
        claims.retain(|claim| claim.is_terminating());
        self.args.selection.narrow(self.session.kube()?, &mut claims).await?;
        claims.sort_by_key(|claim| claim.meta.deleted);
        let stories = stories(&self.session.cluster, &claims).await.into_iter();
        let selected = stories.filter(|story| self.args.selection.matches_any(&story.blockers));
        Ok(selected.map(|item| Keyed { cluster: None, item }).collect())
    }

    fn line(story: &Story) -> (String, String) {
        (story.name.clone().unwrap_or_default(), text::standing(story))
    }

    fn screen(&self, stories: &[Keyed<Story>], now: Timestamp) -> String {
        let error = stories.iter().find_map(|story| Some(format!("This is incomplete: {}\n", story.error.as_ref()?)));
        let body = match (stories, &self.args.name, self.args.output) {
            ([], ..) => return "No claim that matches is terminating.".into(),
            ([story], Some(_), _) => text::story(story, now),
            (_, _, Format::Wide) => text::wide_table(stories, now),
            _ => text::table(stories, now),
        };
        format!("{}{}\n\n{body}", error.unwrap_or_default(), text::summary(stories))
    }
}
