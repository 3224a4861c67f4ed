//! `status`: where each termination stands. It assesses as the fleet does, and acts on nothing.

use super::{
    output::{Output, aligned, cell, relative, span},
    session::{Purpose, Session, Subject},
};
use crate::{
    fleet::{Cluster, Connector},
    model::{Annotation, Block, Claim, Description, Hint, InstanceId, Reason, Task, TimeExt, printable},
    policy::{Facts, Need, Step},
};
use anyhow::bail;
use console::style;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use std::fmt::Write;

pub const EXAMPLES: &str = "Examples:
  nodeclaim-reaper status --cluster-name prod

  # What holds this one, and what would free it
  nodeclaim-reaper status ip-10-0-1-23.ec2.internal --cluster-name prod

  nodeclaim-reaper status --cluster-name prod -o json | jq -r '.[] | select(.blocker) | .name'";

const CONCURRENCY: usize = 200;

#[derive(clap::Args)]
pub struct Args {
    /// A NodeClaim, a Node or an instance id
    name: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Story {
    name: Option<String>,
    node_pool: Option<String>,
    node: Option<String>,
    instance_id: Option<InstanceId>,
    instance_state: Option<String>,
    /// `None` unless it is terminating.
    step: Option<Step>,
    deleted: Option<Timestamp>,
    age_seconds: Option<u64>,
    deadline: Option<Timestamp>,
    blocker: Option<Block>,
    /// What it waits for, where nothing blocks it.
    note: Option<String>,
    command: Option<String>,
    timeline: Vec<Moment>,
    /// A read that failed, which leaves the rest incomplete.
    error: Option<String>,
}

#[derive(Serialize)]
struct Moment {
    time: Timestamp,
    what: String,
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    let session = Session::open(connector, Purpose::Read).await?;
    let (cluster, now) = (&session.cluster, session.cluster.clock.now());
    let stories = if let Some(name) = &args.name {
        let story = tell(cluster, session.find(name)?).await;
        args.output.show(&story, || story.as_text(now))?;
        vec![story]
    } else {
        let mut claims = cluster.cache.terminating();
        claims.sort_by_key(|claim| claim.meta.deleted);
        let subjects = claims.into_iter().map(|claim| Subject {
            instance: claim.instance().cloned(),
            claim: Some(claim),
            node: None,
        });
        let stories: Vec<_> =
            stream::iter(subjects).map(|subject| tell(cluster, subject)).buffered(CONCURRENCY).collect().await;
        let header = ["NAME", "STEP", "AGE", "INSTANCE", "STATE", "BLOCKER", "DEADLINE"];
        args.output.list(&stories, "No claim is terminating.", header, |story| story.as_row(now))?;
        stories
    };
    if let Some(error) = stories.iter().find_map(|story| story.error.as_ref()) {
        bail!("this is incomplete: {error}");
    }
    Ok(())
}

async fn tell(cluster: &Cluster, subject: Subject) -> Story {
    let now = cluster.clock.now();
    let hint = match (&subject.claim, &subject.node, &subject.instance) {
        (Some(claim), ..) => Hint::claim(claim),
        (None, Some(node), _) => Hint::node(node),
        (None, None, Some(id)) => Hint::Orphan { instance: id.clone() },
        (None, None, None) => return Story::default(),
    };
    let mut facts = cluster.locate(Task::until(hint, now, now));
    let mut story = Story { instance_id: subject.instance, ..Story::default() };
    if let Some(claim) = subject.claim.as_ref().filter(|claim| claim.is_terminating()) {
        // A read that fails is in the facts too, and is reported below.
        if let Ok(status) = cluster.status(claim, &mut facts).await {
            story.step = Some(status.step);
            story.blocker = status.block;
            story.note = status.waiting_for;
        }
    } else if story.instance_id.is_some() {
        facts.answers.failure = cluster.read(Need::Instance, &mut facts).await.err();
    }
    story.node = facts.observed.node.as_ref().or(subject.node.as_ref()).map(|node| node.meta.name.clone());
    story.instance_state = facts.observed.description.as_ref().map(|(description, _)| match description {
        Description::Found(instance) => instance.state.to_string(),
        Description::NotFound => "not-found".into(),
    });
    story.error = facts.answers.failure.as_ref().map(ToString::to_string);
    story.describe(cluster, subject.claim.as_deref(), &facts);
    story
}

impl Story {
    fn describe(&mut self, cluster: &Cluster, claim: Option<&Claim>, facts: &Facts) {
        let now = cluster.clock.now();
        let cluster = &cluster.policy.cluster;
        let Some(claim) = claim else {
            let orphan = facts.instance().filter(|instance| instance.is_karpenters_in(cluster));
            self.node_pool = orphan.and_then(|instance| instance.nodepool.clone());
            if orphan.is_some_and(|instance| instance.state.is_alive()) {
                self.note = Some(
                    "it has this cluster's tags and no claim, so it is an orphan unless it has only just been launched"
                        .into(),
                );
                self.command = Some(format!("nodeclaim-reaper sweep --cluster-name {cluster} --terminate"));
            } else {
                self.note = Some("it has no claim in this cluster".into());
            }
            return;
        };
        let name = &claim.meta.name;
        self.name = Some(name.clone());
        self.node_pool = claim.nodepool.clone();
        self.deleted = claim.meta.deleted;
        self.deadline = claim.deadline();
        self.age_seconds = claim.meta.deleted.map(|deleted| now.after(deleted).as_secs());
        self.timeline = timeline(claim, facts);
        let terminate = format!("nodeclaim-reaper terminate {name} --cluster-name {cluster}");
        self.command = match self.blocker.as_ref().map(|block| block.reason) {
            _ if !claim.is_terminating() => {
                self.note = Some(
                    if claim.is_ec2 {
                        "it is not being deleted"
                    } else {
                        "it is not of an EC2NodeClass, so it is left alone"
                    }
                    .into(),
                );
                None
            }
            Some(
                Reason::PodDisruptionBudget | Reason::DoNotDisrupt | Reason::EvictionRefused | Reason::VolumeAttachment,
            ) => Some(format!("{terminate} --deadline 1m")),
            Some(Reason::Unauthorized | Reason::NotOwned | Reason::WrongRegion) => {
                Some(format!("nodeclaim-reaper doctor --cluster-name {cluster}"))
            }
            Some(Reason::SlowShutdown | Reason::InvalidProviderID) => None,
            Some(
                Reason::TerminationProtection
                | Reason::InstanceNotVisible
                | Reason::TerminateIneffective
                | Reason::Stalled
                | Reason::ZonalShift,
            )
            | None => Some(terminate),
        };
    }

    fn as_row(&self, now: Timestamp) -> [String; 7] {
        [
            cell(self.name.as_ref()),
            cell(self.step),
            cell(self.deleted.map(|deleted| span(now.after(deleted)))),
            cell(self.instance_id.as_ref()),
            self.instance_state.clone().unwrap_or("<unknown>".into()),
            cell(self.blocker.as_ref().map(|block| style(block.reason).red())),
            cell(self.deadline.map(|deadline| relative(deadline, now))),
        ]
    }

    fn as_text(&self, now: Timestamp) -> String {
        let state = self.instance_state.as_ref().map_or(String::new(), |state| format!(" ({state})"));
        let fields = [
            ("NodeClaim", cell(self.name.as_ref())),
            ("NodePool", cell(self.node_pool.as_ref())),
            ("Node", cell(self.node.as_ref())),
            ("Instance", cell(self.instance_id.as_ref()) + &state),
            ("Step", cell(self.step)),
            ("Deadline", cell(self.deadline.map(|deadline| format!("{deadline} ({})", relative(deadline, now))))),
        ];
        let mut text = aligned(&fields.map(|(name, value)| format!("{name}:\t{value}\n")).concat());
        if !self.timeline.is_empty() {
            let lines = self
                .timeline
                .iter()
                .map(|Moment { time, what }| format!("  {time}\t{}\t{what}\n", relative(*time, now)));
            let _ = write!(text, "\nTimeline:\n{}", aligned(&lines.collect::<String>()));
        }
        let _ = match (&self.blocker, &self.note) {
            (Some(block), _) => {
                writeln!(text, "\nBlocked by {}:\n  {}", style(block.reason).red().bold(), block.message)
            }
            (None, Some(note)) => writeln!(text, "\nNot blocked: {note}."),
            (None, None) => Ok(()),
        };
        if let Some(command) = &self.command {
            let _ = writeln!(text, "\nTo move it on:\n  {}", style(command).bold());
        }
        text
    }
}

fn timeline(claim: &Claim, facts: &Facts) -> Vec<Moment> {
    let cause =
        claim.meta.annotation(Annotation::Cause).map_or(String::new(), |cause| format!(" ({})", printable(cause)));
    let marks = [
        (Some(claim.meta.created), "Created".to_owned()),
        (claim.meta.deleted, format!("Deleted{cause}")),
        (claim.meta.time(Annotation::TakenOverAt), "Taken over by nodeclaim-reaper".into()),
        (facts.observed.node.as_ref().and_then(|node| node.meta.time(Annotation::CordonedAt)), "Node cordoned".into()),
    ];
    let conditions = claim.conditions.0.iter().map(|condition| {
        let reason = condition.reason.as_deref().filter(|reason| !reason.is_empty() && *reason != &*condition.kind);
        let reason = reason.map_or(String::new(), |reason| format!(" ({reason})"));
        (Some(condition.since), printable(&format!("{}={:?}{reason}", condition.kind, condition.status)))
    });
    let mut moments: Vec<_> =
        marks.into_iter().chain(conditions).filter_map(|(time, what)| Some(Moment { time: time?, what })).collect();
    moments.sort_by_key(|moment| moment.time);
    moments
}
