//! Why a termination goes no further in this pass, and when to look again.

use super::{
    awaited::{AttachmentWait, Awaited, MoveWait, PodWait},
    pace::Pace,
};
use crate::{
    model::{
        Annotation, Attachment, Block, Eviction, Fault, Finding, InstanceId, Parent, Pod, Reading, Reason, TimeExt,
        mins, secs,
    },
    policy::{
        assess::{
            phase::{Blocker, Drain, Stage, Step},
            steps::{detach, drain::late_pods_until, pods},
            wording::{finding_of_fault, ignored_annotation},
        },
        facts::{Need, context::Context},
    },
};
use jiff::Timestamp;
use std::time::Duration;

/// A step that has lasted this long is reported as a block.
const OVERDUE: Duration = mins(5);
/// So is an error that has lasted this long.
const LASTING_ERROR: Duration = secs(30);
/// So is a detach, or a terminate by Karpenter, since both take seconds.
pub const PATIENCE: Duration = secs(30);

/// What is being waited for. The names are the values of a metric's label.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
pub enum Wait {
    Launch,
    Drain,
    Move,
    Detach,
    Deregistration,
    Shutdown,
    DescribeLag,
    Karpenter,
    Maintenance,
    RebalanceTurn,
    Roll,
    OrphanAge,
    Error,
    Release,
    Webhook,
}

#[derive(Clone, Debug)]
pub struct Pause {
    pub step: Step,
    pub wait: Wait,
    pub detail: String,
    /// With one, it is blocked and not merely waiting.
    pub block: Option<Block>,
    /// All that the block stands for. Empty where it was only read from the claim.
    pub findings: Vec<Finding>,
    /// When it last made progress. Retries slow down from then on.
    pub since: Timestamp,
    pub pace: Pace,
    /// The next pass comes by then, unless `retry_after` forbids it.
    pub wake: Option<Timestamp>,
    /// With one, a watch or an exact timer brings the next pass, and the delayed message is only the fallback.
    pub awaited: Option<Awaited>,
    pub retry_after: Option<Duration>,
    /// A call has been failing for `LASTING_ERROR`.
    pub lasting_error: bool,
}

impl Pause {
    pub fn new(step: Step, wait: Wait, since: Timestamp, detail: impl Into<String>) -> Self {
        Self {
            step,
            wait,
            detail: detail.into(),
            block: None,
            findings: vec![],
            since,
            pace: Pace::QUICK,
            wake: None,
            awaited: None,
            retry_after: None,
            lasting_error: false,
        }
    }

    /// A wait with a known end, which is no stall however long it is.
    pub fn until(step: Step, wait: Wait, end: Timestamp, detail: &str) -> Self {
        Self { wake: Some(end), pace: Pace::POLL, ..Self::new(step, wait, end, detail) }
    }

    /// The same, where nothing needs watching in the meantime.
    pub fn idle_until(step: Step, wait: Wait, end: Timestamp, detail: &str) -> Self {
        Self::until(step, wait, end, detail).paced(Pace::IDLE)
    }

    pub fn blocked(step: Step, since: Timestamp, finding: Finding) -> Self {
        Self::new(step, Wait::Error, since, "").showing(vec![finding]).paced(Pace::BLOCKED)
    }

    fn showing(self, findings: Vec<Finding>) -> Self {
        let command = if self.wait == Wait::Roll { "drift" } else { "status" };
        Self { block: Finding::block_listed_by(command, &findings), findings, ..self }
    }

    pub fn failed(cx: Context, step: Step, since: Timestamp, fault: &Fault) -> Self {
        let pause = match finding_of_fault(cx, fault) {
            Some(finding) => Self::blocked(step, since, finding).paced(Pace::SLOW),
            None => Self::new(step, Wait::Error, since, &fault.message),
        };
        let failing_for = cx.facts.task.memory.failing_since.map(|since| cx.now.after(since));
        Self { retry_after: fault.retry_after, lasting_error: failing_for >= Some(LASTING_ERROR), ..pause }
    }

    pub fn paced(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }

    /// Blocked, if there are any.
    pub fn held_by(self, cx: Context, blockers: &[Blocker]) -> Self {
        if blockers.is_empty() {
            return self;
        }
        self.showing(blockers.iter().map(|blocker| blocker.in_words(cx)).collect()).paced(Pace::BLOCKED)
    }

    /// With the next pass no later than `time`.
    pub fn waking_by(self, time: Timestamp) -> Self {
        Self { wake: Some(self.wake.map_or(time, |wake| wake.min(time))), ..self }
    }

    pub fn awaiting(self, awaited: Awaited) -> Self {
        Self { awaited: Some(awaited), ..self }
    }

    /// Until the tier whose turn it is has left. What holds a pod is written on the claim, and `holds` watches that.
    pub fn awaiting_pods(self, cx: Context) -> Result<Self, Need> {
        if cx.facts.has_unanswered_eviction() || self.findings.iter().any(|finding| finding.pod.is_some()) {
            return Ok(self);
        }
        let pods = pods::to_leave(cx)?;
        let is_leaving = |pod: &&Pod| pod.deleted.is_some() || cx.facts.eviction(pod) == Some(&Eviction::Accepted);
        // Their going would change nothing before then, so most drains need no watch.
        if let Some(until) = late_pods_until(cx).filter(|_| pods.iter().all(is_leaving)) {
            return Ok(self.waking_by(until).awaiting(Awaited::Time));
        }
        Ok(Self { awaited: PodWait::until_gone(cx.facts, &pods).map(|wait| Awaited::Pods(Box::new(wait))), ..self })
    }

    pub fn names(&self, pod: &Pod) -> bool {
        self.findings.iter().any(|finding| finding.pod_uid() == Some(&pod.uid))
    }

    /// Whether budgets and do-not-disrupt are all that it waits for. While a pod is being moved, they are not.
    pub fn is_held_by_tenants(&self) -> bool {
        let are_tenants = self.findings.iter().all(|finding| finding.reason.is_tenants_choice());
        !self.findings.is_empty() && are_tenants && self.wait != Wait::Move
    }

    /// A wait that has gone on too long becomes the block `Stalled`.
    pub fn or_stalled(self, cx: Context) -> Self {
        if self.block.is_none() && (self.lasting_error || self.is_overdue(cx.now)) {
            let stall = Blocker::Stalled(&self.detail).in_words(cx);
            return self.showing(vec![stall]);
        }
        self
    }

    /// A move has a timeout of its own.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.wait != Wait::Move && now.after(self.since) > OVERDUE
    }

    pub fn is_passing_error(&self) -> bool {
        self.wait == Wait::Error && self.block.is_none()
    }
}

/// The pause in each phase, where it is the same whoever drives.
impl Pause {
    pub fn launching(until: Timestamp) -> Self {
        Self::until(Step::Inspect, Wait::Launch, until, "the claim has no provider id yet and may be in mid-launch")
    }

    pub fn unconfirmed(cx: Context, blockers: &[Blocker]) -> Self {
        let since = match (cx.facts.claim(), blockers.first()) {
            (Some(claim), Some(blocker)) => {
                claim.conditions.blocked_since(blocker.in_words(cx).reason).unwrap_or(cx.now)
            }
            (None, _) | (_, None) => cx.facts.task.since,
        };
        Self::new(Step::Inspect, Wait::Error, since, "the instance is not confirmed").held_by(cx, blockers)
    }

    pub fn draining(cx: Context, drain: &Drain, blockers: &[Blocker], began: Timestamp) -> Result<Self, Need> {
        let since = drain.last_departure.map_or(began, |departure| departure.max(began));
        let pause = match drain.failure {
            Some(fault) if blockers.is_empty() => Self::failed(cx, Step::Drain, since, fault),
            Some(_) | None => {
                let ignored = ignored_annotation(drain.first_pod).filter(|_| cx.reading() == Reading::Karpenters);
                let ignored = ignored.map_or(String::new(), |why| format!(", and {why}"));
                let detail = format!("pod {} has not left the Node{ignored}", drain.first_pod);
                let waiting = Self::new(Step::Drain, Wait::Drain, since, detail);
                Self { retry_after: drain.retry_after, ..waiting.held_by(cx, blockers) }
            }
        };
        let pause = Self { wake: drain.next_change, ..pause.noting_a_bad_deadline(cx) };
        if drain.moves.is_empty() || pause.wait != Wait::Drain {
            return pause.awaiting_pods(cx);
        }
        pause.moving(cx, &drain.moves)
    }

    /// A wait for those moves, if there are any.
    pub fn moving(self, cx: Context, moves: &[(&Pod, Stage)]) -> Result<Self, Need> {
        let Some((pod, stage)) = moves.first() else { return Ok(self) };
        let pause = Self { wait: Wait::Move, detail: stage.in_words(pod, cx.now).sentence(), ..self };
        let mut times = vec![];
        for (_, stage) in moves {
            if let Stage::Starting(open, _) | Stage::Replaced(open) = stage {
                times.push(open.until);
            }
            if let Stage::Starting(_, Parent::Deployment(deployment)) = stage {
                times.extend(deployment.pods.iter().filter_map(|pod| deployment.available_at(pod)));
            }
        }
        let pause = times.into_iter().filter(|time| *time > cx.now).fold(pause, Self::waking_by);
        if cx.facts.has_unanswered_eviction() {
            return Ok(pause);
        }
        Ok(pause.awaiting(Awaited::Moves(Box::new(MoveWait::of(cx.facts, moves, cx.budgets()?)))))
    }

    /// The finalizers count as blocking once their controllers have had `patience`.
    pub fn released(cx: Context, blockers: &[Blocker], patience: Duration) -> Self {
        let finalizers = cx.facts.claim().map(|claim| claim.meta.finalizers.join(", ")).unwrap_or_default();
        let detail = format!("only other controllers' finalizers are left: {finalizers}");
        let shown_since = cx.facts.claim().and_then(|claim| claim.conditions.blocked_since(Reason::Finalizer));
        let waiting = Self::new(Step::Release, Wait::Release, shown_since.unwrap_or(cx.gone_since()), detail);
        if shown_since.is_none() && cx.now.after(waiting.since) < patience {
            return waiting.waking_by(cx.gone_since().plus(patience));
        }
        waiting.held_by(cx, blockers).paced(Pace::SLOW)
    }

    pub fn late_pods(until: Timestamp) -> Self {
        Self::until(Step::Drain, Wait::Drain, until, "watching for pods that raced the taint").awaiting(Awaited::Time)
    }

    /// The attachments count as blocking once the step has lasted for `patience`.
    pub fn detaching(
        cx: Context,
        first: &Attachment,
        blockers: &[Blocker],
        began: Timestamp,
        patience: Duration,
    ) -> Result<Self, Need> {
        let detail = format!("VolumeAttachment {} is detaching", first.meta.name);
        let awaited = Awaited::Attachments(AttachmentWait::until_gone(&detach::still_attached(cx)?));
        let waiting = Self::new(Step::Detach, Wait::Detach, began, detail).awaiting(awaited);
        Ok(if cx.now.after(began) < patience {
            Self { wake: Some(cx.or_deadline(began.plus(patience))), ..waiting }
        } else {
            Self { wake: cx.deadline(), ..waiting.held_by(cx, blockers).noting_a_bad_deadline(cx) }
        })
    }

    pub fn holding(until: Timestamp) -> Self {
        Self::until(Step::Hold, Wait::Deregistration, until, "load balancers are deregistering it")
    }

    pub fn shutting_down(cx: Context, instance: &InstanceId, since: Timestamp) -> Self {
        let pace = if cx.policy.event_source { Pace::SLOW } else { Pace::POLL };
        let mut pause = Self::new(Step::Shutdown, Wait::Shutdown, since, format!("{instance} is shutting down"));
        if pause.is_overdue(cx.now) {
            pause = pause.showing(vec![Blocker::SlowShutdown(instance).in_words(cx)]);
        }
        pause.paced(pace)
    }

    /// Whoever typed the deadline by hand expects it to end this block.
    fn noting_a_bad_deadline(mut self, cx: Context) -> Self {
        let key = Annotation::Deadline;
        if let Some(block) = &mut self.block
            && let Some(claim) = cx.facts.claim()
            && let Some(text) = claim.meta.annotation(key)
            && claim.meta.time(key).is_none()
        {
            let message =
                format!("Ignoring {key}: \"{text}\" is not a time like 2027-01-05T08:00:00Z. {}", block.message);
            *block = Block::new(block.reason, message);
        }
        self
    }
}
