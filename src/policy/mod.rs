//! What to do about a claim, a Node or an instance. Nothing here does I/O or reads a clock.
//!
//! ```text
//! facts ── assess ──> phase and blockers ─┬─ own | orphan ──────> plan ── outcome
//!                                         └─ explain ─┬─ assist ─> plan ── outcome
//!                                                     └─ status
//! ```
//!
//! Read `decide`, `assess`, `own`, `explain` and `assist`, with `pause` for how each of them waits. A function that lacks a fact returns `Err(Need)`; the caller
//! reads that fact and asks again. No file uses one from a group below its own.

// What is known.
mod config;
mod context;
mod driver;
mod facts;
mod gone;
mod identity;
mod karpenter;
mod refusal;

// What can be done about it, and how to say it.
mod action;
mod awaited;
mod evidence;
mod guard;
mod holds;
mod pace;
mod phase;
mod wording;

// Where a termination stands, whoever drives it.
mod assess;
mod steps;

// The parts of a plan.
mod block_change;
mod dead_volumes;
mod explain;
mod head_start;
mod healthy;
mod pause;
mod plan;
mod posts;
mod release;
mod standstill;
mod survey;
mod trace;
mod turn;

// A plan for each way of working.
mod assist;
mod escalate;
mod forecast;
mod interruptions;
pub mod leftovers;
mod orphan;
mod own;
mod preview;
mod status;

// The way in, and the way out.
mod chain;
mod decide;
mod next;
mod outcome;

#[cfg(test)]
mod tests;

pub use action::{Action, Allowance, Attempt, KubeEvent};
pub use awaited::{AttachmentWait, Awaited, PodWait};
pub use chain::{is_irreplaceable, is_replaced, is_worth_posting};
pub use config::{Force, ForceAfter, ForceOverride, ForceRule, Interruptions, Mode, Policy, Rules};
pub use context::Context;
pub use decide::decide;
pub use facts::{Answers, Facts, Heartbeat, Need, Observed, Order, ReadAt};
pub use forecast::{Bound, Forecast, Prediction, Specs, Verdict};
pub use gone::{InEks, Reached, sign_of_departure};
pub use holds::{Holds, POD_CHANGES_KEPT, Sight};
pub use identity::{EksDoubt, Identity, Mismatch, Sample};
pub use interruptions::maintenance_due;
pub use karpenter::{Karpenter, LeaseWatch};
pub use next::{Next, round_of_held};
pub use outcome::{Decision, Outcome};
pub use pace::{Pace, RUNGS, jittered, rung_above, whole_seconds};
pub use pause::{Pause, Wait};
pub use phase::Step;
pub use preview::{PodAtStake, Preview, preview};
pub use refusal::{Refusal, answered};
pub use status::{Status, left_by_finalizers, needs_a_person, status};
pub use steps::inspect::stays_unseen;
pub use survey::Survey;
