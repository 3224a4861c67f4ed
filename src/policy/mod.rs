//! What to do about a claim, a Node or an instance. Nothing here does I/O or reads a clock.
//!
//! ```text
//! facts ── assess ──> phase and blockers ── termination ──> plan ── outcome ── schedule ──> Next
//! ```
//!
//! Start at `decide`. A function that lacks a fact returns `Err(Need)`, and the caller reads that fact and asks again.
//! Each module uses only those in the groups above its own.

pub(crate) mod facts;

mod action;

pub(crate) mod assess;

mod plan;

mod escalate;
mod interruptions;
mod schedule;
pub(crate) mod termination;

pub(crate) mod drift;

mod outcome;

mod decide;

#[cfg(test)]
mod tests;

pub use action::{Action, Allowance, Attempt, KubeEvent};
pub use assess::{phase::Step, steps::inspect::stays_unseen};
pub use decide::decide;
pub use drift::{
    gate::{Bar, Gate},
    holds::Outlook,
    room::Room,
};
pub use escalate::{is_owed_word, will_be_deleted};
pub use facts::{
    Answers, Facts, Heartbeat, Need, Observed, Order, ReadAt, RollDeadline, RollOrder,
    config::{
        After, Force, ForceOverride, ForceRule, Interruptions, Mode, MoveOverride, MoveRule, Moving, Policy,
        RollOverride, RollRule, Rolling, Rules,
    },
    context::Context,
    gone::{InEks, Reached, sign_of_departure},
    identity::{EksDoubt, Identity, Mismatch, Sample},
    karpenter::{Karpenter, LeaseWatch},
    moves::{MoveFacts, Recall},
    refusal::{Refusal, answered},
    survey::Survey,
};
pub use interruptions::maintenance_due;
pub use outcome::{Decision, Outcome};
pub use plan::{
    awaited::{AttachmentWait, Awaited, MoveWait, PodWait},
    pace::{Pace, RUNGS, jittered, rung_above, whole_seconds},
    pause::{Pause, Wait},
};
pub use schedule::{
    chain::{is_irreplaceable, is_replaced, is_worth_posting},
    holds::{Holds, POD_CHANGES_KEPT, Sight},
    next::{Next, round_of_held},
};
