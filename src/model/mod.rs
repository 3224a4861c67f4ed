//! Plain data: what Kubernetes and EC2 say, and what we store. It depends on nothing else in the crate.

mod block;
mod budget;
mod claim;
mod conditions;
mod coverage;
mod cron;
mod deployment;
mod drift;
mod eviction;
mod fault;
mod finding;
mod held;
mod ids;
mod instance;
mod karpenter_object;
mod lease;
mod meta;
mod moves;
mod node;
mod nodepool;
mod pod;
mod post;
mod price;
mod record;
mod remedy;
mod resource;
mod say;
mod task;
mod text;
mod time;
mod trace;
mod window;
mod workload;
mod zonal_shift;

pub use block::{Block, Reason, TO_LIFT_IT};
pub use budget::{Budget, BudgetStatus, Budgets, Closed, Limit};
pub use claim::{Claim, SETTLING};
pub use conditions::{Condition, ConditionStatus, ConditionType, Conditions};
pub use coverage::Coverage;
pub use deployment::{Deployment, HashSelector, Parent, Replica, Restraints, Strategy};
pub use drift::Roll;
pub use eviction::Eviction;
pub use fault::{Class, Code, DENIED, Fault, OUTAGE, PERMANENT, THROTTLED, if_found};
pub use finding::{Finding, ObjectRef};
pub use held::{Held, Return};
pub use ids::{ClusterName, InstanceId, Provider, Uid, is_object_name};
pub use instance::{Description, Instance, InstanceState, Protection};
pub use karpenter_object::{CLASS_FINALIZER, KarpenterObject};
pub use lease::Renewal;
pub use meta::{Annotation, Annotations, FINALIZER, Meta, NODEPOOL};
pub use moves::{
    CalledOff, Lineage, MAY_MOVE, MOVE_EXCUSES_FOR, MOVING, Move, MoveResult, MoveStatus, Relabel, TEMPLATE_HASH,
    refuses_moves,
};
pub use node::{Attachment, LB_EXCLUSION, Node, OUT_OF_SERVICE, TAINT, Taint};
pub use nodepool::{Allows, NodePool, PoolBudget, Usage};
pub use pod::{DO_NOT_DISRUPT, Pod, PodPhase, Reading, Toleration};
pub use post::{Post, PostType};
pub use price::{HOURS_A_MONTH, Price};
pub use record::{Cause, Ending, Finisher, Record};
pub use remedy::{Aim, Edit, Remedy, finalizer_removal};
pub use resource::{
    CNI_CLUSTER, CNI_INSTANCE, Capacity, Detail, Kind, NODE_CLASS, Offering, Resource, TRUNK_OWNER,
    is_karpenters_profile,
};
pub use say::{Say, Wish};
pub use task::{Fate, Hint, Memory, PodCount, Task};
pub use text::{MAX_CHARS, error_chain, is_inert, printable, shortened};
pub use time::{TimeExt, mins, parse_duration, read_duration, read_time, secs};
pub use trace::{ForceWarning, HeldPod, MAX_LISTED, listed};
pub use window::Windows;
pub use workload::{Autoscaler, Scaler, Workload, WorkloadSpec};
pub use zonal_shift::{Shift, ZonalShifts};
