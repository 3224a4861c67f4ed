//! All that `status` knows about one claim, Node or instance. Its JSON is the command's output.

use crate::{
    cli::session::Subject,
    fleet::Cluster,
    model::{
        Aim, Annotation, Block, Claim, Description, Finding, Hint, InstanceId, MoveStatus, Reason, Remedy, Task,
        TimeExt, printable,
    },
    policy::{Facts, Need, Policy, Step},
    report::left_by_finalizers,
};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use std::sync::Arc;

const CONCURRENCY: usize = 200;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Story {
    pub name: Option<String>,
    pub node_pool: Option<String>,
    pub node: Option<String>,
    pub instance_id: Option<InstanceId>,
    pub instance_state: Option<String>,
    /// `None` unless it is terminating.
    pub step: Option<Step>,
    pub deleted: Option<Timestamp>,
    pub age_seconds: Option<u64>,
    pub deadline: Option<Timestamp>,
    pub deadline_set_by: Option<String>,
    /// The time that its pods have been warned of.
    pub force_at: Option<Timestamp>,
    /// The first of `blockers`, as the claim's condition would name it.
    pub blocker: Option<Block>,
    pub blockers: Vec<Finding>,
    /// What it waits for, where nothing blocks it.
    pub note: Option<String>,
    pub moves: Vec<MoveStatus>,
    /// For the blockers that are movable.
    pub move_command: Option<Remedy>,
    pub command: Option<Remedy>,
    pub timeline: Vec<Moment>,
    /// A read that failed, which leaves the rest incomplete.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Moment {
    pub time: Timestamp,
    pub what: String,
}

/// In the order of `claims`.
pub async fn stories(cluster: &Cluster, claims: &[Arc<Claim>]) -> Vec<Story> {
    let subject =
        |claim: &Arc<Claim>| Subject { instance: claim.instance().cloned(), claim: Some(claim.clone()), node: None };
    stream::iter(claims).map(|claim| Story::of(cluster, subject(claim))).buffered(CONCURRENCY).collect().await
}

impl Story {
    pub async fn of(cluster: &Cluster, subject: Subject) -> Self {
        let now = cluster.clock.now();
        let hint = match (&subject.claim, &subject.node, &subject.instance) {
            (Some(claim), ..) => Hint::claim(claim),
            (None, Some(node), _) => Hint::node(node),
            (None, None, Some(id)) => Hint::Orphan { instance: id.clone() },
            (None, None, None) => return Self::default(),
        };
        let mut facts = cluster.locate(Task::until(hint, now, now));
        let mut story = Self { instance_id: subject.instance, ..Self::default() };
        if let Some(claim) = subject.claim.as_ref().filter(|claim| claim.is_terminating()) {
            story.assess(cluster, claim, &mut facts).await;
        } else if story.instance_id.is_some() {
            facts.answers.failure = cluster.read(Need::Instance, &mut facts).await.err();
        }
        story.node = facts.observed.node.as_ref().or(subject.node.as_ref()).map(|node| node.meta.name.clone());
        story.instance_state = facts.observed.description.as_ref().map(|(description, _)| match description {
            Description::Found(instance) => instance.state.to_string(),
            Description::NotFound => "not-found".into(),
        });
        story.error = facts.answers.failure.as_ref().map(ToString::to_string);
        match &subject.claim {
            Some(claim) => story.describe_claim(cluster, claim, &facts),
            None => story.describe_claimless(cluster, &facts),
        }
        story.aimed(&cluster.policy.aim)
    }

    fn aimed(self, aim: &Aim) -> Self {
        let blockers: Vec<_> = self.blockers.into_iter().map(|blocker| blocker.aimed(aim)).collect();
        let blocker =
            self.blocker.map(|block| block.with_remedy(blockers.first().and_then(|first| first.remedy.as_ref())));
        let [command, move_command] = [self.command, self.move_command].map(|command| command?.aimed(aim));
        Self { blockers, blocker, command, move_command, ..self }
    }

    /// With what Events tell of the claim that its instance had.
    pub fn after(self, past: Option<Self>) -> Self {
        let Some(past) = past else { return self };
        Self { name: past.name, node: past.node, timeline: past.timeline, ..self }
    }

    async fn assess(&mut self, cluster: &Cluster, claim: &Claim, facts: &mut Facts) {
        // A read that fails is in the facts too.
        let Ok(status) = cluster.status(claim, facts).await else {
            self.step = Some(Step::Inspect);
            self.blocker = claim.conditions.block().map(|(block, _)| block);
            let recorded = |block: &Block| Finding::new(block.reason, "NodeClaim", &claim.meta.name, block.cause());
            let unjudged = self.blocker.as_ref().map(recorded);
            self.blockers.extend(unjudged.map(|found| found.judged(Some("a read has failed"))));
            return;
        };
        self.step = Some(status.step);
        self.blocker = status.block;
        self.blockers = status.blockers;
        self.note = status.waiting_for;
        self.moves = status.moves;
        if self.blockers.iter().any(|blocker| blocker.movable == Some(true)) {
            self.move_command = cluster.policy.command(&["terminate", &claim.meta.name, "--move-pods"]);
        }
    }

    fn describe_claimless(&mut self, cluster: &Cluster, facts: &Facts) {
        let name = &cluster.policy.cluster;
        let orphan = facts.instance().filter(|instance| instance.is_karpenters_in(name));
        self.node_pool = orphan.and_then(|instance| instance.nodepool.clone());
        self.blockers = left_by_finalizers(facts, &cluster.policy, cluster.clock.now());
        self.blocker = Finding::block(&self.blockers);
        if let Some(orphan) = orphan.filter(|instance| instance.state.is_alive()) {
            let note =
                "it has this cluster's tags and no claim, so it is an orphan unless it has only just been launched";
            self.note = Some(note.into());
            self.command = cluster.policy.command(&["terminate", orphan.id.as_str()]);
        } else {
            self.note = Some("it has no claim in this cluster".into());
        }
    }

    fn describe_claim(&mut self, cluster: &Cluster, claim: &Claim, facts: &Facts) {
        self.name = Some(claim.meta.name.clone());
        self.node_pool = claim.nodepool.clone();
        self.deleted = claim.meta.deleted;
        self.deadline = claim.deadline();
        self.deadline_set_by = claim.deadline_set_by();
        self.force_at = claim.force_due();
        self.age_seconds = claim.meta.deleted.map(|deleted| cluster.clock.now().after(deleted).as_secs());
        self.timeline = timeline(claim, facts);
        if !claim.is_ec2 {
            self.note = Some("it is not of an EC2NodeClass, so it is left alone".into());
        } else if !claim.is_terminating() {
            self.note = Some("it is not being deleted".into());
        } else if self.moves.is_empty() || !self.blockers.is_empty() {
            self.command = next_command(claim, self.blockers.first(), &cluster.policy);
        }
    }
}

/// What the cluster's operator can run. `terminate` is offered only where it would get further than the fleet.
fn next_command(claim: &Claim, blocker: Option<&Finding>, policy: &Policy) -> Option<Remedy> {
    let terminate = |flags: &[&str]| policy.command(&[&["terminate", &claim.meta.name], flags].concat());
    let Some(blocker) = blocker else { return terminate(&[]).filter(|_| claim.meta.has_finalizer()) };
    match blocker.reason {
        Reason::PodDisruptionBudget | Reason::DoNotDisrupt | Reason::EvictionRefused | Reason::VolumeAttachment => {
            terminate(&["--deadline", "1m"])
        }
        Reason::Unauthorized | Reason::NotOwned | Reason::WrongRegion => policy.command(&["doctor"]),
        Reason::TerminationProtection | Reason::Finalizer | Reason::InvalidProviderID => blocker.remedy.clone(),
        Reason::InstanceNotVisible | Reason::TerminateIneffective | Reason::Stalled | Reason::ZonalShift => {
            terminate(&[])
        }
        Reason::SlowShutdown | Reason::NodeDoNotDisrupt | Reason::NodePoolBudget => None,
    }
}

fn timeline(claim: &Claim, facts: &Facts) -> Vec<Moment> {
    let cause =
        claim.meta.annotation(Annotation::Cause).map_or(String::new(), |cause| format!(" ({})", printable(cause)));
    let marks = [
        (Some(claim.meta.created), "Created".to_owned()),
        (claim.meta.deleted, format!("Deleted{cause}")),
        (claim.force_warning().map(|warning| warning.at), "Pods warned of a force".into()),
        (claim.force_due(), "The force is due".into()),
        (claim.meta.time(Annotation::ForcedAt), "Forced".into()),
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
