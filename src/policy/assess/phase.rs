//! What `assess` answers: where a termination stands, and what holds it there.

use crate::{
    model::{
        Attachment, Budget, Closed, Deployment, Ending, Fault, Instance, InstanceId, Meta, Move, Parent, Pod,
        Protection,
    },
    policy::facts::identity::Identity,
};
use jiff::Timestamp;
use serde::Serialize;
use std::time::Duration;

/// In the order in which they are tested for.
#[derive(Debug)]
pub enum Phase<'a> {
    /// The instance is proved gone, so only finalizers are left.
    Gone(Ending),
    /// Karpenter's finalizer is off the claim, and another controller's keeps it.
    Released,
    /// The claim has no instance yet, and may get one until then.
    Launching {
        until: Timestamp,
    },
    /// The instance is proved neither gone nor ours to end.
    Unconfirmed,
    /// The claim still says that the instance is not visible, and it is.
    Reappeared,
    /// The deadline is not on the claim yet, or a Node is not tainted and deleted.
    Cordon(&'a Instance),
    ShuttingDown(&'a Instance),
    /// A terminate was accepted, and the instance was alive when EC2 was last asked.
    StillAlive {
        instance: &'a Instance,
        accepted: Timestamp,
        seen_alive: Timestamp,
    },
    /// Some pods are next to leave, and this pass has not asked them to.
    Evict(Removals<'a>),
    /// Pods are on their way out, or held.
    Drain(Drain<'a>),
    /// The Node is empty, but a pod that was scheduled just as the taint landed could show until then.
    LatePods {
        until: Timestamp,
    },
    /// This attachment, and perhaps others, has yet to go.
    Detach(&'a Attachment),
    /// Load balancers have until then to deregister the instance.
    Hold {
        until: Timestamp,
    },
    /// Only the call to EC2 is left.
    Terminate(&'a Instance),
}

#[derive(Debug)]
pub struct Removals<'a> {
    pub evict: Vec<&'a Pod>,
    /// Those whose grace period would otherwise outlast the deadline.
    pub delete: Vec<&'a Pod>,
}

#[derive(Debug)]
pub struct Drain<'a> {
    pub first_pod: &'a Pod,
    /// When a pod last set off. That is progress, so a drain that a budget has just freed is not overdue.
    pub last_departure: Option<Timestamp>,
    /// When time alone next changes what may be done with a pod.
    pub next_change: Option<Timestamp>,
    /// The longest that a budget has asked us to wait.
    pub retry_after: Option<Duration>,
    /// An eviction that got no answer.
    pub failure: Option<&'a Fault>,
    /// Empty until the Node is tainted, since a replacement could land on it.
    pub moves: Vec<(&'a Pod, Stage<'a>)>,
}

/// How far the move of a pod is.
#[derive(Debug)]
pub enum Stage<'a> {
    /// It can be detached.
    Due(&'a Deployment),
    /// Another pod of its Deployment is being moved, on the Node of that name.
    Queued { node: String, behind: Move },
    /// It is detached, and its replacement is not available yet.
    Starting(Move, &'a Parent),
    /// Only its eviction is left.
    Replaced(Move),
}

/// One thing that holds a termination. `wording` has the reason and the message of each.
#[derive(Clone, Debug)]
pub enum Blocker<'a> {
    // The instance cannot be confirmed.
    InvalidProviderId(&'a str),
    /// The claim has no provider id, and this instance may have been launched for it.
    UnrecordedLaunch(&'a InstanceId),
    WrongRegion {
        instance: &'a InstanceId,
        zone: &'a str,
    },
    OtherCluster {
        instance: &'a InstanceId,
        owner: String,
    },
    MissingTags(&'a InstanceId),
    OtherClaim {
        instance: &'a InstanceId,
        claim: &'a str,
    },
    NotVisible {
        instance: &'a InstanceId,
        why_not_gone: NotGone<'a>,
    },
    /// The claim has no instance, but the settings seem to be another cluster's.
    WrongSettings(&'a Identity),
    /// The instance has no claim, but this may be the wrong cluster to look in.
    DoubtfulOrphan {
        instance: &'a InstanceId,
        identity: &'a Identity,
    },

    // Something holds the Node.
    Pod(&'a Pod, PodCause<'a>),
    Attachment(&'a Attachment),

    // Something holds the instance.
    ZonalShift {
        zone: &'a str,
    },
    Protected {
        instance: &'a InstanceId,
        protection: Protection,
    },
    TerminateIneffective(&'a InstanceId),
    SlowShutdown(&'a InstanceId),

    /// Another controller's, at that place in the list of a claim or Node.
    Finalizer {
        kind: &'static str,
        meta: &'a Meta,
        index: usize,
    },

    /// Nothing that can be named, for too long. It holds what was being waited for.
    Stalled(&'a str),
}

/// Why a pod does not leave.
#[derive(Clone, Debug)]
pub enum PodCause<'a> {
    DoNotDisrupt,
    Budget {
        budget: &'a Budget,
        closed: Closed,
    },
    /// The API server named a budget that was not listed.
    UnlistedBudget(&'a str),
    /// The API server evicts no pod that has more than one.
    SeveralBudgets(Vec<&'a Budget>),
    EvictionRefused(&'a str),
    DeletionRefused(&'a str),
    /// At that place in its list.
    Finalizer(usize),
}

/// Why "not found" is not believed.
#[derive(Clone, Copy, Debug)]
pub enum NotGone<'a> {
    Unconfirmed(&'a Identity),
    NodeIsReady(&'a str),
    TooSoon,
}

/// The name that `status`, the logs and the commands show. Several phases share one: `Evict` and `LatePods` show as
/// `Drain`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, strum::Display)]
pub enum Step {
    /// Finding out whether there is anything to end.
    Inspect,
    Cordon,
    Drain,
    Detach,
    Hold,
    Terminate,
    Shutdown,
    Release,
}
