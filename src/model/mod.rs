//! Plain data: what Kubernetes and EC2 say, and what we store. It depends on nothing else in the crate.

mod block;
mod claim;
mod conditions;
mod eviction;
mod fault;
mod ids;
mod instance;
mod lease;
mod meta;
mod node;
mod pod;
mod record;
mod task;
mod text;
mod time;
mod zonal_shift;

pub use block::{Block, Reason};
pub use claim::Claim;
pub use conditions::{Condition, ConditionStatus, ConditionType, Conditions};
pub use eviction::{Budget, Eviction};
pub use fault::{Class, Code, DENIED, Fault, OUTAGE, PERMANENT, THROTTLED};
pub use ids::{ClusterName, InstanceId, Provider, Uid, is_object_name};
pub use instance::{Description, Instance, InstanceState, Protection};
pub use lease::Renewal;
pub use meta::{Annotation, Annotations, FINALIZER, Meta, NODEPOOL};
pub use node::{Attachment, LB_EXCLUSION, Node, TAINT, Taint};
pub use pod::{Pod, PodPhase, Toleration};
pub use record::{Cause, Ending, Finisher, Record};
pub use task::{Fate, Hint, Memory, Task};
pub use text::{error_chain, printable};
pub use time::{TimeExt, mins, parse_duration, read_duration, read_time, secs};
pub use zonal_shift::{Shift, ZonalShifts};
