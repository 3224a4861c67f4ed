//! Every change that a plan can ask for.

pub mod evidence;
pub mod guard;

use crate::model::{
    Annotation, Annotations, Block, Cause, Conditions, Move, MoveResult, ObjectRef, Pod, Post, Reason, Record, Roll,
    read_time,
};
use jiff::Timestamp;

/// The names are the values of a metric's label.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Annotate(Annotations),
    DeleteClaim(Cause),
    /// Taint, label and annotate the Node of that name.
    Cordon(String, Annotations),
    DeleteNode(String),
    Evict(Vec<Pod>),
    /// Regardless of budgets, and with until this deadline to stop.
    DeletePods(Vec<Pod>, Timestamp),
    /// Taint the Node of that name, whose instance has ended.
    MarkOutOfService(String),
    /// Delete at once the pods of such a Node, which no kubelet will finish.
    RemoveDeadPods(Vec<Pod>),
    Terminate(Attempt, Allowance),
    SetConditions(Conditions),
    /// Remove Karpenter's finalizer from the Node of that name.
    ReleaseNode(String),
    Record(Box<Record>),
    /// Only for the outcomes queue, which must get it at least once. The log and the metrics would count it twice.
    RecordAgain(Box<Record>),
    /// Remove Karpenter's finalizer from the claim.
    ReleaseClaim,
    Notify(KubeEvent),
    /// An Event that only repeats what the conditions and the record say. A burst goes without.
    #[strum(serialize = "notify")]
    NoteProgress(KubeEvent),
    /// Count and log a takeover. The annotation that goes with it is what makes it one.
    TakeOver,
    /// Ask by a dry run whether these pods could be evicted.
    TryEvict(Vec<Pod>),
    /// Events in the tenants' own namespaces.
    NotifyTenants(Vec<(ObjectRef, KubeEvent)>),
    /// The same, where nothing may be forced until every one exists.
    WarnTenants(Vec<(ObjectRef, KubeEvent)>),
    /// The same Events once more, before the API server drops them.
    RemindTenants(Vec<(ObjectRef, KubeEvent)>),
    /// Write the deadline that overrides budgets and do-not-disrupt.
    Force(Annotations),
    /// Queue a post for the webhook.
    Post(Box<Post>),
    /// Write the list of moves on the Node of that name.
    ListMoves(String, Vec<Move>),
    /// Take the pod from its ReplicaSet, and if that works, tell its Deployment.
    DetachPod(Box<Pod>, Box<(ObjectRef, KubeEvent)>),
    PutPodBack(Box<Pod>),
    /// Its Deployment has been deleted, and would have taken it along.
    DeleteDetachedPod(Box<Pod>),
    /// Count a move that has ended, and tell its Deployment.
    ReportMove(MoveResult, Box<(ObjectRef, KubeEvent)>),
    /// Write the claim's place under `roll_limit`.
    BeginRoll(Annotations),
    /// Make the Node of that name unschedulable, and mark that as ours.
    CordonForRoll(String, Roll),
    /// Note on the Node of that name that the roll is called off, and lift our cordon.
    UndoRoll(String, Roll),
}

/// What came of earlier calls to terminate the instance. Those in trouble must not use up the others' tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attempt {
    First,
    AfterNoEffect,
    AfterRefusal,
}

impl Attempt {
    pub(crate) fn after(block: Option<Reason>) -> Self {
        match block {
            Some(Reason::TerminationProtection | Reason::Unauthorized) => Self::AfterRefusal,
            Some(Reason::TerminateIneffective) => Self::AfterNoEffect,
            Some(
                Reason::PodDisruptionBudget
                | Reason::DoNotDisrupt
                | Reason::VolumeAttachment
                | Reason::NotOwned
                | Reason::WrongRegion
                | Reason::InvalidProviderID
                | Reason::InstanceNotVisible
                | Reason::EvictionRefused
                | Reason::SlowShutdown
                | Reason::Stalled
                | Reason::ZonalShift
                | Reason::Finalizer
                | Reason::NodeDoNotDisrupt
                | Reason::NodePoolBudget,
            )
            | None => Self::First,
        }
    }
}

/// How much of the account's rate limit for terminating a call may count on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allowance {
    /// Karpenter needs the rest.
    Share,
    Whole,
}

/// A Kubernetes Event on the claim, or on the Node where there is no claim.
#[derive(Clone, Debug, PartialEq)]
pub struct KubeEvent {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// With one, an Event of the same reason and gist is a repeat, whatever its message.
    pub gist: Option<String>,
    /// One of another round is no repeat.
    pub round: u64,
}

impl KubeEvent {
    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { warning: true, reason, message: message.into(), gist: None, round: 0 }
    }

    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { warning: false, ..Self::warning(reason, message) }
    }
}

impl Action {
    pub fn is_irreversible(&self) -> bool {
        match self {
            Self::DeleteClaim(_)
            | Self::Cordon(..)
            | Self::DeleteNode(_)
            | Self::Evict(_)
            | Self::DeletePods(..)
            | Self::MarkOutOfService(_)
            | Self::RemoveDeadPods(_)
            | Self::Terminate(..)
            | Self::ReleaseNode(_)
            | Self::ReleaseClaim
            | Self::DeleteDetachedPod(_)
            | Self::Force(_) => true,
            Self::Annotate(_)
            | Self::SetConditions(_)
            | Self::Record(_)
            | Self::RecordAgain(_)
            | Self::Notify(_)
            | Self::NoteProgress(_)
            | Self::TakeOver
            | Self::TryEvict(_)
            | Self::NotifyTenants(_)
            | Self::WarnTenants(_)
            | Self::RemindTenants(_)
            | Self::ListMoves(..)
            | Self::DetachPod(..)
            | Self::PutPodBack(_)
            | Self::ReportMove(..)
            | Self::BeginRoll(_)
            | Self::CordonForRoll(..)
            | Self::UndoRoll(..)
            | Self::Post(_) => false,
        }
    }

    /// The deadline that it gives the claim, unless that is only `terminationGracePeriod`'s.
    pub(crate) fn our_deadline(&self) -> Option<Timestamp> {
        let (Self::Annotate(annotations) | Self::Force(annotations)) = self else { return None };
        let value = |wanted| annotations.iter().find(|(key, _)| *key == wanted)?.1.as_deref();
        value(Annotation::DeadlineSetBy).and(read_time(value(Annotation::Deadline)?))
    }

    pub(crate) fn notify(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Notify(KubeEvent::normal(reason, message))
    }

    pub(crate) fn progress(reason: &'static str, message: impl Into<String>) -> Self {
        Self::NoteProgress(KubeEvent::normal(reason, message))
    }

    pub(crate) fn warn(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Notify(KubeEvent::warning(reason, message))
    }

    pub(crate) fn warn_of(block: &Block) -> Self {
        Self::warn(block.reason.into(), &block.message)
    }
}
