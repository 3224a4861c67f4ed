//! What to do about a claim, a Node or an instance. Nothing here does I/O or reads a clock.

mod assist;
mod block;
mod conditions;
mod decide;
mod decision;
mod drain;
mod drive;
mod evacuate;
mod facts;
mod fault;
mod identity;
mod ids;
mod instance;
mod interruption;
mod karpenter;
mod maintenance;
mod objects;
mod orphan;
mod pod;
mod policy;
mod presence;
mod rebalance;
mod record;
mod standing;
mod survey;
#[cfg(test)]
pub mod tests;
mod time;

pub use block::{Block, Reason};
pub use conditions::{Conditions, Stage, Truth};
pub use decide::decide;
pub use decision::{Action, Decision, Delay, Notice, Outcome, Pace, Step, Wait};
pub use facts::{Eviction, Facts, Hint, Need, Order, Task};
pub use fault::{Class, Code, Fault};
pub use identity::{Identity, Mismatch};
pub use ids::{ClusterName, InstanceId, Provider, Uid};
pub use instance::{Instance, Sighting, State};
pub use karpenter::{Karpenter, LeaseWatch, Renewal};
pub use maintenance::maintenance_due;
pub use objects::{Attachment, Claim, FINALIZER, LB_EXCLUSION, Meta, NODEPOOL, Node, Note, Notes, TAINT, Taint};
pub use pod::{Budget, Phase, Pod, Toleration};
pub use policy::{Interruptions, Mode, Policy, Rules};
pub use presence::stays_unseen;
pub use record::{Cause, Ending, Finisher, Record};
pub use survey::Survey;
pub use time::{TimeExt, mins, parse_duration, read_duration, secs};
